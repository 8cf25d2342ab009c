"""Neighbourhood attention as NATTEN defines it: its mask as a formula, and the proof that a formula is that mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from . import algebra as al
from . import linear
from .evaluate import at
from .expr import KEY, MAX_NODES, QUERY, TRUE, Expr, const, find
from .grid import Grid, possible_grids, restate
from .isolation import isolated
from .masks import positional

MAX_RANK = 3


@dataclass(frozen=True)
class Window:
    """One axis. Tokens `dilation` apart form a group, and in it each run of `stride` queries shares one window.

    At a border the window shifts inwards and keeps its size. A causal one ends at its query.
    """

    length: int
    size: int
    stride: int = 1
    dilation: int = 1
    causal: bool = False

    def limits(self, i: Expr) -> tuple[Expr, Expr]:
        """The first and last key of a query, counted within its group."""
        dilation, stride = const(self.dilation), const(self.stride)
        place = al.floordiv(i, dilation)
        end = al.floordiv(al.sub(const(self.length - 1), al.mod(i, dilation)), dilation)
        leader = place
        if self.stride > 1:
            ahead = const(self.stride - 1 if self.causal else self.stride // 2)
            leader = al.apply("minimum", al.add(al.mul(al.floordiv(place, stride), stride), ahead), end)
        reach = const(self.size - 1)
        if self.causal:
            return al.sub(leader, reach), place
        first = al.clamp(al.sub(leader, const(self.size // 2)), const(0), al.sub(end, reach))
        return first, al.add(first, reach)

    def mask(self, i: Expr, j: Expr) -> Expr:
        dilation, (first, last) = const(self.dilation), self.limits(i)
        place = al.floordiv(j, dilation)
        return al.and_(al.le(first, place), al.le(place, last), al.eq(al.mod(i, dilation), al.mod(j, dilation)))


def mask_of(windows: Sequence[Window]) -> Expr:
    grid = Grid(tuple(x.length for x in windows))
    return al.and_(*map(Window.mask, windows, grid.coordinates(QUERY), grid.coordinates(KEY)))


@lru_cache(maxsize=256)
def recognise(mask: Expr, lengths: tuple[int, int] | None) -> tuple[Window, ...] | None:
    """The windows whose mask is exactly this one, whatever arithmetic spells it."""
    if not lengths or lengths[0] != lengths[1] or mask is TRUE or positional(mask) is not mask:
        return None
    if linear.may_overflow(mask):
        return None
    for grid in possible_grids(mask, lengths[0], QUERY, KEY):
        complete = not grid.lead and math.prod(grid.shape) == lengths[0]
        if complete and len(grid.shape) <= MAX_RANK and (by_axis := _separate(mask, grid)):
            windows = [_fit(parts, length) for parts, length in zip(by_axis, grid.shape, strict=True)]
            if all(windows):
                return tuple(filter(None, windows))
    return None


def _separate(mask: Expr, grid: Grid) -> list[list[Expr]] | None:
    """For each axis, the conditions on it, with `i` and `j` for its coordinates."""
    by_axis: list[list[Expr]] = [[] for _ in grid.shape]
    for part in al.operands("and", restate(mask, {x: grid.token(grid.digits(x)) for x in (QUERY, KEY)})):
        digits = find("digit", part)
        if len(axes := {x.value[0] for x in digits}) != 1:
            return None
        by_axis[axes.pop()].append(al.substitute(part, {x: x.args[0] for x in digits}))
    return by_axis


@lru_cache(maxsize=MAX_NODES)
def _direction(x: Expr) -> int | None:
    """1 if an integer never falls as the key rises, -1 if it never rises, 0 if it stays, None if unknown."""
    if not x.uses(KEY) or x is KEY:
        return int(x is KEY)
    directions = set(map(_direction, x.args)) - {0}
    if len(directions) != 1 or (direction := directions.pop()) is None:
        return None
    if x.op in ("mul", "floordiv") and x.args[1].is_const:
        return direction if x.args[1].value > 0 else -direction
    return direction if x.op in ("add", "maximum", "minimum") else None


def _period(part: Expr) -> int | None:
    """If the key only occurs in one remainder of a sum, its divisor."""
    remainders = [x for x in find("mod", part) if x.uses(KEY)]
    if len(remainders) != 1 or al.substitute(part, {remainders[0]: QUERY}).uses(KEY):
        return None
    dividend, divisor = remainders[0].args
    linear_in_key = all(term is KEY or not term.uses(KEY) for term in linear.terms(dividend))
    return divisor.value if linear_in_key and divisor.is_const else None


def _first_key(holds: Expr, queries: Tensor) -> Tensor:
    """By bisection, for a condition that stays true once it is; the length where it never is."""
    low, high = torch.zeros_like(queries), torch.full_like(queries, len(queries))
    for _ in range(len(queries).bit_length()):
        middle = (low + high) // 2
        found = at(holds, queries, middle) | (low == high)
        low, high = torch.where(found, low, middle + 1), torch.where(found, middle, high)
    return low


@isolated
def _fit(parts: list[Expr], length: int) -> Window | None:
    """Finds every query's first and last key, and compares them with those of the windows that could give them."""
    queries, dilation = torch.arange(length), 1
    first, last = torch.zeros_like(queries), torch.full_like(queries, length - 1)
    for part in parts:
        if period := _period(part):
            same_group = al.eq(al.mod(QUERY, const(period)), KEY)
            keys = (torch.tensor(j) for j in range(period))
            if dilation > 1 or not all((at(part, queries, j) == at(same_group, queries, j)).all() for j in keys):
                return None
            dilation = period
        elif part.op == "le" and part.args[1] is const(0) and (direction := _direction(part.args[0])):
            if direction < 0:
                first = first.maximum(_first_key(part, queries))
            else:
                last = last.minimum(_first_key(al.not_(part), queries) - 1)
        else:
            return None
    group = queries % dilation
    first, last = -((group - first) // dilation), (last - group) // dilation
    size = int((last - first).max()) + 1
    if size < 1 or size * dilation > length:
        return None
    moves = math.gcd(*(first[::dilation].diff().nonzero()[:, 0] + 1).tolist()) or 1
    for stride in (n for n in range(1, size + 1) if moves % n == 0):
        window = Window(length, size, stride, dilation, causal=torch.equal(last, queries // dilation))
        own_first, own_last = (at(x, queries, queries) for x in window.limits(QUERY))
        if (own_first.clamp(min=0) == first).all() and (own_last == last).all():
            return window
    return None
