"""Turns a `mask_mod` into a formula, or failing that into a stored mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec import algebra as al
from ..spec import linear
from ..spec.expr import BATCH, HEAD, POSITION, Expr, Kind, const, find, load, size
from .recording import MaskMod, Recording, Reference, Step

Outline = tuple[tuple[torch.dtype, int], ...]  # the dtype and rank of each tensor
MAX_FACTOR = 2**38  # times an index, it fits in 64 bits
AXES = dict(zip(POSITION, ("sequences or batches", "heads", "queries", "keys"), strict=True))


class _Unknown(Exception):
    """A kernel could not reproduce this step."""


def _dividing(rule: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    def divide(a: Expr, b: Expr, rounding_mode: str | None = "floor") -> Expr:
        if b.variables or not linear.nonnegative(b) or b is const(0) or rounding_mode != "floor":
            raise _Unknown
        return rule(a, b)

    return divide


def _spelled(rules: dict[str, Callable[..., Expr]]) -> dict[str, Callable[..., Expr]]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


# By the kind that their operands are brought to.
ON_INTEGERS = _spelled(
    {
        "add radd iadd": al.add,
        "sub isub": al.sub,
        "rsub": lambda a, b: al.sub(b, a),
        "mul rmul imul": al.mul,
        "neg": al.neg,
        "abs": lambda x: al.apply("abs", x),
        "floordiv ifloordiv floor_divide div": _dividing(al.floordiv),
        "mod imod remainder": _dividing(al.mod),
        "minimum": lambda a, b: al.apply("minimum", a, b),
        "maximum": lambda a, b: al.apply("maximum", a, b),
        "clamp clip": al.clamp,
    }
)
ON_BOOLEANS = _spelled(
    {
        "and rand iand bitwise_and logical_and mul": al.and_,
        "or ror ior bitwise_or logical_or add": al.or_,
        "xor rxor ixor bitwise_xor logical_xor": al.ne,
        "invert bitwise_not logical_not": al.not_,
    }
)
CASTS, CONSTANTS = ("to", "bool", "int", "long"), {"new_ones": 1, "ones_like": 1, "new_zeros": 0, "zeros_like": 0}
NEVER_OVERFLOW = ("floordiv", "floor_divide", "div", "mod", "remainder", "minimum", "maximum", "clamp", "clip")
NAMES = (*ON_INTEGERS, *ON_BOOLEANS, *al.COMPARISONS, *CASTS, *CONSTANTS, "where", "getitem")


class _Value(NamedTuple):
    formula: Expr
    dtype: torch.dtype | None  # None for a Python number
    missing: int = 0  # of the indices of a load


def _kind(dtype: torch.dtype) -> Kind:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


def _step(name: str, dtype: torch.dtype, args: list[Any], named: dict[str, Any]) -> _Value:
    values, kind = [x for x in (*args, *named.values()) if isinstance(x, _Value)], _kind(dtype)
    if any(x.missing for x in values[name == "getitem" :]):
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
    floats = any(x.formula.kind == "float" for x in values)
    if kind == "float" or (kind == "int" and (floats or dtype.itemsize < 4)):  # these round, or wrap around
        raise _Unknown

    def operand(x: Any) -> Any:
        return al.to_kind(x.formula, kind) if isinstance(x, _Value) else x

    if name in CASTS:
        narrows = kind == "int" and args[0].dtype.itemsize > dtype.itemsize
        return _Value(_wrapped(operand(args[0]), dtype) if narrows else operand(args[0]), dtype)
    if name == "where" and len(args) == 3:
        return _Value(al.where(args[0].formula, *map(operand, args[1:])), dtype)
    rule = (ON_BOOLEANS if kind == "bool" else ON_INTEGERS).get(name)
    if rule is None:
        raise _Unknown
    result = rule(*map(operand, args), **{key: operand(x) for key, x in named.items()})
    return _Value(_wrapped(result, dtype) if kind == "int" and name not in NEVER_OVERFLOW else result, dtype)


def _comparable(*sides: _Value) -> list[Expr]:
    floats = {x.dtype for x in sides if x.dtype and x.dtype.is_floating_point}
    if all(x.formula.kind != "float" for x in sides):
        return [_beside(x, other) for x, other in zip(sides, sides[::-1], strict=True)]
    if len(floats) > 1 or torch.float64 in floats:
        raise _Unknown
    dtype = str(floats.pop() if floats else torch.float32).removeprefix("torch.")
    return [al.round_to(al.to_kind(x.formula, "float"), dtype) for x in sides]


def _beside(x: _Value, other: _Value) -> Expr:
    """PyTorch compares a tensor with a number in the tensor's dtype."""
    formula = al.to_kind(x.formula, "int")
    return formula if x.dtype or other.dtype in (None, torch.bool) else _wrapped(formula, other.dtype)


def _wrapped(x: Expr, dtype: Any) -> Expr:
    """What an integer dtype keeps of it."""
    limits, (low, high) = torch.iinfo(dtype), linear.magnitudes(x)
    if limits.bits == 64 or limits.min <= low <= high <= limits.max:
        return x
    return al.add(al.mod(al.sub(x, const(limits.min)), const(2**limits.bits)), const(limits.min))


