"""Turns the findings of `survey.py` into the listings of a tile map. `tile_map.py` describes them.

A line is a row of cells on the `SIDE` of the queries, and else a column. A cell of a listing is `SCALE` by `SCALE`
cells of the survey. Whole groups of cells are ruled out at once, so the work follows the number of live cells.
"""

import triton
import triton.language as tl

from ...arguments import Inputs
from ...skeleton.constants import BOUNDED, CELL, GROUP, HEADER, ROOM_STEP, SHORT_LINE, TERMS
from ...skeleton.early import admit_next_kernel, await_inputs
from ...skeleton.formulas import cells_of, judge, place
from ...skeleton.structures import FULL_COUNT, KEY_SIDE, LIVE_COUNT, QUERY_SIDE
from .append import enter
from .survey import LIVE, MASKED, groups_of


@triton.jit
def judge_line(Table: tl.tensor, inputs: Inputs, line: tl.tensor, entries: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Whether these entries of the table may be live in the line, and whether they must be full."""
    query_groups, groups = groups_of(inputs)
    if SIDE == QUERY_SIDE:
        live, full = judge(Table, groups * (GROUP + 1), line, entries)
    else:
        live, full = judge(Table, groups * (GROUP + 1), entries, query_groups * GROUP + line)
    return tl.ravel(live), tl.ravel(full)


@triton.jit
def judge_cells(Findings: tl.tensor, inputs: Inputs, line: tl.tensor, cells: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Which of these cells are live, and which full. One with a missing token is never full."""
    across, real = cells_of(inputs, KEY_SIDE), cells < cells_of(inputs, 1 - SIDE)
    if BOUNDED:
        live, full = judge_line(
            Findings, inputs, line, tl.where(real, cells, 0) + (1 - SIDE) * groups_of(inputs).queries * GROUP, SIDE
        )
    else:
        offsets = line.to(tl.int64) * across + cells if SIDE == QUERY_SIDE else cells.to(tl.int64) * across + line
        code = tl.load(Findings + offsets, real, 0)
        live, full = (code & LIVE) != 0, (code & MASKED) == 0
    first, last = place(cells * CELL, 0, 1 - SIDE).token, place(cells * CELL, CELL - 1, 1 - SIDE).token
    return real & live, real & live & full & (tl.maximum(first, last) < inputs.lengths[1 - SIDE])


@triton.jit
def part_of(line: tl.tensor, n: tl.constexpr, inputs: Inputs, SIDE: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    return tl.minimum(line * SCALE + n, cells_of(inputs, SIDE) - 1)


@triton.jit
def cell_kinds(
    Findings: tl.tensor, inputs: Inputs, line: tl.tensor, cells: tl.tensor, SIDE: tl.constexpr, SCALE: tl.constexpr
) -> tl.tuple:
    """Which of these cells are full, and which partial."""
    live, full = cells < 0, cells >= 0
    for n in tl.static_range(SCALE * SCALE):
        fine_line = part_of(line, n // SCALE, inputs, SIDE, SCALE)
        also_live, also_full = judge_cells(Findings, inputs, fine_line, cells * SCALE + n % SCALE, SIDE)
        live, full = live | also_live, full & also_full
    return full.to(tl.int32), (live & ~full).to(tl.int32)


@triton.jit
def scan(
    Listing: tl.tensor, Findings: tl.tensor, inputs: Inputs, line: tl.tensor, partials: tl.tensor, SIDE: tl.constexpr,
    SCALE: tl.constexpr, WRITE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Counts full cells from zero, and partial ones from `partials`."""
    query_groups, all_groups = groups_of(inputs)
    count, fulls = tl.cdiv(cells_of(inputs, 1 - SIDE), GROUP), 0
    for first in range(0, count, GROUP):
        groups = first + tl.arange(0, GROUP)
        pending = groups < count
        if BOUNDED:
            entries = all_groups * GROUP + (1 - SIDE) * query_groups + tl.minimum(groups, count - 1)
            live = groups < 0
            for n in tl.static_range(SCALE):
                also_live, _full = judge_line(Findings, inputs, part_of(line, n, inputs, SIDE, SCALE), entries, SIDE)
                live |= also_live
            pending &= live
        for _ in range(tl.sum(pending.to(tl.int32))):
            group = tl.min(tl.where(pending, groups, count))
            pending &= groups > group
            cells = group * (GROUP // SCALE) + tl.arange(0, GROUP // SCALE)
            full, partial = cell_kinds(Findings, inputs, line, cells, SIDE, SCALE)
            if WRITE:
                enter(Listing, cells, full, partial, fulls, partials)
            fulls += tl.sum(full)
            partials += tl.sum(partial)
    return fulls, partials


@triton.jit
def write_listing(
    Listings: tl.tensor, Findings: tl.tensor, inputs: Inputs, pair: tl.tensor, line: tl.tensor, SIDE: tl.constexpr,
    SCALE: tl.constexpr, SHORT: tl.constexpr,
) -> None:  # fmt: skip
    lines = tl.cdiv(cells_of(inputs, SIDE), SCALE)
    room = tl.cdiv(HEADER + tl.cdiv(cells_of(inputs, 1 - SIDE), SCALE) + 1, ROOM_STEP) * ROOM_STEP
    Listing = Listings + (pair * tl.maximum(lines, 2) + line) * room
    await_inputs()
    if SHORT:
        cells = tl.arange(0, SHORT_LINE // SCALE)
        full, partial = cell_kinds(Findings, inputs, line, cells, SIDE, SCALE)
        fulls, partials = tl.sum(full), tl.sum(partial)
        enter(Listing, cells, full, partial, 0, fulls)
    else:
        fulls, partials = scan(Listing, Findings, inputs, line, line * 0, SIDE, SCALE, False)
        scan(Listing, Findings, inputs, line, fulls, SIDE, SCALE, True)
    tl.store(Listing + FULL_COUNT, fulls)
    tl.store(Listing + LIVE_COUNT, fulls + partials)


@triton.jit
def list_kernel(
    Findings: tl.tensor, listings: tl.tuple, inputs: Inputs, SHORT: tl.constexpr, DIGEST: tl.constexpr
) -> None:
    """One program for each line of each listing. A `SHORT` line is listed in one step."""
    admit_next_kernel()
    down, across = cells_of(inputs, QUERY_SIDE), cells_of(inputs, KEY_SIDE)
    lines = down + across
    if len(listings) > 2:
        lines += tl.cdiv(down, 2) + tl.cdiv(across, 2)
    pair, line = (tl.program_id(0) // lines).to(tl.int64), tl.program_id(0) % lines
    if BOUNDED:
        Findings += pair * 2 * TERMS * groups_of(inputs).total * (GROUP + 1)
    else:
        Findings += pair * down * across
    for n in tl.static_range(len(listings)):
        count = tl.cdiv(cells_of(inputs, n % 2), 1 + n // 2)
        if (line >= 0) & (line < count):
            write_listing(listings[n], Findings, inputs, pair, line, n % 2, 1 + n // 2, SHORT)
        line -= count
