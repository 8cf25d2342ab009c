"""The first step towards a tile map: the bounds of a mask's terms in each cell, or else a look at every pair."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Inputs
from ...skeleton.constants import (
    BY_CORNERS,
    BY_WORDS,
    CELL,
    GROUP,
    LIVE_IF_FALSE,
    LIVE_IF_TRUE,
    MASKED_IF_FALSE,
    MASKED_IF_TRUE,
    SPATIAL,
    TERMS,
)
from ...skeleton.early import admit_next_kernel
from ...skeleton.formulas import cells_of, is_full, is_live, judge_cells, place, row_of_booleans
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Place
from .bounds import note_terms

LIVE, MASKED = tl.constexpr(1), tl.constexpr(2)  # the bits of a classified cell


class Groups(NamedTuple):
    """How many groups of cells the queries have, and how many both sides."""

    queries: tl.tensor
    total: tl.tensor


@triton.jit
def groups_of(inputs: Inputs) -> Groups:
    rows = tl.cdiv(cells_of(inputs, QUERY_SIDE), GROUP)
    return Groups(rows, rows + tl.cdiv(cells_of(inputs, KEY_SIDE), GROUP))


@triton.jit
def bound_kernel(Table: tl.tensor, inputs: Inputs, heads: tl.tensor, DIGEST: tl.constexpr) -> None:
    """One program for each group of cells."""
    admit_next_kernel()
    query_groups, groups = groups_of(inputs)
    pair, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    Table += pair.to(tl.int64) * 2 * TERMS * groups * (GROUP + 1)
    b, h = pair // heads, pair % heads
    if group < query_groups:
        note_terms(Table, group * GROUP, group, groups, b, h, inputs, QUERY_SIDE)
    else:
        note_terms(Table, (group - query_groups) * GROUP, group, groups, b, h, inputs, KEY_SIDE)


@triton.jit
def classify_pairs(
    b: tl.tensor, h: tl.tensor, rows: Place, columns: Place, inputs: Inputs, WIDTH: tl.constexpr
) -> tl.tensor:
    inside = (rows.token < inputs.lengths.queries) & (columns.token < inputs.lengths.keys)
    live, masked = is_live(b, h, rows, columns, inputs), ~is_full(b, h, rows, columns, inputs)
    counts = tl.where(inside, tl.where(live, 1, 0) + tl.where(masked, 2**16, 0), 0)
    counts = tl.sum(tl.sum(counts.reshape(CELL, WIDTH, CELL), 2), 0)
    return tl.where(counts % 2**16 > 0, LIVE, 0) | tl.where(counts >= 2**16, MASKED, 0)


@triton.jit
def classify_words(
    b: tl.tensor, h: tl.tensor, i: tl.tensor, top: tl.tensor, first: tl.tensor, inputs: Inputs, WIDTH: tl.constexpr
) -> tl.tensor:
    """Counts the trues of a boolean matrix four at a time. Taken one by one, they are slower than the memory."""
    words = first * (CELL // 4) + tl.arange(0, WIDTH * CELL // 4)
    Row = row_of_booleans(b, h, i, inputs).to(tl.pointer_type(tl.int32))
    inside = (i < inputs.lengths.queries) & (words < tl.cdiv(inputs.lengths.keys, 16) * 4)[None, :]
    lanes = tl.sum(tl.load(Row + words[None, :], inside, 0, eviction_policy="evict_first"), 0)
    trues = tl.zeros_like(lanes)
    for byte in tl.static_range(4):
        trues += tl.where(4 * words + byte < inputs.lengths.keys, (lanes >> 8 * byte) & 255, 0)
    trues = tl.sum(trues.reshape(WIDTH, CELL // 4), 1)
    height = tl.minimum(inputs.lengths.queries - top, CELL)
    pairs = height * tl.minimum(inputs.lengths.keys - (first + tl.arange(0, WIDTH)) * CELL, CELL)
    bits = tl.where(trues > 0, LIVE * LIVE_IF_TRUE + MASKED * MASKED_IF_TRUE, 0)
    return bits | tl.where(trues < pairs, LIVE * LIVE_IF_FALSE + MASKED * MASKED_IF_FALSE, 0)


@triton.jit
def classify_corners(
    b: tl.tensor, h: tl.tensor, top: tl.tensor, first: tl.tensor, inputs: Inputs, WIDTH: tl.constexpr
) -> tl.tensor:
    last_query, last_key = inputs.lengths.queries - 1, inputs.lengths.keys - 1
    left = tl.minimum(first + tl.arange(0, WIDTH), last_key // CELL) * CELL
    bottom, right = tl.minimum(top + CELL - 1, last_query), tl.minimum(left + CELL - 1, last_key)
    live, full = judge_cells(b, h, top, bottom, left, right, inputs)
    return tl.where(tl.ravel(live), LIVE, 0) | tl.where(tl.ravel(full), 0, MASKED)


@triton.jit(do_not_specialize=["low", "high"])
def classify_kernel(
    Cells: tl.tensor, inputs: Inputs, heads: tl.tensor, low: tl.tensor, high: tl.tensor,
    WIDTH: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """One program for `WIDTH` cells side by side. Nothing outside the band is read."""
    admit_next_kernel()
    down, across = cells_of(inputs, QUERY_SIDE), cells_of(inputs, KEY_SIDE)
    line, first = tl.program_id(0) // tl.cdiv(across, WIDTH), tl.program_id(0) % tl.cdiv(across, WIDTH) * WIDTH
    b, h, top, left = line // down // heads, line // down % heads, line % down * CELL, first * CELL
    codes = tl.zeros([WIDTH], tl.int32)
    if SPATIAL | ((left + WIDTH * CELL - 1 - top >= low) & (left - top - CELL + 1 <= high)):
        rows = place(top, tl.arange(0, CELL)[:, None], QUERY_SIDE)
        if BY_CORNERS:
            codes = classify_corners(b, h, top, first, inputs, WIDTH)
        elif BY_WORDS:
            codes = classify_words(b, h, rows.token, top, first, inputs, WIDTH)
        else:
            columns = place(left, tl.arange(0, WIDTH * CELL)[None, :], KEY_SIDE)
            codes = classify_pairs(b, h, rows, columns, inputs, WIDTH)
    cells = first + tl.arange(0, WIDTH)
    tl.store(Cells + line.to(tl.int64) * across + cells, codes.to(tl.int8), cells < across)
