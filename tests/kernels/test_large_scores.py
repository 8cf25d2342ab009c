"""Scores far beyond the range in which a float32 logsumexp is precise, and beyond the reach of ordinary fills."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attnrewrite import functional
from attnrewrite.kernels.adapters import large_scores
from attnrewrite.kernels.sdpa import training
from attnrewrite.kernels.triton.portable import schemes
from attnrewrite.runtime.provider import Target
from tests.helpers import (
    FLOORS,
    INF,
    TRITON_DEVICE,
    check,
    check_fused,
    compiled,
    grid,
    needs_triton,
    padding,
    probe,
    qkv,
    results,
)
from tests.jagged import programs


def attend(q, k, v, change=lambda s, i, j: s):
    return change(q @ k.mT * 24**-0.5, *grid(q, k)).softmax(-1) @ v


PROGRAMS = {
    "dense": attend,
    "causal": lambda *x: attend(*x, lambda s, i, j: s.masked_fill(j > i, -INF)),
    "window": lambda *x: attend(*x, lambda s, i, j: s.masked_fill((j - i).abs() > 9, -1e9)),
    "added": lambda *x: attend(*x, lambda s, i, j: s + (j > i) * -1e9),
    "checkpointed": lambda *x: checkpoint(attend, *x, use_reentrant=False),
}


def inputs(size):
    q, k, v = qkv(70, dim=24, heads=2)
    return q * size, k * size, v


@pytest.mark.parametrize("kernel", ["sdpa", "cpp", "tiled"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_the_cpu(name, kernel):
    fused = compiled(PROGRAMS[name], kernel=kernel)
    check_fused(PROGRAMS[name], *inputs(1), rewritten=fused)
    for size in (7, 10, 15, 100, 3e3, 1e6, 1e12):
        check(PROGRAMS[name], *inputs(size), rewritten=fused)


@pytest.mark.parametrize("name", ["dense", "causal"])
def test_a_direct_call(name):
    def direct(*args):
        return functional.attention(*(x.transpose(1, 2) for x in args), causal=name == "causal").transpose(1, 2)

    check(PROGRAMS[name], *inputs(3e3), rewritten=direct)


def test_scores_that_overcome_a_fill_added_to_the_bias_of_a_library():
    def f(q, k, v, keep):
        return attend(q, k, v, lambda s, i, j: s + ~keep * -1e9)

    check_fused(f, *inputs(1e6), padding([70, 30], 70), kernel="math", train=False)


def scaled(q, k):
    return q @ k.mT * q.size(-1) ** -0.5


def masked(hidden, fill):
    return lambda q, k, v: scaled(q, k).masked_fill(hidden(*grid(q, k)), fill).softmax(-1) @ v


def with_sink(q, k, v):
    sink = q.detach()[:, :, :1, :1].expand(-1, -1, q.size(2), 1)
    return torch.cat([scaled(q, k), sink], -1).softmax(-1)[..., :-1] @ v


SITES = {  # the program, the numbers of queries and keys, and the head size
    "dense": (lambda q, k, v: scaled(q, k).softmax(-1) @ v, 128, 128, 64),
    "wide": (lambda q, k, v: scaled(q, k).softmax(-1) @ v, 70, 130, 128),
    "causal": (masked(lambda i, j: j > i, -INF), 192, 192, 24),
    "fill": (masked(lambda i, j: j > i + 64, -(2.0**14)), 192, 192, 24),
    "mapped_fill": (masked(lambda i, j: j // 96 > i // 96, -(2.0**14)), 192, 192, 24),
    "sink": (with_sink, 128, 128, 24),
    "split": (lambda q, k, v: scaled(q, k).softmax(-1) @ v, 5, 600, 24),
    "split_fill": (masked(lambda i, j: j > i + 400, -(2.0**14)), 5, 600, 24),
    "pooled": (masked(lambda i, j: j > i + 9, -INF), 48, 48, 24),
    "pooled_fill": (masked(lambda i, j: j > i + 9, -(2.0**14)), 48, 48, 24),
}
DTYPES = [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def enlarged(x, size):
    """With few bits, so that float32 holds the sums of products exactly, whatever their order."""
    return (x * 16).round() * (size / 16)


def tied(queries, keys, dim, size, dtype, heads=1):
    """Each key comes three times, far apart, and differs only in a last feature that the queries lack.

    So a row's weights are thirds, whose logarithm a huge maximum swallows, and the gradients are not all but zero.
    """
    q, k, v = qkv(queries, keys, dim=dim, heads=heads, batch=1)
    q, k = enlarged(q, size), enlarged(k[:, :, torch.arange(keys) % -(-keys // 3)], size)
    q[..., -1], k[..., -1] = 0, torch.randn(k.shape[:3])
    return [x.to(TRITON_DEVICE, dtype) for x in (q, k, v)]


def assert_right_to_rounding(got, exact):
    """Of the queries' gradient only the last feature counts: in the others, huge terms cancel."""
    for name, ours, true in zip(["out", "dq", "dk", "dv"], got, exact, strict=True):
        assert ours.isfinite().all(), name
        part = slice(-1 if name == "dq" else 0, None)
        error, size = (ours.double() - true)[..., part].norm(), true[..., part].norm()
        assert error <= 2 * FLOORS[ours.dtype] * size, f"{name} is off by {error / size:.2%}"


