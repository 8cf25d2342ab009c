"""What the forward and backward kernels share: which tiles to visit, their masks, and dropout.

A program owns one block of queries or of keys, and steps through the tiles of the other axis: first the full
ones, which need no mask, then the partial ones, and last those that it can normally skip.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from .generated import CELL, DROP_BELOW, DROP_SCALE, FULL_TILES, MAPPED, PITCH, SOFTMAX, gate, keep, logit
    from .rows import head_of

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))


@triton.jit
def pitch_of(queries: tl.tensor) -> tl.tensor:
    return tl.cdiv(queries, PITCH) * PITCH


@triton.jit
def store_vector(Vector: tl.tensor, rows: tl.tensor, values: tl.tensor, queries: tl.tensor) -> None:
    tl.store(Vector + rows, tl.where(rows < queries, values, 0.0), rows < pitch_of(queries))


@triton.jit
def load_vector(Vector: tl.tensor, rows: tl.tensor, queries: tl.tensor) -> tl.tensor:
    return tl.load(Vector + rows, rows < pitch_of(queries), 0.0)


@triton.jit
def locate(
    length: tl.tensor, heads: tl.tensor, wave: tl.tensor, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tl.tuple:
    """This program's batch, head and first row.

    Heads run in waves that fit in the L2 cache. Under a causal mask, a wave starts with its longest blocks.
    """
    blocks = tl.cdiv(length, BLOCK)
    first, place = tl.program_id(0) // (wave * blocks) * wave, tl.program_id(0) % (wave * blocks)
    size = tl.minimum(wave, tl.num_programs(0) // blocks - first)
    pair, block = first + place % size, place // size
    if LAST_FIRST:
        block = blocks - 1 - block
    return pair // heads, pair % heads, block * BLOCK


@triton.jit
def clip(x: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), length)


@triton.jit
def schedule(
    Listings: tl.tensor, listing_strides: tl.tuple, b: tl.tensor, h: tl.tensor, first: tl.tensor,
    own_length: tl.tensor, other_length: tl.tensor, low: tl.tensor, high: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The steps at which the full, the live and all tiles end, then what `tile_at` needs.

    They come from the tile map if there is one, and else from the band `low <= other - own <= high`.
    """
    if MAPPED:
        listing = head_of(Listings, listing_strides, b, h) + (first // CELL).to(tl.int64) * listing_strides[2]
        SPLIT: tl.constexpr = CELL // OTHER
        full, live = tl.load(listing) * SPLIT, tl.load(listing + 1) * SPLIT
        plan: tl.tuple = full, live, tl.cdiv(other_length, CELL) * SPLIT, listing + 2
    else:
        last = tl.minimum(first + OWN, own_length) - 1
        live_from = clip(first + low, other_length) // OTHER
        live_to = tl.maximum(tl.cdiv(clip(last + high + 1, other_length), OTHER), live_from)
        full_from = tl.minimum(tl.cdiv(clip(last + low, other_length), OTHER), live_to)
        full_to = clip(first + high + 1, other_length) // OTHER
        if not FULL_TILES:
            full_to = full_from
        plan = (
            tl.maximum(full_to - full_from, 0),
            live_to - live_from,
            tl.cdiv(other_length, OTHER),
            live_from,
            full_from,
        )
    return plan


@triton.jit
def tile_at(step: tl.tensor, plan: tl.tuple, OTHER: tl.constexpr, FULL: tl.constexpr) -> tl.tensor:
    """Loops ask one step early: a listing read in the step that uses it would take a stage from the pipeline."""
    if MAPPED:
        SPLIT: tl.constexpr = CELL // OTHER
        tile = tl.load(plan[3] + step // SPLIT) * SPLIT + tl.cast(step, tl.int32) % SPLIT
    elif FULL:
        tile = plan[4] + step
    else:
        full, live, _, live_from, full_from = plan
        partial = live_from + step - full
        partial = tl.where(partial < full_from, partial, partial + full)
        skipped = tl.where(step - live < live_from, step - live, step)
        tile = tl.where(step < live, partial, skipped)
    return tile


@triton.jit
def masked_logits(
    score: tl.tensor, inside: tl.tensor, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple,
    loaded: tl.tuple, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The logits (without a softmax, the weights), and where they count.

    `inside` bounds only the axis that is summed over. Rows past the end of the other one are never stored.
    """
    x = logit(score, b, h, i, j, env, loaded, FULL)
    if FULL:
        kept = tl.full(inside.shape, 1, tl.int1)
    else:
        kept = inside & keep(b, h, i, j, env, loaded)
        x = tl.where(kept, x, -INF if SOFTMAX else 0.0)
    return x, kept


@triton.jit
def gates(
    kept: tl.tensor, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple, loaded: tl.tuple
) -> tl.tensor:
    return tl.where(kept, gate(b, h, i, j, env, loaded), 0.0)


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
