"""What the forward and backward kernels share: which tiles to visit, how to load them, and dropout.

A program owns one block of queries or of keys, and steps through the tiles of the other axis: first the full
ones, which need no mask, then the partial ones, and last those that it can normally skip.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from .generated import DROP_BELOW, DROP_SCALE, FULL_TILES, SOFTMAX, WIDE, gate, keep, logit

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
# The statistics of a row. The maximum and the sum stay apart, because a huge fill would swallow the sum.
ROW_MAX = tl.constexpr(0)
ROW_LOG2_SUM = tl.constexpr(1)
ROW_LOG2_TOTAL = tl.constexpr(2)  # both in one
ROW_REVISITED = tl.constexpr(3)
STATISTICS = tl.constexpr(4)


@triton.jit
def locate(length: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr) -> tl.tuple:
    """This program's batch, head and block. Under a causal mask the longest work starts first."""
    blocks = tl.cdiv(length, BLOCK)
    pair, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if LAST_FIRST:
        block = blocks - 1 - block
    return pair // heads, pair % heads, block


@triton.jit
def head_of(base: tl.tensor, strides: tl.tuple, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    return base + tl.cast(b, tl.int64) * strides[0] + tl.cast(h, tl.int64) * strides[1]


@triton.jit
def row_pointers(head: tl.tensor, strides: tl.tuple, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, WIDTH)
    if WIDE:
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    return head + rows[:, None] * strides[2] + columns[None, :] * strides[3]


@triton.jit
def load_rows(
    head: tl.tensor, strides: tl.tuple, rows: tl.tensor, length: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, INSIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Zeros stand in for what lies beyond the tensor. `INSIDE` promises that no row does."""
    pointers = row_pointers(head, strides, rows, WIDTH)
    if INSIDE and DIM == WIDTH:
        tile = tl.load(pointers)
    elif DIM == WIDTH:
        tile = tl.load(pointers, rows[:, None] < length, 0.0)
    else:
        tile = tl.load(pointers, (rows[:, None] < length) & (tl.arange(0, WIDTH)[None, :] < DIM), 0.0)
    return tile


@triton.jit
def store_rows(
    head: tl.tensor, strides: tl.tuple, rows: tl.tensor, length: tl.tensor, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    inside = (rows[:, None] < length) & (tl.arange(0, tile.shape[1])[None, :] < DIM)
    tl.store(row_pointers(head, strides, rows, tile.shape[1]), tile.to(head.dtype.element_ty), inside)


@triton.jit
def clip(x: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), length)


@triton.jit
def schedule(
    Order: tl.tensor, order_strides: tl.tuple, b: tl.tensor, h: tl.tensor, block: tl.tensor,
    own_length: tl.tensor, other_length: tl.tensor, low: tl.tensor, high: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The count of full tiles, the count of live ones, and two values for `tile_start`.

    They come from the tile map if there is one, and else from the band `low <= other - own <= high`.
    """
    if Order is not None:
        listing = head_of(Order, order_strides, b, h) + block.to(tl.int64) * order_strides[2]
        plan = tl.load(listing), tl.load(listing + 1), listing + 2, block
    else:
        first = block * OWN
        last = tl.minimum(first + OWN, own_length) - 1
        live_from = clip(first + low, other_length) // OTHER
        live_to = tl.maximum(tl.cdiv(clip(last + high + 1, other_length), OTHER), live_from)
        full_from = tl.minimum(tl.cdiv(clip(last + low, other_length), OTHER), live_to)
        full_to = clip(first + high + 1, other_length) // OTHER
        if not FULL_TILES:
            full_to = full_from
        plan = tl.maximum(full_to - full_from, 0), live_to - live_from, live_from, full_from
    return plan


@triton.jit
def tile_start(
    step: tl.tensor, plan: tl.tuple, OTHER: tl.constexpr, MAPPED: tl.constexpr, FULL: tl.constexpr
) -> tl.tensor:
    full, live, live_from, full_from = plan
    if MAPPED:
        tile = tl.load(live_from + step)
    elif FULL:
        tile = full_from + step
    else:
        partial = live_from + step - full
        partial = tl.where(partial < full_from, partial, partial + full)
        skipped = tl.where(step - live < live_from, step - live, step)
        tile = tl.where(step < live, partial, skipped)
    return tl.multiple_of(tile * OTHER, OTHER)


@triton.jit
def masked_logits(
    score: tl.tensor, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple, FULL: tl.constexpr
) -> tl.tuple:
    """The logits (without a softmax, the weights), and where they count."""
    x = logit(score, b, h, i, j, env, FULL)
    kept = (i < env[0]) & (j < env[1])
    if not FULL:
        kept &= keep(b, h, i, j, env)
        x = tl.where(kept, x, -INF if SOFTMAX else 0.0)
    return x, kept


@triton.jit
def gates(kept: tl.tensor, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple) -> tl.tensor:
    return tl.where(kept, gate(b, h, i, j, env), 0.0)


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    """A bijection of 32 bits in which every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def dropout_keys(Seed: tl.tensor, pair: tl.tensor) -> tl.tuple:
    """Two random words for one batch and head."""
    if Seed is not None:
        row_key, column_key, _, _ = tl.randint4x(tl.load(Seed), pair)
        keys = row_key.to(tl.uint32, bitcast=True), column_key.to(tl.uint32, bitcast=True)
    else:
        keys = pair, pair
    return keys


@triton.jit
def dropout_factors(keys: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """A hash of the position, so that every pass draws alike whatever its tiles are."""
    bits = scramble(scramble(i.to(tl.uint32) ^ keys[0]) + (j.to(tl.uint32) ^ keys[1]) * 0x61C88647)
    return tl.where((bits >> 1) < DROP_BELOW, 0.0, DROP_SCALE)
