"""What the forward and backward kernels share: which tiles to visit, and their masks.

A program owns one block of queries or of keys, and steps through the tiles of the other axis: first the full
ones, which need no mask, then the partial ones. The steps after those run through all tiles in order, for a program
that finds it may not skip any.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from .generated import (
        CELL,
        EVEN_KEYS,
        EVEN_QUERIES,
        FULL_TILES,
        HEADER,
        JAGGED,
        MAPPED,
        PITCH,
        REVISIT,
        SOFTMAX,
        SPATIAL,
        cells_of,
        gate,
        keep,
        logit,
    )
    from .rows import head_of, origin

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))


@triton.jit
def pitch_of(env: tl.tuple) -> tl.tensor:
    return env[-4] if JAGGED else tl.cdiv(env[0], PITCH) * PITCH


@triton.jit
def pair_of(b: tl.tensor, h: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The number of a batch and head in tensors of statistics."""
    return (h if JAGGED else b * heads + h).to(tl.int64)


@triton.jit
def store_vector(Vector: tl.tensor, rows: tl.tensor, values: tl.tensor, env: tl.tuple) -> None:
    if JAGGED:
        tl.store(Vector + origin(0, env, 0) + rows, values, rows < env[0])
    else:
        tl.store(Vector + rows, tl.where(rows < env[0], values, 0.0), rows < pitch_of(env))


@triton.jit
def load_vector(Vector: tl.tensor, rows: tl.tensor, env: tl.tuple) -> tl.tensor:
    return tl.load(Vector + origin(0, env, 0) + rows, rows < (env[0] if JAGGED else pitch_of(env)), 0.0)


@triton.jit
def places_of(env: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    """The length of the queries or keys, with the gaps in their boxes."""
    return cells_of(env, SIDE) * CELL if SPATIAL else env[SIDE]


@triton.jit
def locate(
    env: tl.tuple, heads: tl.tensor, wave: tl.tensor, item: tl.tensor, items: tl.tensor,
    SIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The batch, head and first row of one of `items` blocks, where there is no work list.

    Heads run in waves that fit in the L2 cache. Under a causal mask, a wave starts with its longest blocks.
    """
    blocks = tl.cdiv(places_of(env, SIDE), BLOCK)
    first, place = item // (wave * blocks) * wave, item % (wave * blocks)
    size = tl.minimum(wave, items // blocks - first)
    pair, block = first + place % size, place // size
    return pair // heads, pair % heads, (blocks - 1 - block if SIDE == 0 else block) * BLOCK


@triton.jit
def clip(x: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), length)


@triton.jit
def schedule(
    Listings: tl.tensor, listing_strides: tl.tuple, b: tl.tensor, h: tl.tensor, first: tl.tensor,
    env: tl.tuple, low: tl.tensor, high: tl.tensor, SIDE: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The counts of full, of live and of all tiles, then what `tile_at` needs.

    They come from the tile map if there is one, and else from the band `low <= other - own <= high`.
    """
    own_length, other_length = env[SIDE], places_of(env, 1 - SIDE)
    if MAPPED:
        listing = Listings
        if not JAGGED:
            listing = head_of(Listings, listing_strides, b, h) + tl.cast(first // CELL, tl.int64) * listing_strides[2]
        SPLIT: tl.constexpr = CELL // OTHER
        full, live = tl.load(listing) * SPLIT, tl.load(listing + 1) * SPLIT
        plan: tl.tuple = full, live, tl.cdiv(other_length, OTHER), listing + HEADER, tl.load(listing + HEADER) * SPLIT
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
def first_tile(step: tl.tensor, plan: tl.tuple, OTHER: tl.constexpr, FULL: tl.constexpr) -> tl.tensor:
    """The plan holds the first full one, read with the counts so that no loop waits for it."""
    return plan[4] if FULL else tile_at(step, plan, OTHER, FULL)


@triton.jit
def tile_at(step: tl.tensor, plan: tl.tuple, OTHER: tl.constexpr, FULL: tl.constexpr) -> tl.tensor:
    """Loops ask one step early: a listing read in the step that uses it would take a stage from the pipeline."""
    if MAPPED:
        SPLIT: tl.constexpr = CELL // OTHER
        listed = tl.minimum(step, plan[1]) if REVISIT and not FULL else step
        tile = tl.load(plan[3] + listed // SPLIT) * SPLIT + tl.cast(step, tl.int32) % SPLIT
    elif FULL:
        tile = plan[4] + step
    else:
        full, _, _, live_from, full_from = plan
        partial = live_from + step - full
        tile = tl.where(partial < full_from, partial, partial + full)
    if REVISIT and not FULL:
        tile = tl.where(step < plan[1], tile, step - plan[1])
    return tile


@triton.jit
def real_queries(i: tl.tensor, env: tl.tuple) -> tl.tensor:
    return (i < env[0]) | EVEN_QUERIES


@triton.jit
def real_keys(j: tl.tensor, env: tl.tuple) -> tl.tensor:
    return (j < env[1]) | EVEN_KEYS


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
        kept = inside | ~inside
    else:
        kept = inside & keep(b, h, i, j, env, loaded)
        x = tl.where(kept, x, -INF if SOFTMAX else 0.0)
    return x, kept


@triton.jit
def gates(
    kept: tl.tensor, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple, loaded: tl.tuple
) -> tl.tensor:
    return tl.where(kept, gate(b, h, i, j, env, loaded), 0.0)
