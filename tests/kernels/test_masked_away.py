"""A score, bias or gate that the code masks away has no effect, whatever it holds, and samples stay apart."""

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite.kernels import Target, tiled
from tests.doubles import device_for, pretend
from tests.helpers import (
    INF,
    TRITON_DEVICE,
    check,
    check_fused,
    compiled,
    grid,
    needs_triton,
    padding,
    qkv,
    scores,
)
from tests.offline.models import Wrapped

N = 70  # two tiles, the last one ragged
GENERATED = ["tiled", "cpp", pytest.param("triton", marks=needs_triton)]
WITH_A_BIAS = ["sdpa on the CPU", "sdpa", "math", "npu"]


def tensors(n=N, **shape):
    return qkv(n, **{"heads": 1, "batch": 1} | shape)


def run(fn, args, kernel, monkeypatch, fused=True, **options):
    device = TRITON_DEVICE if kernel == "triton" else "cpu"
    if kernel in WITH_A_BIAS[1:]:
        device = device_for(kernel, False, monkeypatch)
    assert fn(*args)[..., : N // 2, :].isfinite().all(), "the case is void"
    (check_fused if fused else check)(fn, *(x.to(device) for x in args), kernel=kernel.split()[0], **options)


def offset(q, k):
    i, j = grid(q, k)
    return (i - j).to(q.dtype)


def softmax(q, k):
    return scores(q, k).softmax(-1)


# Each takes the queries, the keys, and a tensor that is NaN on the diagonal.
GATES = {
    "divided": lambda q, k, x: (softmax(q, k) / offset(q, k)).masked_fill(offset(q, k) == 0, 0),
    "multiplied": lambda q, k, x: torch.where(offset(q, k) != 0, softmax(q, k) * x.detach(), 0),
    "learned": lambda q, k, x: softmax(q, k) * x.masked_fill(offset(q, k) == 0, 0),
    "between_two_masks": lambda q, k, x: (softmax(q, k).tril(3) * x.detach() / -2).tril(-1) * 3,
    "without_softmax": lambda q, k, x: (F.silu(scores(q, k)) * offset(q, k).rsqrt()).tril(-1),
    "bias_without_softmax": lambda q, k, x: (scores(q, k) + x.detach()).sigmoid().tril(-1) * -2,
    "scores_divided": lambda q, k, x: (scores(q, k) / offset(q, k)).tril(-1).softmax(-1),
}


@pytest.mark.parametrize("kernel", GENERATED)
@pytest.mark.parametrize("name", GATES)
def test_gates(name, kernel, monkeypatch):
    args = *tensors(), torch.randn(N, N).fill_diagonal_(torch.nan)
    run(lambda q, k, v, x: GATES[name](q, k, x) @ v, args, kernel, monkeypatch)


@pytest.mark.parametrize("kernel", GENERATED)
@pytest.mark.parametrize("n", [40, N])
def test_a_divisor_is_not_zero_past_the_last_token(n, kernel, monkeypatch):
    def f(q, k, v, rows, columns):
        return ((scores(q, k) / columns).softmax(-1) / (rows * columns)) @ v

    run(f, (*tensors(n), torch.rand(n, 1) + 1, torch.rand(n) + 1), kernel, monkeypatch)


def causal(s, fill=-INF):
    return s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(1), fill)


def spoilt_from(start, value, *shape):
    return torch.randn(*shape, N).index_fill(-1, torch.arange(start, N), value)


def log_distance(fill):
    return lambda q, k: causal(scores(q, k) - offset(q, k).log1p(), fill), ()


BIASES = {
    "log_distance": lambda: log_distance(-INF),
    "log_distance_and_a_finite_fill": lambda: log_distance(-1e30),
    "stored": lambda: (lambda q, k, x: causal(scores(q, k) + x.detach()), [causal(torch.randn(N, N), INF)]),
    "of_later_keys": lambda: (lambda q, k, x: causal(scores(q, k) + x.detach()), [spoilt_from(50, torch.nan)]),
    "of_padding": lambda: (
        lambda q, k, x, keep: causal(scores(q, k) + x.detach()).masked_fill(~keep, -1e9),
        [spoilt_from(50, torch.nan, N), padding([50], N)],
    ),
}


@pytest.mark.parametrize("kernel", GENERATED + WITH_A_BIAS)
@pytest.mark.parametrize("name", BIASES)
def test_biases(name, kernel, monkeypatch):
    logits, rest = BIASES[name]()
    trains = kernel not in ("sdpa", "math")  # they refuse to train with a bias that is read as data
    fused = kernel not in WITH_A_BIAS[1:] or name != "of_padding"
    run(
        lambda q, k, v, *rest: logits(q, k, *rest).softmax(-1) @ v,
        (*tensors(), *rest),
        kernel,
        monkeypatch,
        fused,
        train=trains,
    )


@pytest.mark.parametrize("kernel", GENERATED)
def test_a_learned_bias(kernel, monkeypatch):
    args = *tensors(), causal(torch.randn(N, N), torch.nan)
    run(lambda q, k, v, bias: causal(scores(q, k) + bias).softmax(-1) @ v, args, kernel, monkeypatch)