@lru_cache(maxsize=256)
def _formula(steps: tuple[Step, ...], result: Reference, outline: Outline, numbers: tuple[Expr, ...]) -> Expr | None:
    values = [_Value(x, torch.int64) for x in POSITION]
    tensors = [_Value(load(n, _kind(dtype), ()), dtype, rank) for n, (dtype, rank) in enumerate(outline)]

    def read(reference: Reference) -> Any:
        kind, item = reference
        if kind == "other":
            return _Value(const(item), None) if isinstance(item, bool) else item
        return _Value(numbers[item], None) if kind == "number" else (values if kind == "step" else tensors)[item]

    try:
        for name, dtype, args, named in steps:
            values.append(_step(name, dtype, list(map(read, args)), {key: read(x) for key, x in named}))
    except _Unknown:
        return None
    return None if read(result).missing else read(result).formula


def _outline(recording: Recording) -> Outline:
    return tuple([(x.dtype, x.ndim) for x in recording.tensors])


def has_formula(recording: Recording) -> bool:
    signs = tuple([0.0 if isinstance(n, float | torch.SymFloat) else 1 if n > 0 else 0 for n in recording.numbers])
    huge = [n for n in recording.numbers if isinstance(n, int) and not -MAX_FACTOR < n < MAX_FACTOR]
    if huge and "mul" in [step[0][-3:] for step in recording.steps]:
        return False
    return _has_formula(recording.steps, recording.result, _outline(recording), signs)


@torch.compiler.assume_constant_result
def _has_formula(steps: tuple[Step, ...], result: Reference, outline: Outline, signs: tuple[float, ...]) -> bool:
    return _formula(steps, result, outline, tuple(size(n) if x else const(x) for n, x in enumerate(signs))) is not None


@lru_cache(maxsize=256)
def _first_numbers(steps: tuple[Step, ...]) -> dict[int, int]:
    return {}


def formula_of(recording: Recording, extents: Sequence[int], packed: bool, compiled: bool) -> tuple[Expr, list[int]]:
    """The formula, whose loads stay within the recording's tensors, and its sizes.

    An integer that changes becomes a size, so that it builds no further kernel. Dynamo sees to that in compiled code.
    """
    sizes, numbers = [n for x in recording.tensors for n in x.shape], []
    first = _first_numbers(recording.steps)
    for n, number in enumerate(recording.numbers):
        if isinstance(number, float | torch.SymFloat):
            numbers.append(const(float(number)))
            continue
        varies = isinstance(number, torch.SymInt) or (not compiled and first.setdefault(n, number) != number)
        varies = varies and 0 < number <= linear.MAX_EXTENT
        numbers.append(size(len(sizes)) if varies else const(int(number)))
        sizes += [number] if varies else []
    formula = _formula(recording.steps, recording.result, _outline(recording), tuple(numbers))
    assert formula is not None
    fitting = set()
    for slot, dim, index in _plain_indices(formula):
        shape = recording.tensors[slot].shape
        if -1 < index.value < shape[dim] if index.is_const else extents[POSITION.index(index)] <= shape[dim]:
            fitting.add((slot, dim, index))
        elif not -shape[dim] <= index.value < 0 if index.is_const else not packed or index in (BATCH, HEAD):
            count = index.value if index.is_const else f"{extents[POSITION.index(index)]} {AXES[index]}"
            raise ValueError(f"mask_mod indexes dimension {dim} of a tensor of shape {tuple(shape)} by {count}")
    return _within_bounds(formula, frozenset(fitting), tuple(x.ndim for x in recording.tensors)), sizes


@lru_cache(maxsize=256)
def _plain_indices(formula: Expr) -> list[tuple[int, int, Expr]]:
    loads = find("load", formula)
    return [(x.value, dim, at) for x in loads for dim, at in enumerate(x.args) if at.is_const or at in POSITION]


@lru_cache(maxsize=256)
def _within_bounds(formula: Expr, fitting: frozenset[tuple[int, int, Expr]], ranks: tuple[int, ...]) -> Expr:
    """A negative index counts from the end, and one that is out of range is clamped."""

    def bounded(slot: int, dim: int, index: Expr) -> Expr:
        if (slot, dim, index) in fitting:
            return index
        length = size(sum(ranks[:slot]) + dim)
        if not linear.nonnegative(index):
            index = al.clamp(al.where(al.lt(index, const(0)), al.add(index, length), index), const(0))
        return al.clamp(index, max=al.sub(length, const(1)))

    def rule(x: Expr) -> Expr:
        if x.op != "load":
            return x
        return load(x.value, x.kind, tuple(bounded(x.value, dim, index) for dim, index in enumerate(x.args)))

    return al.transform(formula, rule)


def _within_sequences(mask_mod: MaskMod, offsets: list[Tensor]) -> MaskMod:
    """Never asks about a token that does not exist."""
    queries, keys = offsets[0].diff(), offsets[-1].diff()
    scores = queries.minimum(keys)
    stand_ins = torch.where(scores > 0, torch.arange(len(scores), device=scores.device), scores.argmax())

    def clamped(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        b = stand_ins[b]
        return mask_mod(b, h, i.minimum(queries[b] - 1), j.minimum(keys[b] - 1))

    return clamped


def stored(mask_mod: MaskMod, extents: Sequence[int], offsets: list[Tensor], device: torch.device) -> Tensor:
    """Its value for every pair, with size 1 along the axes that it does not depend on."""
    mask_mod = _within_sequences(mask_mod, offsets) if offsets else mask_mod
    for axis in reversed(range(4)):
        mask_mod = torch.vmap(mask_mod, tuple([0 if n == axis else None for n in range(4)]))
    mask = mask_mod(*[torch.arange(n, device=device) for n in extents])
    if mask.dtype != torch.bool or mask.ndim != 4:
        raise TypeError(f"mask_mod must return one boolean for each pair, not {mask.dtype} of {tuple(mask.shape[4:])}")
    return mask[tuple([slice(1 if step == 0 else None) for step in mask.stride()])]
