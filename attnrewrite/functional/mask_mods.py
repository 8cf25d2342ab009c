"""Turns a `mask_mod` into a formula, or failing that into a stored mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec import algebra as al
from ..spec import linear
from ..spec.elementwise import BITWISE, CONSTANTS, LOGIC, OPERATORS, fits_in, kind_of
from ..spec.evaluate import Block
from ..spec.expr import BATCH, HEAD, MAX_DEPTH, MAX_NODES, POSITION, Expr, const, find, load, size, walk
from . import changing, index_checks
from .changing import Form
from .index_checks import Index
from .recording import MaskMod, Recording, Reference, Step

Outline = tuple[tuple[torch.dtype, int], ...]  # the dtype and rank of each tensor
MAX_VISITS = 20_000
ROOM = 16  # of a spec's depth, for the window that joins the formula
AXES = dict(zip(POSITION, ("sequences or batches", "heads", "queries", "keys"), strict=True))
# The operators that are exact on integers and on booleans. Only the first group's results can wrap around.
MAY_OVERFLOW = ("add", "sub", "rsub", "mul", "neg", "abs")
ON_INTEGERS = (*MAY_OVERFLOW, "div", "floor_divide", "remainder", "minimum", "maximum", "clamp")
ON_BOOLEANS, CASTS = ("add", "mul", *LOGIC), ("to", "bool", "int", "long")
# Python's methods, such as `__radd__`, come without their underscores.
SPELLINGS = BITWISE | {f"r{op}": BITWISE[op] for op in ("and", "or", "xor")} | {"invert": "logical_not"}
SPELLINGS |= {"radd": "add", "iadd": "add", "isub": "sub", "rmul": "mul", "imul": "mul", "clip": "clamp"}
SPELLINGS |= {"floordiv": "floor_divide", "ifloordiv": "floor_divide", "mod": "remainder", "imod": "remainder"}
NAMES = (*ON_INTEGERS, *ON_BOOLEANS, *SPELLINGS, *al.COMPARISONS, *CASTS, *CONSTANTS, "where", "getitem")


class _Unknown(Exception):
    """A kernel could not reproduce this step."""


class _Value(NamedTuple):
    formula: Expr
    dtype: torch.dtype | None  # None for a Python number
    missing: int = 0  # of the indices of a load


def _step(name: str, dtype: torch.dtype, args: list[Any], named: dict[str, Any]) -> _Value:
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
    parameters, rule = OPERATORS[name]
    keys = parameters.replace("?", "").split()
    given = {"alpha": _Value(const(1), dtype), **dict(zip(keys, args, strict=False)), **named}
    if (result := rule(*(operand(given.get(key)) for key in keys))) is None:
        raise _Unknown
    return _Value(_wrapped(result, dtype) if kind == "int" and name in MAY_OVERFLOW else result, dtype)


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
def _formula(
    steps: tuple[Step, ...], result: Reference, outline: Outline, numbers: tuple[Expr, ...], deepest: float = math.inf
) -> Expr | None:
    values = [_Value(x, torch.int64) for x in POSITION]
    tensors = [_Value(load(n, kind_of(dtype), ()), dtype, rank) for n, (dtype, rank) in enumerate(outline)]

    def read(reference: Reference) -> Any:
        kind, item = reference
        if kind == "other":
            return _Value(const(item), None) if isinstance(item, bool) else item
        return _Value(numbers[item], None) if kind == "number" else (values if kind == "step" else tensors)[item]

    try:
        for name, dtype, args, named in steps:
            values.append(
                _step(SPELLINGS.get(name, name), dtype, list(map(read, args)), {key: read(x) for key, x in named})
            )
            if values[-1].formula.depth > deepest:
                return None
    except _Unknown:
        return None
    return None if read(result).missing else read(result).formula


def _outline(recording: Recording) -> Outline:
    return tuple([(x.dtype, x.ndim) for x in recording.tensors])


def has_formula(recording: Recording) -> bool:
    integers = [n for n in recording.numbers if not isinstance(n, float | torch.SymFloat)]
    if [n for n in integers if not linear.INT64[0] <= n <= linear.INT64[1]]:
        return False
    forms = tuple([changing.form_for(n, n).name for n in recording.numbers])
    return _has_formula(recording.steps, recording.result, _outline(recording), forms)


@torch.compiler.assume_constant_result
def _has_formula(steps: tuple[Step, ...], result: Reference, outline: Outline, forms: tuple[str, ...]) -> bool:
    return _has_small_formula(steps, result, outline, forms)


@lru_cache(maxsize=256)
def _has_small_formula(steps: tuple[Step, ...], result: Reference, outline: Outline, forms: tuple[str, ...]) -> bool:
    """Whether the formula fits in a spec, with each number passed as a constant, a size or a tensor as named."""
    ranks = tuple(rank for _, rank in outline)
    numbers = tuple(changing.leaf(Form[form], sum(ranks) + n, len(ranks) + n) for n, form in enumerate(forms))
    formula = _formula(steps, result, outline, numbers, MAX_DEPTH)
    return formula is not None and _fits_in_a_spec(_within_bounds(formula, frozenset(), ranks)[0])


@lru_cache(maxsize=256)
def _fits_in_a_spec(formula: Expr) -> bool:
    return formula.depth + ROOM <= MAX_DEPTH and sum(1 for _ in walk(formula)) <= MAX_NODES // 2


@lru_cache(maxsize=256)
def would_stall_inductor(formula: Expr) -> bool:
    """Inductor visits a shared subexpression once for each use, so nested `where`s take exponential time."""
    visits: dict[Expr, int] = {}
    for x in walk(formula):
        visits[x] = 1 + sum(visits[arg] for arg in x.args)
    return visits[formula] > MAX_VISITS


def mask_of(
    recording: Recording, extents: Sequence[int], offsets: list[Tensor], device: torch.device, compiled: bool
) -> tuple[Expr, list[Tensor], list[int]]:
    """The formula, whose loads stay within its tensors, and those tensors and its sizes."""
    formula, tensors, sizes = _with_numbers(recording, device, compiled)
    fitting = _fitting_indices(formula, tensors, extents, bool(offsets))
    formula, unchecked = _within_bounds(formula, fitting, tuple(x.ndim for x in recording.tensors))
    index_checks.check(unchecked, extents, tensors, sizes, offsets, compiled)
    if _fits_in_a_spec(formula):
        return formula, tensors, sizes
    values = Block.whole(extents, tensors, sizes, device)(formula)  # its numbers made it longer than expected
    return load_of(values), [values], []


def load_of(mask: Tensor) -> Expr:
    """The formula for a stored mask in the first slot."""
    return load(0, "bool", tuple(axis if n > 1 else const(0) for axis, n in zip(POSITION, mask.shape, strict=True)))


def _with_numbers(recording: Recording, device: torch.device, compiled: bool) -> tuple[Expr, list[Tensor], list[int]]:
    """The formula, its tensors and its sizes. Numbers that change between calls become inputs of the kernel."""
    numbers = recording.numbers
    if compiled:
        chosen = [changing.form_for(n, n) if isinstance(n, torch.SymInt) else Form.CONSTANT for n in numbers]
    else:
        chosen = changing.forms_of(recording.steps, numbers)
    for forms in (chosen, [Form.CONSTANT] * len(numbers)):  # a divisor may be positive only for these very numbers
        tensors = [x.detach().to(device) for x in recording.tensors]
        sizes = [n for x in tensors for n in x.shape]
        leaves = tuple(changing.passed(*pair, tensors, sizes, device) for pair in zip(numbers, forms, strict=True))
        if formula := _formula(recording.steps, recording.result, _outline(recording), leaves):
            return formula, tensors, sizes
    raise ValueError("mask_mod divides by zero")


def _fitting_indices(formula: Expr, tensors: list[Tensor], extents: Sequence[int], packed: bool) -> frozenset[Index]:
    """The numbers and plain positions that need no check."""
    fitting = set()
    for slot, dim, index in _plain_indices(formula):
        shape = tensors[slot].shape
        if -1 < index.value < shape[dim] if index.is_const else extents[POSITION.index(index)] <= shape[dim]:
            fitting.add(Index(slot, dim, index))
        elif not -shape[dim] <= index.value < 0 if index.is_const else not packed or index in (BATCH, HEAD):
            count = index.value if index.is_const else f"{extents[POSITION.index(index)]} {AXES[index]}"
            raise ValueError(f"mask_mod indexes dimension {dim} of a tensor of shape {tuple(shape)} by {count}")
    return frozenset(fitting)


@lru_cache(maxsize=256)
def _plain_indices(formula: Expr) -> list[tuple[int, int, Expr]]:
    loads = find("load", formula)
    return [(x.value, dim, at) for x in loads for dim, at in enumerate(x.args) if at.is_const or at in POSITION]


@lru_cache(maxsize=256)
def _within_bounds(formula: Expr, fitting: frozenset[Index], ranks: tuple[int, ...]) -> tuple[Expr, list[Index]]:
    """A negative index counts from the end. All are clamped, as kernels also ask about tokens that do not exist.

    Also the indices that are left to check.
    """
    unchecked: dict[Index, None] = {}

    def bounded(slot: int, dim: int, index: Expr) -> Expr:
        if (slot, dim, index) in fitting:
            return index
        unchecked[Index(slot, dim, index)] = None
        length = size(sum(ranks[:slot]) + dim)
        if not linear.nonnegative(index):
            index = al.clamp(al.where(al.lt(index, const(0)), al.add(index, length), index), const(0))
        return al.clamp(index, max=al.sub(length, const(1)))

    def rule(x: Expr) -> Expr:
        if x.op != "load":
            return x
        return load(x.value, x.kind, tuple(bounded(x.value, dim, index) for dim, index in enumerate(x.args)))

    return al.transform(formula, rule), list(unchecked)


def _within_sequences(mask_mod: MaskMod, offsets: list[Tensor]) -> MaskMod:
    """Clamps the positions, so that `mask_mod` never sees a token past the end of its sequence."""
    queries, keys = offsets[0].diff(), offsets[-1].diff()
    scores = queries.minimum(keys)
    stand_ins = torch.where(scores > 0, torch.arange(len(scores), device=scores.device), scores.argmax())

    def clamped(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        b = stand_ins[b]
        return mask_mod(b, h, i.minimum(queries[b] - 1), j.minimum(keys[b] - 1))

    return clamped


def stored(mask_mod: MaskMod, extents: Sequence[int], offsets: list[Tensor], device: torch.device) -> Tensor:
    """The value of `mask_mod` for every pair, with size 1 along the axes that it does not depend on."""
    mask_mod = _within_sequences(mask_mod, offsets) if offsets else mask_mod
    for axis in reversed(range(4)):
        mask_mod = torch.vmap(mask_mod, tuple([0 if n == axis else None for n in range(4)]))
    mask = mask_mod(*[torch.arange(n, device=device) for n in extents])
    if mask.dtype != torch.bool or mask.ndim != 4:
        raise TypeError(f"mask_mod must return one boolean for each pair, not {mask.dtype} of {tuple(mask.shape[4:])}")
    return mask[tuple([slice(1 if step == 0 else None) for step in mask.stride()])]
