"""The further products of a score for one tile, and their gradients. Generated functions call these.

In a product by distance, a square tile of side `n` meets `2 * n - 1` rows of the table. Its tokens are multiplied with
the `n` rows on either side of the tile's diagonal, and `skews.py` moves the results into place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Inputs, Strided
from .constants import ALIGNMENT, PRECISION, WIDE
from .skews import skewed
from .structures import QUERY_SIDE


class Window(NamedTuple):
    """The rows of a table for the pairs in which the other token comes earlier in its run, and for the rest."""

    earlier: tl.tensor
    later: tl.tensor


@triton.jit
def factor_rows(
    X: Strided, b: tl.tensor, h: tl.tensor, rows: tl.tensor, count: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """`X` went through `readable`, and has `count` rows. Zeros stand in for all others."""
    features = tl.arange(0, WIDTH)[None, :]
    start = X.pointer + tl.cast(b, tl.int64) * (X.strides[0] // ALIGNMENT * ALIGNMENT)
    start += tl.cast(h, tl.int64) * (X.strides[1] // ALIGNMENT * ALIGNMENT)
    pointers = start + (rows.to(tl.int64) if WIDE else rows) * (X.strides[2] // ALIGNMENT * ALIGNMENT) + features
    inside = (rows >= 0) & (rows < count)
    if DIM < WIDTH:
        inside = inside & (features < (DIM + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def add_to_factor(
    X: Strided, b: tl.tensor, h: tl.tensor, rows: tl.tensor, count: tl.tensor, grad: tl.tensor, DIM: tl.constexpr
) -> None:
    """`X` is dense. So if its features are adjacent, all other strides that count are multiples of `DIM`."""
    features = tl.arange(0, grad.shape[1])[None, :]
    batch_step, head_step, row_step, feature_step = X.strides
    if DIM % 16 != 0 and feature_step == 1:  # Triton itself sees only multiples of 16
        batch_step, head_step, row_step = batch_step // DIM * DIM, head_step // DIM * DIM, row_step // DIM * DIM
    start = X.pointer + tl.cast(b, tl.int64) * batch_step + tl.cast(h, tl.int64) * head_step
    inside = (rows >= 0) & (rows < count) & (features < DIM)
    if WIDE:
        rows, features = rows.to(tl.int64), features.to(tl.int64)
    tl.atomic_add(start + rows * row_step + features * feature_step, grad, inside, sem="relaxed")


@triton.jit
def times(tile: tl.tensor, rows: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(tile.to(rows.dtype), rows, total, input_precision=PRECISION)


@triton.jit
def aligned_tile(of_queries: tl.tensor, of_keys: tl.tensor, DOWN: tl.constexpr) -> tl.tensor:
    """`DOWN` is the side of the tile's rows. Both give the same bits, which for float32 takes the same order."""
    if DOWN == QUERY_SIDE:
        tile = tl.dot(of_queries, tl.trans(of_keys), input_precision=PRECISION)
    elif PRECISION == "bf16x6":
        tile = tl.trans(tl.dot(of_queries, tl.trans(of_keys), input_precision=PRECISION))
    else:
        tile = tl.dot(of_keys, tl.trans(of_queries), input_precision=PRECISION)
    return tile


@triton.jit
def distances_met(
    first_i: tl.tensor, first_j: tl.tensor, inputs: Inputs, SIDE: tl.constexpr, N: tl.constexpr
) -> Window:
    """The numbers of the rows, for a table that is multiplied with the tokens of `SIDE`."""
    diagonal, steps = first_j - first_i + inputs.lengths.queries - 1, tl.arange(0, N)[:, None]
    SIGN: tl.constexpr = 1 if SIDE == QUERY_SIDE else -1
    return Window(diagonal + (steps - N) * SIGN, diagonal + steps * SIGN)


@triton.jit
def distance_tile(tokens: tl.tensor, window: Window, TRANSPOSED: tl.constexpr) -> tl.tensor:
    earlier = tl.dot(tokens, tl.trans(window.earlier), input_precision=PRECISION)
    later = tl.dot(tokens, tl.trans(window.later), input_precision=PRECISION)
    tile = skewed(earlier, later, tokens.dtype)
    return tl.trans(tile) if TRANSPOSED else tile
