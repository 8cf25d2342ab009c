"""Two ranks on one GPU. NCCL forbids that, so the cases need no collective, and their results meet on the CPU."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

import attnrewrite
from tests.distributed import ranks
from tests.distributed.sharded import ALL, BATCH, HEADS, TOKENS, beside, causal, scores
from tests.helpers import INF, assert_within_contract, compiled, grid, probe, qkv, results

pytestmark = pytest.mark.gpu
DEVICE, LENGTH = "cuda", 4096


@cache
def mesh_on(device):
    """Torch 2.13 cannot compile for a second mesh that equals an earlier one."""
    return DeviceMesh.from_group(dist.group.WORLD, device)


def check(fn, places, batch, dtype=torch.bfloat16):
    def whole(x):
        return DTensor.from_local(x.to_local().detach().cpu().float(), host, x.placements).full_tensor()

    mesh, host = mesh_on(DEVICE), mesh_on("cpu")
    args = [x.to(DEVICE, dtype) for x in qkv(LENGTH, dim=64, heads=8, batch=batch)]
    parts = [
        distribute_tensor(x, mesh, [p], src_data_rank=None).requires_grad_() for x, p in zip(args, places, strict=True)
    ]
    with attnrewrite.record() as report:
        out = compiled(fn, compiler="inductor")(*parts)
    grads = torch.autograd.grad(out, parts, distribute_tensor(probe(args[0]), mesh, out.placements, src_data_rank=None))
    got = [whole(x).to(args[0]) for x in (out, *grads)]
    assert_within_contract(got, results(fn, args, True), results(fn, args, True, torch.float32))
    assert [site.rewritten for site in report.sites] == [True], str(report)


def window(q, k):
    i, j = grid(q, k)
    return beside((j <= i) & (i - j < 300), q)


def case_heads():
    check(causal, [HEADS] * 3, batch=1)


def case_tokens():
    check(causal, [TOKENS, ALL, ALL], batch=1)


def case_tokens_in_a_window():
    check(lambda q, k, v: scores(q, k).masked_fill(~window(q, k), -INF).softmax(-1) @ v, [TOKENS, ALL, ALL], batch=1)


def case_a_call_of_sdpa():
    """In half precision it would go to cuDNN, where the DTensors of torch 2.11 fail with a mask."""
    check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, window(q, k)), [BATCH] * 3, 2, torch.float32)


failures, test_case = ranks.tests_for(__name__, 2)
