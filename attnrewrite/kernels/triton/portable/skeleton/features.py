"""Rows that are too wide for one tile, read a few features at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Strides
from ...skeleton.constants import ALIGNMENT, PRECISION
from ...skeleton.rows import aligned, aligned_strides, row_pointers


class Rows(NamedTuple):
    """Some tokens of one head, down a column."""

    starts: tl.tensor  # pointers
    real: tl.tensor


@triton.jit
def rows_in(X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> Rows:
    """`X` went through `copies.readable`."""
    return Rows(row_pointers(X, aligned_strides(strides), b, h, tokens, tl.zeros([1, 1], tl.int32)), tokens < length)


@triton.jit
def load_features(rows: Rows, first: tl.tensor, COUNT: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Zeros stand in for what lies beyond the tensor."""
    columns, inside = first + tl.arange(0, COUNT)[None, :], rows.real
    if DIM % COUNT != 0:
        inside &= columns < aligned(DIM + ALIGNMENT - 1)
    return tl.load(rows.starts + columns, inside, 0.0)


@triton.jit
def store_features(
    X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, tokens: tl.tensor, length: tl.tensor, first: tl.tensor,
    tile: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    columns = first + tl.arange(0, tile.shape[1])[None, :]
    pointers = row_pointers(X, strides, b, h, tokens, columns)
    tl.store(pointers, tile.to(X.dtype.element_ty), (tokens < length) & (columns < DIM))


@triton.jit
def row_products(left: Rows, right: Rows, DIM: tl.constexpr) -> tl.tensor:
    """`left @ right.T`. The steps are the same in every pass, so that all get the same bits."""
    STEP: tl.constexpr = 32 if left.starts.dtype.element_ty.is_fp32() else 64
    total = tl.zeros([left.starts.shape[0], right.starts.shape[0]], tl.float32)
    for first in range(0, DIM, STEP):
        a, b = load_features(left, first, STEP, DIM), load_features(right, first, STEP, DIM)
        total = tl.dot(a, tl.trans(b), total, input_precision=PRECISION)
    return total


@triton.jit
def dot_of_each_row(left: Rows, right: Rows, DIM: tl.constexpr) -> tl.tensor:
    STEP: tl.constexpr = 64
    total = tl.zeros([left.starts.shape[0], STEP], tl.float32)
    for first in range(0, DIM, STEP):
        total += load_features(left, first, STEP, DIM).to(tl.float32) * load_features(right, first, STEP, DIM)
    return tl.sum(total, 1)
