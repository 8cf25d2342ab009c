"""Loads and stores blocks of rows. A tensor comes as a pointer with strides, or as a descriptor with none.

`SIDE` is 0 for a tensor over the queries, and 1 for one over the keys.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from .generated import ALIGNMENT, RAGGED, WIDE, place


@triton.jit
def head_of(base: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    return base + tl.cast(b, tl.int64) * strides[0] + tl.cast(h, tl.int64) * strides[1]


@triton.jit
def row_pointers(
    X: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    if WIDE:
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    return head_of(X, strides, b, h) + rows * strides[2] + columns * strides[3]


@triton.jit
def aligned(stride: tl.tensor) -> tl.tensor:
    """The same stride, in a form from which the compiler sees that loads can be wide."""
    return stride // ALIGNMENT * ALIGNMENT


@triton.jit
def load_rows(
    X: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor, start: tl.tensor, env: tl.tuple,
    SIDE: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, INSIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`X` went through `layout.readable`. Zeros stand in for what lies beyond it; `INSIDE` says that no row does."""
    if strides is None:
        tile = X.load([b, h, start, 0]).reshape(ROWS, WIDTH)
    else:
        rows, columns = place(start, tl.arange(0, ROWS)[:, None], SIDE)[0], tl.arange(0, WIDTH)[None, :]
        steps = aligned(strides[0]), aligned(strides[1]), aligned(strides[2]), 1
        pointers = row_pointers(X, steps, b, h, rows, columns)
        if (INSIDE or not RAGGED) and DIM == WIDTH:
            tile = tl.load(pointers)
        elif DIM == WIDTH:
            tile = tl.load(pointers, rows < env[SIDE], 0.0)
        else:
            tile = tl.load(pointers, (rows < env[SIDE]) & (columns < aligned(DIM + ALIGNMENT - 1)), 0.0)
    return tile


@triton.jit
def store_rows(
    X: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor, start: tl.tensor, env: tl.tuple,
    SIDE: tl.constexpr, tile: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    if strides is None:
        X.store([b, h, start, 0], tile.to(X.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))
    else:
        rows = place(start, tl.arange(0, tile.shape[0])[:, None], SIDE)[0]
        columns = tl.arange(0, tile.shape[1])[None, :]
        inside = (rows < env[SIDE]) & (columns < DIM)
        tl.store(row_pointers(X, strides, b, h, rows, columns), tile.to(X.dtype.element_ty), inside)
