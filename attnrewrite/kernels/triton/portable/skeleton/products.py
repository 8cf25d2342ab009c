"""The product of a tile of weights or gradients with the rows of one side."""

import triton
import triton.language as tl

from ...skeleton.constants import CONFINED, PRECISION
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
