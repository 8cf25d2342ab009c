"""Writes the work list of jagged sequences, which `../work_list.py` describes, and reads a program's entry.

`SIDE` is 0 for blocks of queries and 1 for blocks of keys. Gap `b` holds the tokens that take no part ahead of sequence
`b`, and the last gap those behind all sequences.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from ...skeleton.early import admit_next_kernel
    from ...skeleton.generated import (
        CELL,
        ENTRY,
        ENTRY_BATCH,
        ENTRY_FIRST,
        ENTRY_KEY_START,
        ENTRY_KEYS,
        ENTRY_QUERIES,
        ENTRY_QUERY_START,
        SHORT_LINE,
        TIGHT_KEYS,
        TIGHT_QUERIES,
        UNCUT_KEYS,
        UNCUT_QUERIES,
        judge_block,
        start_of,
    )
    from .listing import enter


@triton.jit
def span_of(b: tl.tensor, batch: tl.tensor, tokens: tl.tensor, env: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
    """The start, the length that takes part, and whether the offsets are valid. Beyond the batch, spans are empty."""
    inside = tl.minimum(tl.maximum(b, 0), batch - 1)
    start, end = start_of(inside, env, SIDE), start_of(inside + 1, env, SIDE)
    valid = (start >= 0) & (start <= end) & (end <= tokens)
    if TIGHT_QUERIES if SIDE == 0 else TIGHT_KEYS:
        valid &= (end - start <= env[SIDE]) & ((inside > 0) | (start == 0)) & ((inside < batch - 1) | (end == tokens))
    if UNCUT_QUERIES if SIDE == 0 else UNCUT_KEYS:
        valid &= end - start <= env[SIDE]
    length = tl.where(b == inside, tl.minimum(end - start, env[SIDE]), 0)
    return tl.where(b < 0, 0, tl.where(b < batch, start, tokens)).to(tl.int32), length.to(tl.int32), valid


@triton.jit
def gap_of(b: tl.tensor, batch: tl.tensor, tokens: tl.tensor, env: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
    start, length, _ = span_of(b - 1, batch, tokens, env, SIDE)
    return start + length, span_of(b, batch, tokens, env, SIDE)[0] - start - length


@triton.jit
def count_blocks(
    b: tl.tensor, work: tl.tensor, batch: tl.tensor, tokens: tl.tuple, env: tl.tuple,
    SIDE: tl.constexpr, OWN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The blocks ahead of sequence `b` in the list, those ahead of its gap, and whether any offset is invalid."""
    longer = tl.zeros([SHORT_LINE], tl.int32)
    earlier, faults = longer, longer
    for first in range(0, batch, SHORT_LINE):
        others = first + tl.arange(0, SHORT_LINE)
        _, length, valid = span_of(others, batch, tokens[SIDE], env, SIDE)
        _, other_work, also_valid = span_of(others, batch, tokens[1 - SIDE], env, 1 - SIDE)
        blocks, gap = tl.cdiv(length, OWN), gap_of(others, batch, tokens[SIDE], env, SIDE)[1]
        longer += tl.where((other_work > work) | ((other_work == work) & (others < b)), blocks, 0)
        earlier += blocks + tl.where(others < b, tl.cdiv(gap, OWN), 0)
        faults |= tl.where(valid & also_valid, 0, 1)
    return tl.sum(longer), tl.sum(earlier), tl.max(faults)


@triton.jit
def write_entry(
    Entry: tl.tensor, b: tl.tensor, first: tl.tensor, own: tl.tuple, other: tl.tuple, SIDE: tl.constexpr
) -> None:
    tl.store(Entry + ENTRY_BATCH, b)
    tl.store(Entry + ENTRY_FIRST, first)
    tl.store(Entry + ENTRY_QUERY_START + SIDE, own[0])
    tl.store(Entry + ENTRY_KEY_START - SIDE, other[0])
    tl.store(Entry + ENTRY_QUERIES + SIDE, own[1])
    tl.store(Entry + ENTRY_KEYS - SIDE, other[1])


