"""Turns a tile map into FlashAttention 4's lists of partial and full blocks, on the device."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....runtime import faults
from ....runtime.library import define
from ....runtime.numbers import greatest
from ....spec import AttentionSpec, Operands
from ....spec.expr import SCORE, Expr
from ...triton.device import cdiv
from ...triton.shapes import CELL, HEADER
from ...triton.skipping.listings import FULL_COUNT, LIVE_COUNT, TileMap
from ...triton.skipping.tile_map import check_tile_map, tile_map

EMPTY, PARTIAL, FULL = 0, 1, 2


class BlockSize(NamedTuple):
    queries: int
    keys: int


class BlockLists(NamedTuple):
    """For each row of blocks, or for each column. The first axis has the partial blocks, and then the full ones.

    The axes of lines and of entries have room for two at least, as a single one would specialise a dynamic length.
    """

    counts: Tensor  # int32 [2, batch or 1, heads or 1, lines]
    indices: Tensor  # int32 [2, batch or 1, heads or 1, lines, entries], rising: only the last block is cut to length

    def as_arguments(self, lines: int, entries: int) -> tuple[Tensor, ...]:
        counts, indices = self.counts.contiguous()[..., :lines], self.indices.contiguous()[..., :lines, :entries]
        return counts[0], indices[0], counts[1], indices[1]


def block_size(is_hopper: bool, dim: int) -> BlockSize:
    """The smallest that the tiles of both passes divide."""
    if is_hopper:
        return BlockSize(128, 128 if dim <= 128 else 64)
    return BlockSize(256, 256 if dim == 192 else 128)


def block_lists(keep: Expr, operands: Operands, size: BlockSize, by_key: bool) -> BlockLists:
    """As operators of the graph, which layers with the same mask share."""
    listing = TileMap.from_list(tile_map(_mask_alone(keep), operands)).cells.by_query
    return BlockLists(*BLOCK_LISTS(listing, *operands.extents[2:], *size, by_key))


def warn_if_unmapped(keep: Expr, device: torch.device) -> None:
    """Where Triton cannot build the tile map's kernels, that lists every cell as partial."""
    try:
        check_tile_map(_mask_alone(keep), device, False)
    except RuntimeError as error:
        faults.warn("the tile map for FlashAttention 4", "a pass over all blocks", str(error))


@lru_cache(maxsize=1024)
def _mask_alone(keep: Expr) -> AttentionSpec:
    """Without lengths, so that the cells hold tokens in their own order, and never boxes of a grid."""
    return AttentionSpec(SCORE, keep)


def _empty(listing: Tensor, queries: Any, keys: Any, height: int, width: int, by_key: bool) -> list[Tensor]:
    blocks = [greatest(2, cdiv(queries, height)), greatest(2, cdiv(keys, width))]
    shape: list[Any] = [2, *listing.shape[:2], *(reversed(blocks) if by_key else blocks)]
    return [listing.new_empty(shape[:-1]), listing.new_empty(shape)]


def _make(listing: Tensor, queries: int, keys: int, height: int, width: int, by_key: bool) -> list[Tensor]:
    cells = _kinds_of_cells(listing[:, :, : cdiv(queries, CELL)], cdiv(keys, CELL))
    down, across = max(2, cdiv(queries, height)), max(2, cdiv(keys, width))
    margins = 0, across * width // CELL - cells.size(3), 0, down * height // CELL - cells.size(2)

    def by_block(outside: int) -> Tensor:
        return F.pad(cells, margins, value=outside).unflatten(3, (across, -1)).unflatten(2, (down, -1))

    live, whole = by_block(EMPTY).amax((3, 5)) != EMPTY, by_block(FULL).amin((3, 5)) == FULL
    listed = torch.stack([live & ~whole, live & whole]).to(torch.int8)
    listed = listed.mT.contiguous() if by_key else listed
    return [listed.sum(-1, dtype=torch.int32), listed.argsort(dim=-1, descending=True, stable=True).int().contiguous()]


def _kinds_of_cells(listing: Tensor, across: int) -> Tensor:
    """The entries past a line's count hold anything, and go to a spare column."""
    places = torch.arange(across, device=listing.device)
    live, full = (places < listing[..., count, None] for count in (LIVE_COUNT, FULL_COUNT))
    columns = listing[..., HEADER : HEADER + across].where(live, across).long()
    kinds = listing.new_zeros((*listing.shape[:3], across + 1), dtype=torch.int8)
    return kinds.scatter_(3, columns, full.to(torch.int8) + PARTIAL)[..., :across]


SCHEMA = "block_lists(Tensor listing, SymInt queries, SymInt keys, int height, int width, bool by_key) -> Tensor[]"
BLOCK_LISTS = define(SCHEMA, _make, _empty, None)
