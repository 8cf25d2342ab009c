"""Appends cells to a listing, for a tile map or a work list."""

import triton
import triton.language as tl

from ...skeleton.constants import HEADER


@triton.jit
def enter(
    Listing: tl.tensor, cells: tl.tensor, full: tl.tensor, partial: tl.tensor, fulls: tl.tensor, partials: tl.tensor
) -> None:
    """Lists full cells from the place `fulls` on, and partial ones from `partials`."""
    ranks = tl.cumsum(full + (partial << 16), 0)
    places = tl.where(full > 0, fulls + (ranks & 0xFFFF), partials + (ranks >> 16))
    tl.store(Listing + HEADER - 1 + places, cells, full + partial > 0)