@triton.jit
def scan_block(
    Listing: tl.tensor, b: tl.tensor, first: tl.tensor, last: tl.tensor, length: tl.tensor, partials: tl.tensor,
    env: tl.tuple, SIDE: tl.constexpr, WRITE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Counts the block's full cells from zero, and its partial ones from `partials`."""
    fulls = 0
    for step in range(0, tl.cdiv(length, CELL), SHORT_LINE):
        cells = step + tl.arange(0, SHORT_LINE)
        low, high = cells * CELL, tl.minimum(cells * CELL + CELL, length) - 1
        if SIDE == 0:
            live, full = judge_block(b, first, last, low, high, env)
        else:
            live, full = judge_block(b, low, high, first, last, env)
        live = tl.ravel(live) & (low < length)
        full = tl.ravel(full) & live & (low + CELL <= length)
        full, partial = full.to(tl.int32), (live & ~full).to(tl.int32)
        if WRITE:
            enter(Listing, cells, full, partial, fulls, partials)
        fulls += tl.sum(full)
        partials += tl.sum(partial)
    return fulls, partials


@triton.jit(do_not_specialize=["queries", "keys", "capacity", "batch", "shares", "room"])
def work_list_kernel(
    Table: tl.tensor, env: tl.tuple, queries: tl.tensor, keys: tl.tensor, capacity: tl.tensor, batch: tl.tensor,
    shares: tl.tensor, room: tl.tensor, SIDE: tl.constexpr, OWN: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """`shares` programs take turns at the blocks of one sequence, and of the gap ahead of it."""
    admit_next_kernel()
    tokens, b, share, room = (queries, keys), tl.program_id(0) // shares, tl.program_id(0) % shares, room.to(tl.int64)
    own, other = span_of(b, batch, tokens[SIDE], env, SIDE), span_of(b, batch, tokens[1 - SIDE], env, 1 - SIDE)
    place, gap_place, broken = count_blocks(b, other[1], batch, tokens, env, SIDE, OWN)
    tl.device_assert(
        broken == 0, "attnrewrite: the offsets decrease, do not fit the tokens, or give too long a sequence"
    )
    if broken > 0:  # other threads run on until the assertion has stopped the kernel
        return
    blocks = tl.cdiv(own[1], OWN)
    for n in range(share, blocks, shares):
        Entry = Table + (place + n) * room
        first = (blocks - 1 - n if SIDE == 0 else n) * OWN  # the order of their work under a causal mask
        last = tl.minimum(first + OWN, own[1]) - 1
        write_entry(Entry, b, first, own, other, SIDE)
        fulls, _ = scan_block(Entry + ENTRY, b, first, last, other[1], b * 0, env, SIDE, False)
        _, live = scan_block(Entry + ENTRY, b, first, last, other[1], fulls, env, SIDE, True)
        tl.store(Entry + ENTRY, fulls)
        tl.store(Entry + ENTRY + 1, live)

    start, length = gap_of(b, batch, tokens[SIDE], env, SIDE)
    for n in range(share, tl.where(b == batch, capacity - gap_place, tl.cdiv(length, OWN)), shares):
        Entry, rows = Table + (gap_place + n) * room, tl.minimum(tl.maximum(length - n * OWN, 0), OWN)
        write_entry(Entry, 0, 0, (start + n * OWN, rows), (0, 0), SIDE)
        tl.store(Entry + ENTRY + tl.arange(0, 2), 0)


@triton.jit
def take_entry(Table: tl.tensor, room: tl.tensor, env: tl.tuple, heads: tl.tensor, item: tl.tensor) -> tl.tuple:
    """An item's batch, head, first row and listing, and the `env` of its sequence.

    That `env` starts with the sequence's lengths. It ends with the pitch of the statistics, the two starts, and the
    count of keys that padding would add.
    """
    Entry = Table + (item // heads).to(tl.int64) * room
    queries, keys = tl.load(Entry + ENTRY_QUERIES), tl.load(Entry + ENTRY_KEYS)
    starts = tl.load(Entry + ENTRY_QUERY_START), tl.load(Entry + ENTRY_KEY_START)
    env = (queries, keys) + env[2:] + starts + (env[1] - keys,)  # noqa: RUF005, as Triton cannot unpack
    return tl.load(Entry + ENTRY_BATCH), item % heads, tl.load(Entry + ENTRY_FIRST), Entry + ENTRY, env
