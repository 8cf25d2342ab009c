"""What the forward and backward kernels share: which tiles to visit, and their masks.

A program owns one block of queries or of keys, and steps through the tiles of the other axis: first the full
ones, which need no mask, then the partial ones. The steps after those run through all tiles in order, for a program
that finds it may not skip any.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Inputs, ListingStrides
from .constants import (
    BATCH_SHARES_A_MATRIX,
    CELL,
    EVEN_KEYS,
    EVEN_QUERIES,
    FULL_TILES,
    HEADER,
    JAGGED,
    LIMITS_KEYS,
    MAPPED,
    PITCH,
    RAGGED,
    REVISIT,
    SOFTMAX,
    SPATIAL,
)
from .formulas import cells_of, gate, keep, key_limit, logit
from .rows import head_of, origin
from .scalars import compare, select
from .structures import FULL_COUNT, LIVE_COUNT, QUERY_SIDE, Pairs

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))


class Schedule(NamedTuple):
    """The tiles that one block visits. `tile_at` gives that of each step."""

    full: tl.tensor  # how many need no mask
    live: tl.tensor  # how many cannot be skipped, the full ones included
    total: tl.tensor
    first_full: tl.tensor
    first_live: tl.tensor  # only for a band
    Cells: tl.tensor  # only for a tile map: the cells of the block's listing


@triton.jit
def pitch_of(inputs: Inputs) -> tl.tensor:
    return inputs.lengths.pitch if JAGGED else tl.cdiv(inputs.lengths.queries, PITCH) * PITCH


@triton.jit
def pair_of(b: tl.tensor, h: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The number of a batch and head in tensors of statistics."""
    return (h if JAGGED else b * heads + h).to(tl.int64)


@triton.jit
def store_vector(Vector: tl.tensor, rows: tl.tensor, values: tl.tensor, inputs: Inputs) -> None:
    if JAGGED:
        tl.store(Vector + origin(0, inputs, QUERY_SIDE) + rows, values, rows < inputs.lengths.queries)
    else:
        tl.store(Vector + rows, tl.where(rows < inputs.lengths.queries, values, 0.0), rows < pitch_of(inputs))


@triton.jit
def load_vector(Vector: tl.tensor, rows: tl.tensor, inputs: Inputs) -> tl.tensor:
    pointers = Vector + origin(0, inputs, QUERY_SIDE) + rows
    if RAGGED:
        vector = tl.load(pointers, rows < (inputs.lengths.queries if JAGGED else pitch_of(inputs)), 0.0)
    else:
        vector = tl.load(pointers)
    return vector


@triton.jit
def places_of(inputs: Inputs, SIDE: tl.constexpr) -> tl.tensor:
    """The length of the queries or keys, with the gaps in their boxes."""
    return cells_of(inputs, SIDE) * CELL if SPATIAL else inputs.lengths[SIDE]


