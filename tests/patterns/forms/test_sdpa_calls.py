"""Existing calls of SDPA."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnrewrite.rewriting import rewriter
from tests.helpers import (
    TRITON_DEVICE,
    check,
    check_fused,
    check_left_alone,
    compiled,
    grid,
    needs_triton,
    padding,
    qkv,
)

sdpa = F.scaled_dot_product_attention


def windowed(q, k, v):
    i, j = grid(q, k)
    return sdpa(q, k, v, attn_mask=(j <= i) & (i - j < 9))


def video_blocks(b, h, i, j):
    return ((i - 2) // 7 >= (j - 2) // 7 + h) | (j < 2 * b)


def filled_by_a_loop(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = torch.zeros(*q.shape[:3], k.size(2), dtype=torch.bool, device=q.device)
    for b in range(q.size(0)):
        for h in range(q.size(1)):
            mask[b, h] = video_blocks(b, h, *grid(q, k))
    mask[..., 0] |= ~mask.any(-1)
    return torch.nan_to_num(sdpa(q, k, v, mask)).transpose(1, 2)


CALLS = {
    "formula": lambda: (windowed, *qkv()),
    "boolean_data": lambda: (sdpa, *qkv(10, 24), padding([24, 7], 24)),
    "rows_without_keys": lambda: (sdpa, *qkv(), padding([0, 7], 24)),
    "learned_bias": lambda: (lambda q, k, v, m: sdpa(q, k, v, m, scale=0.7), *qkv(), torch.randn(4, 24, 24)),
    "fill": lambda: (lambda q, k, v, m: sdpa(q, k, v, (~m * -1e9).to(q.dtype)), *qkv(), padding([9, 7], 24)),
    "grouped": lambda: (lambda *a: sdpa(*a, enable_gqa=True), *qkv(kv_heads=2), torch.rand(4, 24, 24) < 0.7),
    "one_key_head": lambda: (lambda *a: sdpa(*a, enable_gqa=True), *qkv(kv_heads=1), torch.rand(4, 24, 24) < 0.7),
    "repeated": lambda: (lambda q, *kv: windowed(q, *(x.repeat_interleave(2, 1) for x in kv)), *qkv(kv_heads=2)),
    "three_dimensions": lambda: (windowed, *(x[0] for x in qkv(value_dim=8))),
    "five_dimensions": lambda: (windowed, *(x.unflatten(1, (2, 2)) for x in qkv())),
    "one_query": lambda: (sdpa, *qkv(1, 24), padding([24, 7], 24)),
    "broadcast_keys": lambda: (lambda q, k, v: windowed(q, k[:1], v[:1]), *qkv()),
    "viewed_afterwards": lambda: (
        lambda *xs: windowed(*(x.transpose(1, 2) for x in xs)).transpose(1, 2).reshape(2, 24, -1),
        *qkv(4, heads=24),
    ),
    "loop": lambda: (filled_by_a_loop, *qkv(2, heads=24)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_calls(name, dynamic):
    check_fused(*CALLS[name](), kernel="tiled", dynamic=dynamic, compiler="aot_eager")


@needs_triton
def test_the_loop_on_triton():
    args = [x.to(TRITON_DEVICE) for x in qkv(2, heads=150, batch=1)]
    assert check_fused(filled_by_a_loop, *args, kernel="triton").mask == "data: t0[0, h, i, j]"


def test_under_autocast():
    def f(q, k, v, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return sdpa(q, k, v, bias)

    args = *qkv(), torch.randn(24, 24) * 30
    fn = torch.compile(f, backend="attnrewrite", options={"compiler": "eager", "kernel": "tiled", "strict": True})
    torch.testing.assert_close(fn(*args), f(*args), atol=2e-2, rtol=2e-2)


def test_upgraded_only_where_skipping_wins():
    assert check_fused(windowed, *qkv(2100, batch=1), force=False, train=False).kernel == "cpp"
    check_left_alone(windowed, *qkv(), force=False, because="no gain")
    scattered = *qkv(2100, batch=1), torch.rand(2100, 2100) < 0.5
    check_left_alone(sdpa, *scattered, force=False, exclude="cpp", because="skip enough")
    assert check(sdpa, *qkv()) == []


def test_a_triangle_becomes_the_causal_flag():
    def f(q, k, v):
        return sdpa(q, k, v, torch.ones(1100, 1100, dtype=torch.bool).tril())

    site = check_fused(f, *qkv(1100, batch=1), force=False, train=False, exclude="cpp")
    assert (site.kernel, site.mask) == ("sdpa", "causal")


def test_the_users_choice_of_backend_stands():
    def f(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            q = windowed(q, k, v)
        return windowed(q, k, v)

    inside, outside = check(f, *qkv())
    assert "sdpa_kernel" in inside.reason and not inside.rewritten and outside.rewritten
    with sdpa_kernel(SDPBackend.MATH):
        check_left_alone(windowed, *qkv(), because="sdpa_kernel")


def test_a_choice_of_backend_around_compiled_code_stands():
    fn, args = compiled(windowed), qkv()
    assert check(windowed, *args, rewritten=fn)[0].rewritten
    with sdpa_kernel(SDPBackend.MATH):
        assert not check(windowed, *args, rewritten=fn)[0].rewritten


def test_multihead_attention_without_weights():
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True)

    def f(x, ignored):
        return layer(x, x, x, key_padding_mask=ignored, need_weights=False)[0]

    check_fused(f, torch.randn(2, 24, 16), ~padding([24, 7], 24)[:, 0, 0], wide=False)


def test_verify_switches_dropout_off():
    def f(q, k, v, keep):
        return sdpa(q, k, v, keep, 0.5)

    fn = torch.compile(f, backend="attnrewrite", options={"compiler": "eager", "kernel": "tiled", "verify": True})
    args = *qkv(), padding([24, 7], 24)
    assert not torch.equal(fn(*args), fn(*args))


UNMASKED = {
    "dense": lambda: (sdpa, *qkv(10, 24)),
    "no_mask_by_name": lambda: (lambda *a: sdpa(*a, attn_mask=None, scale=0.7), *qkv(value_dim=8)),
    "causal": lambda: (lambda *a: sdpa(*a, None, 0.0, True), *qkv()),
    "causal_with_more_keys": lambda: (lambda *a: sdpa(*a, is_causal=True), *qkv(10, 24)),
    "causal_with_more_queries": lambda: (lambda *a: sdpa(*a, is_causal=True), *qkv(24, 10)),
    "grouped": lambda: (lambda *a: sdpa(*a, is_causal=True, enable_gqa=True), *qkv(kv_heads=2)),
    "three_axes": lambda: (lambda *a: sdpa(*(x[0] for x in a), is_causal=True), *qkv()),
}


@pytest.mark.parametrize("name", UNMASKED)
def test_calls_without_a_mask_count_only_where_we_may_gain(name, monkeypatch):
    on_the_math_path = name == "no_mask_by_name" or (name == "three_axes" and torch.__version__ < "2.14")
    assert ["math path" in site.reason for site in check(*UNMASKED[name](), kernel="tiled")] == [
        True
    ] * on_the_math_path
    torch._dynamo.reset()
    monkeypatch.setattr(rewriter._Rewriter, "_may_beat", lambda self, call: True)
    check_fused(*UNMASKED[name](), kernel="tiled")
