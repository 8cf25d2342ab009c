"""A softmax in a custom `autograd.Function` is fused only if its backward pass is the derivative."""

import pytest
import torch

from tests.helpers import INF, check, check_fused, compiled, padding, qkv, scores

KEEP = padding([24, 9], 24) & (torch.arange(24)[:, None] != 5)  # one row has no key
SOME = padding([24, 9], 24)


def attention_with(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, keep):
            out = forward(x, keep)
            ctx.save_for_backward(out, keep)
            return out

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors), None

    return lambda q, k, v, keep: Custom.apply(scores(q, k), keep) @ v


def plain(x, keep):
    return x.softmax(-1)


def filled(x, keep):
    return x.masked_fill(~keep, -1e4).softmax(-1)


def filled_and_zeroed(x, keep):
    hidden = ~keep.to(torch.bool)
    out = torch.softmax(x.masked_fill(hidden, torch.tensor(torch.finfo(x.dtype).min)), -1)
    out.masked_fill_(hidden, 0)
    return out


def spelled_out(x, keep):
    powers = (x - x.max(-1, keepdim=True).values).exp_()
    return powers / powers.sum(-1, keepdim=True)


def native(g, y, keep):
    return torch._softmax_backward_data(g, y, -1, y.dtype)


def by_hand(g, y, keep):
    return y * (g - (g * y).sum(-1, keepdim=True))


def in_place(g, y, keep):
    product = g * y
    product -= y * product.sum(3).unsqueeze(-1)
    return product


DERIVATIVES = {
    "native": (plain, native, SOME),
    "by hand": (plain, by_hand, SOME),
    "in place": (spelled_out, in_place, SOME),
    "filled and zeroed": (filled_and_zeroed, native, KEEP),
    "a mask of integers": (filled_and_zeroed, by_hand, KEEP.long()),
    "masked": (lambda x, keep: torch.where(keep, x, -INF).softmax(-1), by_hand, SOME),
    "filled in both passes": (filled, lambda g, y, keep: by_hand(g, y, keep) * keep, KEEP),
    "scaled in both passes": (lambda x, keep: (x * 0.3).softmax(-1), lambda *xs: 0.3 * native(*xs), SOME),
    "detached in the forward pass": (lambda x, keep: x.exp() / x.exp().sum(-1, True).detach(), by_hand, SOME),
    "in float32": (lambda x, keep: x.float().softmax(-1).to(x.dtype), by_hand, SOME),
}
LOOK_ALIKES = {
    "straight through": (plain, lambda g, y, keep: g * 1),
    "scaled gradient": (plain, lambda *xs: 0.5 * native(*xs)),
    "scaled scores": (lambda x, keep: (x * 0.3).softmax(-1), native),
    "the diagonal alone": (plain, lambda g, y, keep: g * y * (1 - y)),
    "another axis": (plain, lambda g, y, keep: y * (g - (g * y).sum(-2, keepdim=True))),
    "a sum that is misplaced": (plain, lambda g, y, keep: y * (g - (g * y).sum(-1).unsqueeze(-2))),
    "an unweighted sum": (plain, lambda g, y, keep: y * (g - g.sum(-1, keepdim=True))),
    "clipped": (plain, lambda *xs: by_hand(*xs).clamp(-0.01, 0.01)),
    "rounded": (plain, lambda *xs: by_hand(*xs).bfloat16().to(xs[0].dtype)),
    "a gradient through a row of fills": (filled, native),
    "zeroed only afterwards": (lambda x, keep: x.softmax(-1).masked_fill(~keep, 0), native),
    "masked only in the backward pass": (plain, lambda g, y, keep: by_hand(g, y, keep) * keep),
    "a sum that is cut off": (lambda x, keep: x.exp() / x.exp().sum(-1, keepdim=True).detach(), lambda g, y, _: g * y),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_the_derivative(name):
    forward, backward, keep = DERIVATIVES[name]
    site = check_fused(attention_with(forward, backward), *qkv(), keep, wide=False)
    assert "custom softmax" in site.reason


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_another_backward_pass(name):
    assert not any(site.rewritten for site in check(attention_with(*LOOK_ALIKES[name]), *qkv(), KEEP, wide=False))


def test_dynamic_shapes():
    fn = attention_with(filled_and_zeroed, native)
    rewritten = compiled(fn, dynamic=True, compiler="aot_eager")
    site = check_fused(fn, *qkv(), SOME, rewritten=rewritten, wide=False)
    assert check_fused(fn, *qkv(31), padding([7, 31], 31), rewritten=rewritten, wide=False) == site


def test_a_function_stays_whole_if_its_site_is_not_fused():
    fn = attention_with(plain, native)
    (site,) = check(fn, *(x.double() for x in qkv()), KEEP, compiler="aot_eager")
    assert "float64" in site.reason
