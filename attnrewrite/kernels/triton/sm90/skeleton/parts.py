"""Merges, in a fixed order, the results of programs that have split the keys of a block of wide queries among them.

A *part* has a row for each query of the block: its sums of values, and at the end its peak, total and score bound.
"""

import triton
import triton.language as tl

from ...arguments import Inputs, Strides
from ...portable.skeleton.features import store_features
from ...portable.skeleton.merging import as_one, merged, no_parts
from ...shapes import PART_WIDTH
from ...skeleton.constants import CELL, REVISIT, VALUE_BLOCK, VALUE_DIM
from ...skeleton.early import await_inputs
from ...skeleton.softmax import Running, finish, needs_revisit
from ...skeleton.structures import QUERY_SIDE
from ...skeleton.tiles import INF, locate, pair_of, pitch_of

WIDTH = tl.constexpr(PART_WIDTH)
PEAK_COLUMN, TOTAL_COLUMN, BOUND_COLUMN = (tl.constexpr(PART_WIDTH - n) for n in (1, 2, 3))


@triton.jit
def row_of_part(Parts: tl.tensor, part: tl.tensor, row: tl.tensor) -> tl.tensor:
    return Parts + (part * CELL + row) * WIDTH


@triton.jit(do_not_specialize=["wave", "last_wave", "items", "whole", "parts"])
def merge_kernel(
    Out: tl.tensor, Spare: tl.tensor, Stats: tl.tensor, Parts: tl.tensor, inputs: Inputs, out_strides: Strides,
    heads: tl.tensor, wave: tl.tensor, last_wave: tl.tensor, items: tl.tensor, whole: tl.tensor, parts: tl.tensor,
    ROWS: tl.constexpr, AT_ONCE: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a few rows of one of the `items` that follow the `whole` ones."""
    block, rows = tl.program_id(0) // (CELL // ROWS), tl.program_id(0) % (CELL // ROWS) * ROWS + tl.arange(0, ROWS)
    b, h, first = locate(inputs, heads, wave, last_wave, whole + block, items, QUERY_SIDE, CELL)
    i, queries, features = first + rows, inputs.lengths.queries, tl.arange(0, VALUE_BLOCK)
    if tl.min(i, 0) >= pitch_of(inputs):
        return
    await_inputs()
    state = no_parts(AT_ONCE, ROWS)
    for start in range(0, parts, AT_ONCE):
        numbers = start + tl.arange(0, AT_ONCE)[:, None]
        Row = row_of_part(Parts, block + numbers * (items - whole), rows[None, :])
        real = (numbers < parts) & (i < queries)[None, :]
        acc = tl.load(Row[:, :, None] + features, real[:, :, None] & (features < VALUE_DIM), 0.0)
        peak, total = tl.load(Row + PEAK_COLUMN, real, -INF), tl.load(Row + TOTAL_COLUMN, real, 0.0)
        state = merged(state, Running(acc, peak, total))
    acc, peak, total = as_one(state)
    marks = None
    if REVISIT:
        bound = tl.load(row_of_part(Parts, block, rows) + BOUND_COLUMN)
        marks = needs_revisit(peak, bound, i < queries, Out.dtype.element_ty)
    out = finish(acc, peak, total, marks, Stats, pair_of(b, h, heads), i, inputs)
    store_features(Out, out_strides, b, h, i[:, None], queries, 0, out, VALUE_DIM)
    if Spare is not None:
        store_features(Spare, out_strides, b, h, i[:, None], queries, 0, out, VALUE_DIM)
