"""The tile map: a summary of a mask that is more than a band, made on the device.

It is an int8 tensor `[batch or 1, heads or 1, ceil(queries / CELL), ceil(keys / CELL)]`, at least 2 by 2.
A cell is 0 if nothing in it is live, 2 if nothing in it is masked, and else 1.
Kernels of any tile size read it through `visiting_order`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace

import torch
from torch import Tensor

from ...spec import Operands, text
from ...spec.algebra import compact
from ...spec.expr import BATCH, HEAD, Expr
from ..evaluate import band_limits
from ..fused import LIBRARY
from .build import build
from .codegen import classifier_source
from .device import cdiv, needs_wide_offsets, on_device_of, run
from .printer import Slots
from .tiling import Tiling

CELL = 64

LIBRARY.define(
    "tile_map(Tensor[] tensors, SymInt[] sizes, SymInt[] extents, str formulas, Device device) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)


def tile_map(tiling: Tiling, operands: Operands) -> Tensor:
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


def _allocate(
    tensors: Sequence[Tensor], sizes: list[int], extents: list[int], formulas: str, device: torch.device
) -> Tensor:
    sides = [torch.sym_max(2, cdiv(n, CELL)) for n in extents[2:]]  # a side of 1 would specialise a dynamic length
    return torch.empty((*extents[:2], *sides), dtype=torch.int8, device=device)


@lru_cache(maxsize=256)
def _classifier(formulas: str, slots: Slots, wide: bool) -> tuple[SimpleNamespace, Expr]:
    live, full = text.decode(json.loads(formulas))
    return build(classifier_source(live, full, slots, wide), "scalars", "classify"), live


def _fill(
    tensors: Sequence[Tensor], sizes: list[int], extents: list[int], formulas: str, device: torch.device
) -> Tensor:
    cells = _allocate(tensors, sizes, extents, formulas, device)
    kernels, live = _classifier(formulas, Slots(tuple(x.ndim for x in tensors)), needs_wide_offsets(tensors))
    env, band = (*extents[2:], *Slots.pack(tensors), *sizes), band_limits(live, sizes, *extents[2:])
    with on_device_of(cells):
        run(kernels.classify_kernel, cells.numel(), cells, env, extents[1], *band, CELL, kernels.DIGEST)
    return cells


LIBRARY.impl("tile_map", _fill, "CompositeExplicitAutograd")
torch.library.register_fake("attnrewrite::tile_map", _allocate, lib=LIBRARY)


def visiting_order(cells: Tensor, lengths: tuple[int, int], own: int, other: int) -> Tensor:
    """For each block of the map's rows: the count of full tiles, the count of live tiles, then all tiles by kind.

    `own` and `other` are the tile's sides. Pass a transposed map and lengths for programs that own keys.
    """
    blocks = cdiv(lengths[0], own)
    order = cells.new_empty((*cells.shape[:2], blocks, 2 + cdiv(lengths[1], other)), dtype=torch.int32)
    programs = cells.size(0) * cells.size(1) * blocks
    strides = (0, cells.size(2) * cells.size(3), *cells.stride()[2:])
    run(build("", "order").order_kernel, programs, cells, order, strides, *lengths, own, other, CELL, num_warps=1)
    return order
