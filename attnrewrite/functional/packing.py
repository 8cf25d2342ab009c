"""Grids of different shapes in one sequence. Their windows are data, so that one kernel serves every mix of shapes."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..spec import algebra as al
from ..spec.evaluate import at
from ..spec.expr import KEY, QUERY, Expr, load
from ..spec.grid import Grid
from ..spec.isolation import isolated
from ..spec.neighborhood import Window

BOXES = {1: (1,), 2: (8, 8), 3: (4, 4, 4)}  # tokens in a box lie together, and fill one tile


class Packing(NamedTuple):
    order: Tensor  # the tokens as the kernel visits them
    inverse: Tensor
    vectors: list[Tensor]  # for each axis, in that order: a token's label, and the first and last label that it sees


def mask(rank: int) -> Expr:
    def on(axis: int) -> Expr:
        label, first, last = (load(3 * axis + n, "int", (side,)) for n, side in enumerate((KEY, QUERY, QUERY)))
        return al.and_(al.le(first, label), al.le(label, last))

    return al.and_(*map(on, range(rank)))


@lru_cache(maxsize=32)
@isolated
def pack(grids: tuple[tuple[Window, ...], ...], device: torch.device) -> Packing:
    """No label on an axis is shared by two grids, or by two groups of a dilation."""
    orders, vectors, tokens, labels = [], [], 0, 0
    for windows in grids:
        order, own = _pack_one(windows)
        orders.append(order + tokens)
        vectors.append(own + labels)
        tokens, labels = tokens + len(order), int(vectors[-1].max()) + 1
    order = torch.cat(orders)
    return Packing(
        order.to(device), order.argsort().to(device), [x.to(device, copy=True) for x in torch.cat(vectors, 1)]
    )


@lru_cache(maxsize=256)
def _pack_one(windows: tuple[Window, ...]) -> tuple[Tensor, Tensor]:
    shape = tuple(window.length for window in windows)
    tokens, vectors = torch.arange(math.prod(shape)), []
    groups, boxes = torch.zeros_like(tokens), torch.zeros_like(tokens)
    for window, formula, side in zip(windows, Grid(shape).coordinates(QUERY), BOXES[len(shape)], strict=True):
        coordinate = at(formula, tokens, tokens)
        place, group = coordinate // window.dilation, coordinate % window.dilation
        first, last = (at(x, coordinate, coordinate).clamp(min=0) for x in window.limits(QUERY))
        vectors += [x + group * window.length for x in (place, first, last)]
        groups, boxes = groups * window.dilation + group, boxes * window.length + place // side
    order = (groups * len(tokens) + boxes).argsort(stable=True)
    return order, torch.stack(vectors)[:, order].int()
