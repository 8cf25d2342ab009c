"""Calls of `flex_attention`."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import attnrewrite
from attnrewrite.kernels import Target
from attnrewrite.planning.flex_calls import plan_site
from attnrewrite.planning.options import Options
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import KEY, QUERY, SCORE, const
from tests.helpers import INF, check, check_fused, check_left_alone, compiled, qkv

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
N = 80
DOCUMENTS, SLOPES, LENGTHS = torch.arange(N) // 30, torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([N, 50])
TABLE, PAIRS = torch.arange(2 * N).cos(), torch.arange(4 * N * N).view(4, N, N).sin()
SCORE_MODS = {
    "none": None,
    "alibi": lambda s, b, h, i, j: s + SLOPES[h] * (j - i),
    "computed slopes": lambda s, b, h, i, j: s - torch.exp2(-(h + 1) * 2.0) * (i - j).abs(),
    "cap": lambda s, b, h, i, j: 5 * torch.tanh(s / 5),
    "by distance": lambda s, b, h, i, j: s + TABLE[i - j + N],
    "from the end": lambda s, b, h, i, j: s + TABLE[i - j],
    "one index at a time": lambda s, b, h, i, j: s + PAIRS[h][i][j],
    "a mask": lambda s, b, h, i, j: torch.where(j < i, s, -INF),
}
MASK_MODS = {
    "causal": lambda b, h, i, j: j <= i,
    "documents": lambda b, h, i, j: (DOCUMENTS[i] == DOCUMENTS[j]) & (j <= i),
    "rows without a key": lambda b, h, i, j: (j < LENGTHS[b]) & (i < LENGTHS[b]),
    "for each head": lambda b, h, i, j: (i - j).abs() <= 10 * h,
}


@pytest.fixture(autouse=True)
def with_gradients_on_the_cpu():
    """Uncompiled FlexAttention has them, behind this check."""
    with mock.patch.object(sys.modules[flex_attention.__module__], "_validate_device", lambda *_: None):
        yield


def blocks(mask_mod, n=N):
    return create_block_mask(mask_mod, 2, 4, n, n, device="cpu", BLOCK_SIZE=16)


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mods(name):
    site = check_fused(lambda *xs: flex_attention(*xs, SCORE_MODS[name]), *qkv(N), wide=False)
    assert "a call of FlexAttention" in site.reason and not site.bytes_avoided


@pytest.mark.parametrize("name", MASK_MODS)
def test_block_masks_with_grouped_heads(name):
    mask = blocks(MASK_MODS[name])

    def fn(q, k, v):
        out = flex_attention(q.transpose(1, 2), k, v, block_mask=mask, scale=0.3, enable_gqa=True)
        return out.transpose(1, 2).view(2, N, -1).nan_to_num(7.0)

    q, k, v = qkv(N, kv_heads=2, value_dim=32)
    assert "remains in memory" not in check_fused(fn, q.transpose(1, 2).contiguous(), k, v, wide=False).reason


def test_a_learned_table():
    def fn(q, k, v, table):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + table[h, i - j + N])

    def by_hand(q, k, v, table):
        return (q @ k.mT / 4 + table[:, torch.arange(N)[:, None] - torch.arange(N) + N]).softmax(-1) @ v

    check_fused(by_hand, *qkv(N), torch.randn(4, 2 * N), rewritten=compiled(fn))


def test_block_lists_overrule_the_mask_mod():
    """As in compiled FlexAttention. The lists change between calls, and hold stale entries past their counts."""

    def lists(counts, indices):
        return [torch.tensor(x, dtype=torch.int32)[None, None] for x in (counts, indices)]

    def by_hand(q, k, v, states):
        states = states.repeat_interleave(16, 0).repeat_interleave(16, 1)
        keep = (states == 2) | ((states == 1) & torch.ones(48, 48, dtype=torch.bool).tril())
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, keep)

    fn, full = compiled(flex_attention), lists([1, 0, 0], [[2, 0, 1]] * 3)
    for counts, states in (
        ([1, 1, 2], [[1, 0, 2], [0, 1, 0], [1, 0, 1]]),
        ([0, 0, 1], [[0, 0, 2], [0, 0, 0], [0, 0, 1]]),
    ):
        partial = lists(counts, [[0, 1, 2], [1, 0, 2], [2, 0, 1]])
        mask = BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=16, mask_mod=MASK_MODS["causal"])
        check(by_hand, *qkv(48), torch.tensor(states), rewritten=lambda *xs, m=mask: fn(*xs[:3], block_mask=m))


def test_dynamic_lengths():
    fn, sites = compiled(flex_attention, dynamic=True, compiler="aot_eager"), []
    for n in (70, 90):
        mask = blocks(MASK_MODS["causal"], n)
        reference, ours = (lambda *xs, f=f, m=mask: f(*xs, block_mask=m) for f in (flex_attention, fn))
        sites += check(reference, *qkv(n), rewritten=ours, wide=False)
    (site,) = set(sites)
    assert site.rewritten and "remains in memory" not in site.reason


@pytest.mark.parametrize(
    "fn",
    [
        lambda *xs: (lambda out, aux: out * aux.lse[..., None])(*flex_attention(*xs, return_aux=AuxRequest(lse=True))),
        lambda *xs: flex_attention(*xs, kernel_options={"BACKEND": "TRITON"}),
        lambda *xs: flex_attention(*xs, lambda s, b, h, i, j: s + PAIRS[h, i].sum()),
        lambda *xs: flex_attention(*xs, lambda s, b, h, i, j: s + (i - j).max()),
        torch.autocast("cpu")(lambda *xs: flex_attention(*xs)),
    ],
    ids=["logsumexp", "a chosen backend", "a sum over a row", "a reduction of a scalar", "autocast"],
)
def test_calls_that_stay(fn):
    assert not check(fn, *qkv(N), wide=False, train=False)


def test_a_small_call_stays_and_is_not_missed():
    check_left_alone(flex_attention, *qkv(N), because="no gain expected", wide=False, train=False, force=False)
    assert not attnrewrite.explain(flex_attention, *qkv(N)).sites[0].missed


def test_a_stored_program_keeps_the_call():
    class Flex(torch.nn.Module):
        def forward(self, q, k, v):
            return flex_attention(q, k, v)

    program = attnrewrite.rewrite(torch.export.export(Flex(), qkv(N)), options={"force": True, "strict": True})
    assert "flex_attention" in program.graph_module.code


@pytest.mark.parametrize(
    ("capability", "score", "dtype", "length", "replaced"),
    [
        ((9, 0), al.apply("tanh", SCORE), torch.bfloat16, 2048, True),
        ((9, 0), SCORE, torch.bfloat16, 2048, False),
        ((9, 0), SCORE, torch.bfloat16, 4096, True),
        ((9, 0), al.apply("tanh", SCORE), torch.float32, 4096, False),
        ((8, 0), al.apply("tanh", SCORE), torch.bfloat16, 4096, False),
    ],
)
def test_a_gpu_takes_only_what_is_measured(capability, score, dtype, length, replaced):
    q = torch.empty(2, 16, length, 128, dtype=dtype, device="meta")
    window = al.apply("le", al.apply("abs", al.sub(QUERY, KEY)), const(1024))
    spec, target = AttentionSpec(score, window).with_hints(lengths=(length, length)), Target("cuda", capability)
    chosen = plan_site(spec, Operands(q, q, q, None, [], []), replace(target, assumed=True), Options(), "flex", False)
    assert bool(chosen.provider) == replaced, chosen.reason


def test_a_narrow_window_stays_on_a_gpu():
    q = torch.empty(4, 16, 1024, 64, dtype=torch.bfloat16, device="meta")
    window = al.apply("le", al.apply("abs", al.sub(QUERY, KEY)), const(64))
    spec = AttentionSpec(al.apply("tanh", SCORE), mask=window).with_hints(lengths=(1024, 1024))
    target = replace(Target("cuda", (9, 0)), assumed=True)
    assert "too few pairs" in plan_site(spec, Operands(q, q, q, None, [], []), target, Options(), "flex", False).reason
