"""Grids of different shapes as a few padded batches. Their windows are data, so one kernel serves every mix of shapes.

Each grid is a sample of its own: grids that shared a sequence would share tiles, and NaN would pass between them.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec import algebra as al
from ..spec.evaluate import at
from ..spec.expr import BATCH, KEY, QUERY, Expr, load
from ..spec.grid import Grid
from ..spec.isolation import isolated
from ..spec.neighborhood import Window

BOXES = {1: (1,), 2: (8, 8), 3: (4, 4, 4)}  # tokens in a box lie together, and fill one tile
MAX_WASTE = 1.125  # places in a batch for each token
FREE_PLACES_ON_CPU, FREE_PLACES = 64, 4096  # cost less than one more call
ALIGNMENT = 16  # tokens; Triton compiles anew when a length or stride stops being a multiple of this


class Packing(NamedTuple):
    order: Tensor  # the token at each place of the batches, one batch after another
    inverse: Tensor  # the place of each token
    # For each batch and axis, as `[grids, places]`: a token's label, and the first and last label that it sees.
    batches: list[list[Tensor]]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.order, self.inverse, *(x for vectors in self.batches for x in vectors)


def mask(rank: int) -> Expr:
    def on(axis: int) -> Expr:
        label, first, last = (load(3 * axis + n, "int", (BATCH, side)) for n, side in enumerate((KEY, QUERY, QUERY)))
        return al.and_(al.le(first, label), al.le(label, last))

    return al.and_(*map(on, range(rank)))


@lru_cache(maxsize=32)
@isolated
def pack(grids: tuple[tuple[Window, ...], ...], device: torch.device) -> Packing:
    """A grid is padded with copies of its own last token, which see no key and which no query sees."""
    packed = [_pack_one(windows) for windows in grids]
    lengths = [len(order) for order, _ in packed]
    starts = list(accumulate(lengths, initial=0))
    orders, batches, inverse, place = [], [], torch.empty(starts[-1], dtype=torch.int64), 0
    for members in _of_similar_length(lengths, FREE_PLACES_ON_CPU if device.type == "cpu" else FREE_PLACES):
        width, padded = math.ceil(lengths[members[0]] / ALIGNMENT) * ALIGNMENT, []
        for n in members:
            (order, vectors), missing = packed[n], width - lengths[n]
            inverse[order + starts[n]] = torch.arange(place, place + lengths[n])
            orders.append(F.pad(order, (0, missing), value=int(order[-1])) + starts[n])
            padded.append(torch.cat([vectors, _padding_for(vectors).expand(-1, missing)], 1))
            place += width
        batches.append([x.to(device, copy=True) for x in torch.stack(padded, 1)])
    return Packing(torch.cat(orders).to(device), inverse.to(device), batches)


def _of_similar_length(lengths: list[int], free: int) -> list[list[int]]:
    """The numbers of the grids in each batch, longest first."""
    batches: list[list[int]] = []
    tokens = 0  # in the last batch
    for n in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > MAX_WASTE * (tokens + lengths[n]) + free:
            batches.append([])
            tokens = 0
        batches[-1].append(n)
        tokens += lengths[n]
    return batches


def _padding_for(vectors: Tensor) -> Tensor:
    """A label past all others, and a range of labels that is empty."""
    beyond = int(vectors.max()) + 1
    return vectors.new_tensor([beyond, beyond, -1]).repeat(len(vectors) // 3)[:, None]


@lru_cache(maxsize=256)
def _pack_one(windows: tuple[Window, ...]) -> tuple[Tensor, Tensor]:
    """No label on an axis is shared by two groups of a dilation."""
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
