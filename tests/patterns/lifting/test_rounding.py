"""Steps at which the last bit of rounding, or a subnormal number, decides the result. Eager itself is the reference."""

import pytest
import torch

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
    results,
    scores,
)

KERNELS = ["cpp", "tiled", pytest.param("triton", marks=needs_triton)]
REAL = padding([24, 5], 24)


def distance(q, k):
    i, j = grid(q, k)
    return (i - j).abs()


def with_bias(bias):
    return lambda q, k, v, *more: (scores(q, k) + bias(q, k, *more)).softmax(-1) @ v


def check_like_eager(fn, args, kernel):
    args = [x.to(TRITON_DEVICE if kernel == "triton" else "cpu") for x in args]
    assert all(x.isfinite().all() for x in results(fn, args, train=True))
    check_fused(fn, *args, kernel=kernel, wide=False)


@pytest.mark.parametrize("kernel", ["cpp", "tiled"])
@pytest.mark.parametrize("steep", [torch.log, torch.sqrt, lambda x: x.pow(0.5), lambda x: -1 / x, lambda x: -x.rsqrt()])
def test_a_difference_that_is_exactly_zero_in_eager(kernel, steep):
    """On the CPU, eager's `21 / 7` is 3, and `21 * (1 / 7)` is more."""
    check_like_eager(with_bias(lambda q, k: steep(3 - distance(q, k).clamp(max=21) / 7)), qkv(), kernel)


def test_a_sum_that_cannot_cancel_stays_a_formula():
    fn, graphs = with_bias(lambda q, k: -torch.log(1 + distance(q, k) / 7)), []
    check_fused(fn, *qkv(), kernel="cpp", compiler=lambda graph, _: graphs.append(graph) or graph)
    assert "log" not in {getattr(x.target, "__name__", "").split(".")[0] for x in graphs[0].graph.nodes}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_subnormal_epsilon_under_a_log(kernel):
    fn = with_bias(lambda q, k, keep: (keep.detach() + 1e-45).log())
    check_like_eager(fn, [*qkv(), (REAL & REAL.mT).float()], kernel)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_subnormal_epsilon_in_a_gate(kernel):
    def fn(q, k, v, p):
        return (scores(q, k).softmax(-1) * (p.detach() / (p.detach() + 1e-38))) @ v

    check_like_eager(fn, [*qkv(), torch.randn(24, 24).relu()], kernel)


@pytest.mark.parametrize("shape", [(24, 24), (24,)])
@pytest.mark.parametrize("epsilon", [1e-38, torch.finfo(torch.float32).tiny, 1e-35])
def test_a_learned_tensor_under_a_log_with_a_tiny_epsilon(shape, epsilon):
    fn = with_bias(lambda q, k, p: (p + epsilon).log())
    check_left_alone(fn, *qkv(), torch.randn(shape).relu(), because="needs subnormal numbers", wide=False)


def test_a_learned_tensor_under_a_log_with_a_usual_epsilon():
    check_like_eager(with_bias(lambda q, k, p: (p + 1e-12).log()), [*qkv(), torch.randn(24, 24).relu()], "cpp")


def test_a_subnormal_epsilon_on_the_scores():
    def fn(q, k, v):
        return (scores(q, k).relu() + 1e-45).log().softmax(-1) @ v

    check_left_alone(fn, *qkv(), because="subnormal", train=False, wide=False)


KINKS = {
    "relu": lambda s: (s / 10 - 0.9).relu(),
    "clamp": lambda s: (s / 7).clamp(-3 / 7, 3 / 7).softmax(-1),
    "keywords": lambda s: (s / 7).clamp(max=3 / 7).softmax(-1),
    "abs": lambda s: (s / 7 - 3 / 7).abs().softmax(-1),
}


@pytest.mark.parametrize("name", KINKS)
def test_whole_scores_at_a_kink(name):
    def fn(q, k, v):
        return KINKS[name](q @ k.mT) @ v

    q, k, v = qkv(dim=64)
    args = q.round().clamp(-1, 1), k.round().clamp(-1, 1), v
    reasons = [site.reason for site in check(fn, *args, wide=False)]
    assert ["has a kink" in x for x in reasons] == [True] * (name != "relu")  # which might be an MLP, so is not listed
    check_fused(fn, *args, train=False)


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: (s / 128**0.5).clamp(-1, 1).softmax(-1),
        lambda s: (s / 8).clamp(-1, 1).softmax(-1),
        lambda s: (s / 10).clamp(min=torch.finfo(torch.float32).min).softmax(-1),
        lambda s: (s / 10).relu(),
    ],
)
def test_kinks_that_rounding_cannot_move(weights):
    q, k, v = qkv(dim=64)
    check_fused(lambda q, k, v: weights(q @ k.mT) @ v, q.round(), k.round(), v, wide=False)


def test_a_bias_with_a_maximum_over_all_of_it():
    check_fused(with_bias(lambda q, k: distance(q, k) / distance(q, k).max()), *qkv())


def test_booleans_that_are_added_with_a_factor():
    def fn(q, k, v, flags):
        return scores(q, k).masked_fill(torch.add(flags[:, None], flags, alpha=False), -1e4).softmax(-1) @ v

    check_fused(fn, *qkv(), torch.arange(24) % 3 == 0, wide=False)


def test_a_bias_that_the_product_ignores_gets_a_gradient_of_zeros():
    def fn(q, k, v, bias):
        return torch.baddbmm(bias, q, k.mT, beta=0).softmax(-1) @ v

    args = [x.requires_grad_() for x in (*torch.randn(3, 2, 24, 16), torch.randn(2, 24, 24))]
    assert not torch.autograd.grad(compiled(fn)(*args).sum(), args)[3].any()
