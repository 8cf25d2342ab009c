"""Classifies the cells of a tile map from a mask's formulas: 0 is empty, 1 partial and 2 full."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from .generated import is_full, is_live


@triton.jit(do_not_specialize=["low", "high"])
def classify_kernel(
    Cells: tl.tensor,
    env: tl.tuple,
    heads: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    CELL: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:
    across, down = tl.maximum(tl.cdiv(env[1], CELL), 2), tl.maximum(tl.cdiv(env[0], CELL), 2)
    line, left = tl.program_id(0) // across, tl.program_id(0) % across * CELL
    pair, top = line // down, line % down * CELL
    code = 0
    if (left + CELL - 1 - top >= low) & (left - top - CELL + 1 <= high):  # nothing outside the band is read
        i, j = top + tl.arange(0, CELL)[:, None], left + tl.arange(0, CELL)[None, :]
        inside = (i < env[0]) & (j < env[1])
        live = inside & is_live(pair // heads, pair % heads, i, j, env)
        masked = inside & ~is_full(pair // heads, pair % heads, i, j, env)
        code = tl.max(live.to(tl.int32)) * (2 - tl.max(masked.to(tl.int32)))
    tl.store(Cells + tl.program_id(0), tl.cast(code, tl.int8))
