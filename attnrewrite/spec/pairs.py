"""A mask as a list of its pairs, in compressed rows (CSR), and how scattered those are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .evaluate import Block
from .expr import BATCH, HEAD, Expr

CELL = 64  # the side of the blocks that occupancy refers to
BLOCK_ELEMENTS = 2**24


class Pairs(NamedTuple):
    """Row `i` of batch `b` and head `h` has the columns `columns[offsets[b, h, i] : offsets[b, h, i + 1]]`."""

    offsets: Tensor  # int64 [batch or 1, heads or 1, rows + 1]
    columns: Tensor  # int32

    @staticmethod
    def of(lines: Tensor, columns: Tensor, shape: Sequence[int]) -> Pairs:
        """From the sorted lines of all pairs, counted through the `[batch, heads, rows]` of `shape`."""
        ends = torch.searchsorted(lines, torch.arange(math.prod(shape) + 1, device=lines.device))
        return Pairs(ends.unfold(0, shape[2] + 1, shape[2]).reshape(*shape[:2], -1).contiguous(), columns.int())

    def lines(self) -> Tensor:
        return torch.repeat_interleave(self.offsets.diff().flatten(), output_size=len(self.columns))

    def transposed(self, width: int) -> Pairs:
        lines, height = self.lines(), self.offsets.size(2) - 1
        by_column, order = (lines // height * width + self.columns).sort(stable=True)
        return Pairs.of(by_column, (lines % height)[order], (*self.offsets.shape[:2], width))

    def dense(self, width: int) -> Tensor:
        mask = self.columns.new_zeros((*self.offsets.shape[:2], self.offsets.size(2) - 1, width), dtype=torch.bool)
        mask.view(-1, width)[self.lines(), self.columns] = True
        return mask

    def occupancy(self, width: int) -> float:
        """See `Hints.occupancy`."""
        lines, height = self.lines(), self.offsets.size(2) - 1
        cells = (lines // height * height + lines % height // CELL) * width + self.columns // CELL
        return len(lines) / max(1, len(cells.unique()) * CELL**2)


def extents_of(mask: Expr, extents: Sequence[Any]) -> list[Any]:
    """With 1 for a batch or head axis that the mask does not depend on."""
    return [extents[0] if mask.uses(BATCH) else 1, extents[1] if mask.uses(HEAD) else 1, *extents[2:]]


def strips(
    mask: Expr,
    extents: Sequence[int],
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    device: torch.device,
    rows: int = CELL,
) -> Iterator[tuple[int, Tensor]]:
    """Matrices of whole rows, a multiple of `rows` at a time, each with its first line."""
    batch, heads, queries, keys = extents
    step = max(1, BLOCK_ELEMENTS // (keys * rows)) * rows
    for b, h, i in product(range(batch), range(heads), range(0, queries, step)):
        count = min(step, queries - i)
        strip = Block([(b, 1), (h, 1), (i, count), (0, keys)], tensors, sizes, device)(mask)
        yield (b * heads + h) * queries + i, strip.expand(1, 1, count, keys)[0, 0]


def pairs_of_mask(
    mask: Expr, extents: Sequence[int], tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device
) -> Pairs:
    found = [(first, strip.nonzero()) for first, strip in strips(mask, extents, tensors, sizes, device)]
    lines, columns = torch.cat([first + x[:, 0] for first, x in found]), torch.cat([x[:, 1] for _, x in found])
    return Pairs.of(lines, columns, extents[:3])


def occupancy_of_mask(mask: Expr, extents: Sequence[int], tensors: Sequence[Tensor], device: torch.device) -> float:
    pairs = cells = 0
    for _, strip in strips(mask, extents, tensors, (), device):
        strip = F.pad(strip, (0, -strip.size(1) % CELL, 0, -strip.size(0) % CELL))
        pairs += int(strip.count_nonzero())
        cells += int(strip.unflatten(1, (-1, CELL)).any(2).unflatten(0, (-1, CELL)).any(1).sum())
    return pairs / max(1, cells * CELL**2)
