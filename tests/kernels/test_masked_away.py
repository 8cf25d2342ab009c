"""A score, bias or gate that the code masks away has no effect, whatever it holds, and samples stay apart."""

import pytest
import torch
import torch.nn.functional as F

from tests.doubles import device_for
from tests.helpers import INF, TRITON_DEVICE, check, check_fused, grid, needs_triton, padding, qkv, scores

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
