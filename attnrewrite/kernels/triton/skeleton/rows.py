"""Loads and stores blocks of rows. A tensor comes as a pointer with strides, or as a descriptor with none.

`SIDE` says whether the rows are queries or keys.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from ..arguments import Inputs, Strides
from .constants import ALIGNMENT, JAGGED, PAGED, RAGGED, WIDE
from .formulas import find_in_pages, place
from .structures import KEY_SIDE


@triton.jit
def head_of(base: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    return base + tl.cast(b, tl.int64) * strides.batch + tl.cast(h, tl.int64) * strides.head


@triton.jit
def row_pointers(
    X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    if WIDE:
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    return head_of(X, strides, b, h) + rows * strides.row + columns * strides.column


@triton.jit
def origin(b: tl.tensor, inputs: Inputs, SIDE: tl.constexpr) -> tl.tensor:
    """What the first stride multiplies."""
    return inputs.sequence.starts[SIDE] if JAGGED else b


@triton.jit
def corner(b: tl.tensor, h: tl.tensor, start: tl.tensor, inputs: Inputs, SIDE: tl.constexpr) -> tl.tuple:
    """For a descriptor, which keeps a block within its sequence."""
    if JAGGED:
        outer, middle, row = to_ragged_indices(origin(b, inputs, SIDE), inputs.lengths[SIDE], start)
        coordinates: tl.tuple = outer, middle, h, row, 0
    else:
        coordinates = b, h, start, 0
    return coordinates


@triton.jit
def aligned(stride: tl.tensor) -> tl.tensor:
    """The same stride, in a form from which the compiler sees that loads can be wide."""
    return stride // ALIGNMENT * ALIGNMENT


@triton.jit
def aligned_strides(strides: Strides) -> Strides:
    return Strides(aligned(strides.batch), aligned(strides.head), aligned(strides.row), 1)


@triton.jit
def load_rows(
    X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, start: tl.tensor, inputs: Inputs, SIDE: tl.constexpr,
    ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, INSIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`X` went through `layout.readable`. Zeros stand in for what lies beyond it; `INSIDE` says that no row does."""
    if strides is None:
        tile = X.load(corner(b, h, start, inputs, SIDE)).reshape(ROWS, WIDTH)
    else:
        rows, columns = place(start, tl.arange(0, ROWS)[:, None], SIDE).token, tl.arange(0, WIDTH)[None, :]
        steps = aligned_strides(strides)
        if PAGED and SIDE == KEY_SIDE:
            page, in_page = find_in_pages(b, tl.minimum(rows, inputs.lengths.keys - 1), inputs)
            pointers = row_pointers(X, steps, page, h, in_page, columns)
        else:
            pointers = row_pointers(X, steps, origin(b, inputs, SIDE), h, rows, columns)
        if (INSIDE or not RAGGED) and DIM == WIDTH:
            tile = tl.load(pointers)
        elif DIM == WIDTH:
            tile = tl.load(pointers, rows < inputs.lengths[SIDE], 0.0)
        else:
            tile = tl.load(pointers, (rows < inputs.lengths[SIDE]) & (columns < aligned(DIM + ALIGNMENT - 1)), 0.0)
    return tile


@triton.jit
def store_rows(
    X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, start: tl.tensor, inputs: Inputs, SIDE: tl.constexpr,
    tile: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    if strides is None:
        X.store(corner(b, h, start, inputs, SIDE), tile.to(X.dtype).reshape(X.block_shape))
    else:
        rows = place(start, tl.arange(0, tile.shape[0])[:, None], SIDE).token
        columns = tl.arange(0, tile.shape[1])[None, :]
        pointers = row_pointers(X, strides, origin(b, inputs, SIDE), h, rows, columns)
        tl.store(pointers, tile.to(X.dtype.element_ty), (rows < inputs.lengths[SIDE]) & (columns < DIM))