@triton.jit
def locate(
    inputs: Inputs, heads: tl.tensor, wave: tl.tensor, last_wave: tl.tensor, item: tl.tensor, items: tl.tensor,
    SIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The batch, head and first row of one of `items` blocks, where there is no work list.

    Heads run in waves of `wave`, and the last `last_wave` together. Under a causal mask, a wave starts with its longest
    blocks.
    """
    blocks = tl.cdiv(places_of(inputs, SIDE), BLOCK)
    earlier = items // blocks - last_wave
    is_last = item >= earlier * blocks
    first = tl.where(is_last, earlier, item // (wave * blocks) * wave)
    size, place = tl.where(is_last, last_wave, tl.minimum(wave, earlier - first)), item - first * blocks
    pair, block = first + place % size, place // size
    if BATCH_SHARES_A_MATRIX:  # a head's samples then run together, while its tiles are in the cache
        batch = items // (blocks * heads)
        b, h = pair % batch, pair // batch
    else:
        b, h = pair // heads, pair % heads
    return b, h, (blocks - 1 - block if SIDE == QUERY_SIDE else block) * BLOCK


@triton.jit
def clip(x: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), length)


@triton.jit
def schedule(
    Listings: tl.tensor, listing_strides: ListingStrides, b: tl.tensor, h: tl.tensor, first: tl.tensor, inputs: Inputs,
    low: tl.tensor, high: tl.tensor, SIDE: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> Schedule:  # fmt: skip
    """From the tile map if there is one, and else from the band `low <= other - own <= high`."""
    own_length, other_length = inputs.lengths[SIDE], places_of(inputs, 1 - SIDE)
    if MAPPED:
        listing = Listings
        if not JAGGED:
            listing = head_of(Listings, listing_strides, b, h) + tl.cast(first // CELL, tl.int64) * listing_strides.line
        SPLIT: tl.constexpr = CELL // OTHER
        full, live = tl.load(listing + FULL_COUNT) * SPLIT, tl.load(listing + LIVE_COUNT) * SPLIT
        total = tl.cdiv(other_length, OTHER)
        tiles = Schedule(full, live, total, tl.load(listing + HEADER) * SPLIT, 0, listing + HEADER)
    else:
        last, end, full_end = tl.minimum(first + OWN, own_length) - 1, other_length, other_length
        if LIMITS_KEYS:
            limit = clip(key_limit(b, inputs), inputs.lengths.keys)
            end = limit if SIDE == QUERY_SIDE else tl.where(first < limit, end, 0)
            full_end = limit if SIDE == QUERY_SIDE else tl.where(last < limit, end, 0)
        live_from = clip(first + low, end) // OTHER
        live_to = tl.maximum(tl.cdiv(clip(last + high + 1, end), OTHER), live_from)
        full_from = tl.minimum(tl.cdiv(clip(last + low, end), OTHER), live_to)
        full_to = clip(first + high + 1, full_end) // OTHER
        if not FULL_TILES:
            full_to = full_from
        full, live = tl.maximum(full_to - full_from, 0), live_to - live_from
        tiles = Schedule(full, live, tl.cdiv(other_length, OTHER), full_from, live_from, 0)
    return tiles


@triton.jit
def all_partial(tiles: Schedule) -> Schedule:
    """The same tiles, for a kernel that masks each."""
    return Schedule(0, tiles.live, tiles.total, tiles.first_full, tiles.first_live, tiles.Cells)


@triton.jit
def first_tile(step: tl.tensor, tiles: Schedule, OTHER: tl.constexpr, FULL: tl.constexpr) -> tl.tensor:
    """The schedule holds the first full one, read with the counts so that no loop waits for it."""
    return tiles.first_full if FULL else tile_at(step, tiles, OTHER, FULL)


@triton.jit
def tile_at(step: tl.tensor, tiles: Schedule, OTHER: tl.constexpr, FULL: tl.constexpr) -> tl.tensor:
    """Loops ask one step early: a listing read in the step that uses it would take a stage from the pipeline."""
    if MAPPED:
        SPLIT: tl.constexpr = CELL // OTHER
        listed = tl.minimum(step, tiles.live) if REVISIT and not FULL else step
        tile = tl.load(tiles.Cells + listed // SPLIT) * SPLIT + tl.cast(step, tl.int32) % SPLIT
    elif FULL:
        tile = tiles.first_full + step
    else:
        partial = tiles.first_live + step - tiles.full
        tile = tl.where(partial < tiles.first_full, partial, partial + tiles.full)
    if REVISIT and not FULL:
        tile = tl.where(step < tiles.live, tile, step - tiles.live)
    return tile


@triton.jit
def real_queries(i: tl.tensor, inputs: Inputs) -> tl.tensor:
    return compare("lt", i, inputs.lengths.queries) | EVEN_QUERIES


@triton.jit
def real_keys(j: tl.tensor, inputs: Inputs) -> tl.tensor:
    return compare("lt", j, inputs.lengths.keys) | EVEN_KEYS


@triton.jit
def allowed_pairs(inside: tl.tensor, pairs: Pairs, FULL: tl.constexpr) -> tl.tensor:
    """`inside` bounds only the axis that is summed over. Rows past the end of the other one are never stored."""
    return inside | ~inside if FULL else inside & keep(pairs)


@triton.jit
def only_where(allowed: tl.tensor, x: tl.tensor, FULL: tl.constexpr, OTHERWISE: tl.constexpr = 0.0) -> tl.tensor:
    return x if FULL else select(allowed, x, OTHERWISE)


@triton.jit
def masked_logits(score: tl.tensor, inside: tl.tensor, pairs: Pairs, FULL: tl.constexpr) -> tl.tuple:
    """The logits (without a softmax, the weights), and where they count."""
    x, allowed = logit(score, pairs, FULL), allowed_pairs(inside, pairs, FULL)
    return only_where(allowed, x, FULL, -INF if SOFTMAX else 0.0), allowed


@triton.jit
def gates(allowed: tl.tensor, pairs: Pairs) -> tl.tensor:
    return tl.where(allowed, gate(pairs), 0.0)
