"""Binds the formula of a `mask_mod` or a `score_mod` to the tensors and numbers of one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..spec import algebra as al
from ..spec import linear
from ..spec.expr import BATCH, HEAD, MAX_DEPTH, MAX_NODES, POSITION, Expr, const, find, load, size, walk
from . import changing, index_checks, steps
from .changing import Form
from .index_checks import Index
from .recording import Recording

Bound = tuple[Expr, list[Tensor], list[int]]  # a formula, with the tensors and sizes in its slots
MAX_VISITS = 20_000
ROOM = 16  # of a spec's depth, for the window or the cap that joins the formula
AXES = dict(zip(POSITION, ("sequences or batches", "heads", "queries", "keys"), strict=True))


def bind(
    recording: Recording, extents: Sequence[int], offsets: list[Tensor], device: torch.device, compiled: bool
) -> Bound:
    """The formula's loads stay within its tensors."""
    name = "score_mod" if recording.scoring else "mask_mod"
    formula, tensors, sizes = _with_numbers(recording, device, compiled)
    fitting = _fitting_indices(formula, tensors, extents, bool(offsets), name)
    formula, unchecked = within_bounds(formula, fitting, tuple(x.ndim for x in recording.tensors))
    index_checks.check(unchecked, extents, tensors, sizes, offsets, compiled, name)
    return formula, tensors, sizes


def refusal(obstacle: str) -> str:
    """For a `score_mod`, which cannot be stored as a mask can."""
    return f"score_mod uses {obstacle}, which no kernel can take; compute that part beforehand, and index the result"


def load_of(x: Tensor, slot: int = 0) -> Expr:
    """The formula for a tensor that broadcasts to `[batch, heads, queries, keys]`."""
    index = tuple(axis if n > 1 else const(0) for axis, n in zip(POSITION, x.shape, strict=True))
    return load(slot, "bool" if x.dtype == torch.bool else "float", index)


@lru_cache(maxsize=256)
def fits_in_a_spec(formula: Expr) -> bool:
    return formula.depth + ROOM <= MAX_DEPTH and sum(1 for _ in walk(formula)) <= MAX_NODES // 2


@lru_cache(maxsize=256)
def would_stall_inductor(formula: Expr) -> bool:
    """Inductor visits a shared subexpression once for each use, so nested `where`s take exponential time."""
    visits: dict[Expr, int] = {}
    for x in walk(formula):
        visits[x] = 1 + sum(visits[arg] for arg in x.args)
    return visits[formula] > MAX_VISITS


def _with_numbers(recording: Recording, device: torch.device, compiled: bool) -> Bound:
    """Numbers that change between calls become inputs of the kernel."""
    numbers, outline, scoring = recording.numbers, steps.outline_of(recording), recording.scoring
    if compiled:
        chosen = [changing.form_for(n, n) if isinstance(n, torch.SymInt) else Form.CONSTANT for n in numbers]
    else:
        chosen = changing.forms_of(recording.steps, numbers)
    for forms in (chosen, [Form.CONSTANT] * len(numbers)):  # a divisor may be positive only for these very numbers
        tensors = [(in_kernel_precision(x) if scoring else x.detach()).to(device) for x in recording.tensors]
        sizes = [n for x in tensors for n in x.shape]
        leaves = tuple(changing.passed(*pair, tensors, sizes, device) for pair in zip(numbers, forms, strict=True))
        deepest = MAX_DEPTH if scoring else math.inf
        formula = steps.formula_of(recording.steps, recording.result, outline, leaves, scoring, deepest)
        if isinstance(formula, Expr):
            return formula, tensors, sizes
    raise ValueError(refusal(str(formula)) if scoring else "mask_mod divides by zero")


def in_kernel_precision(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float64 else x


def _fitting_indices(
    formula: Expr, tensors: list[Tensor], extents: Sequence[int], packed: bool, name: str
) -> frozenset[Index]:
    """The numbers and plain positions that need no check."""
    fitting = set()
    for slot, dim, index in _plain_indices(formula):
        shape = tensors[slot].shape
        if -1 < index.value < shape[dim] if index.is_const else extents[POSITION.index(index)] <= shape[dim]:
            fitting.add(Index(slot, dim, index))
        elif not -shape[dim] <= index.value < 0 if index.is_const else not packed or index in (BATCH, HEAD):
            count = index.value if index.is_const else f"{extents[POSITION.index(index)]} {AXES[index]}"
            raise ValueError(f"{name} indexes dimension {dim} of a tensor of shape {tuple(shape)} by {count}")
    return frozenset(fitting)


@lru_cache(maxsize=256)
def _plain_indices(formula: Expr) -> list[tuple[int, int, Expr]]:
    loads = find("load", formula)
    return [(x.value, dim, at) for x in loads for dim, at in enumerate(x.args) if at.is_const or at in POSITION]


@lru_cache(maxsize=256)
def within_bounds(formula: Expr, fitting: frozenset[Index], ranks: tuple[int, ...]) -> tuple[Expr, list[Index]]:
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
