"""The product of a tile of weights or gradients with the rows of one side."""

import triton
import triton.language as tl

from ...skeleton.constants import CONFINED, PRECISION, WARPS_BY_ROWS
from ...skeleton.formulas import keep
from ...skeleton.structures import Pairs
from ...skeleton.tiles import INF


@triton.jit
def add_product(
    acc: tl.tensor, tile: tl.tensor, rows: tl.tensor, inside: tl.tensor, pairs: Pairs, FULL: tl.constexpr
) -> tl.tensor:
    """`acc + tile @ rows`. If `CONFINED`, a masked pair adds nothing, though zero times NaN or infinity is NaN."""
    if CONFINED and not FULL:
        allowed, finite = tl.broadcast_to(inside & keep(pairs), tile.shape), tl.abs(rows.to(tl.float32)) < INF
        tile, rows = tl.where(allowed, tile, 0.0), tl.where(finite, rows, tl.zeros_like(rows))
        met = tl.dot(tl.where(allowed, 1.0, 0.0).to(tl.float16), tl.where(finite, 0.0, 1.0).to(tl.float16))
        acc += tl.where(met > 0, float("nan"), 0.0)
    return tl.dot(tile.to(rows.dtype), rows, acc, input_precision=PRECISION)


@triton.jit
def deal_rows_to_warps(tile: tl.tensor, DTYPE: tl.constexpr) -> None:
    """For the end of a step. Before Hopper, Triton deals a loop's products out to warps by the shape of the last one.

    If that is wider than high, each warp gets columns, and weights pass through shared memory. So this adds a high
    product. Triton keeps it for the empty assembly, and the assembler then drops it.
    """
    if WARPS_BY_ROWS:
        unused = tl.dot(tile.to(DTYPE), tl.full([tile.shape[1], 16], 1, DTYPE))
        tl.inline_asm_elementwise("", "=f,f", [unused], tl.float32, is_pure=False, pack=1)
