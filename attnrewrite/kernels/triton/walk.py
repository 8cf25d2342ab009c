"""The order in which kernels visit tokens that lie on a grid: a cell of the tile map is a box of that grid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec import algebra as al
from ...spec.evaluate import at
from ...spec.expr import KEY, QUERY, Expr, const, digit
from ...spec.grid import Grid, possible_grids, restate
from ...spec.isolation import isolated
from ...spec.masks import positional
from .device import cdiv
from .shapes import CELL

WORTHWHILE = 0.7  # of the cells that token order would visit, whose tiles load faster


class Wheel(NamedTuple):
    """One digit of a token. A cell holds `box` of its values, and `count` cells hold them all."""

    leaf: Expr
    box: int
    count: int


@dataclass(frozen=True)
class Walk:
    """For queries or keys. On a dilated axis, a box takes every `dilation`-th token."""

    variable: Expr
    length: int
    grid: Grid
    dilations: tuple[int, ...]
    box: tuple[int, ...]

    @property
    def wheels(self) -> list[Wheel]:
        """Most significant first."""
        groups, inner = [], []
        for axis, (size, dilation, box) in enumerate(zip(self.grid.shape, self.dilations, self.box, strict=True)):
            place, group = self._split(axis)
            inner.append(Wheel(place, box, cdiv(cdiv(size, dilation), box)))
            groups += [Wheel(group, 1, dilation)] * (dilation > 1)
        return groups + inner

    def _split(self, axis: int) -> tuple[Expr, Expr]:
        size, dilation, rank = self.grid.shape[axis], self.dilations[axis], len(self.box)
        group = digit(self.variable, rank + axis, dilation) if dilation > 1 else const(0)
        return digit(self.variable, axis, cdiv(size, dilation)), group

    @property
    def coordinates(self) -> list[Expr]:
        pairs = map(self._split, range(len(self.box)))
        return [al.add(al.mul(place, const(n)), group) for (place, group), n in zip(pairs, self.dilations, strict=True)]

    @property
    def cells(self) -> int:
        return math.prod(wheel.count for wheel in self.wheels)

    @property
    def is_ragged(self) -> bool:
        return self.cells * CELL != self.length


Walks = tuple[Walk, Walk]


@lru_cache(maxsize=4096)
def in_digits(formula: Expr, walks: Walks | None) -> Expr:
    """The formula in terms of the wheels, which cost a kernel no division."""
    if walks is None:
        return formula
    formula = restate(formula, {x.variable: x.grid.token(x.grid.digits(x.variable)) for x in walks})
    pairs = (zip(x.grid.digits(x.variable), x.coordinates, strict=True) for x in walks)
    return restate(formula, {old: new for pair in pairs for old, new in pair})


def cell_counts(walks: Walks | None, queries: int, keys: int) -> tuple[int, int]:
    return (walks[0].cells, walks[1].cells) if walks else (cdiv(queries, CELL), cdiv(keys, CELL))


@lru_cache(maxsize=256)
def choose_walks(live: Expr, lengths: tuple[int, int] | None) -> Walks | None:
    """The boxes that leave the fewest live cells, judged by the keys of a central query. None for token order."""
    formula = positional(live)
    if lengths is None or min(lengths) <= 2 * CELL or not (formula.uses(QUERY) and formula.uses(KEY)):
        return None
    return _choose(formula, *lengths)


@isolated
def _choose(formula: Expr, queries: int, keys: int) -> Walks | None:
    if queries == keys:
        pairs = [(grid, grid) for grid in possible_grids(formula, keys, QUERY, KEY)]
    else:
        every = product(possible_grids(formula, queries, QUERY), possible_grids(formula, keys, KEY))
        pairs = [(a, b) for a, b in every if len(a.shape) == len(b.shape)]
    options = [option for pair in pairs for option in _options(formula, queries, keys, *pair)]
    share, _, best = min(options, key=lambda option: option[:2], default=(1.0, 0, None))
    return best if share < WORTHWHILE else None


def _options(formula: Expr, queries: int, keys: int, rows: Grid, columns: Grid) -> Iterator[tuple[float, int, Walks]]:
    """Each with its share of token order's cells, and a tie-break for long runs in memory."""
    centre = rows.token([const(size // 2) for size in rows.shape]).value
    seen = at(formula, torch.tensor(min(max(centre, 0), queries - 1)), torch.arange(keys)).nonzero()[:, 0]
    if not len(seen):
        return
    in_token_order = cdiv(queries, CELL) * _boxes_met(seen, CELL, keys)
    axes = [at(x, seen, seen).unique() for x in columns.coordinates(KEY)]
    dilations = tuple(math.gcd(*axis.diff().tolist()) or 1 for axis in axes)
    sides = [2**n for n in range(CELL.bit_length())]
    met = [
        {side: _boxes_met(axis // dilation, side, cdiv(size, dilation)) for side in sides}
        for axis, dilation, size in zip(axes, dilations, columns.shape, strict=True)
    ]
    for box in product(sides, repeat=len(axes)):
        if math.prod(box) == CELL:
            walks = Walk(QUERY, queries, rows, dilations, box), Walk(KEY, keys, columns, dilations, box)
            cells = walks[0].cells * math.prod(counts[side] for counts, side in zip(met, box, strict=True))
            yield round(cells / in_token_order, 6), -box[-1], walks


def _boxes_met(places: Tensor, side: int, length: int) -> float:
    """How many boxes on one axis the keys of a box of queries reach, if all its queries see the same pattern."""
    reach = 2 * side - 1
    return min(cdiv(length, side), (int(places.diff().clamp(max=reach).sum()) + reach) / side)
