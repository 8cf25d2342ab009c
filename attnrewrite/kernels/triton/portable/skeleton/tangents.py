"""The output and its tangent in one pass. A name that starts with `t` or `T` is the tangent of the plain name.

With the weights `w` and their mean `m` of the logits' tangents `t`, a row's tangent is `sum(w * ((t - m) * v + tv))`.
The mean is known only at the end. So each tile is centred on the mean so far, and earlier sums are shifted when that
moves. Subtracting `m * out` at the end instead would cancel two rounded numbers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import (
    DIM,
    DIM_BLOCK,
    DROP_BELOW,
    GATE_MOVES,
    JAGGED,
    MOMENTS,
    ONLY_FULL_TILES,
    PRECISION,
    REVISIT,
    ROW_DELTA,
    ROW_MEAN,
    ROW_TDELTA,
    SOFTMAX,
    VALUE_BLOCK,
    VALUE_DIM,
)
from ...skeleton.dropout import DropoutKeys, dropout_factors, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import gate_tangent, load_tiles, logit_tangent, place
from ...skeleton.rows import load_rows, store_rows
from ...skeleton.softmax import (
    PEAK_UNIT,
    TO_BITS,
    as_used,
    empty_rows,
    exponentiate,
    find_logits,
    load_sink,
    needs_revisit,
    score_bound,
    settled,
    store_statistics,
)
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs, Place
from ...skeleton.tiles import (
    INF,
    Schedule,
    first_tile,
    load_vector,
    locate,
    only_where,
    pair_of,
    pitch_of,
    schedule,
    store_vector,
    tile_at,
)
from ...skipping.skeleton.entries import listed_items, take_entry
from .products import deal_rows_to_warps


class Moving(NamedTuple):
    """The state of `Running`, with the tangents of `acc` and of the logsumexp, which is `mean`."""

    acc: tl.tensor
    tacc: tl.tensor
    peak: tl.tensor
    total: tl.tensor
    mean: tl.tensor
    rest: tl.tensor  # the weighted sum of `t - mean`, which only the rounding of the mean keeps from being zero


@triton.jit
def product_tangent(
    rows: tl.tensor, trows: tl.tensor, columns: tl.tensor, tcolumns: tl.tensor, ROWS_MOVE: tl.constexpr,
    COLUMNS_MOVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """That of `rows @ columns.T`."""
    tangent = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    if ROWS_MOVE:
        tangent = tl.dot(trows, tl.trans(columns), tangent, input_precision=PRECISION)
    if COLUMNS_MOVE:
        tangent = tl.dot(rows, tl.trans(tcolumns), tangent, input_precision=PRECISION)
    return tangent


@triton.jit
def load_tangent(
    like: tl.tensor, T: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, start: tl.tensor, inputs: Inputs,
    SIDE: tl.constexpr, DIM: tl.constexpr, INSIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For the block `like`. Without a tangent it gives that block, which then goes unused."""
    tangent = like
    if T is not None:
        tangent = load_rows(T, strides, b, h, start, inputs, SIDE, like.shape[0], DIM, like.shape[1], INSIDE)
    return tangent


@triton.jit
def logit_tangents(
    score: tl.tensor, tscore: tl.tensor, allowed: tl.tensor, pairs: Pairs, FULL: tl.constexpr
) -> tl.tensor:
    tangents, _ = tl.broadcast(logit_tangent(score, tscore, pairs, FULL), score)
    return only_where(allowed, tangents, FULL)


