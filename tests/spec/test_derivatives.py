"""The gradient of each scalar operator is that of the installed torch, also at ties, zeros and bounds."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from attnrewrite.spec import algebra as al
from attnrewrite.spec import derivative
from tests.functional.test_attention import OURS
from tests.helpers import check, check_fused, grid, qkv, scores

# Of `x`, `a` and `b`, which are in every order, with every kind of tie.
KINKED = {
    "clamp": lambda x, a, b: x.clamp(-1, 1) + 2 * x.clip(min=0) + 4 * torch.clamp(a, max=0) + b.clamp(1, 1),
    "clamp_min": lambda x, a, b: x.clamp_min(0) + 2 * x.clamp_max(1) + (a * 1).clamp_(0, 1) + b.clamp(1, 0),
    "clamp between tensors": lambda x, a, b: x.clamp(a, b),
    "clamp by a tensor": lambda x, a, b: x.clamp(min=a) + 2 * x.clamp_max(b) + 4 * a.clamp_min(x),
    "clamp by a constant tensor": lambda x, a, b: x.clamp(min=x.new_zeros(())) + a.clamp(max=torch.ones_like(a)) + b,
    "clamp at a fill": lambda x, a, b: ((x - 2**14).clamp(min=-(2**14)) + 2**14) + a + b,
    "clamp at a fill in a tensor": lambda x, a, b: ((x - 2**14).clamp(min=x.new_full((), -(2**14))) + 2**14) + a + b,
    "maximum": lambda x, a, b: x.maximum(a) + 2 * torch.max(x, x) + 4 * torch.maximum(x.new_zeros(()), b),
    "minimum": lambda x, a, b: x.minimum(a) + 2 * torch.min(b, x),
    "relu": lambda x, a, b: x.relu() + F.relu(a - b, inplace=True).square(),
    "abs": lambda x, a, b: x.abs() + 2 * abs(a - b),
}
SMOOTH = {
    "arithmetic": lambda x, a, b: (1 - x) * a - torch.add(-x, b, alpha=2) / (a + 2) + (b + 2).reciprocal(),
    "powers": lambda x, a, b: x**1 + x**2 + a.square() + (b + 2) ** 0.5 + (x + 2).sqrt() + (a + 2).rsqrt(),
    "functions": lambda x, a, b: x.exp() + a.exp2() + (b + 2).log() + x.tanh() + a.sigmoid() + F.silu(b),
    "selections": lambda x, a, b: torch.where(a > 0, x, b) + x.masked_fill(b == 0, 1),
}
UNKNOWN = {
    "hardtanh": lambda x, a, b: F.hardtanh(x) + F.relu6(a) + b,
    "leaky_relu": lambda x, a, b: F.leaky_relu(x, 0.25) + torch.fmax(a, b),
    "other powers": lambda x, a, b: x**0 + a**3 + 2**b,
}


def operands(device="cpu"):
    """The scores are exact: query `i` gives every key the score `x[i]`."""
    x, a, b = torch.tensor(list(product([-1.0, 0, 1], repeat=3)), device=device).T
    q, k = F.pad(x[:, None], (0, 15)), F.pad(torch.ones(8, 1, device=device), (0, 15))
    v = torch.randn(8, 16, device=device)
    return q[None, None], k[None, None], v[None, None], a[:, None].repeat(1, 8), b[:, None].repeat(1, 8)


def on_scores(operator):
    return lambda q, k, v, a, b: (operator(q @ k.mT, a, b) / 4).sigmoid() @ v


def test_every_operator_has_a_rule():
    assert set(al.FOLDS) - set(derivative.RULES) == {"floordiv", "mod", *al.RESULT_KINDS}


@pytest.mark.parametrize("name", KINKED | SMOOTH)
def test_on_the_scores(name):
    check_fused(on_scores((KINKED | SMOOTH)[name]), *operands(), kernel="tiled")


@OURS
def test_in_each_kernel(kernel, device):
    check_fused(on_scores(lambda *x: sum(f(*x) for f in KINKED.values()) / 8), *operands(device), kernel=kernel)


@pytest.mark.parametrize("name", KINKED | UNKNOWN)
def test_in_a_gate(name):
    def layer(q, k, v, x, a, b):
        return (scores(q, k).softmax(-1) * (KINKED | UNKNOWN)[name](x, a, b)) @ v

    q, _, _, a, b = operands()
    check_fused(layer, *qkv(27, 8), q[0, 0, :, :1].repeat(1, 8), a, b, kernel="tiled")


@pytest.mark.parametrize("name", UNKNOWN)
def test_other_operators_on_the_scores(name):
    check(on_scores(UNKNOWN[name]), *operands())


@pytest.mark.parametrize("ramp", [8, 41])
def test_an_adaptive_span_that_starts_at_its_bounds(ramp):
    def layer(q, k, v, span):
        i, j = grid(q, k)
        return (scores(q, k).softmax(-1) * ((span - (i - j)) / ramp + 1).clamp(0, 1)) @ v

    check_fused(layer, *qkv(48), torch.zeros(4, 1, 1), kernel="cpp")
