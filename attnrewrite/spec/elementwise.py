"""PyTorch's elementwise operators as formulas, for graphs and for `mask_mod`s. A new spelling is one line in a table.

A rule computes in int64 or float32, and gives None where a kernel could not reproduce PyTorch's result. What a
narrower dtype rounds or wraps around is left to the caller, which knows the dtypes.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from . import algebra as al
from . import clamps, linear, masks
from .expr import MINUS_INF, Expr, Kind, const

Rule = Callable[..., Expr | None]


def kind_of(dtype: torch.dtype) -> Kind:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


def fits_in(x: Expr, dtype: torch.dtype) -> bool:
    """Whether an integer dtype holds every value that an integer formula can take."""
    limits, (low, high) = torch.iinfo(dtype), linear.magnitudes(x)
    return dtype == torch.int64 or limits.min <= low <= high <= limits.max


def _add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return al.or_(a, al.and_(b, alpha)) if a.kind == "bool" else al.add(a, al.mul(b, alpha))


def _mul(a: Expr, b: Expr) -> Expr:
    return al.and_(a, b) if a.kind == "bool" else al.mul(a, b)


def _divides_safely(a: Expr, b: Expr) -> bool:
    return a.kind == "int" and not b.variables and linear.nonnegative(b) and b is not const(0)


def _floordiv(a: Expr, b: Expr) -> Expr | None:
    return al.floordiv(a, b) if _divides_safely(a, b) else None


def _div(a: Expr, b: Expr, rounding: str | None) -> Expr | None:
    if rounding is None:
        return al.div(a, b)
    return _floordiv(a, b) if a.kind == "int" and (rounding == "floor" or linear.nonnegative(a)) else None


def _extreme(op: str) -> Rule:
    def rule(a: Expr, b: Expr) -> Expr | None:
        if a.kind == "bool":
            return None
        return al.apply(op, b, a) if a.is_const else al.apply(op, a, b)

    return rule


def _clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    if x.kind == "int":
        return al.clamp(x, low, high)
    x = al.apply("clamp_min", x, low) if low else x
    return al.neg(al.apply("clamp_min", al.neg(x), al.neg(high))) if high else x


def _clamp_by_tensors(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    """At a bound, PyTorch may give another gradient if the bounds are tensors than if they are numbers."""
    if x.kind == "int":
        return al.clamp(x, low, high)
    if low and not high and masks.is_fill(low):  # in a form that shows the fill
        tie = clamps.shares(0, 0, tensors=2)[0]
        if op := {0.5: "maximum", clamps.shares(0, 0, tensors=1)[0]: "clamp_min"}.get(tie):
            return al.apply(op, x, low)
    return al.apply("clamp", x, low or MINUS_INF, high or const(math.inf))


def _pow(x: Expr, exponent: Expr) -> Expr | None:
    powers = {1: lambda: x, 2: lambda: al.mul(x, x), 0.5: lambda: al.apply("sqrt", x)}
    return powers[exponent.value]() if exponent.is_const and exponent.value in powers else None


def _relu(x: Expr) -> Expr:
    zero = al.to_kind(const(0), x.kind)
    return al.where(al.le(x, zero), zero, x)


def _same(x: Expr) -> Expr:
    return x


def _unary(op: str) -> tuple[str, Rule]:
    return "input", lambda x: al.apply(op, x)


# name -> (arguments, rule). Operands arrive in the kind of the result; `?name` marks a condition.
ARITHMETIC: dict[str, tuple[str, Rule]] = {
    "add": ("input other alpha", _add),
    "sub": ("input other alpha", lambda a, b, alpha: al.sub(a, al.mul(b, alpha))),
    "rsub": ("input other alpha", lambda a, b, alpha: al.sub(b, al.mul(a, alpha))),
    "mul": ("input other", _mul),
    "div": ("input other rounding_mode", _div),
    "floor_divide": ("input other", _floordiv),
    "remainder": ("input other", lambda a, b: al.mod(a, b) if _divides_safely(a, b) else None),
    "neg": ("input", al.neg),
    "pow": ("input exponent", _pow),
    "square": ("input", lambda x: al.mul(x, x)),
    "reciprocal": ("input", lambda x: al.div(al.ONE, x)),
    "rsqrt": ("input", lambda x: al.div(al.ONE, al.apply("sqrt", x))),
    "exp2": ("input", lambda x: al.apply("exp", al.mul(x, const(math.log(2))))),
    "silu": ("input", lambda x: al.mul(x, al.apply("sigmoid", x))),
    **{op: _unary(op) for op in ("abs", "exp", "log", "sqrt", "tanh", "sigmoid")},
}
# These pick one of their operands, so the result needs no rounding of its own.
SELECTIONS: dict[str, tuple[str, Rule]] = {
    "where": ("?condition input other", al.where),
    "masked_fill": ("?mask value input", al.where),
    "maximum": ("input other", _extreme("maximum")),
    "minimum": ("input other", _extreme("minimum")),
    "clamp": ("input min max", _clamp),
    "clamp_by_tensors": ("input min max", _clamp_by_tensors),
    "relu": ("input", _relu),
    "to": ("input", _same),
    "copy": ("src", _same),
    "fill": ("value", _same),
    "full": ("fill_value", _same),
    "scalar_tensor": ("s", _same),
}
CONSTANTS = dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0)
CONSTANTS |= dict.fromkeys(("ones", "ones_like", "new_ones"), 1)
LOGIC: dict[str, tuple[str, Rule]] = {
    "logical_and": ("?input ?other", al.and_),
    "logical_or": ("?input ?other", al.or_),
    "logical_xor": ("?input ?other", al.ne),
    "logical_not": ("?input", al.not_),
}
SYNONYMS = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub", "clip": "clamp"}
SYNONYMS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"}
SYNONYMS |= {"max": "maximum", "min": "minimum", "clamp_min": "clamp", "clamp_max": "clamp"}
SYNONYMS |= {"_to_copy": "to", "type_as": "to", "full_like": "full", "new_full": "full", "zero": "zeros"}
# On booleans only. `and` and `iand` stand for `__and__` and `__iand__`.
BITWISE = {
    f"{spelling}{op}": f"logical_{op}" for spelling in ("", "i", "bitwise_") for op in ("and", "or", "xor", "not")
}
OPERATORS = ARITHMETIC | SELECTIONS | LOGIC
