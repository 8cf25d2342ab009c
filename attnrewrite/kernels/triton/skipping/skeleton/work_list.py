"""Writes the work list of jagged sequences, which `../work_list.py` describes.

`SIDE` says whether blocks are of queries or of keys. Gap `b` holds the tokens that take no part ahead of sequence `b`,
and the last gap those behind all sequences.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Inputs
from ...skeleton.constants import (
    CELL,
    ENTRY,
    ENTRY_BATCH,
    ENTRY_FIRST,
    ENTRY_KEY_START,
    ENTRY_KEYS,
    ENTRY_QUERIES,
    ENTRY_QUERY_START,
    ENTRY_USED,
    HEADER,
    SHORT_LINE,
    TIGHT_KEYS,
    TIGHT_QUERIES,
    UNCUT_KEYS,
    UNCUT_QUERIES,
)
from ...skeleton.early import admit_next_kernel
from ...skeleton.formulas import judge_cells, start_of
from ...skeleton.structures import FULL_COUNT, LIVE_COUNT, QUERY_SIDE
from .append import enter


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor  # of what takes part
    valid: tl.tensor  # whether the offsets are


@triton.jit
def span_of(b: tl.tensor, batch: tl.tensor, tokens: tl.tensor, inputs: Inputs, SIDE: tl.constexpr) -> Span:
    """Beyond the batch, spans are empty."""
    inside, limit = tl.minimum(tl.maximum(b, 0), batch - 1), inputs.lengths[SIDE]
    start, end = start_of(inside, inputs, SIDE), start_of(inside + 1, inputs, SIDE)
    valid = (start >= 0) & (start <= end) & (end <= tokens)
    if TIGHT_QUERIES if SIDE == QUERY_SIDE else TIGHT_KEYS:
        valid &= (end - start <= limit) & ((inside > 0) | (start == 0)) & ((inside < batch - 1) | (end == tokens))
    if UNCUT_QUERIES if SIDE == QUERY_SIDE else UNCUT_KEYS:
        valid &= end - start <= limit
    length = tl.where(b == inside, tl.minimum(end - start, limit), 0)
    return Span(tl.where(b < 0, 0, tl.where(b < batch, start, tokens)).to(tl.int32), length.to(tl.int32), valid)


@triton.jit
def gap_of(b: tl.tensor, batch: tl.tensor, tokens: tl.tensor, inputs: Inputs, SIDE: tl.constexpr) -> tl.tuple:
    start, length, _ = span_of(b - 1, batch, tokens, inputs, SIDE)
    return start + length, span_of(b, batch, tokens, inputs, SIDE).start - start - length


@triton.jit
def count_blocks(
    b: tl.tensor, work: tl.tensor, batch: tl.tensor, tokens: tl.tuple, inputs: Inputs, SIDE: tl.constexpr,
    OWN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The blocks ahead of sequence `b` in the list, those ahead of its gap, and whether any offset is invalid."""
    longer = tl.zeros([SHORT_LINE], tl.int32)
    earlier, faults = longer, longer
    for first in range(0, batch, SHORT_LINE):
        others = first + tl.arange(0, SHORT_LINE)
        _, length, valid = span_of(others, batch, tokens[SIDE], inputs, SIDE)
        _, other_work, also_valid = span_of(others, batch, tokens[1 - SIDE], inputs, 1 - SIDE)
        blocks = tl.cdiv(length, OWN)
        _, gap = gap_of(others, batch, tokens[SIDE], inputs, SIDE)
        longer += tl.where((other_work > work) | ((other_work == work) & (others < b)), blocks, 0)
        earlier += blocks + tl.where(others < b, tl.cdiv(gap, OWN), 0)
        faults |= tl.where(valid & also_valid, 0, 1)
    return tl.sum(longer), tl.sum(earlier), tl.max(faults)


