"""The forward pass in 8 bits, in plain Triton. Each program takes one block of queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import DIM, DIM_BLOCK, MAPPED, ONLY_FULL_TILES, VALUE_BLOCK, VALUE_DIM
from ...skeleton.early import await_inputs
from ...skeleton.eight_bits import (
    Levels,
    Queries,
    as_weights,
    doubts,
    first_levels,
    in_true_units,
    load_scales,
    quantised_queries,
    total_of,
    weigh,
)
from ...skeleton.formulas import load_tiles, place
from ...skeleton.rows import load_rows, store_rows
from ...skeleton.softmax import bound_by_norms, empty_rows, finish
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs, Place
from ...skeleton.tiles import Schedule, first_tile, locate, pair_of, pitch_of, schedule, store_vector, tile_at
from .products import deal_rows_to_warps


class Head(NamedTuple):
    """What `quantise_kernel` wrote for one head."""

    Keys: tl.tensor
    Values: tl.tensor
    TileScales: tl.tensor


class Sums(NamedTuple):
    acc: tl.tensor
    total: tl.tensor
    levels: Levels


@triton.jit
def load_tile(X: tl.tensor, tile: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    offsets = tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(X + tl.cast(tile, tl.int64) * (HEIGHT * WIDTH) + offsets)


@triton.jit
def attend(
    sums: Sums, begin: tl.tensor, end: tl.tensor, tiles: Schedule, q: tl.tensor, queries: Queries, head: Head,
    b: tl.tensor, h: tl.tensor, rows: Place, inputs: Inputs, KEYS: tl.constexpr, PARTIAL_STAGES: tl.constexpr,
    FULL: tl.constexpr,
) -> Sums:  # fmt: skip
    acc, total, levels = sums
    following = first_tile(begin, tiles, KEYS, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else PARTIAL_STAGES):
        tile, following = following, tile_at(step + 1, tiles, KEYS, FULL)
        columns, scales = place(tile * KEYS, tl.arange(0, KEYS)[None, :], KEY_SIDE), load_scales(head.TileScales, tile)
        pairs = Pairs(b, h, rows.token, columns.token, inputs, load_tiles(b, h, rows, columns, inputs))
        products = tl.dot(q, tl.trans(load_tile(head.Keys, tile, KEYS, DIM_BLOCK)), out_dtype=tl.int32)
        weighed = weigh(products, levels, queries, scales, pairs, FULL)
        weights = as_weights(weighed.steps)
        added = tl.dot(weights, tl.trans(load_tile(head.Values, tile, VALUE_BLOCK, KEYS)))
        acc = tl.fma(acc, weighed.acc_factor[:, None], added)
        total, levels = total * weighed.total_factor + total_of(weighed.steps), weighed.levels
        deal_rows_to_warps(weights.to(tl.int8, bitcast=True), tl.int8)
    return Sums(acc, total, levels)


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave", "tile_count"])
def eight_bit_kernel(
    Q: tl.tensor, Keys: tl.tensor, Values: tl.tensor, TileScales: tl.tensor, Centres: tl.tensor, Out: tl.tensor,
    Stats: tl.tensor, Doubts: tl.tensor, Sink: Sinks, KeyNorm: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, out_strides: Strides, listing_strides: ListingStrides, tile_count: tl.tensor,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor, last_wave: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    b, h, first = locate(inputs, heads, wave, last_wave, tl.program_id(0), tl.num_programs(0), QUERY_SIDE, OWN)
    await_inputs()
    pair = pair_of(b, h, heads)
    number = pair // group * tile_count
    head = Head(Keys + number * (OTHER * DIM_BLOCK), Values + number * (OTHER * VALUE_BLOCK), TileScales + 2 * number)
    i, rows = place(first, tl.arange(0, OWN), QUERY_SIDE).token, place(first, tl.arange(0, OWN)[:, None], QUERY_SIDE)
    tiles = schedule(Listings, listing_strides, b, h, first, inputs, low, high, QUERY_SIDE, OWN, OTHER)
    q, queries = quantised_queries(
        load_rows(Q, q_strides, b, h, first, inputs, QUERY_SIDE, OWN, DIM, DIM_BLOCK, False),
        tl.load(Centres + pair // group * DIM_BLOCK + tl.arange(0, DIM_BLOCK)),
    )
    peak, total = empty_rows(Sink, b, h, i, inputs)
    sums = Sums(tl.zeros([OWN, VALUE_BLOCK], tl.float32), total, first_levels(peak))
    for phase in tl.static_range(1 if ONLY_FULL_TILES else 2):
        if (phase == 0 or not MAPPED) or tiles.full < tiles.live:
            begin, end = 0 if phase == 0 else tiles.full, tiles.full if phase == 0 else tiles.live
            sums = attend(
                sums, begin, end, tiles, q, queries, head, b, h, rows, inputs, OTHER, PARTIAL_STAGES, phase == 0
            )
    bound = 0.0
    if KeyNorm is not None:
        bound = bound_by_norms(queries.squares, KeyNorm, pair // group)
    acc, peak, total = in_true_units(sums.acc, sums.total, sums.levels)
    found = doubts(tl.sum(acc, 1) + total, sums.levels, queries, bound, i, inputs, Out.dtype.element_ty)
    store_vector(Doubts + pair * pitch_of(inputs), i, found, inputs)
    out = finish(acc, peak, total, None, Stats, pair, i, inputs)
    store_rows(Out, out_strides, b, h, first, inputs, QUERY_SIDE, out, VALUE_DIM)
