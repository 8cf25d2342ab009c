"""Makes a factor of `spec/products.py` from one operand of a further product."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import permutations
from typing import Any, cast

import torch
from torch import Tensor, fx

from ...capture import calls
from ...capture.calls import example
from ...capture.sizes import size_node
from ...spec import algebra as al
from ...spec.distances import all_distances, follows_distance, widened
from ...spec.evaluate import evaluate_size
from ...spec.expr import BATCH, FEATURE, HEAD, KEY, POSITION, QUERY, Expr, const, is_pairwise
from ...spec.products import Factor
from ..core.operands import Operand, peel
from ..lifting import distances, pointwise, views
from ..lifting.coords import Coord, join
from ..lifting.digits import Index, flat
from ..lifting.lift import Lifter

MAX_DIGITS = 4  # of one axis
MAX_STEPS = 8


@dataclass(frozen=True)
class _Layout:
    """How a tensor becomes `[batch, heads, rows, features]`. It sees the tensor with one dimension for each digit."""

    digits: tuple[Expr, ...]  # their sizes
    axes: tuple[tuple[int, ...], ...]  # the digits of each of the four
    row: Expr  # the one that a pair reads
    extents: tuple[Expr, ...]
    dtypes: tuple[torch.dtype, torch.dtype]  # of the product, and of the kernel
    is_partial: bool  # whether `row` may be out of range for a pair that is masked

    def __call__(self, x: Tensor, tensors: list[Any], sizes: list[Any]) -> Tensor:
        digits, extents = ([evaluate_size(n, sizes) for n in group] for group in (self.digits, self.extents))
        x = x.reshape(digits).permute([n for axis in self.axes for n in axis])
        x = x.reshape([math.prod(digits[n] for n in axis) for axis in self.axes]).to(self.dtypes[0])
        if self.row in (QUERY, KEY):
            return x.narrow(2, 0, extents[POSITION.index(self.row)]).to(self.dtypes[1])
        queries, keys = extents[2:]
        offset = al.add(al.sub(self.row, KEY), QUERY)
        if not (offset.variables or "load" in offset.operators or self.is_partial):
            return x.narrow(2, evaluate_size(offset, sizes) - (queries - 1), queries + keys - 1).to(self.dtypes[1])
        rows = all_distances(extents, tensors, sizes, x.device)(self.row).flatten().clamp(0, x.size(2) - 1)
        return widened(x).index_select(2, rows).to(self.dtypes[1])


def factor_of(
    lifter: Lifter, operand: Operand, reader: fx.Node, dtype: torch.dtype, is_partial: bool
) -> tuple[Factor, torch.dtype] | None:
    """The operand's index holds `Coord`s. Also gives the narrowest dtype that holds its values."""
    program, site, sizes = lifter.program, lifter.site, lifter.sizes
    if not (source := _before_lookups(lifter, operand, reader)):
        return None
    operand = peel(program, *source, site, scales=False)
    digits = flat(cast(Index[Coord], operand.index))
    axes = [_ordered(digits, *variables) for variables in ((BATCH,), (HEAD,), (QUERY, KEY), (FEATURE,))]
    if sorted(n for axis in axes for n in axis) != list(range(len(digits))) or example(operand.node).device != (
        example(site).device
    ):
        return None
    batch, head, row, feature = (join([digits[n] for n in axis]) for axis in axes)
    if row.is_const and lifter.extents[QUERY] is const(1):
        row = QUERY
    by_distance = is_pairwise(row) and follows_distance(row)
    if feature is not FEATURE or not (by_distance or row in (QUERY, KEY)):
        return None
    extents, dtypes = tuple(lifter.extents[x] for x in POSITION), (operand.dtype, dtype)
    layout = _Layout(tuple(sizes(x.size) for x in digits), tuple(axes), row, extents, dtypes, is_partial)
    if by_distance:
        row = al.add(al.sub(KEY, QUERY), al.sub(lifter.extents[QUERY], const(1)))
    return Factor(lifter.slot_of(_added(lifter, layout, operand.node), site), batch, head, row), operand.dtype


def _ordered(digits: tuple[Coord, ...], *variables: Expr) -> tuple[int, ...]:
    """The digits that use only these variables, in the order that gives the simplest position."""
    names = {x.value for x in variables}
    own = [n for n, x in enumerate(digits) if x.position.variables and x.position.variables <= names]
    return min(permutations(own[:MAX_DIGITS]), key=lambda order: join([digits[n] for n in order]).depth)


def _added(lifter: Lifter, layout: _Layout, node: fx.Node) -> fx.Node:
    program, site, count = lifter.program, lifter.site, len(lifter.captured)
    sizes = [cast(fx.Node, size_node(program, symbol, site)) for symbol in lifter.sizes.symbols]
    inputs = [*map(program.current, (node, *lifter.captured)), *sizes]

    def arrange(x: Tensor, *given: Any) -> Tensor:
        return layout(x, list(given[:count]), list(given[count:]))

    return program.add_by_product(program.template((layout, count), arrange, inputs, site), inputs, site)


def _before_lookups(lifter: Lifter, operand: Operand, reader: fx.Node) -> tuple[Operand, fx.Node] | None:
    """Where an operand has a vector for each pair, as `embedding(j - i)` has, its table and the reader of that."""
    node, index = operand.node, cast(Index[Coord], operand.index)
    for _ in range(MAX_STEPS):
        positions = [x.position for x in flat(index)]
        if any(map(is_pairwise, positions)) or not is_pairwise(*positions):
            return Operand(node, cast(Any, index), operand.dtype), reader
        step = lifter.program.as_read(node, reader)
        if not step or not lifter.looks_through(step):
            break
        name, named = pointwise.functional_name(step), calls.arguments(step)
        if name in distances.LOOKUPS and distances.LOOKUPS[name](lookup := _Lookup(lifter), step, named, index):
            node, index = lookup.element
        elif views.is_view(step) and (inner := views.source_index(step, index)) is not None:
            node, index = named["input"], inner
        elif pointwise.is_cast(step) and _only_rounds_to(operand.dtype, step):
            node = named["input"]
        else:
            break
        reader = step
    return None


def _only_rounds_to(dtype: torch.dtype, cast: fx.Node) -> bool:
    source, result = example(calls.arguments(cast)["input"]), example(cast)
    return result.dtype in (dtype, source.dtype) and source.is_floating_point() and source.shape == result.shape


class _Lookup:
    """Stands in for the lifter in a rule of `indexing.py`, and notes which element of the table that reads."""

    element: tuple[fx.Node, Index[Coord]]

    def __init__(self, lifter: Lifter) -> None:
        self.sizes, self.extents = lifter.sizes, lifter.extents
        self.number, self.size, self.position = lifter.number, lifter.size, lifter.position

    def lift(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr:
        self.element = node, index
        return al.ONE