@triton.jit
def write_entry(Entry: tl.tensor, b: tl.tensor, first: tl.tensor, own: Span, other: Span, SIDE: tl.constexpr) -> None:
    tl.store(Entry + ENTRY_BATCH, b)
    tl.store(Entry + ENTRY_FIRST, first)
    tl.store(Entry + ENTRY_QUERY_START + SIDE, own.start)
    tl.store(Entry + ENTRY_KEY_START - SIDE, other.start)
    tl.store(Entry + ENTRY_QUERIES + SIDE, own.length)
    tl.store(Entry + ENTRY_KEYS - SIDE, other.length)


@triton.jit
def scan_block(
    Listing: tl.tensor, b: tl.tensor, first: tl.tensor, last: tl.tensor, length: tl.tensor, partials: tl.tensor,
    inputs: Inputs, SIDE: tl.constexpr, WRITE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Counts the block's full cells from zero, and its partial ones from `partials`."""
    fulls = 0
    for step in range(0, tl.cdiv(length, CELL), SHORT_LINE):
        cells = step + tl.arange(0, SHORT_LINE)
        low, high = cells * CELL, tl.minimum(cells * CELL + CELL, length) - 1
        if SIDE == QUERY_SIDE:
            live, full = judge_cells(b, 0, first, last, low, high, inputs)
        else:
            live, full = judge_cells(b, 0, low, high, first, last, inputs)
        live = tl.ravel(live) & (low < length)
        full = tl.ravel(full) & live & (low + CELL <= length)
        full, partial = full.to(tl.int32), (live & ~full).to(tl.int32)
        if WRITE:
            enter(Listing, cells, full, partial, fulls, partials)
        fulls += tl.sum(full)
        partials += tl.sum(partial)
    return fulls, partials


@triton.jit(do_not_specialize=["queries", "keys", "batch", "shares", "room"])
def work_list_kernel(
    Table: tl.tensor, inputs: Inputs, queries: tl.tensor, keys: tl.tensor, batch: tl.tensor,
    shares: tl.tensor, room: tl.tensor, SIDE: tl.constexpr, OWN: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """`shares` programs take turns at the blocks of one sequence, and of the gap ahead of it."""
    admit_next_kernel()
    tokens, b, share, room = (queries, keys), tl.program_id(0) // shares, tl.program_id(0) % shares, room.to(tl.int64)
    own, other = span_of(b, batch, tokens[SIDE], inputs, SIDE), span_of(b, batch, tokens[1 - SIDE], inputs, 1 - SIDE)
    place, gap_place, broken = count_blocks(b, other.length, batch, tokens, inputs, SIDE, OWN)
    tl.device_assert(
        broken == 0, "attnrewrite: the offsets decrease, do not fit the tokens, or give too long a sequence"
    )
    if broken > 0:  # other threads run on until the assertion has stopped the kernel
        return
    blocks = tl.cdiv(own.length, OWN)
    for n in range(share, blocks, shares):
        Entry = Table + (place + n) * room
        first = (blocks - 1 - n if SIDE == QUERY_SIDE else n) * OWN  # the order of their work under a causal mask
        last = tl.minimum(first + OWN, own.length) - 1
        write_entry(Entry, b, first, own, other, SIDE)
        fulls, _ = scan_block(Entry + ENTRY, b, first, last, other.length, b * 0, inputs, SIDE, False)
        _, live = scan_block(Entry + ENTRY, b, first, last, other.length, fulls, inputs, SIDE, True)
        tl.store(Entry + ENTRY + FULL_COUNT, fulls)
        tl.store(Entry + ENTRY + LIVE_COUNT, live)

    start, length = gap_of(b, batch, tokens[SIDE], inputs, SIDE)
    if (b == batch) & (share == 0):
        tl.store(Table + ENTRY_USED, gap_place + tl.cdiv(length, OWN))
    for n in range(share, tl.cdiv(length, OWN), shares):
        Entry, rows = Table + (gap_place + n) * room, tl.minimum(length - n * OWN, OWN)
        write_entry(Entry, 0, 0, Span(start + n * OWN, rows, True), Span(0, 0, True), SIDE)
        tl.store(Entry + ENTRY + tl.arange(0, HEADER), 0)
