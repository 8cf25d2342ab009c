"""The order in which kernels visit tokens that lie on a grid: a cell of the tile map is a box of that grid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....spec import algebra as al
from ....spec.evaluate import at
from ....spec.expr import KEY, QUERY, Expr, const, digit
from ....spec.grid import Grid, possible_grids, restate
from ....spec.isolation import isolated
from ....spec.masks import positional
from ..device import cdiv
from ..shapes import CELL

WORTHWHILE = 0.9  # of the cells that token order would visit, whose tiles load faster
WORTHWHILE_IF_ALL_PARTIAL = 1.0  # as token order would then divide in every tile to find its mask
COST_WITHOUT_TMA = 1.1  # of boxes that the copy engine cannot move, which leaves Hopper only the plain scheme
SAMPLED_QUERIES = 2 * CELL  # along one axis


class Digit(NamedTuple):
    """One digit of a token. A cell holds `box` of its values, and `cells` cells hold them all."""

    leaf: Expr
    box: int
    cells: int
    is_paired: bool = False  # whether the two halves of a double cell differ in this digit


@dataclass(frozen=True)
class Walk:
    """For queries or keys. On a dilated axis, a box takes every `dilation`-th token."""

    variable: Expr
    length: int
    grid: Grid
    dilations: tuple[int, ...]
    box: tuple[int, ...]
    paired: int | None  # the axis along which the halves of a double cell lie. It has an even number of boxes

    @property
    def digits(self) -> list[Digit]:
        """Most significant first."""
        groups, inner = [], []
        for axis, (size, dilation, box) in enumerate(zip(self.grid.shape, self.dilations, self.box, strict=True)):
            place, group = self._split(axis)
            inner.append(Digit(place, box, cdiv(cdiv(size, dilation), box), axis == self.paired))
            groups += [Digit(group, 1, dilation)] * (dilation > 1)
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
        return math.prod(x.cells for x in self.digits)

    @property
    def fills_double_cells(self) -> bool:
        return self.cells * CELL == self.length and self.cells % 2 == 0

    @property
    def is_describable(self) -> bool:
        """Whether the copy engine can move its boxes. Of its five axes, one is for heads and one for features."""
        return len(self.box) <= 3 and max(self.dilations) == 1 and math.prod(self.grid.shape) == self.length


Walks = tuple[Walk, Walk]


class Option(NamedTuple):
    walks: Walks
    visited: float  # cells
    growth: float  # of the keys that a box meets, if it is paired with another

    def rank(self) -> tuple[float, ...]:
        """Among equals, long runs in memory come first."""
        cost = 1 if all(x.is_describable for x in self.walks) else COST_WITHOUT_TMA
        return round(self.visited * cost, 3), -self.walks[0].box[-1], self.growth


@lru_cache(maxsize=4096)
def in_digits(formula: Expr, walks: Walks | None) -> Expr:
    """The formula in terms of the digits, which cost a kernel no division."""
    if walks is None:
        return formula
    formula = restate(formula, {x.variable: x.grid.token(x.grid.digits(x.variable)) for x in walks})
    pairs = (zip(x.grid.digits(x.variable), x.coordinates, strict=True) for x in walks)
    return restate(formula, {old: new for pair in pairs for old, new in pair})


def cell_counts(walks: Walks | None, queries: int, keys: int) -> tuple[int, int]:
    return (walks[0].cells, walks[1].cells) if walks else (cdiv(queries, CELL), cdiv(keys, CELL))


@lru_cache(maxsize=256)
def choose_walks(live: Expr, lengths: tuple[int, int] | None) -> Walks | None:
    """The boxes that leave the fewest live cells, judged by a sample of queries. None for token order."""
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
    cells = torch.tensor([0.17, 0.5, 0.83]).mul(queries // CELL).long()
    sample = (cells[:, None] * CELL + torch.linspace(0, CELL - 1, 4).long()).flatten()
    kept = _matrix(formula, sample, torch.arange(keys))
    in_token_order = cdiv(queries, CELL) * _boxes_met(kept, 4, CELL)
    share = WORTHWHILE_IF_ALL_PARTIAL if _boxes_met(~kept, 4, CELL) == cdiv(keys, CELL) else WORTHWHILE
    options = [option for pair in pairs for option in _options(formula, queries, keys, *pair)]
    worthwhile = (x for x in options if x.visited < share * in_token_order)
    best = min(worthwhile, key=Option.rank, default=None)
    return best.walks if best else None


def _options(formula: Expr, queries: int, keys: int, rows: Grid, columns: Grid) -> Iterator[Option]:
    """Every axis is judged alone, on the lines through a central query and through one of its keys.

    That finds too few boxes on a grid that cuts one of the mask's axes in two, so they must at least hold those keys.
    """
    centre = torch.tensor([min(max(rows.token([const(size // 2) for size in rows.shape]).value, 0), queries - 1)])
    seen = _matrix(formula, centre, torch.arange(keys))[0].nonzero()[:, 0]
    if not len(seen):
        return
    sides, dilations, met = [2**n for n in range(CELL.bit_length())], [], []
    for axis, coordinate in enumerate(columns.coordinates(KEY)):
        dilations.append(math.gcd(*at(coordinate, seen, seen).unique().diff().tolist()) or 1)
        own = _line(rows, centre, axis, dilations[-1])
        start = max(0, len(own) - SAMPLED_QUERIES) // 2 // CELL * CELL
        others = _line(columns, seen[len(seen) // 2, None], axis, dilations[-1])
        matrix = _matrix(formula, own[start : start + SAMPLED_QUERIES], others)
        met.append({side: _boxes_met(matrix, side, side) for side in sides})
    for box in product(sides, repeat=len(met)):
        if math.prod(box) == CELL and (box[-1] < CELL or max(dilations) > 1):
            growth, paired = _axis_to_pair(met, box, dilations, rows, columns)
            shared = tuple(dilations), box, paired
            walks = Walk(QUERY, queries, rows, *shared), Walk(KEY, keys, columns, *shared)
            boxes = math.prod(counts[side] for counts, side in zip(met, box, strict=True))
            yield Option(walks, walks[0].cells * max(boxes, len(seen) / CELL), growth)


def _axis_to_pair(
    met: list[dict[int, float]], box: tuple[int, ...], dilations: list[int], *grids: Grid
) -> tuple[float, int | None]:
    """The least growth of the keys that a box meets if one of its sides doubles, and the axis of that side."""

    def can_pair(axis: int) -> bool:
        even = all(cdiv(x.shape[axis], dilations[axis] * box[axis]) % 2 == 0 for x in grids)
        return even and box[axis] < CELL and met[axis][box[axis]] > 0

    axes = filter(can_pair, reversed(range(len(box))))
    growths = [(round(2 * met[axis][2 * box[axis]] / met[axis][box[axis]], 2), axis) for axis in axes]
    return min(growths, key=lambda pair: pair[0], default=(math.inf, None))


def _line(grid: Grid, token: Tensor, axis: int, dilation: int) -> Tensor:
    """The tokens of the same dilation group that differ from this one on one axis alone."""
    place = int(at(grid.coordinates(KEY)[axis], token, token))
    return token + (torch.arange(place % dilation, grid.shape[axis], dilation) - place) * grid.steps[axis]


def _matrix(formula: Expr, queries: Tensor, keys: Tensor) -> Tensor:
    return at(formula, queries[:, None], keys).view(len(queries), len(keys))


def _boxes_met(matrix: Tensor, height: int, width: int) -> float:
    """The mean number of live blocks in a row of blocks."""
    matrix = F.pad(matrix, (0, -matrix.size(1) % width, 0, -matrix.size(0) % height))
    live = matrix.unflatten(0, (-1, height)).any(1).unflatten(1, (-1, width)).any(2)
    return int(live.sum()) / len(live)
