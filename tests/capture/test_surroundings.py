"""The program around an attention."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.utils.checkpoint import checkpoint

import attnrewrite
from tests.helpers import INF, check, check_fused, compiled, grid, padding, qkv, results, scores


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def decoder(q, k, v, keep):
    n, m = q.size(2), k.size(2)
    s = q @ k.repeat_interleave(2, 1).mT / q.size(-1) ** 0.5
    s = s.masked_fill(~torch.ones(n, m, dtype=torch.bool).tril(m - n) | ~keep, -1e9)
    folded = s.softmax(-1).view(-1, s.size(2), s.size(3))
    return (folded @ v.repeat_interleave(2, 1).flatten(0, 1)).unflatten(0, s.shape[:2])


@pytest.mark.parametrize("kernel", ["sdpa", "cpp", "tiled", "triton"])
def test_lengths_change_without_recompiling(kernel):
    if kernel == "triton" and torch.cuda.is_available():
        pytest.skip("needs the interpreter")
    fn = compiled(decoder, dynamic=True, kernel=kernel, compiler="aot_eager")
    with attnrewrite.record() as report:
        for batch, n, m in (6, 9, 20), (3, 30, 33), (2, 7, 140), (3, 11, 11):
            args = *qkv(n, m, kv_heads=2, heads=4, batch=batch), padding([m, 5] + [1] * (batch - 2), m)
            check(decoder, *args, rewritten=fn)
    assert [site.kernel for site in report.sites] == [kernel]


def test_numbers_that_change_between_calls():
    def f(q, k, v, scale, offset):
        i, j = grid(q, k)
        return (q @ k.mT * scale).masked_fill(((j - i) // offset > 1) | (j > i + offset + 9), -INF).softmax(-1) @ v

    fn = compiled(f, compiler="aot_eager")
    for scale, offset in (0.25, 3), (0.5, 5), (0.125, -4), (0.5, -2), (0.25, 7):
        assert all(site.rewritten for site in check(f, *qkv(), scale, offset, rewritten=fn))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("kernel", ["sdpa", "cpp", "tiled"])
def test_autocast(inside, kernel):
    def f(q, k, v, keep):
        with torch.autocast("cpu", enabled=inside or torch.is_autocast_enabled("cpu")):
            return scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v

    args = *qkv(), padding([24, 9], 24)
    with torch.autocast("cpu", enabled=not inside), attnrewrite.record() as report:
        got, eager = results(compiled(f, kernel=kernel), args, True), results(f, args, True)
    assert got[0].dtype == torch.bfloat16 and report.sites[0].rewritten
    for ours, theirs, exact in zip(got, eager, results(f, args, True, torch.float64), strict=True):
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("train", [False, True])
def test_checkpoint(train):
    check_fused(lambda *x: checkpoint(plain, *x, use_reentrant=False), *qkv(), compiler="aot_eager", train=train)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    def inside(q, k, v):
        with mode():
            out = plain(q, k, v)
        return out.clone() + q

    check_fused(inside, *qkv())
    with mode():
        check_fused(decoder, *qkv(kv_heads=2), padding([24, 9], 24), train=False)


def test_a_bias_made_without_gradients_gets_none():
    def f(q, k, v, bias):
        with torch.no_grad():
            frozen = bias * 2
        return (scores(q, k) + frozen + bias).softmax(-1) @ v

    check_fused(f, *qkv(), torch.randn(24, 24))


def test_a_custom_function_keeps_its_backward():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    check_fused(lambda q, k, v: plain(Reversed.apply(q), k, v), *qkv())
    assert not any(x.rewritten for x in check(lambda q, k, v: Reversed.apply(scores(q, k)).softmax(-1) @ v, *qkv()))


def test_graph_breaks():
    def around(q, k, v):
        q = plain(q, k, v)
        torch._dynamo.graph_break()
        return plain(q, k, v)

    def through(q, k, v):
        s = scores(q, k)
        torch._dynamo.graph_break()
        return s.softmax(-1) @ v

    check_fused(around, *qkv(), count=2)
    assert not any(site.rewritten for site in check(through, *qkv()))


def test_a_cache_written_in_place():
    def step(q, k, v, cache, at):
        cache[0].index_copy_(2, at, k)
        cache[1].index_copy_(2, at, v)
        out = scores(q, cache[0]).masked_fill(torch.arange(32) > at[:, None], -INF).softmax(-1) @ cache[1]
        at += 1
        return out, cache, at

    check_fused(step, *qkv(1), torch.randn(2, 2, 4, 32, 16), torch.tensor([20]), train=False, compiler="aot_eager")


def test_inputs_and_output_edited_after_the_attention():
    def f(q, k, v, bias):
        bias = bias * 2
        out = (scores(q, k) + bias).softmax(-1) @ v
        return out.mul_(2), bias.add_(1)

    check_fused(f, *qkv(), torch.randn(24, 24))


def test_multihead_attention():
    layer = torch.nn.MultiheadAttention(32, 4, batch_first=True)
    future, pad = torch.ones(24, 24, dtype=torch.bool).triu(1), ~padding([24, 9], 24).view(2, 24)

    def f(x):
        return layer(x, x, x, key_padding_mask=pad, attn_mask=future)[0]

    check_fused(f, torch.randn(2, 24, 32), wide=False)
    assert not check(lambda x: layer(x, x, x), torch.randn(2, 24, 32), wide=False)[0].rewritten


def test_function_transforms_stay_right():
    def tangent(q, k, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(plain(forward_ad.make_dual(q, k), k, v)).tangent

    def curvature(q, k, v):
        return torch.func.grad(lambda q: torch.func.grad(lambda q: plain(q, k, v).square().sum())(q).square().sum())(q)

    for fn in (torch.vmap(plain), tangent, curvature):
        check(lambda *args, fn=fn: fn(*args), *qkv(), train=False)
        torch._dynamo.reset()


def test_a_graph_that_ends_in_another_mode_than_it_starts():
    def f(q, k, v, bias):
        out = (scores(q, k) + bias.detach() * 2 + bias).softmax(-1) @ v
        with torch.no_grad(), torch.autocast("cpu"):
            shift = out + 1
            torch._dynamo.graph_break()
        return out * shift

    check_fused(f, *qkv(), torch.randn(24, 24))


def test_a_length_that_is_the_head_size_of_a_later_site():
    def f(q, k, v):
        i, j = grid(q, k)
        out = scores(q, k).masked_fill(j > i + k.size(2) - 30, -1e4).softmax(-1) @ v
        return out, plain(k.mT, v.mT, k.mT)

    check_fused(f, *qkv(24, 40), dynamic=True, count=2, compiler="aot_eager")
