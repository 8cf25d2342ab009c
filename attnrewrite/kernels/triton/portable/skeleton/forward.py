"""The forward pass: each program takes one block of queries through an online softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import (
    DIM,
    DIM_BLOCK,
    FLAGS_BY_ROW,
    JAGGED,
    MAPPED,
    ONLY_FULL_TILES,
    PRECISION,
    PRODUCTS,
    REVISIT,
    VALUE_BLOCK,
    VALUE_DIM,
)
from ...skeleton.dropout import DropoutKeys, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import load_factors, load_tiles, place, product_tiles, with_products
from ...skeleton.rows import load_rows, store_rows
from ...skeleton.scalars import second_output
from ...skeleton.softmax import Running, decayed, empty_rows, finish, needs_revisit, score_bound, weigh
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs, Place
from ...skeleton.tiles import Schedule, first_tile, load_vector, locate, pair_of, pitch_of, real_keys, schedule, tile_at
from ...skipping.skeleton.entries import listed_items, take_entry
from .products import add_product, deal_rows_to_warps


class KeysAndValues(NamedTuple):
    K: tl.tensor
    k_strides: Strides
    V: tl.tensor
    v_strides: Strides
    head: tl.tensor


@triton.jit
def attend(
    state: Running, tile: tl.tensor, begin: tl.tensor, end: tl.tensor, tiles: Schedule, q: tl.tensor, kv: KeysAndValues,
    b: tl.tensor, h: tl.tensor, rows: Place, inputs: Inputs, random: DropoutKeys, KEYS: tl.constexpr,
    PARTIAL_STAGES: tl.constexpr, FULL: tl.constexpr,
) -> Running:  # fmt: skip
    """Takes the steps from `begin` to `end`. `tile` is that of step `begin`."""
    acc, peak, total = state
    if PRODUCTS:
        of_queries = load_factors(b, h, rows.token, inputs, QUERY_SIDE)
        one_head = tl.max(h) if len(h.shape) == 2 else h  # the heads of a block share the factors of their keys
    for step in tl.range(begin, end, num_stages=None if FULL else PARTIAL_STAGES):
        start, tile = tile * KEYS, tile_at(step + 1, tiles, KEYS, FULL)
        columns = place(start, tl.arange(0, KEYS)[None, :], KEY_SIDE)
        k = load_rows(kv.K, kv.k_strides, b, kv.head, start, inputs, KEY_SIDE, KEYS, DIM, DIM_BLOCK, FULL)
        loaded = load_tiles(b, h, rows, columns, inputs)
        if PRODUCTS:
            of_keys = load_factors(b, one_head, tl.trans(columns.token), inputs, KEY_SIDE)
            loaded = with_products(loaded, product_tiles(of_queries, of_keys, b, h, rows, columns, inputs, QUERY_SIDE))
        pairs = Pairs(b, h, rows.token, columns.token, inputs, loaded)
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        weights, decay, peak, total = weigh(score, peak, total, pairs, random, FULL)
        acc = decayed(acc, decay)
        v = load_rows(kv.V, kv.v_strides, b, kv.head, start, inputs, KEY_SIDE, KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
        acc = add_product(acc, weights, v, real_keys(pairs.j, inputs), pairs, FULL)
        deal_rows_to_warps(weights, v.dtype)
    return Running(acc, peak, total)


@triton.jit
def revisit(
    state: Running, revisited: tl.tensor, fresh: tl.tuple, tiles: Schedule, q: tl.tensor, kv: KeysAndValues,
    b: tl.tensor, h: tl.tensor, rows: Place, inputs: Inputs, random: DropoutKeys, KEYS: tl.constexpr,
    PARTIAL_STAGES: tl.constexpr,
) -> Running:  # fmt: skip
    """Starts over with all tiles if any row needs that."""
    again = tl.max(revisited, 0) > 0
    peak, total = fresh
    acc = tl.where(again, 0.0, state.acc)
    state = Running(acc, tl.where(again, peak, state.peak), tl.where(again, total, state.total))
    begin, end = tiles.live, tiles.live + tl.where(again, tiles.total, 0)
    tile = tile_at(begin, tiles, KEYS, False)
    return attend(state, tile, begin, end, tiles, q, kv, b, h, rows, inputs, random, KEYS, PARTIAL_STAGES, False)


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave"])
def forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Spare: tl.tensor,
    Stats: tl.tensor, Sink: Sinks, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, out_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor, last_wave: tl.tensor,
    OnlyIf: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Does nothing if `OnlyIf` points to a zero, or to one for each of its rows."""
    if not JAGGED:
        b, h, first = locate(inputs, heads, wave, last_wave, tl.program_id(0), tl.num_programs(0), QUERY_SIDE, OWN)
    await_inputs()
    if OnlyIf is not None:
        if FLAGS_BY_ROW:
            own = place(first, tl.arange(0, OWN), QUERY_SIDE).token
            flag = tl.max(load_vector(OnlyIf + pair_of(b, h, heads) * pitch_of(inputs), own, inputs), 0)
        else:
            flag = tl.load(OnlyIf)
        if flag == 0:
            return
    if JAGGED:
        if tl.program_id(0) >= listed_items(Listings, heads):
            return
        b, h, first, Listings, inputs = take_entry(Listings, listing_strides.line, inputs, heads, tl.program_id(0))
    pair, kv = pair_of(b, h, heads), KeysAndValues(K, k_strides, V, v_strides, h // group)
    i, rows = place(first, tl.arange(0, OWN), QUERY_SIDE).token, place(first, tl.arange(0, OWN)[:, None], QUERY_SIDE)
    tiles = schedule(Listings, listing_strides, b, h, first, inputs, low, high, QUERY_SIDE, OWN, OTHER)
    q = load_rows(Q, q_strides, b, h, first, inputs, QUERY_SIDE, OWN, DIM, DIM_BLOCK, False)
    random = dropout_keys(Seed, b * heads + h)
    bound = 0.0
    if KeyNorm is not None:
        bound = score_bound(q, KeyNorm, pair // group)

    peak, total = empty_rows(Sink, b, h, i, inputs)
    state = Running(tl.zeros([OWN, VALUE_BLOCK], tl.float32), peak, total)
    for phase in tl.static_range(1 if ONLY_FULL_TILES else 2):  # a loop that never runs still takes registers
        if (phase == 0 or not MAPPED) or tiles.full < tiles.live:  # even an empty pipeline takes time to set up
            begin, end = 0 if phase == 0 else tiles.full, tiles.full if phase == 0 else tiles.live
            tile = first_tile(begin, tiles, OTHER, phase == 0)
            state = attend(
                state, tile, begin, end, tiles, q, kv, b, h, rows, inputs, random, OTHER, PARTIAL_STAGES, phase == 0
            )
    revisited = None
    if REVISIT:
        revisited = needs_revisit(state.peak, bound, i < inputs.lengths.queries, q.dtype)
        fresh = empty_rows(Sink, b, h, i, inputs)
        state = revisit(state, revisited, fresh, tiles, q, kv, b, h, rows, inputs, random, OTHER, PARTIAL_STAGES)
    out = finish(state.acc, state.peak, state.total, revisited, Stats, pair, i, inputs)
    store_rows(Out, out_strides, b, h, first, inputs, QUERY_SIDE, out, VALUE_DIM)
    if Spare is not None:
        store_rows(Spare, out_strides, b, h, first, inputs, QUERY_SIDE, second_output(out, q.dtype), VALUE_DIM)
