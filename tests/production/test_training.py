"""Deterministic mode, checkpoints, and tensors past 2^31 elements."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnrewrite
from tests.helpers import INF, TRITON_DEVICE, compiled, grid, probe, qkv, results, scores, threads
from tests.kernels import test_dropout
from tests.kernels.cases import masked_by
from tests.production.programs import DEVICES, MASKED, OURS, TRITON, assert_right, inputs


@pytest.fixture
def deterministic():
    """Call it to switch the mode."""
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def grouped(q, k, v, ids):
    return MASKED["documents"](q, *(x.repeat_interleave(2, 1) for x in (k, v)), ids)


def grouped_and_causal(q, k, v, ids):
    return masked_by(lambda i, j: j <= i)(q, *(x.repeat_interleave(2, 1) for x in (k, v)))


def relative_bias(q, k, v, table):
    i, j = grid(q, k)
    return (scores(q, k) + table[:, (i - j).clamp(0, 31)]).masked_fill(j > i, -INF).softmax(-1) @ v


@DEVICES
@pytest.mark.parametrize("fn", [grouped, grouped_and_causal, relative_bias])
def test_deterministic_mode_repeats_every_bit(fn, device, deterministic):
    q, k, v, ids = inputs("documents", device)
    if fn is relative_bias:
        args = [*(x[:, :, :512] for x in (q, k, v)), torch.randn(q.size(1), 32).to(q)]
    else:
        args = [q, *(x[:, ::2].contiguous() for x in (k, v)), ids]
    rewritten = compiled(fn, compiler="aot_eager")
    deterministic(True)
    with threads(3), attnrewrite.record() as report:
        first, *others = (results(rewritten, args, True) for _ in range(5))
    deterministic(False)
    assert [site.rewritten for site in report.sites] == [True]
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    assert_right(first, fn, args)


@pytest.mark.parametrize("kernel", [TRITON])
def test_switching_deterministic_mode_on_ends_atomic_sums(kernel, deterministic):
    rewritten, kernels = compiled(relative_bias, kernel=[kernel, "tiled"]), []
    args = [x.to(TRITON_DEVICE).requires_grad_() for x in (*qkv(heads=1, batch=1), torch.randn(1, 32))]
    for mode in (False, True):
        deterministic(mode)
        with attnrewrite.record() as report:
            rewritten(*args)
        kernels += [site.kernel for site in report.sites]
    assert kernels == [kernel, "tiled"]


@DEVICES
@pytest.mark.parametrize("place", ["inside", "around", "reentrant"])
def test_a_checkpoint_repeats_the_dropout_under_inductor(place, device):
    def with_the_same_draws(q, k, v, gate):
        return (scores(q, k).softmax(-1) * gate * (out != 0) / (1 - test_dropout.RATE)) @ v

    def inside(*args):
        return checkpoint(test_dropout.attention, *args, use_reentrant=False)

    fn = compiled(inside if place == "inside" else test_dropout.attention, kernel=OURS[device], compiler="inductor")
    fn = fn if place == "inside" else partial(checkpoint, fn, use_reentrant=place == "reentrant")
    args, draws = test_dropout.arguments(device), []
    for _ in range(2):
        leaves = [x.clone().requires_grad_() for x in args]
        with attnrewrite.record() as report:
            out = fn(*leaves)
        torch.rand(5, device=device)  # as later layers would
        out.backward(probe(out))
        assert_right([out.detach(), *(x.grad for x in leaves)], with_the_same_draws, args)
        draws.append(out != 0)
    assert {site.kernel for site in report.sites} == {OURS[device]} and not torch.equal(*draws)


def with_gradients(fn, args, upstream):
    """Works on the tensors where they lie."""
    leaves = [x.detach().requires_grad_() for x in args[:3]]
    out = fn(*leaves, *args[3:])
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def assert_near(got, want, share):
    errors = [float((a.float() - b).norm() / b.norm()) for a, b in zip(got, want, strict=True)]
    assert all(error < share for error in errors), errors


@pytest.mark.parametrize("kernel", ["cpp", "tiled", "sdpa", TRITON])
def test_views_that_reach_past_31_bits(kernel):
    """Only the rows of the views are touched, so the rest takes no memory."""
    device, rows, step = TRITON_DEVICE if kernel == "triton" else "cpu", 24, 2**27
    numbers, flags = (torch.empty(rows * step, dtype=x, device=device) for x in (torch.float16, torch.bool))
    args = [numbers.as_strided((1, 1, rows, 16), (16, 16, step, 1), 16 * n).normal_() for n in range(3)]
    args.append(flags.as_strided((rows, rows), (step, 1)).copy_((torch.rand(rows, rows) < 0.5).fill_diagonal_(True)))
    fn, upstream = MASKED["dense"], torch.randn(1, 1, rows, 16, device=device).half()
    with attnrewrite.record() as report:
        got = with_gradients(compiled(fn, kernel=kernel), args, upstream)
    assert [site.kernel for site in report.sites] == [kernel]
    assert_near(got, with_gradients(fn, [*(x.float() for x in args[:3]), args[3]], upstream), 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "keys", "masked"),
    [(2**20, 128, False), (128, 2**20, False), (2**13, 2**14, True)],
    ids=["q", "kv", "mask"],
)
def test_a_head_that_lies_past_31_bits(queries, keys, masked):
    def draw(length):
        return torch.randn(1, 17, length, 128, device="cuda", dtype=torch.bfloat16)

    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    fn = MASKED["dense"] if masked else lambda q, k, v: scores(q, k).softmax(-1) @ v
    args, upstream = [draw(queries).mul_(0.5), draw(keys), draw(keys)], draw(queries)
    if masked:
        args.append(torch.empty(1, 17, queries, keys, device="cuda", dtype=torch.bool).bernoulli_())
        args[3][:, -1, :, : keys // 2] = False
    with attnrewrite.record() as report:
        got = with_gradients(compiled(fn, kernel="triton"), args, upstream)
    assert [site.kernel for site in report.sites] == ["triton"]
    for head in (slice(1), slice(-1, None)):
        own = [x[:, head].float() if x.is_floating_point() else x[:, head] for x in args]
        assert_near([x[:, head] for x in got], with_gradients(fn, own, upstream[:, head]), 2e-2)
