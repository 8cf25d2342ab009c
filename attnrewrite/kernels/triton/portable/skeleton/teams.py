"""The gradient of the queries beside a learned bias that the batch shares.

Atomic sums for each pair would take most of the time. So a program takes the same block of a *team* of samples, loads
each tile of the bias once, and adds up their gradients of it in registers.
"""

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import (
    CELL,
    DIM,
    DIM_BLOCK,
    GRAD_GAIN,
    MAPPED,
    PRECISION,
    SHARED_TILES,
    SOFTMAX,
    STATISTICS,
    VALUE_BLOCK,
    VALUE_DIM,
)
from ...skeleton.dropout import dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import add_shares, find_shares, load_tiles, place
from ...skeleton.rows import load_rows, store_rows
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs, Place
from ...skeleton.tiles import Schedule, locate, pair_of, pitch_of, real_keys, real_queries, schedule, tile_at
from .backward import load_normaliser, settle_delta, tile_grads, tile_weights


@triton.jit
def compared(one: Schedule, other: Schedule, OTHER: tl.constexpr) -> tl.tuple:
    """Whether the listings of two samples differ, and the tile behind the last one that either visits."""
    SPLIT: tl.constexpr = CELL // OTHER
    differ, end = (one.full != other.full) | (one.live != other.live), one.live * 0
    for first in range(0, tl.maximum(one.live, other.live) // SPLIT, 32):
        places = first + tl.arange(0, 32)
        ours = tl.load(one.Cells + places, places < one.live // SPLIT, -1)
        theirs = tl.load(other.Cells + places, places < other.live // SPLIT, -1)
        differ |= tl.max((ours != theirs).to(tl.int32), 0) > 0
        end = tl.maximum(end, (tl.max(tl.maximum(ours, theirs), 0) + 1) * SPLIT)
    return differ, end


@triton.jit
def sum_over_keys(
    dq: tl.tuple, begin: tl.tensor, end: tl.tensor, tiles: Schedule, in_order: tl.tensor, samples: tl.tuple,
    q: tl.tuple, dout: tl.tuple, delta: tl.tuple, K: tl.tensor, V: tl.tensor, Stats: tl.tensor, Seed: tl.tensor,
    k_strides: Strides, v_strides: Strides, h: tl.tensor, heads: tl.tensor, group: tl.tensor, rows: Place,
    inputs: Inputs, sums: tl.tuple, KEYS: tl.constexpr, PARTIAL_STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each tuple has an entry for each sample."""
    normalisers: tl.tuple = ()
    for n in tl.static_range(len(samples)):
        HeadStats = Stats + pair_of(samples[n], h, heads) * STATISTICS * pitch_of(inputs)
        normalisers += (load_normaliser(HeadStats, rows.token, inputs, FULL, False)[:],)
    tile = tile_at(begin, tiles, KEYS, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else PARTIAL_STAGES):
        start = tl.where(in_order, step, tile) * KEYS
        tile = tile_at(tl.minimum(step + 1, tiles.live), tiles, KEYS, FULL)
        columns = place(start, tl.arange(0, KEYS)[None, :], KEY_SIDE)
        pooled = tl.zeros([q[0].shape[0], KEYS], tl.float32)
        shared, inside = load_tiles(samples[0], h, rows, columns, inputs), real_keys(columns.token, inputs)
        grown: tl.tuple = ()
        for n in tl.static_range(len(samples)):
            b = samples[n]
            k = load_rows(K, k_strides, b, h // group, start, inputs, KEY_SIDE, KEYS, DIM, DIM_BLOCK, FULL)
            v = load_rows(V, v_strides, b, h // group, start, inputs, KEY_SIDE, KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
            loaded = shared if SHARED_TILES else load_tiles(b, h, rows, columns, inputs)
            pairs = Pairs(b, h, rows.token, columns.token, inputs, loaded)
            score = tl.dot(q[n], tl.trans(k), input_precision=PRECISION)
            dused = tl.dot(dout[n], tl.trans(v), input_precision=PRECISION)
            weighed = tile_weights(score, normalisers[n], inside, pairs, dropout_keys(Seed, b * heads + h), FULL)
            dscore, dlogit = tile_grads(score, weighed, dused, delta[n], pairs, None, FULL)
            grown += (tl.dot(dscore.to(k.dtype), k, dq[n], input_precision=PRECISION),)
            (share,) = find_shares(score, dlogit, weighed.weights * dused * weighed.dropout, weighed.allowed, pairs)
            pooled += share if n == 0 else share * (b > samples[n - 1]).to(tl.float32)
        dq, pairs = grown, Pairs(samples[0], h, rows.token, columns.token, inputs, shared)
        add_shares((pooled,), inside & real_queries(rows.token, inputs), pairs, sums)
    return dq


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave", "batch"])
def team_query_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQ: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, DLse: tl.tensor, Revisited: tl.tensor, Sink: Sinks, DSink: tl.tensor,
    sums: tl.tuple, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides,
    out_strides: Strides, dout_strides: Strides, dq_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor, last_wave: tl.tensor,
    batch: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr, TEAM: tl.constexpr, PARTIAL_STAGES: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """The last team repeats the last sample to fill up. Samples that skip different tiles visit them `in_order`."""
    team, h, first = locate(inputs, heads, wave, last_wave, tl.program_id(0), tl.num_programs(0), QUERY_SIDE, OWN)
    i, rows = place(first, tl.arange(0, OWN), QUERY_SIDE).token, place(first, tl.arange(0, OWN)[:, None], QUERY_SIDE)
    await_inputs()
    tiles = schedule(Listings, listing_strides, team * TEAM, h, first, inputs, low, high, QUERY_SIDE, OWN, OTHER)
    in_order, extent = tiles.live < 0, tiles.live * 0
    empty: tl.tuple = ()
    samples, q, dout, delta, dq = empty, empty, empty, empty, empty
    for n in tl.static_range(TEAM):
        b = tl.minimum(team * TEAM + n, batch - 1)
        pair, its_delta = pair_of(b, h, heads), tl.zeros([OWN], tl.float32)
        if MAPPED and n > 0:
            its_tiles = schedule(Listings, listing_strides, b, h, first, inputs, low, high, QUERY_SIDE, OWN, OTHER)
            differ, end = compared(tiles, its_tiles, OTHER)
            in_order, extent = in_order | differ, tl.maximum(extent, end)
        if Revisited is not None:
            again = tl.load(Revisited + pair) > 0
            in_order, extent = in_order | again, tl.maximum(extent, tl.where(again, tiles.total, 0))
        samples += (b,)
        q += (load_rows(Q, q_strides, b, h, first, inputs, QUERY_SIDE, OWN, DIM, DIM_BLOCK, False),)
        dout += (load_rows(DOut, dout_strides, b, h, first, inputs, QUERY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False),)
        if SOFTMAX:
            out = load_rows(Out, out_strides, b, h, first, inputs, QUERY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False)
            its_delta = tl.sum(out.to(tl.float32) * dout[n].to(tl.float32), 1)
        HeadStats = Stats + pair * STATISTICS * pitch_of(inputs)
        delta += (settle_delta(its_delta, Delta, DLse, Sink, DSink, HeadStats, b, h, pair, i, inputs)[:, None],)
        dq += (tl.zeros([OWN, DIM_BLOCK], tl.float32),)

    full, live = tl.where(in_order, 0, tiles.full), tl.where(in_order, extent, tiles.live)
    for phase in tl.static_range(2):
        dq = sum_over_keys(
            dq, 0 if phase == 0 else full, full if phase == 0 else live, tiles, in_order, samples, q, dout, delta,
            K, V, Stats, Seed, k_strides, v_strides, h, heads, group, rows, inputs, sums,
            OTHER, PARTIAL_STAGES, phase == 0,
        )  # fmt: skip
    for n in tl.static_range(TEAM):
        store_rows(DQ, dq_strides, samples[n], h, first, inputs, QUERY_SIDE, dq[n] * GRAD_GAIN, DIM)