@triton.jit
def attend(
    state: Moving, begin: tl.tensor, end: tl.tensor, tiles: Schedule, q: tl.tensor, tq: tl.tensor, K: tl.tensor,
    TK: tl.tensor, V: tl.tensor, TV: tl.tensor, k_strides: Strides, tk_strides: Strides, v_strides: Strides,
    tv_strides: Strides, b: tl.tensor, h: tl.tensor, kv_head: tl.tensor, rows: Place, inputs: Inputs,
    random: DropoutKeys, QUERIES_MOVE: tl.constexpr, KEYS: tl.constexpr, PARTIAL_STAGES: tl.constexpr,
    FULL: tl.constexpr,
) -> Moving:  # fmt: skip
    acc, tacc, peak, total, mean, rest = state
    tile = first_tile(begin, tiles, KEYS, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else PARTIAL_STAGES):
        start, tile = tile * KEYS, tile_at(step + 1, tiles, KEYS, FULL)
        columns = place(start, tl.arange(0, KEYS)[None, :], KEY_SIDE)
        k = load_rows(K, k_strides, b, kv_head, start, inputs, KEY_SIDE, KEYS, DIM, DIM_BLOCK, FULL)
        tk = load_tangent(k, TK, tk_strides, b, kv_head, start, inputs, KEY_SIDE, DIM, FULL)
        pairs = Pairs(b, h, rows.token, columns.token, inputs, load_tiles(b, h, rows, columns, inputs))
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        tscore = product_tangent(q, tq, k, tk, QUERIES_MOVE, TK is not None)
        logits = find_logits(score, peak, pairs, FULL)
        weights, decay = exponentiate(logits, peak, FULL)
        tweights = logit_tangents(score, tscore, logits.allowed, pairs, FULL)
        if SOFTMAX:
            earlier, added = total * decay, tl.sum(weights, 1)
            peak, total = logits.peak, earlier + added
            moved = mean + (tl.sum(weights * tweights, 1) - mean * added) / tl.where(total == 0, 1.0, total)
            mean, shift = moved, moved - mean
            tweights = weights * (tweights - mean[:, None])
            rest = rest * decay - shift * earlier + tl.sum(tweights, 1)
            acc *= decay[:, None]
            tacc = tacc * decay[:, None] - acc * shift[:, None]
        tused = as_used(tweights, logits.allowed, pairs, random)
        if GATE_MOVES:
            kept = weights * dropout_factors(random, pairs.i, pairs.j) if DROP_BELOW > 0 else weights
            tused += kept * tl.where(logits.allowed, gate_tangent(pairs), 0.0)
        v = load_rows(V, v_strides, b, kv_head, start, inputs, KEY_SIDE, KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
        used = as_used(weights, logits.allowed, pairs, random).to(v.dtype)
        acc = tl.dot(used, v, acc, input_precision=PRECISION)
        tacc = tl.dot(tused.to(v.dtype), v, tacc, input_precision=PRECISION)
        if TV is not None:
            tv = load_tangent(v, TV, tv_strides, b, kv_head, start, inputs, KEY_SIDE, VALUE_DIM, FULL)
            tacc = tl.dot(used, tv, tacc, input_precision=PRECISION)
        deal_rows_to_warps(used, v.dtype)
    return Moving(acc, tacc, peak, total, mean, rest)


@triton.jit
def before_any_key(Sink: Sinks, TSink: Sinks, b: tl.tensor, h: tl.tensor, i: tl.tensor, inputs: Inputs) -> Moving:
    peak, total = empty_rows(Sink, b, h, i, inputs)
    mean, zeros = tl.zeros_like(total), tl.zeros([i.shape[0], VALUE_BLOCK], tl.float32)
    if TSink is not None:
        mean = load_sink(TSink, b, h, i, inputs) * (1 / PEAK_UNIT)
    return Moving(zeros, zeros, peak, total, mean, tl.zeros_like(total))


@triton.jit
def restarted(again: tl.tensor, fresh: Moving, state: Moving) -> Moving:
    acc, tacc = tl.where(again, fresh.acc, state.acc), tl.where(again, fresh.tacc, state.tacc)
    peak, total = tl.where(again, fresh.peak, state.peak), tl.where(again, fresh.total, state.total)
    return Moving(acc, tacc, peak, total, tl.where(again, fresh.mean, state.mean), tl.where(again, 0.0, state.rest))


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave"])
def tangent_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, TQ: tl.tensor, TK: tl.tensor, TV: tl.tensor, Out: tl.tensor,
    TOut: tl.tensor, DOut: tl.tensor, Stats: tl.tensor, Moments: tl.tensor, DLse: tl.tensor, Sink: Sinks, TSink: Sinks,
    DSink: tl.tensor, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, tq_strides: Strides, tk_strides: Strides,
    tv_strides: Strides, out_strides: Strides, tout_strides: Strides, dout_strides: Strides,
    listing_strides: ListingStrides, heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor,
    wave: tl.tensor, last_wave: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """With `DOut` it also leaves the `Moments` for `gradient_tangents.py`, and writes the tangent of `DSink`."""
    await_inputs()
    if JAGGED:
        if tl.program_id(0) >= listed_items(Listings, heads):
            return
        b, h, first, Listings, inputs = take_entry(Listings, listing_strides.line, inputs, heads, tl.program_id(0))
    else:
        b, h, first = locate(inputs, heads, wave, last_wave, tl.program_id(0), tl.num_programs(0), QUERY_SIDE, OWN)
    pitch, pair = pitch_of(inputs), pair_of(b, h, heads)
    i, rows = place(first, tl.arange(0, OWN), QUERY_SIDE).token, place(first, tl.arange(0, OWN)[:, None], QUERY_SIDE)
    tiles = schedule(Listings, listing_strides, b, h, first, inputs, low, high, QUERY_SIDE, OWN, OTHER)
    q = load_rows(Q, q_strides, b, h, first, inputs, QUERY_SIDE, OWN, DIM, DIM_BLOCK, False)
    tq = load_tangent(q, TQ, tq_strides, b, h, first, inputs, QUERY_SIDE, DIM, False)
    random = dropout_keys(Seed, b * heads + h)

    state, revisited = before_any_key(Sink, TSink, b, h, i, inputs), None
    for phase in tl.static_range(1 if ONLY_FULL_TILES else 3 if REVISIT else 2):
        begin, end = 0 if phase == 0 else tiles.full, tiles.full if phase == 0 else tiles.live
        if phase == 2:  # starts over with all tiles, if any row needs that
            bound = 0.0
            if KeyNorm is not None:
                bound = score_bound(q, KeyNorm, pair // group)
            revisited = needs_revisit(state.peak, bound, i < inputs.lengths.queries, q.dtype)
            again = tl.max(revisited, 0) > 0
            state = restarted(again, before_any_key(Sink, TSink, b, h, i, inputs), state)
            begin, end = tiles.live, tiles.live + tl.where(again, tiles.total, 0)
        state = attend(
            state, begin, end, tiles, q, tq, K, TK, V, TV, k_strides, tk_strides, v_strides, tv_strides,
            b, h, h // group, rows, inputs, random, TQ is not None, OTHER, PARTIAL_STAGES, phase == 0,
        )  # fmt: skip
    out, peak, total = settled(state.acc, state.peak, state.total, inputs)
    centred = state.tacc - out * state.rest[:, None] if SOFTMAX else state.tacc
    tout, mean = settled(centred, state.peak, state.total, inputs).acc, tl.where(peak == INF, 0.0, state.mean)
    store_statistics(peak, total, revisited, Stats, pair, i, inputs)
    store_rows(Out, out_strides, b, h, first, inputs, QUERY_SIDE, out, VALUE_DIM)
    store_rows(TOut, tout_strides, b, h, first, inputs, QUERY_SIDE, tout, VALUE_DIM)
    Moments += pair * MOMENTS * pitch
    if SOFTMAX:
        store_vector(Moments + ROW_MEAN * pitch, i, mean, inputs)
    if SOFTMAX and DOut is not None:
        dout = load_rows(DOut, dout_strides, b, h, first, inputs, QUERY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False)
        delta, tdelta = tl.sum(out * dout.to(tl.float32), 1), tl.sum(tout * dout.to(tl.float32), 1)
        if DLse is not None:
            delta -= load_vector(DLse + pair * pitch, i, inputs)
        store_vector(Moments + ROW_DELTA * pitch, i, delta, inputs)
        store_vector(Moments + ROW_TDELTA * pitch, i, tdelta, inputs)
        if DSink is not None:
            weight = tl.exp2((load_sink(Sink, b, h, i, inputs) - peak) * TO_BITS) / total
            excess = before_any_key(Sink, TSink, b, h, i, inputs).mean - mean
            tdsink = -weight * (excess * delta + tdelta)
            tl.store(DSink + pair * inputs.lengths.queries + i, tdsink, i < inputs.lengths.queries)
