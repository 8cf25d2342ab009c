"""A thumbnail of a mask, for the report."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .evaluate import Block
from .expr import KEY, QUERY, Expr
from .isolation import isolated
from .masks import positional

SIDE = 32  # cells
SAMPLES = 32  # of the queries and of the keys in a cell; a shorter side is read whole


class Picture(NamedTuple):
    rows: tuple[str, ...]  # a digit for each cell: 0 if it is empty, 9 if it is full
    density: float
    is_bound: bool  # data, the batch or the head may mask more


@lru_cache(maxsize=256)
@isolated
def picture_of(mask: Expr, queries: int, keys: int, sizes: tuple[int, ...]) -> Picture:
    known, generator = positional(mask, sizes=True), torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        i, rows, heights = _samples(queries, keys, generator)
        j, columns, widths = (x.T for x in _samples(keys, queries, generator))
        live = Block((), (), sizes, torch.device("cpu"))(known, {QUERY: i, KEY: j}).expand(1, 1, len(rows), j.size(1))
        cells = (rows * SIDE + columns).flatten()
        counts, totals = (torch.bincount(cells, x, SIDE**2).view(SIDE, SIDE) for x in (live.flatten().double(), None))
        shares = (counts / totals)[: min(SIDE, queries), : min(SIDE, keys)]
        digits = torch.where(shares == 1, 9, (shares * 8).ceil().long())
        density = float((live * heights * widths).sum())
    return Picture(tuple("".join(map(str, row)) for row in digits.tolist()), round(density, 6), known is not mask)


def _samples(length: int, other: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Positions, their cells and their weights. Each pair is drawn anew, as a stride could miss a dilation."""
    count, width = min(length, SIDE * SAMPLES), min(other, SIDE * SAMPLES)
    starts = torch.arange(count + 1)[:, None] * length // count
    steps = starts.diff(dim=0)
    positions = starts[:-1] + (torch.rand(count, width, generator=generator) * steps).long()
    return positions, torch.arange(count)[:, None] * min(SIDE, length) // count, steps.double() / length
