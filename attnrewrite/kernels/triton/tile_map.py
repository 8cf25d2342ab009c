"""The tile map: a summary of a mask that is more than a band, made on the device.

The pairs are cut into cells of `CELL` by `CELL`. A cell is empty if nothing in it is live, full if nothing in it is
masked, and else partial. The map is two int32 tensors `[batch or 1, heads or 1, lines, 3 + cells in a line]`: a listing
for each row of cells, and one for each column. A listing holds the count of full cells, the count of live ones, all
the cells (full, then partial, then empty), and a spare entry that kernels may read ahead.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...spec import Operands, text
from ...spec.algebra import compact
from ...spec.expr import BATCH, HEAD, Expr
from ..evaluate import band_limits
from ..fused import LIBRARY
from .build import build
from .codegen import classifier_source
from .device import Launch, cdiv
from .layout import Layout, layout_of, needs_wide_offsets
from .printer import Slots
from .shapes import CELL
from .tiling import Tiling

LIBRARY.define(
    "tile_map(Tensor[] tensors, SymInt[] sizes, SymInt[] extents, str formulas, Device device) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)


def tile_map(tiling: Tiling, operands: Operands) -> list[Tensor]:
    """The call names only what the mask depends on, so that it is the same call in every layer that shares the mask."""
    (live, full), tensors, sizes = compact(tiling.live, tiling.full)
    batch, heads, queries, keys = operands.extents
    extents = [n if live.uses(axis) or full.uses(axis) else 1 for n, axis in ((batch, BATCH), (heads, HEAD))]
    return torch.ops.attnrewrite.tile_map(
        [operands.tensors[n] for n in tensors],
        [operands.sizes[n] for n in sizes],
        [*extents, queries, keys],
        json.dumps(text.encode(live, full), separators=(",", ":")),
        operands.q.device,
    )


def _sides(extents: Sequence[int]) -> list[int]:
    return [torch.sym_max(2, cdiv(n, CELL)) for n in extents[2:]]  # a side of 1 would specialise a dynamic length


def _allocate(
    tensors: Sequence[Tensor], sizes: list[int], extents: list[int], formulas: str, device: torch.device
) -> list[Tensor]:
    return [
        torch.empty((*extents[:2], lines, 3 + cdiv(length, CELL)), dtype=torch.int32, device=device)
        for lines, length in zip(_sides(extents), (extents[3], extents[2]), strict=True)
    ]


@lru_cache(maxsize=256)
def _classifier(formulas: str, slots: Slots, wide: bool) -> tuple[SimpleNamespace, Expr]:
    live, full = text.decode(json.loads(formulas))
    return build(classifier_source(live, full, slots, wide), "scalars", "classify"), live


@lru_cache(maxsize=256)
def _prepare(
    layouts: tuple[Layout, ...], sizes: tuple[int, ...], extents: tuple[int, ...], formulas: str, device: torch.device
) -> tuple[Launch, tuple[Any, ...], Launch]:
    """The launch that classifies the cells, its fixed arguments, and the launch that lists them."""
    kernels, live = _classifier(formulas, Slots.of(layouts), needs_wide_offsets(layouts))
    pairs, (down, across) = extents[0] * extents[1], _sides(extents)
    return (
        Launch(kernels.classify_kernel, device, pairs * down * across),
        (extents[1], *band_limits(live, list(sizes), *extents[2:]), CELL, kernels.DIGEST),
        Launch(build("", "order").order_kernel, device, pairs * (down + across), num_warps=1),
    )


def _fill(
    tensors: Sequence[Tensor], sizes: list[int], extents: list[int], formulas: str, device: torch.device
) -> list[Tensor]:
    listings = _allocate(tensors, sizes, extents, formulas, device)
    cells = listings[0].new_empty((*listings[0].shape[:3], listings[1].size(2)), dtype=torch.int8)
    layouts = tuple(map(layout_of, tensors))
    classify, fixed, order = _prepare(layouts, tuple(sizes), tuple(extents), formulas, cells.device)
    classify(cells, (*extents[2:], *Slots.pack(tensors), *sizes), *fixed)
    order(cells, *listings, *extents[2:], CELL)
    return listings


LIBRARY.impl("tile_map", _fill, "CompositeExplicitAutograd")
torch.library.register_fake("attnrewrite::tile_map", _allocate, lib=LIBRARY)
