"""The first step towards a tile map: the bounds of a mask's terms in each cell, or else a look at every pair.

The table of bounds has two lines for each term. A line holds the cells of the queries and of the keys, each padded to
whole groups, and then the groups of both.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from ...skeleton.early import admit_next_kernel
    from ...skeleton.generated import (
        BY_WORDS,
        CELL,
        GROUP,
        LIVE_IF_FALSE,
        LIVE_IF_TRUE,
        MASKED_IF_FALSE,
        MASKED_IF_TRUE,
        SPATIAL,
        TERMS,
        cells_of,
        is_full,
        is_live,
        note_terms,
        place,
        row_of_booleans,
    )

LIVE, MASKED = tl.constexpr(1), tl.constexpr(2)  # the bits of a classified cell
BEYOND = tl.constexpr(2**62)


@triton.jit
def groups_of(env: tl.tuple) -> tl.tuple:
    """How many groups of cells the queries have, and how many both sides."""
    rows = tl.cdiv(cells_of(env, 0), GROUP)
    return rows, rows + tl.cdiv(cells_of(env, 1), GROUP)


@triton.jit
def note(Table: tl.tensor, term: tl.constexpr, values: tl.tensor, real: tl.tensor, where: tl.tuple) -> None:
    group, groups = where
    values, beyond = tl.cast(values, tl.int64), tl.full([1, 1], BEYOND, tl.int64)
    least, greatest = tl.min(tl.where(real, values, beyond), 1), tl.max(tl.where(real, values, -beyond), 1)
    pitch = groups * (GROUP + 1)
    Table += 2 * term * pitch
    tl.store(Table + group * GROUP + tl.arange(0, GROUP), least)
    tl.store(Table + groups * GROUP + group, tl.min(least, 0))
    tl.store(Table + pitch + group * GROUP + tl.arange(0, GROUP), greatest)
    tl.store(Table + pitch + groups * GROUP + group, tl.max(greatest, 0))


@triton.jit
def bound_kernel(Table: tl.tensor, env: tl.tuple, heads: tl.tensor, DIGEST: tl.constexpr) -> None:
    """One program for each group of cells."""
    admit_next_kernel()
    query_groups, groups = groups_of(env)
    pair, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    Table += pair.to(tl.int64) * 2 * TERMS * groups * (GROUP + 1)
    cells, offsets = tl.arange(0, GROUP)[:, None], tl.arange(0, CELL)[None, :]
    if group < query_groups:
        rows = place((group * GROUP + cells) * CELL, offsets, 0)
        note_terms(Table, rows[0] < env[0], (group, groups), pair // heads, pair % heads, rows, env, 0)
    else:
        columns = place(((group - query_groups) * GROUP + cells) * CELL, offsets, 1)
        note_terms(Table, columns[0] < env[1], (group, groups), pair // heads, pair % heads, columns, env, 1)


@triton.jit
def classify_pairs(
    b: tl.tensor, h: tl.tensor, rows: tl.tuple, columns: tl.tuple, env: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    inside = (rows[0] < env[0]) & (columns[0] < env[1])
    live, masked = is_live(b, h, rows, columns, env), ~is_full(b, h, rows, columns, env)
    counts = tl.where(inside, tl.where(live, 1, 0) + tl.where(masked, 2**16, 0), 0)
    counts = tl.sum(tl.sum(counts.reshape(CELL, WIDTH, CELL), 2), 0)
    return tl.where(counts % 2**16 > 0, LIVE, 0) | tl.where(counts >= 2**16, MASKED, 0)


@triton.jit
def classify_words(
    b: tl.tensor, h: tl.tensor, i: tl.tensor, top: tl.tensor, first: tl.tensor, env: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """Counts the trues of a boolean matrix four at a time. Taken one by one, they are slower than the memory."""
    words = first * (CELL // 4) + tl.arange(0, WIDTH * CELL // 4)
    Row = row_of_booleans(b, h, i, env).to(tl.pointer_type(tl.int32))
    inside = (i < env[0]) & (words < tl.cdiv(env[1], 16) * 4)[None, :]
    lanes = tl.sum(tl.load(Row + words[None, :], inside, 0, eviction_policy="evict_first"), 0)
    trues = tl.zeros_like(lanes)
    for byte in tl.static_range(4):
        trues += tl.where(4 * words + byte < env[1], (lanes >> 8 * byte) & 255, 0)
    trues = tl.sum(trues.reshape(WIDTH, CELL // 4), 1)
    pairs = tl.minimum(env[0] - top, CELL) * tl.minimum(env[1] - (first + tl.arange(0, WIDTH)) * CELL, CELL)
    bits = tl.where(trues > 0, LIVE * LIVE_IF_TRUE + MASKED * MASKED_IF_TRUE, 0)
    return bits | tl.where(trues < pairs, LIVE * LIVE_IF_FALSE + MASKED * MASKED_IF_FALSE, 0)


@triton.jit(do_not_specialize=["low", "high"])
def classify_kernel(
    Cells: tl.tensor, env: tl.tuple, heads: tl.tensor, low: tl.tensor, high: tl.tensor,
    WIDTH: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """One program for `WIDTH` cells side by side. Nothing outside the band is read."""
    admit_next_kernel()
    down, across = cells_of(env, 0), cells_of(env, 1)
    line, first = tl.program_id(0) // tl.cdiv(across, WIDTH), tl.program_id(0) % tl.cdiv(across, WIDTH) * WIDTH
    b, h, top, left = line // down // heads, line // down % heads, line % down * CELL, first * CELL
    codes = tl.zeros([WIDTH], tl.int32)
    if SPATIAL | ((left + WIDTH * CELL - 1 - top >= low) & (left - top - CELL + 1 <= high)):
        rows = place(top, tl.arange(0, CELL)[:, None], 0)
        if BY_WORDS:
            codes = classify_words(b, h, rows[0], top, first, env, WIDTH)
        else:
            codes = classify_pairs(b, h, rows, place(left, tl.arange(0, WIDTH * CELL)[None, :], 1), env, WIDTH)
    cells = first + tl.arange(0, WIDTH)
    tl.store(Cells + line.to(tl.int64) * across + cells, codes.to(tl.int8), cells < across)
