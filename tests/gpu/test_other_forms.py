"""Attention without a normaliser, over edges, in chunks and loops, in native layers, and in calls of FlexAttention."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from attnrewrite.kernels.scan import fused
from tests.helpers import INF, check, check_fused, check_left_alone, compiled, grid, qkv
from tests.kernels import test_scan as scans
from tests.kernels.test_fused_scan import with_constants
from tests.patterns.forms import test_edges as edges
from tests.patterns.forms import test_loops as loops
from tests.patterns.identities import test_diagonals as diagonals
from tests.patterns.identities import test_native_layers as native

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Converting mask")]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["padding", "causal", "retention", "gated"])
def test_a_scan(name, dtype, dynamic):
    def attend(q, k, v):
        return scans.weighed(scans.TAKEN[name])(q, k, v, -rate.abs(), g)

    *args, rate, g = (x.cuda() for x in scans.inputs(1000, dim=64, dtype=dtype))
    is_fused = dtype != torch.float32 and fused.runs_on(rate.device)
    trains = not dynamic or is_fused or name in ("padding", "causal")
    check_fused(attend, *args, kernel="scan", compiler="inductor", dynamic=dynamic, train=trains)
    if not trains:
        torch._dynamo.reset()
        site = check_fused(attend, *args, kernel=("scan", "triton"), compiler="inductor", dynamic=True)
        assert site.kernel == "triton"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask", [torch.tril, torch.clone])
def test_queries_that_cancel_the_state_under_tf32(mask, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    args = scans.with_a_large_state(4096, dtype, "cuda")
    check_fused(lambda q, k, v: mask(q @ k.mT / 32) @ v, *args, kernel="scan", compiler="inductor")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("dim", "value_dim"), [(8, 24), (32, 1), (72, 136), (128, 128), (256, 40)])
def test_a_scan_with_heads_of_any_size(dim, value_dim, dtype, recwarn):
    weigh, shape = scans.TAKEN["gated" if dim == 72 else "retention"], {"dim": dim, "value_dim": value_dim}
    check_fused(*with_constants(weigh, 1777, dtype=dtype, kv_heads=2, **shape), kernel="scan")
    assert not [x for x in recwarn if "attnrewrite" in str(x.message)]


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 20), (torch.float32, 136), (torch.bfloat16, 64)], ids=str)
def test_edges(dtype, dim):
    args = (x.cuda() for x in edges.graph(900, 700, 20_000, dtype, dim=dim))
    check_fused(edges.layer(), *args, kernel="csr", compiler="aot_eager")


def test_gathered_neighbours_are_not_taken_for_pages():
    def attend(q, k, v, nearest):
        weights = ((q[:, None] * k[nearest]).sum(-1) / 8).softmax(1)
        return (weights[..., None] * v[nearest]).sum(1)

    args = *torch.randn(3, 2000, 4, 64, device="cuda"), torch.randint(2000, (2000, 30), device="cuda")
    check_left_alone(attend, *args, because="Inductor reads gathered neighbours as fast", force=False, train=False)


@pytest.mark.parametrize(("dtype", "causal"), [(torch.bfloat16, False), (torch.float32, True)], ids=str)
def test_diagonals_of_chunks(dtype, causal):
    code = diagonals.Chunked(reach=96, causal=causal, adds_a_mask=True)
    args = (x.to("cuda", dtype) for x in code.arguments(blocks=9, dim=64))
    assert check_fused(code, *args, compiler="inductor", force=False).kernel == "triton"


def test_a_loop_whose_result_is_edited_before_the_backward_pass():
    def fn(q, k, v):
        return torch.cat([loops.plain(x, k, v) for x in q.split(256, 2)], 2)

    rewritten, args = compiled(fn, compiler="inductor"), (x.to("cuda", torch.bfloat16) for x in qkv(1024, dim=64))
    sites = check(lambda *x: fn(*x).mul_(3), *args, rewritten=lambda *x: rewritten(*x).mul_(3))
    assert "one call serves 4 slices" in sites[0].reason


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("masks", ["pairs", "padding", "both", "finite, which masks all the same"])
@torch.no_grad()
def test_a_native_layer(masks, activation):
    x = torch.randn(native.BATCH, native.LENGTH, native.WIDTH, device="cuda")
    named = {name: mask.cuda() for name, mask in native.MASKS[masks].items()}
    (site,) = native.sites_of(native.layer(activation=activation).cuda(), x, **named)
    assert site.rewritten


@pytest.mark.parametrize("length", [300, 2048])
def test_a_call_of_flex_attention(length):
    slopes = torch.linspace(0.01, 0.2, 4, device="cuda")
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length, device="cuda")

    def call(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), blocks)

    def by_hand(q, k, v):
        i, j = grid(q, k)
        scores = q @ k.mT / 8 + slopes[:, None, None] * (j - i)
        return scores.masked_fill(j > i, -INF).softmax(-1).to(v.dtype) @ v

    args = (x.to("cuda", torch.bfloat16) for x in qkv(length, dim=64))
    (site,) = check(by_hand, *args, rewritten=compiled(call, compiler="inductor"))
    assert site.kernel == "triton"
