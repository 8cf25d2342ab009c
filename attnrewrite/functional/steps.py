"""Turns the recorded steps of a `mask_mod` or a `score_mod` into a formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch

from ..spec import algebra as al
from ..spec.elementwise import ARITHMETIC, BITWISE, CONSTANTS, LOGIC, OPERATORS, fits_in, kind_of
from ..spec.expr import POSITION, SCORE, Expr, const, load
from .recording import Recording, Reference, Step

Outline = tuple[tuple[torch.dtype, int], ...]  # the dtype and rank of each tensor
# The operators that are exact on integers and on booleans. Only the first group's results can wrap around.
MAY_OVERFLOW = ("add", "sub", "rsub", "mul", "neg", "abs")
ON_INTEGERS = (*MAY_OVERFLOW, "div", "floor_divide", "remainder", "minimum", "maximum", "clamp")
ON_BOOLEANS, CASTS = ("add", "mul", *LOGIC), ("to", "bool", "int", "long")
# Python's methods, such as `__radd__`, come without their underscores.
SPELLINGS = BITWISE | {f"r{op}": BITWISE[op] for op in ("and", "or", "xor")} | {"invert": "logical_not"}
SPELLINGS |= {"radd": "add", "iadd": "add", "isub": "sub", "rmul": "mul", "imul": "mul", "clip": "clamp"}
SPELLINGS |= {"floordiv": "floor_divide", "ifloordiv": "floor_divide", "mod": "remainder", "imod": "remainder"}
MASK_NAMES = (*ON_INTEGERS, *ON_BOOLEANS, *SPELLINGS, *al.COMPARISONS, *CASTS, *CONSTANTS, "where", "getitem")
SPELLINGS |= {"truediv": "div", "itruediv": "div", "true_divide": "div", "idiv": "div", "rtruediv": "rdiv"}
FLOAT_CASTS = ("to", "type_as", "float", "double", "half", "bfloat16")
SCORE_NAMES = (*MASK_NAMES, *SPELLINGS, *ARITHMETIC, *FLOAT_CASTS)
SCORE_NAMES += ("rdiv", "rpow", "log2", "relu", "clamp_min", "clamp_max", "masked_fill", "full_like")


class _Unknown(Exception):
    """A kernel could not reproduce this step."""


class _Value(NamedTuple):
    formula: Expr
    dtype: torch.dtype | None  # None for a Python number
    missing: int = 0  # of the indices of a load


def _step(name: str, dtype: torch.dtype, args: list[Any], named: dict[str, Any], scoring: bool) -> _Value:
    values, kind = [x for x in (*args, *named.values()) if isinstance(x, _Value)], kind_of(dtype)
    if any(x.missing for x in values[name == "getitem" :]) or torch.uint64 in (dtype, *(x.dtype for x in values)):
        raise _Unknown
    if name == "getitem":
        source, *index = args
        if len(values) < len(args) or len(index) > source.missing or any(x.formula.kind != "int" for x in index):
            raise _Unknown
        element = load(source.formula.value, kind, (*source.formula.args, *(x.formula for x in index)))
        return _Value(element, dtype, source.missing - len(index))
    if name in al.COMPARISONS and kind == "bool":
        return _Value(al.COMPARISONS[name](*_comparable(*values)), dtype)
    if name in CONSTANTS and len(values) == 1:
        return _Value(al.to_kind(const(CONSTANTS[name]), kind), dtype)
    if name in ("clamp_min", "clamp_max") and len(values) == 2:
        name, args, named = "clamp", values[:1], {name.removeprefix("clamp_"): values[1]}
    if kind == "float" and scoring:
        return _Value(_on_floats(name, dtype, args, named), dtype)
    if name == "square" or (name == "pow" and values[-1].formula is const(2)):
        name, args = "mul", [args[0], args[0]]
    floats = any(x.formula.kind == "float" for x in values)
    if kind == "float" or (kind == "int" and (floats or dtype.itemsize < 4)):  # these round, or wrap around
        raise _Unknown

    def operand(x: Any) -> Any:
        if not isinstance(x, _Value):
            return x
        formula = al.to_kind(x.formula, kind)
        narrows = kind == "int" and name not in MAY_OVERFLOW and not _holds(dtype, x.dtype)
        return _wrapped(formula, dtype) if narrows else formula

    if name in CASTS:
        return _Value(operand(args[0]), dtype)
    if name == "where" and len(args) == 3:
        return _Value(al.where(args[0].formula, *map(operand, args[1:])), dtype)
    if name not in (ON_BOOLEANS if kind == "bool" else ON_INTEGERS) or named.get("rounding_mode") == "trunc":
        raise _Unknown
    result = _by_rule(name, args, named, operand)
    return _Value(_wrapped(result, dtype) if kind == "int" and name in MAY_OVERFLOW else result, dtype)


def _by_rule(name: str, args: list[Any], named: dict[str, Any], operand: Callable[[Any], Any]) -> Expr:
    parameters, rule = OPERATORS[name]
    keys = parameters.replace("?", "").split()
    given = {"alpha": _Value(const(1), torch.int64), **dict(zip(keys, args, strict=False)), **named}
    if (result := rule(*(operand(given.get(key)) for key in keys))) is None:
        raise _Unknown
    return result


def _on_floats(name: str, dtype: torch.dtype, args: list[Any], named: dict[str, Any]) -> Expr:
    """In float32. Only a cast rounds to half precision."""

    def operand(x: Any) -> Any:
        return al.to_kind(x.formula, "float") if isinstance(x, _Value) else x

    if dtype.itemsize < 2:
        raise _Unknown
    step: list[Any] = [name, *map(operand, args)]
    match step:
        case (cast, x, *_) if cast in FLOAT_CASTS:
            return al.round_to(x, str(dtype).removeprefix("torch.")) if dtype.itemsize == 2 else x
        case ("where", _, x, y):
            return al.where(args[0].formula, x, y)
        case ("masked_fill", x, _, fill):
            return al.where(args[1].formula, fill, x)
        case ("full_like", _, fill):
            return fill
        case ("rdiv", x, y):
            return al.div(y, x)
        case ("pow", base, exponent) | ("rpow", exponent, base):
            return _power(base, exponent)
        case ("log2", x):
            return al.div(al.apply("log", x), const(math.log(2)))
    if name == "clamp" and any(isinstance(x, _Value) and x.dtype for x in (*args[1:], *named.values())):
        name = "clamp_by_tensors"
    if name not in (*ARITHMETIC, "minimum", "maximum", "clamp", "clamp_by_tensors", "relu"):
        raise _Unknown
    return _by_rule(name, args, named, operand)


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.is_const and 0 < base.value < math.inf and base.value != 1:
        return al.apply("exp", al.mul(exponent, const(math.log(base.value))))
    if not exponent.is_const or abs(exponent.value) not in (0.5, 1, 2, 3, 4):
        raise _Unknown
    count = int(abs(exponent.value))
    power = reduce(al.mul, [base] * count) if count else al.apply("sqrt", base)
    return power if exponent.value > 0 else al.div(al.ONE, power)


def _holds(wide: torch.dtype, narrow: torch.dtype | None) -> bool:
    """Whether an integer dtype has all the values of another."""
    if narrow is None or narrow == torch.bool:
        return narrow is not None
    return torch.iinfo(wide).min <= torch.iinfo(narrow).min and torch.iinfo(narrow).max <= torch.iinfo(wide).max


def _comparable(*sides: _Value) -> list[Expr]:
    floats = {x.dtype for x in sides if x.dtype and x.dtype.is_floating_point}
    if all(x.formula.kind != "float" for x in sides):
        return [_compared_with(x, other) for x, other in zip(sides, sides[::-1], strict=True)]
    if len(floats) > 1 or torch.float64 in floats:
        raise _Unknown
    dtype = str(floats.pop() if floats else torch.float32).removeprefix("torch.")
    return [al.round_to(al.to_kind(x.formula, "float"), dtype) for x in sides]


def _compared_with(x: _Value, other: _Value) -> Expr:
    """PyTorch compares a tensor with a number in the tensor's dtype."""
    formula = al.to_kind(x.formula, "int")
    return formula if x.dtype or other.dtype in (None, torch.bool) else _wrapped(formula, other.dtype)


