"""The parallel wrappers with NCCL at a world size of one, against eager code without them.

All cases share one process of their own, so no process group outlives the test. Without a GPU, `EXHAUSTIVE=1` runs
them with gloo on the CPU, from `tests/distributed/test_one_rank.py`.
"""

import copy
import sys
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import attnrewrite
from attnrewrite.capture.dtensors import gathered
from tests.distributed import ranks
from tests.distributed.sharded import ALL, TOKENS, beside, on_mesh, scores
from tests.helpers import INF, assert_within_contract, compiled, grid, probe, qkv, results

ON_A_GPU = torch.cuda.is_available()
DEVICE, BACKEND, KERNEL = ("cuda", "nccl", "triton") if ON_A_GPU else ("cpu", "gloo", "cpp")
HEADS, LENGTH, DIM = 2, 128, 64  # the same in every case, so that they share their kernels
STEPS_TO_REPLAY = 4  # one warms up, one records, and two replay


@cache
def mesh():
    return DeviceMesh.from_group(dist.group.WORLD, DEVICE)


def window(q, k, v):
    i, j = grid(q, k)
    return scores(q, k).masked_fill(beside((j > i) | (i - j >= 50), q), -INF).softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(HEADS * DIM, HEADS * DIM, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, DIM)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(window(q, k, v).transpose(1, 2).flatten(2))


class Checkpointed(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def step(run, model, x):
    model.zero_grad()
    out = run(x)
    out.backward(probe(out))
    return [out.detach().clone(), *(gathered(p.grad).clone() for p in model.parameters())]


def assert_fused(report):
    assert report.sites and all(site.kernel == KERNEL and site.rewritten for site in report.sites), str(report)


def check_model(parallel, kind=Layer, steps=2):
    model = kind().to(DEVICE, torch.bfloat16)
    alone, wide = copy.deepcopy(model), copy.deepcopy(model).float()
    run = parallel(model)
    with attnrewrite.record() as report:
        for x in torch.randn(steps, 1, LENGTH, HEADS * DIM).to(DEVICE, torch.bfloat16):
            torch.compiler.cudagraph_mark_step_begin()
            assert_within_contract(step(run, model, x), step(alone, alone, x), step(wide, wide, x.float()))
    assert_fused(report)


def check_function(run, steps=1):
    with attnrewrite.record() as report:
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            args = [x.to(DEVICE, torch.bfloat16) for x in qkv(LENGTH, dim=DIM, heads=HEADS, batch=1)]
            got = [x.clone() for x in results(run, args, True)]
            assert_within_contract(got, results(window, args, True), results(window, args, True, torch.float32))
    assert_fused(report)


def in_cuda_graphs(fn):
    counters.clear()
    return torch.compile(fn, backend="attnrewrite", mode="reduce-overhead")


def assert_captured():
    """On the CPU, Inductor skips every graph."""
    assert bool(counters["inductor"]["cudagraph_skips"]) != ON_A_GPU
    assert not ON_A_GPU or any(cudagraph_trees.get_manager(0).roots.values()), "no graph was recorded"


def case_fsdp2_with_a_checkpoint():
    def parallel(model):
        model.compile(backend="attnrewrite", options={"compiler": "aot_eager", "strict": True})
        return fully_shard(model, mesh=mesh())

    check_model(parallel, Checkpointed)


def case_tensor_parallel_on_dtensors():
    def parallel(model):
        styles = {x: ColwiseParallel(use_local_output=False) for x in "qkv"} | {"out": RowwiseParallel()}
        return compiled(parallelize_module(model, mesh(), styles), compiler="aot_eager", force=False)

    check_model(parallel)


def case_context_parallel_on_dtensors():
    def gathering(q, k, v):
        return window(q, *(x.redistribute(placements=[ALL]) for x in (k, v)))

    check_function(on_mesh(compiled(gathering, compiler="aot_eager", force=False), mesh(), [TOKENS] * 3))


def case_ddp_around_cuda_graphs():
    check_model(lambda model: DistributedDataParallel(in_cuda_graphs(model)), steps=STEPS_TO_REPLAY)
    assert_captured()


def case_collectives_inside_cuda_graphs():
    """DTensors make no collective on a mesh of one rank, so this code gathers its own keys and values."""

    def gathering(q, k, v):
        return window(q, *(all_gather_tensor_autograd(x, 2, dist.group.WORLD) for x in (k, v)))

    check_function(in_cuda_graphs(gathering), STEPS_TO_REPLAY)
    assert_captured()


@pytest.mark.gpu
def test_a_world_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", KERNEL)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    failures = ranks.run(sys.modules[__name__], 1, tmp_path)
    assert len(failures) == 5 and not any(failures.values()), "\n".join(f"{x}: {y}" for x, y in failures.items() if y)
