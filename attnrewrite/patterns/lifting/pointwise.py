"""Applies the rules of `spec/elementwise.py` to ATen nodes, with the casts and the rounding that their dtypes imply."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from ...capture import calls
from ...spec import algebra as al
from ...spec import linear, masks
from ...spec.elementwise import ARITHMETIC, BITWISE, CONSTANTS, OPERATORS, SYNONYMS, fits_in, kind_of
from ...spec.expr import MAX_NODES, Expr, const
from ...spec.wholes import as_integer


def is_idle_dropout(node: fx.Node) -> bool:
    named = calls.arguments(node)
    return calls.name_of(node) == "dropout" and (not named["train"] or named["p"] == 0)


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
    into_another = "out" in named and named["out"] is not named.get("input")
    if into_another or (name in ("maximum", "minimum") and "other" not in named):  # the latter are reductions
        return None
    if name in CONSTANTS:
        return al.to_kind(const(CONSTANTS[name]), kind_of(dtype))
    if name in al.COMPARISONS:
        return _compare(name, named["input"], named["other"], read) if dtype == torch.bool else None
    if dtype == torch.bool:
        name = BITWISE.get(name, name)
    if name == "clamp" and any(isinstance(calls.example(named.get(x)), torch.Tensor) for x in ("min", "max")):
        name = "clamp_by_tensors"
    entry = OPERATORS.get(name)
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
    if result and exact and name in ARITHMETIC and not (name == "add" and _adds_a_mask(node, operands)):
        return convert(result, None, dtype) if dtype.is_floating_point or dtype == torch.int32 else result
    return result and al.to_kind(result, kind_of(dtype))


def _adds_a_mask(node: fx.Node, operands: list[Expr]) -> bool:
    """Whether one side is zero or swallows the other. Such a sum needs no rounding, which would hide the mask."""
    same_dtype = all(getattr(calls.example(x), "dtype", None) == calls.example(node).dtype for x in node.args[:2])
    is_mask = (all(n == 0 or n <= masks.VOID for n in values) for values in map(al.choices, operands[:2]) if values)
    return same_dtype and operands[2] is al.ONE and any(is_mask)


def _compare(name: str, left: Any, right: Any, read: Callable[[Any], Expr]) -> Expr | None:
    values = [calls.example(x) for x in (left, right)]
    common = torch.result_type(*map(_plain, values))
    a, b = (convert(read(x), getattr(calls.example(x), "dtype", None), common) for x in (left, right))
    if a and b and (whole_a := as_integer(a)) and (whole_b := as_integer(b)):
        a, b = whole_a, whole_b
    return al.COMPARISONS[name](a, b) if a and b and is_reproducible(a) and is_reproducible(b) else None


def _plain(number: Any) -> Any:
    return 0 if isinstance(number, torch.SymInt) else 0.0 if isinstance(number, torch.SymFloat) else number


@lru_cache(maxsize=MAX_NODES)
def is_reproducible(x: Expr) -> bool:
    """Whether a kernel gets eager's very bits, which a comparison or a cast to an integer needs."""
    if x.op == "round":
        return is_reproducible(x.args[0])
    if x.op == "where":
        return all(map(is_reproducible, x.args[1:]))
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
        return al.to_kind(x, "bool") if is_reproducible(x) else None
    x = as_integer(x) or x
    fits = values and all(linear.INT64[0] <= value <= linear.INT64[1] for value in values)
    if not fits and (values or x.kind == "float"):
        return None
    x = al.to_kind(x, "int")
    return x if fits_in(x, target) else None