@pytest.mark.parametrize("kernel", GENERATED + WITH_A_BIAS)
@pytest.mark.parametrize(("mask", "value"), [("causal", torch.nan), ("padding", INF), ("padding", 3e38)])
def test_keys(mask, value, kernel, monkeypatch):
    def f(q, k, v, keep):
        return (causal(scores(q, k)) if mask == "causal" else scores(q, k).masked_fill(~keep, -INF)).softmax(-1) @ v

    q, k, v = tensors()
    k[:, :, 50:] = value
    for train in (True, False) if kernel == "sdpa on the CPU" else (True,):  # inference calls PyTorch directly
        run(f, (q, k, v, padding([50], N)), kernel, monkeypatch, train=train)


@pytest.mark.parametrize("kernel", GENERATED + WITH_A_BIAS)
@pytest.mark.parametrize("n", [20, N])
def test_nan_stays_in_its_sample_and_head(n, kernel, monkeypatch):
    def f(q, k, v, keep):
        return (scores(q, k).masked_fill(~keep, -1e9).softmax(-1) @ v)[1:]

    args = tensors(n, batch=3, heads=2)
    for x in args:
        x[0, 1] = torch.nan
    run(f, (*args, padding([9, 0, n], n)), kernel, monkeypatch)


def windows(dropout=0.0):
    """Each query copies out 17 keys and values, and adds a learned bias for each."""

    def f(q, k, v, bias=None):
        index = (torch.arange(N, device=q.device) - 8).clamp(0, N - 17)[:, None] + torch.arange(17, device=q.device)
        logits = torch.einsum("bhnd,bhnwd->bhnw", q, k[:, :, index]) * 0.25
        weights = F.dropout((logits if bias is None else logits + bias).softmax(-1), dropout)
        return torch.einsum("bhnw,bhnwd->bhnd", weights, v[:, :, index])

    return f


def assert_nan_stays_in_its_windows(fn, fused, args, dropout=0.0):
    """Spoils one token of the queries, keys, values or the output's gradient. All must be finite where eager's are.

    With dropout, which draws otherwise than eager's, the values are compared with a run on the unspoilt inputs.
    """

    def passes(f, *tensors):
        torch.manual_seed(0)
        leaves = [x.clone().requires_grad_() for x in tensors[1:]]
        out = f(*leaves)
        return out, *torch.autograd.grad(out, leaves, tensors[0])

    args = torch.randn_like(args[0]), *args
    clean = passes(fused, *args)
    for operand, value in [(0, torch.nan), (1, torch.nan), (2, torch.nan), (3, torch.nan), (3, INF)]:
        spoilt = [x.clone() for x in args]
        spoilt[operand][0, 0, 30, 3] = value
        for got, eager, before in zip(passes(fused, *spoilt), passes(fn, *spoilt), clean, strict=True):
            finite = eager.isfinite()
            assert torch.equal(got.isfinite(), finite)
            assert finite.float().mean() > 0.4, "the case is void"
            torch.testing.assert_close(got[finite], (before if dropout else eager)[finite], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "dropout"),
    [("tiled", 0.0), ("tiled", 0.3), ("cpp", 0.0), ("sdpa", 0.0), ("csr", 0.0), ("csr", 0.3), (None, 0.3)],
)
def test_nan_stays_in_copied_windows(kernel, dropout):
    fn, bias = windows(dropout), [torch.randn(N, 17)] if kernel not in ("sdpa", "csr") else []
    with attnrewrite.record() as report:
        assert_nan_stays_in_its_windows(fn, compiled(fn, kernel=kernel), (*tensors(), *bias), dropout)
    assert [site.kernel for site in report.sites] == [kernel or "tiled"]


@needs_triton
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_triton_keeps_nan_in_copied_windows(dropout):
    fn, args = windows(dropout), [x.to(TRITON_DEVICE) for x in (*tensors(), torch.randn(N, 17))]
    assert_nan_stays_in_its_windows(fn, compiled(fn, kernel="triton"), args, dropout)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_tiled_confines_nan_where_it_cannot_look_at_its_results(dropout, device, monkeypatch):
    monkeypatch.setattr(tiled.passes, "is_free_to_read", lambda x: False)
    fn, args = windows(dropout), [x.to(device) for x in (*tensors(), torch.randn(N, 17))]
    assert_nan_stays_in_its_windows(fn, compiled(fn, kernel="tiled"), args, dropout)


@pytest.mark.parametrize("device", ["xpu", "npu"])
def test_copied_windows_avoid_kernels_that_would_spread_nan(device, monkeypatch):
    pretend(monkeypatch, Target(device), "npu")
    fn, kernel = windows(), {"xpu": "sdpa", "npu": "npu"}[device]
    (site,) = check(fn, *tensors(), force=False)
    assert not site.rewritten and "NaN" in site.alternatives[kernel]
    assert_nan_stays_in_its_windows(fn, compiled(fn), tensors())
    assert "though it would let a NaN" in check_fused(fn, *tensors(), kernel=kernel).reason


@pytest.mark.parametrize("portable", [False, True])
def test_nan_stays_in_the_windows_of_a_stored_program(portable, monkeypatch):
    fn, args = windows(), tensors()
    with attnrewrite.record() as report:
        program = attnrewrite.rewrite(
            torch.export.export(Wrapped(fn), args), portable=portable, options={"force": True}
        )
    assert [site.rewritten for site in report.sites] == [not portable]
    pretend(monkeypatch, Target("xpu"))  # where `sdpa` would rank first
    assert_nan_stays_in_its_windows(fn, program.module(), args)
