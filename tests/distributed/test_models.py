"""Whole models under PyTorch's parallel wrappers, in two processes, against one."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import lookup_backend
from torch.distributed._functional_collectives import all_gather_tensor, all_gather_tensor_autograd
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import attnrewrite
from attnrewrite.capture.dtensors import gathered
from tests.distributed import ranks
from tests.distributed.sharded import causal, mesh_of, scores, spread
from tests.helpers import INF, assert_within_contract, check_fused, compiled, qkv, results

WIDTH, DIM = 64, 16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, DIM)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return x + self.out(causal(q, k, v).transpose(1, 2).flatten(2))


def two_layers():
    return nn.Sequential(Layer(), Layer())


def small_buckets():
    return mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 2**14)


def step(run, model, x):
    model.zero_grad()
    (out := run(x)).square().mean().backward()
    return [out.detach(), *(gathered(p.grad) for p in model.parameters())]


def check_model(parallel, batch=2, splits_batch=False):
    """Returns the sites of two steps."""
    model = two_layers()
    alone, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    run, mine = parallel(model), slice(dist.get_rank(), None, 2) if splits_batch else slice(None)
    with attnrewrite.record() as report:
        for x in torch.randn(2, batch, 24, WIDTH):
            wanted = step(alone, alone, x), step(wide, wide, x.double())
            assert_within_contract(step(run, model, x[mine]), *([out[mine], *rest] for out, *rest in wanted))
    assert report.sites and all(site.rewritten and site.mask == "causal" for site in report.sites), str(report)
    return report.sites


def case_ddp_around():
    check_model(lambda model: DistributedDataParallel(compiled(model, compiler="aot_eager")), splits_batch=True)


def case_ddp_inside_with_a_graph_for_each_bucket():
    def compiler(graph, example_inputs):
        graphs.append(graph)
        return lookup_backend("aot_eager")(graph, example_inputs)

    def parallel(model):
        return compiled(DistributedDataParallel(model, bucket_cap_mb=2**-5), compiler=compiler)

    graphs = []
    with small_buckets():
        assert len(check_model(parallel, splits_batch=True)) == 2 < len(graphs)


def case_ddp_splits_at_a_learned_bias():
    class Biased(Layer):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(4, 64, 64))

        def forward(self, x):
            q, k, v = (f(x).unflatten(-1, (-1, DIM)).transpose(1, 2) for f in (self.q, self.k, self.v))
            return self.out(((scores(q, k) + self.bias).softmax(-1) @ v).transpose(1, 2).flatten(2))

    for splits in (True, False):
        torch._dynamo.reset()
        with small_buckets(), torch._dynamo.config.patch(optimize_ddp=splits), attnrewrite.record() as report:
            compiled(DistributedDataParallel(Biased(), bucket_cap_mb=2**-5))(torch.randn(2, 64, WIDTH)).sum().backward()
        assert len(report.sites) == (not splits) and ("optimize_ddp" in "".join(report.warnings)) == splits


def case_fsdp2_around():
    def parallel(model):
        for layer in model:
            layer.compile(backend="attnrewrite", options={"compiler": "aot_eager", "force": True, "strict": True})
            fully_shard(layer, mesh=mesh_of(2))
        return fully_shard(model, mesh=mesh_of(2))

    check_model(parallel, splits_batch=True)


def case_fsdp2_inside():
    def parallel(model):
        for part in (*model, model):
            fully_shard(part, mesh=mesh_of(2))
        return compiled(model, compiler="aot_eager")

    check_model(parallel, splits_batch=True)


def tensor_parallel(local):
    def parallel(model):
        styles = {x: ColwiseParallel(use_local_output=local) for x in "qkv"} | {"out": RowwiseParallel()}
        for layer in model:
            parallelize_module(layer, mesh_of(2), styles)
        return compiled(model, compiler="aot_eager")

    return parallel


def case_tensor_parallel_on_local_tensors():
    assert [site.shape for site in check_model(tensor_parallel(local=True))] == [(2, 2, 24, 24)] * 2


def case_tensor_parallel_on_dtensors():
    sites = check_model(tensor_parallel(local=False), batch=1)
    assert [site.shape for site in sites] == [(1, 2, 24, 24)] * 2


def case_keys_that_the_code_gathers_itself():
    def f(q, k, v):
        k, v = (all_gather_tensor_autograd(x, 2, dist.group.WORLD) for x in (k, v))
        i, j = dist.get_rank() * q.size(2) + torch.arange(q.size(2))[:, None], torch.arange(k.size(2))
        return scores(q, k).masked_fill(j > i, -INF).softmax(-1) @ v

    whole = qkv()
    parts = [x.chunk(2, 2)[dist.get_rank()].contiguous() for x in whole]
    assert check_fused(f, *parts, compiler="aot_eager").shape == (2, 4, 12, 24)
    torch.testing.assert_close(compiled(f)(*parts), causal(*whole).chunk(2, 2)[dist.get_rank()])


def case_inputs_whose_collectives_are_pending():
    def pending():
        parts = (x.chunk(2)[dist.get_rank()] for x in whole)
        yield [all_gather_tensor(x, 0, dist.group.WORLD) for x in parts]
        yield [spread(x, Shard(0)).redistribute(placements=[Replicate()], async_op=True) for x in whole]

    whole = qkv()
    for args in pending():
        with attnrewrite.record() as report:
            got = gathered(compiled(causal, compiler="aot_eager")(*args))
        assert [site.rewritten for site in report.sites] == [True], str(report)
        assert_within_contract([got], results(causal, whole, False), results(causal, whole, False, torch.float64))


failures, test_case = ranks.tests_for(__name__, 2)