def check_triton(fn, args):
    assert_right_to_rounding(results(compiled(fn, kernel="triton"), args, True), results(fn, args, True, torch.float64))


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SITES)
def test_triton_shares_the_weight_among_equal_scores(name, dtype, monkeypatch):
    monkeypatch.setattr(schemes, "MIN_CHUNK", 1)
    fn, *shape = SITES[name]
    for size in (256, 4096):
        check_triton(fn, tied(*shape, size, dtype))


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fill", [None, -(2.0**14)], ids=["padding_counts", "fill"])
def test_triton_on_jagged_sequences(fill, dtype):
    def weigh(scores, _):
        i, j = grid(scores, scores)
        return (scores if fill is None else scores.masked_fill(j > i + 64, fill)).softmax(-1)

    tokens = [x[0].transpose(0, 1) for x in tied(170, 170, 24, 2048, dtype)]
    check_triton(programs.around(weigh, 160), [*tokens, programs.offsets_of([150, 20]).to(TRITON_DEVICE)])


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [64, 128])
def test_triton_gives_each_token_that_attends_to_itself_the_whole_weight(dim, dtype):
    fn = SITES["dense"][0]
    for size in (128, 2048):
        x, _, v = qkv(128, dim=dim, heads=1, batch=1)
        args = [t.to(TRITON_DEVICE, dtype) for t in (enlarged(x, size), enlarged(x, size), v)]
        out, *_, dv = results(compiled(fn, kernel="triton"), args, True)
        for ours, true in ((out, args[2]), (dv, probe(out))):
            assert (ours - true).double().norm() <= FLOORS[dtype] * true.double().norm()


class OneLogsumexp(training.Vendor):
    """PyTorch's CPU kernel rounds its logsumexp as those for the GPU do."""

    key = "vendor"

    def forward(self, q, k, v, bias, dropout, causal, scale):
        op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = op(q, k, v, dropout, causal, attn_mask=bias, scale=scale)
        return out, lse.contiguous()

    def backward(self, tensors, bias, causal, scale):
        op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return op(*tensors, 0.0, causal, attn_mask=bias, scale=scale)


@needs_triton
@pytest.mark.parametrize("on_the_device", [False, True][: 1 + (TRITON_DEVICE == "cpu")])
@pytest.mark.parametrize(("causal", "biased"), [(False, False), (True, False), (False, True)])
def test_a_vendors_gradients_are_redone_only_at_huge_scores(causal, biased, on_the_device, monkeypatch):
    def plain(q, k, v):
        i, j = grid(q, k)
        return (scaled(q, k) + (bias if biased else 0)).masked_fill((j > i) & causal, -INF).softmax(-1) @ v

    def unchecked(q, k, v):
        return vendor.forward(q, k, v, bias if biased else None, 0.0, causal, 24**-0.5)[0]

    def checked(q, k, v):
        return trainings.attend(q, k, v, bias if biased else None, causal, 24**-0.5, Target("cpu"))

    monkeypatch.setattr(training, "can_redo_on_the_device", lambda *_: on_the_device)
    trainings, bias = training.Trainings(vendor := OneLogsumexp()), torch.zeros(1, 1, 1, 96).half()
    bias[..., 90:] = -INF
    small, huge = ([x.cpu() for x in tied(96, 96, 24, size, torch.float16)] for size in (1, 2048))
    assert all(map(torch.equal, results(checked, small, True), results(unchecked, small, True)))
    assert_right_to_rounding(results(checked, huge, True), exact := results(plain, huge, True, torch.float64))
    with pytest.raises(AssertionError, match="is off by"):
        assert_right_to_rounding(results(unchecked, huge, True), exact)


def test_a_vendor_keeps_its_place_if_only_the_redo_on_the_device_fails(monkeypatch):
    monkeypatch.setattr(training, "can_redo_on_the_device", lambda *_: True)
    monkeypatch.setattr(large_scores, "redo_gradients", mock.Mock(side_effect=RuntimeError("no ptxas")))
    trainings, fn = training.Trainings(vendor := OneLogsumexp()), SITES["dense"][0]
    small, huge = ([x.cpu() for x in tied(96, 96, 24, size, torch.float16)] for size in (1, 2048))

    def with_fallbacks(*keys):
        return lambda *qkv: trainings.attend(*qkv, None, False, 24**-0.5, Target("cpu", fallbacks=keys))

    with pytest.raises(RuntimeError, match="no ptxas"):
        results(with_fallbacks(), small, True)
    with pytest.warns(UserWarning, match="no ptxas"):
        assert_right_to_rounding(results(with_fallbacks("tiled"), huge, True), results(fn, huge, True, torch.float64))
    vendors_own = results(lambda *qkv: vendor.forward(*qkv, None, 0.0, False, 24**-0.5)[0], small, True)
    assert all(map(torch.equal, results(with_fallbacks("tiled"), small, True), vendors_own))
