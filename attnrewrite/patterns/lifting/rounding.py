"""Finds the steps at which a kernel's last bit of rounding would change the result by far more than that.

A kernel multiplies by reciprocals, joins constant factors, approximates functions, and takes subnormal numbers for
zero. So `1 - 41 / 41` need not be zero there, which matters at the bound of a `clamp`, and under a `log` or a `sqrt`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any

from torch import fx

from ...spec import linear, masks
from ...spec.expr import MAX_NODES, SCORE, Expr, walk
from .pointwise import functional_name

KINKS = "abs", "relu", "clamp", "maximum", "minimum"
APPROXIMATE = "div", "exp", "log", "sqrt", "tanh", "sigmoid"
SMALLEST_NORMAL = 2.0**-126
SMALLEST_SAFE_WEIGHT = 2.0**-106  # times the `exp` of a score, a smaller one may be subnormal
LARGEST_ROUND_NUMBER = 1000
MAX_STEPS_TO_AN_EPSILON = 4
Read = Callable[[Any], Expr]


def may_miss_a_kink(node: fx.Node, read: Read) -> bool:
    """Whether an operand could lie beside a kink that eager hits, which changes the gradient."""
    if functional_name(node) not in KINKS:
        return False
    operands = list(map(read, node.all_input_nodes))
    return not _is_kink_at_zero(node, operands) and any(map(_is_inexact_factor, _factors(*operands)))


def whole_scores_may_miss_a_kink(node: fx.Node, read: Read) -> bool:
    """The same for the scores. They hit a kink only if they are exact, as with quantised queries and keys, and if
    their scale is a round number, as in `(scores / 10 - 0.9).relu()`.
    """
    if functional_name(node) not in KINKS:
        return False
    operands = list(map(read, node.all_input_nodes))
    bounds = [x for x in (*operands, *map(read, _numbers(node))) if not x.uses(SCORE)]
    if _is_kink_at_zero(node, operands) or (bounds and all(map(masks.is_fill, bounds))):
        return False
    scales = (x.args[1] for x in walk(*operands) if x.op == "mul" and x.args[0] is SCORE)
    return any(_is_inexact_factor(x) and _is_round(1 / x.value) for x in scales)


def may_miss_a_pole(formula: Expr) -> bool:
    """Whether terms could cancel in only one of eager and a kernel, ahead of a step that is steep at zero."""
    sums = (x for x in walk(*_steep_operands(formula)) if x.op == "add" and x.kind == "float")
    return any(not _is_nonnegative(x) and any(map(_is_inexact, walk(x))) for x in sums)


def needs_subnormals(formula: Expr) -> bool:
    """As `log(mask + 1e-45)` does."""
    constants = (x.value for x in walk(*_steep_operands(formula)) if x.is_const and x.kind == "float")
    return any(0 < abs(x) < SMALLEST_NORMAL for x in constants)


def gradient_needs_subnormals(node: fx.Node) -> bool:
    """Where `p` is zero in the bias `log(p + 1e-38)`, its gradient is a subnormal weight divided by that epsilon."""
    if functional_name(node) != "log":
        return False
    steps = {node}
    for _ in range(MAX_STEPS_TO_AN_EPSILON):
        steps |= {x for step in steps for x in step.all_input_nodes}
    return any(0 < abs(x) < SMALLEST_SAFE_WEIGHT for step in steps for x in _numbers(step))


def _numbers(node: fx.Node) -> list[float]:
    return [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float)]


def _steep_operands(formula: Expr) -> list[Expr]:
    """Of its last step, apart from a rounding or a constant factor."""
    while formula.op == "round" or (formula.op == "mul" and formula.args[1].is_const):
        formula = formula.args[0]
    return [formula.args[-1]] if formula.op in ("log", "sqrt", "div") else []


def _is_kink_at_zero(node: fx.Node, operands: list[Expr]) -> bool:
    """A product is zero however it is rounded."""
    return functional_name(node) in ("abs", "relu") and "add" not in operands[0].operators


def _factors(*formulas: Expr) -> list[Expr]:
    return [x.args[1] for x in walk(*formulas) if x.kind == "float" and x.op in ("mul", "div")]


def _is_inexact_factor(x: Expr) -> bool:
    return x.is_const and math.isfinite(x.value) and abs(math.frexp(x.value)[0]) not in (0, 0.5)


def _is_inexact(x: Expr) -> bool:
    return x.op in APPROXIMATE or (x.op == "mul" and x.kind == "float" and _is_inexact_factor(x.args[1]))


def _is_round(number: float) -> bool:
    """Such as 7 or 0.07, and unlike the root of 128."""
    nearest = Fraction(number).limit_denominator(LARGEST_ROUND_NUMBER)
    return math.isclose(nearest, number, rel_tol=1e-12)


@lru_cache(maxsize=MAX_NODES)
def _is_nonnegative(x: Expr) -> bool:
    if x.is_const:
        return bool(x.value >= 0)
    if x.op == "to_float":
        return x.args[0].op == "abs" or linear.nonnegative(x.args[0])
    if x.op in ("abs", "exp", "sqrt", "sigmoid") or (x.op == "mul" and x.args[0] is x.args[1]):
        return True
    if x.op in ("maximum", "clamp_min"):
        return any(map(_is_nonnegative, x.args))
    values = x.args[1:] if x.op == "where" else x.args
    return x.op in ("add", "mul", "div", "minimum", "round", "where") and all(map(_is_nonnegative, values))
