"""Elementwise ATen operators as scalar expressions. A new spelling is one line in a table."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from ...capture import calls
from ...spec import algebra as al
from ...spec import clamps, linear, masks
from ...spec.expr import MAX_NODES, MINUS_INF, Expr, Kind, const, walk

Rule = Callable[..., Expr | None]


def kind_of(dtype: torch.dtype) -> Kind:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


def _add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return al.or_(a, b) if a.kind == "bool" else al.add(a, al.mul(b, alpha))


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
    def rule(a: Expr, b: Expr | None) -> Expr | None:
        if b is None or a.kind == "bool":
            return None
        return al.apply(op, b, a) if a.is_const else al.apply(op, a, b)

    return rule


def _clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    if x.kind == "int":
        return al.clamp(x, low, high)
    x = al.apply("clamp_min", x, low) if low else x
    return al.neg(al.apply("clamp_min", al.neg(x), al.neg(high))) if high else x


def _clamp_by_tensors(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    """Its gradient at a bound is not always that of a clamp by numbers."""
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
CONSTANTS = dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0)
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
SYNONYMS |= {"_to_copy": "to", "type_as": "to", "full_like": "full", "new_full": "full"}
BITWISE = {
    f"{spelling}{op}": f"logical_{op}" for spelling in ("", "i", "bitwise_") for op in ("and", "or", "xor", "not")
}


def is_cast(node: fx.Node) -> bool:
    return functional_name(node) == "to"


def functional_name(node: fx.Node) -> str:
    """In-place operators go by the name of the operator that gives the same values."""
    name = calls.name_of(node).strip("_") if calls.name_of(node).endswith("_") else calls.name_of(node)
    return SYNONYMS.get(name, name)


def formula(node: fx.Node, read: Callable[[Any], Expr], exact: bool) -> Expr | None:
    """One element of the node, given `read(argument)`. With `exact`, half precision is rounded as eager rounds it.

    None if the operator is unknown, or if a float32 kernel could not reproduce its result.
    """
    name, named, dtype = functional_name(node), calls.arguments(node), calls.example(node).dtype
    if "out" in named:
        return None
    if name in CONSTANTS:
        return al.to_kind(const(CONSTANTS[name]), kind_of(dtype))
    if name in al.COMPARISONS:
        return _compare(name, named["input"], named["other"], read) if dtype == torch.bool else None
    if dtype == torch.bool:
        name = BITWISE.get(name, name)
    if name == "clamp" and any(isinstance(calls.example(named.get(x)), torch.Tensor) for x in ("min", "max")):
        name = "clamp_by_tensors"
    entry = ARITHMETIC.get(name) or SELECTIONS.get(name) or LOGIC.get(name)
    if entry is None or (name in ARITHMETIC and dtype in (torch.uint8, torch.int8, torch.int16)):
        return None
    operands: list[Any] = []
    for argument in entry[0].split():
        value = named.get(argument.lstrip("?"))
        if value is None or isinstance(value, str):
            operands.append(value)
            continue
        source = getattr(calls.example(value), "dtype", None)
        if argument.startswith("?"):
            converted = convert(read(value), source, torch.bool)
        elif dtype.is_floating_point and (name in ARITHMETIC or not (exact or read(value).is_const)):
            converted = al.to_kind(read(value), "float")
        else:
            converted = convert(read(value), source, dtype)
        if converted is None:
            return None
        operands.append(converted)
    result = entry[1](*operands)
    if result and exact and name in ARITHMETIC:
        return convert(result, None, dtype) if dtype.is_floating_point or dtype == torch.int32 else result
    return result and al.to_kind(result, kind_of(dtype))


def may_miss_a_kink(node: fx.Node, read: Callable[[Any], Expr]) -> bool:
    """Whether a kernel's rounding could put an operand beside a kink that eager hits, which changes the gradient.

    `(1 - 41 / 41).clamp(min=0)` is at its bound, but `1 - 41 * (1 / 41)` is not zero in float32.
    """
    name = functional_name(node)
    if name not in ("abs", "relu", "clamp", "maximum", "minimum"):
        return False
    operands = list(map(read, node.all_input_nodes))
    if name in ("abs", "relu") and "add" not in operands[0].operators:  # a product is zero however it is rounded
        return False
    factors = (x.args[1] for x in walk(*operands) if x.kind == "float" and x.op in ("mul", "div"))
    return any(x.is_const and abs(math.frexp(x.value)[0]) not in (0, 0.5) for x in factors)


def _compare(name: str, left: Any, right: Any, read: Callable[[Any], Expr]) -> Expr | None:
    values = [calls.example(x) for x in (left, right)]
    common = torch.result_type(*map(_plain, values))
    a, b = (convert(read(x), getattr(calls.example(x), "dtype", None), common) for x in (left, right))
    return al.COMPARISONS[name](a, b) if a and b and _is_reproducible(a) and _is_reproducible(b) else None


def _plain(number: Any) -> Any:
    return 0 if isinstance(number, torch.SymInt) else 0.0 if isinstance(number, torch.SymFloat) else number


@lru_cache(maxsize=MAX_NODES)
def _is_reproducible(x: Expr) -> bool:
    """Whether a kernel gets eager's very bits, which a comparison or a cast to an integer needs."""
    if x.op == "round":
        return _is_reproducible(x.args[0])
    if x.op == "where":
        return all(map(_is_reproducible, x.args[1:]))
    return x.kind != "float" or x.op in ("const", "load", "to_float")


def convert(x: Expr, source: torch.dtype | None, target: torch.dtype) -> Expr | None:
    """What storing `x` in `target` leaves of it."""
    if source == target:
        return x
    values = al.choices(x)
    if target.is_floating_point:
        widening = source is not None and source.is_floating_point and source.itemsize < target.itemsize
        if widening or (target == torch.float64 and values):
            return al.to_kind(x, "float")
        name = str(target).removeprefix("torch.")
        return al.round_to(al.to_kind(x, "float"), name) if name in ("float32", "float16", "bfloat16") else None
    if target == torch.bool:
        return al.to_kind(x, "bool") if _is_reproducible(x) else None
    fits = values and all(linear.INT64[0] <= value <= linear.INT64[1] for value in values)
    if not fits and (values or x.kind == "float"):
        return None
    x, limits = al.to_kind(x, "int"), torch.iinfo(target)
    low, high = linear.magnitudes(x)
    return x if target == torch.int64 or limits.min <= low <= high <= limits.max else None
