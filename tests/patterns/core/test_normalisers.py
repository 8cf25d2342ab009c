"""Spellings that are a softmax only in ordinary rows: the result is eager's, or the site is left alone."""

import pytest
import torch

from tests.helpers import (
    INF,
    TRITON_DEVICE,
    check,
    check_fused,
    check_left_alone,
    grid,
    needs_triton,
    padding,
    qkv,
    scores,
)


def over_sum(e):
    return e / e.sum(-1, keepdim=True)


def shifted(s):
    return s - s.amax(-1, keepdim=True).detach()


def added(keep, fill):
    return torch.where(keep, 0.0, fill)


def stored(x):
    return x.roll(0, -1)


def arguments():
    """The first sequence is empty."""
    q, k, v = qkv(heads=2)
    return q, k, v + 5, padding([0, 9], 24)


def cleaning(where, weights):
    def f(q, k, v, keep):
        w = weights(scores(q, k), keep)
        if where == "weights":
            return w.nan_to_num(0.0) @ v
        return w.masked_fill(~keep, 0.0) @ v if where == "masked" else (w @ v).nan_to_num(0.0)

    return f


QUOTIENTS = {
    "filled": lambda s, keep: over_sum(s.masked_fill(~keep, -1e9).exp()),
    "filled_faintly": lambda s, keep: over_sum(s.masked_fill(~keep, -200.0).exp()),
    "filled_too_faintly_to_vanish": lambda s, keep: over_sum(s.masked_fill(~keep, -80.0).exp()),
    "filled_then_biased": lambda s, keep: over_sum((s.masked_fill(~keep, -3e38) + stored(keep.to(s.dtype))).exp()),
    "added": lambda s, keep: over_sum((s + added(keep, -1e4)).exp()),
    "added_as_data": lambda s, keep: over_sum((s + stored(added(keep, -1e9))).exp()),
    "scaled_after_the_fill": lambda s, keep: over_sum((s.masked_fill(~keep, -60.0) * 2).exp()),
    "clamped": lambda s, keep: over_sum(s.masked_fill(~keep, -INF).clamp(min=-1e4).exp()),
    "two_exponentials": lambda s, keep: over_sum(s.exp() * added(keep, -1e9).exp()),
    "shifted_after_the_fill": lambda s, keep: over_sum(shifted(s.masked_fill(~keep, -1e9)).exp()),
    "shifted_then_zeroed": lambda s, keep: over_sum(shifted(s.masked_fill(~keep, -1e9)).exp() * keep),
}
SHIFTED_EARLY = {
    "filled": lambda s, keep: over_sum(shifted(s).masked_fill(~keep, -1e9).exp()),
    "added": lambda s, keep: over_sum((shifted(s) + stored(added(keep, -1e9))).exp()),
    "zeroed": lambda s, keep: over_sum(shifted(s).exp() * keep),
}


@pytest.mark.parametrize("where", ["weights", "masked", "output"])
@pytest.mark.parametrize("name", QUOTIENTS)
def test_exp_over_its_sum(name, where):
    fn = cleaning(where, QUOTIENTS[name])
    if where == "weights" and not name.startswith("shifted"):
        check_left_alone(fn, *arguments(), because="overflows or vanishes", wide=False)
    else:
        check_fused(fn, *arguments(), wide=False, kernel="tiled")


@pytest.mark.parametrize(
    ("dtype", "score"), [(torch.float16, 12), (torch.float16, -30), (torch.float32, 87), (torch.float32, 1000)], ids=str
)
def test_rows_that_only_just_leave_the_range_are_cleaned_up(dtype, score):
    """At 87, each `exp` is finite and only their sum overflows."""
    q, k, v, keep = (x.to(dtype) if x.is_floating_point() else x for x in arguments())
    q[:, :, 3], q[:, :, 3, 0], k[..., 0] = 0, score, 4
    fn = cleaning("weights", lambda s, keep: over_sum(s.exp()))
    assert not fn(q, k, v, keep)[:, :, 3].any()
    check(fn, q, k, v, keep, wide=False)


@pytest.mark.parametrize("kernel", ["cpp", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("shift", [0, -1000])
def test_rows_in_which_exp_vanishes_are_no_average(shift, kernel):
    q, k, v, keep = (x.to(TRITON_DEVICE if kernel == "triton" else "cpu") for x in arguments())
    q[..., 0], q[:, :, 3, 0], k[..., 0] = 0, shift, 4
    check_fused(cleaning("output", QUOTIENTS["added_as_data"]), q, k, v, keep, wide=False, kernel=kernel)


@pytest.mark.parametrize("name", SHIFTED_EARLY)
def test_a_maximum_taken_before_the_mask(name):
    check_fused(cleaning("output", SHIFTED_EARLY[name]), *arguments(), wide=False)
    check_left_alone(cleaning("weights", SHIFTED_EARLY[name]), *arguments(), because="0/0", wide=False)


def test_base_two():
    check(cleaning("weights", lambda s, keep: over_sum(s.masked_fill(~keep, -1e9).exp2())), *arguments(), wide=False)


def minus_logsumexp(s):
    return (s - s.logsumexp(-1, keepdim=True)).exp()


@pytest.mark.parametrize(
    "weights",
    [
        lambda s, keep: minus_logsumexp(s.masked_fill(~keep, -1e9)),
        lambda s, keep: minus_logsumexp(s + stored(added(keep, -3e38))),
        lambda s, keep: (e := s.exp() * keep) / e.sum(-1, keepdim=True).clamp(min=1),
    ],
)
def test_look_alikes_come_from_the_state(weights):
    assert "also gives" in check_fused(cleaning("output", weights), *arguments(), wide=False).reason
    check_left_alone(cleaning("weights", weights), *arguments(), because="", wide=False)


def test_an_epsilon_beside_an_unshifted_sum_is_a_sink():
    def weights(s, keep):
        return (e := s.exp() * keep) / (e.sum(-1, keepdim=True) + 1e-6)

    assert "sink" in check_fused(cleaning("output", weights), *arguments(), wide=False).formula
    check_left_alone(cleaning("weights", weights), *arguments(), because="overflows", wide=False)


@pytest.mark.parametrize(
    "weights",
    [
        lambda s, keep: minus_logsumexp(s.masked_fill(~keep, -INF)),
        lambda s, keep: s.masked_fill(~keep, -1e9).log_softmax(-1).exp(),
    ],
)
def test_log_space(weights):
    check_fused(cleaning("weights", weights), *arguments(), wide=False)


@pytest.mark.parametrize("normalise", [lambda s: over_sum(s.exp()), minus_logsumexp])
def test_a_causal_fill_leaves_a_plain_softmax(normalise):
    def f(q, k, v):
        i, j = grid(q, k)
        return normalise(scores(q, k) + added(j <= i, -1e9)) @ v

    assert check_fused(f, *qkv(), kernel="sdpa").mask == "causal"


@pytest.mark.parametrize("normalise", [lambda s: s.softmax(-1), torch.sigmoid], ids=["softmax", "sigmoid"])
@pytest.mark.parametrize("summed", [False, True])
def test_a_product_that_makes_the_values_is_not_taken_for_the_scores(normalise, summed):
    def attention(q, k, x, projection):
        v = x @ projection
        weights = normalise(q @ k.mT)
        return (weights[..., None] * v[:, :, None]).sum(3) if summed else weights @ v

    assert check_fused(attention, *qkv(), torch.randn(16, 16) / 4).kernel != "scan"