def _wrapped(x: Expr, dtype: Any) -> Expr:
    """What an integer dtype keeps of it."""
    if fits_in(x, dtype):
        return x
    limits = torch.iinfo(dtype)
    return al.add(al.mod(al.sub(x, const(limits.min)), const(2**limits.bits)), const(limits.min))


@lru_cache(maxsize=256)
def formula_of(
    steps: tuple[Step, ...],
    result: Reference,
    outline: Outline,
    numbers: tuple[Expr, ...],
    scoring: bool = False,
    deepest: float = math.inf,
) -> Expr | str:
    """Or what stands in the way. Only a `score_mod` may compute with floats, as a mask depends on their last bit."""
    values = [_Value(x, torch.int64) for x in POSITION] + [_Value(SCORE, torch.float32)] * scoring
    tensors = [_Value(load(n, kind_of(dtype), ()), dtype, rank) for n, (dtype, rank) in enumerate(outline)]

    def read(reference: Reference) -> Any:
        kind, item = reference
        if kind == "other":
            return _Value(const(item), None) if isinstance(item, bool) else item
        return _Value(numbers[item], None) if kind == "number" else (values if kind == "step" else tensors)[item]

    for name, dtype, args, named in steps:
        keywords = {key: read(x) for key, x in named}
        try:
            values.append(_step(SPELLINGS.get(name, name), dtype, list(map(read, args)), keywords, scoring))
        except _Unknown:
            return f"`{name}` in this form, with a result of {dtype}"
        if values[-1].formula.depth > deepest:
            return "so many steps"
    return "a result that is a whole row of a tensor" if read(result).missing else read(result).formula


def outline_of(recording: Recording) -> Outline:
    return tuple([(x.dtype, x.ndim) for x in recording.tensors])
