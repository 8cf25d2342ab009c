"""The tangents of the gradients, for a fixed gradient of the output. They are also what a double backward needs.

The two kernels follow those of `backward.py`. Names are as in `tangents.py`, whose kernel must have run before.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Strides
from ...skeleton.constants import (
    DIM,
    DIM_BLOCK,
    GATE_MOVES,
    GRAD_GAIN,
    JAGGED,
    MOMENTS,
    PRECISION,
    ROW_DELTA,
    ROW_MEAN,
    ROW_TDELTA,
    SOFTMAX,
    STATISTICS,
    VALUE_BLOCK,
    VALUE_DIM,
)
from ...skeleton.dropout import DropoutKeys, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import (
    add_shares,
    gate_tangent,
    load_tiles,
    place,
    score_grad,
    score_grad_tangent,
    share_tangents,
)
from ...skeleton.rows import load_rows, store_rows
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs
from ...skeleton.tiles import (
    first_tile,
    load_vector,
    locate,
    only_where,
    pair_of,
    pitch_of,
    real_keys,
    real_queries,
    schedule,
    tile_at,
)
from ...skipping.skeleton.entries import listed_items, take_entry
from .backward import Normaliser, load_normaliser, steps_to_take, tile_weights, transposed_scores
from .products import deal_rows_to_warps
from .tangents import load_tangent, logit_tangents, product_tangent


class Rows(NamedTuple):
    """What the forward kernel has left for each query, in a shape that broadcasts to a tile."""

    shift: tl.tensor
    bits: tl.tensor
    mean: tl.tensor
    delta: tl.tensor
    tdelta: tl.tensor


class TileTangents(NamedTuple):
    dscore: tl.tensor
    tdscore: tl.tensor
    tused: tl.tensor


@triton.jit
def load_state(
    Stats: tl.tensor, Moments: tl.tensor, pair: tl.tensor, i: tl.tensor, inputs: Inputs, FULL: tl.constexpr
) -> Rows:
    pitch = pitch_of(inputs)
    shift, bits = load_normaliser(Stats + pair * STATISTICS * pitch, i, inputs, FULL, False)
    mean, delta, tdelta = bits, bits, bits
    if SOFTMAX:
        Moments += pair * MOMENTS * pitch
        mean = load_vector(Moments + ROW_MEAN * pitch, i, inputs)
        delta = load_vector(Moments + ROW_DELTA * pitch, i, inputs)
        tdelta = load_vector(Moments + ROW_TDELTA * pitch, i, inputs)
    return Rows(shift, bits, mean, delta, tdelta)


@triton.jit
def across(rows: Rows) -> Rows:
    """For a transposed tile."""
    shift, bits, mean, delta, tdelta = rows
    return Rows(shift[None, :], bits[None, :], mean[None, :], delta[None, :], tdelta[None, :])


@triton.jit
def tile_tangents(
    score: tl.tensor, tscore: tl.tensor, dused: tl.tensor, tdused: tl.tensor, rows: Rows, inside: tl.tensor,
    pairs: Pairs, random: DropoutKeys, sums: tl.tuple, FULL: tl.constexpr,
) -> TileTangents:  # fmt: skip
    """Works on a transposed tile too. It also adds to the `sums` for learned tensors."""
    normaliser = Normaliser(rows.shift, rows.bits)
    _, weights, dropout, gate, allowed = tile_weights(score, normaliser, inside, pairs, random, FULL)
    tweights = logit_tangents(score, tscore, allowed, pairs, FULL)
    if SOFTMAX:
        tweights = weights * (tweights - rows.mean)
    dused, tdused = dused * dropout, tdused * dropout
    dweights, tdweights, tused = dused * gate, tdused * gate, tweights * gate
    if GATE_MOVES:
        tgate = tl.where(allowed, gate_tangent(pairs), 0.0)
        tdweights, tused = tdweights + dused * tgate, tused + weights * tgate
    dlogit, tdlogit = dweights, tdweights
    if SOFTMAX:
        excess = dweights - rows.delta
        dlogit, tdlogit = weights * excess, tweights * excess + weights * (tdweights - rows.tdelta)
    if sums is not None:
        counted, tdgate = allowed & (pairs.i < pairs.inputs.lengths.queries), tweights * dused + weights * tdused
        shares = share_tangents(score, tscore, dlogit, tdlogit, weights * dused, tdgate, counted, pairs)
        add_shares(shares, counted, pairs, sums)
    dscore, _same = tl.broadcast(score_grad(score, dlogit, pairs, FULL), score)
    tdscore, _same = tl.broadcast(score_grad_tangent(score, tscore, dlogit, tdlogit, pairs, FULL), score)
    tused = only_where(allowed, tused * dropout, FULL)
    return TileTangents(only_where(allowed, dscore, FULL), only_where(allowed, tdscore, FULL), tused)


@triton.jit
def add_product_tangent(
    acc: tl.tensor, tile: TileTangents, rows: tl.tensor, trows: tl.tensor, ROWS_MOVE: tl.constexpr
) -> tl.tensor:
    """Adds that of `dscore @ rows`."""
    acc = tl.dot(tile.tdscore.to(rows.dtype), rows, acc, input_precision=PRECISION)
    if ROWS_MOVE:
        acc = tl.dot(tile.dscore.to(rows.dtype), trows, acc, input_precision=PRECISION)
    deal_rows_to_warps(tile.tdscore, rows.dtype)
    return acc


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave"])
def query_tangent_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, TQ: tl.tensor, TK: tl.tensor, TV: tl.tensor, DOut: tl.tensor,
    DQ: tl.tensor, Stats: tl.tensor, Moments: tl.tensor, Revisited: tl.tensor, sums: tl.tuple, Seed: tl.tensor,
    Listings: tl.tensor, inputs: Inputs, q_strides: Strides, k_strides: Strides, v_strides: Strides,
    tq_strides: Strides, tk_strides: Strides, tv_strides: Strides, dout_strides: Strides, dq_strides: Strides,
    listing_strides: ListingStrides, heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor,
    wave: tl.tensor, last_wave: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    if JAGGED:
        if tl.program_id(0) >= listed_items(Listings, heads):
            return
        b, h, first, Listings, inputs = take_entry(Listings, listing_strides.line, inputs, heads, tl.program_id(0))
    else:
        b, h, first = locate(inputs, heads, wave, last_wave, tl.program_id(0), tl.num_programs(0), QUERY_SIDE, OWN)
    pair, kv_head, rows = pair_of(b, h, heads), h // group, place(first, tl.arange(0, OWN)[:, None], QUERY_SIDE)
    tiles = schedule(Listings, listing_strides, b, h, first, inputs, low, high, QUERY_SIDE, OWN, OTHER)
    steps, random = steps_to_take(tiles, Revisited, pair), dropout_keys(Seed, b * heads + h)
    q = load_rows(Q, q_strides, b, h, first, inputs, QUERY_SIDE, OWN, DIM, DIM_BLOCK, False)
    tq = load_tangent(q, TQ, tq_strides, b, h, first, inputs, QUERY_SIDE, DIM, False)
    dout = load_rows(DOut, dout_strides, b, h, first, inputs, QUERY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False)

    tdq = tl.zeros([OWN, DIM_BLOCK], tl.float32)
    for phase in tl.static_range(2):
        state = load_state(Stats, Moments, pair, rows.token, inputs, phase == 0)
        tile = first_tile(steps[phase].begin, tiles, OTHER, phase == 0)
        for step in tl.range(steps[phase].begin, steps[phase].end, num_stages=PARTIAL_STAGES if phase else None):
            start, tile = tile * OTHER, tile_at(step + 1, tiles, OTHER, phase == 0)
            columns = place(start, tl.arange(0, OTHER)[None, :], KEY_SIDE)
            k = load_rows(K, k_strides, b, kv_head, start, inputs, KEY_SIDE, OTHER, DIM, DIM_BLOCK, phase == 0)
            v = load_rows(V, v_strides, b, kv_head, start, inputs, KEY_SIDE, OTHER, VALUE_DIM, VALUE_BLOCK, phase == 0)
            tk = load_tangent(k, TK, tk_strides, b, kv_head, start, inputs, KEY_SIDE, DIM, phase == 0)
            tv = load_tangent(v, TV, tv_strides, b, kv_head, start, inputs, KEY_SIDE, VALUE_DIM, phase == 0)
            pairs = Pairs(b, h, rows.token, columns.token, inputs, load_tiles(b, h, rows, columns, inputs))
            score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            tscore = product_tangent(q, tq, k, tk, TQ is not None, TK is not None)
            dused = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
            tdused = product_tangent(dout, dout, v, tv, False, TV is not None)
            inside = real_keys(pairs.j, inputs)
            found = tile_tangents(score, tscore, dused, tdused, state, inside, pairs, random, sums, phase == 0)
            tdq = add_product_tangent(tdq, found, k, tk, TK is not None)
    store_rows(DQ, dq_strides, b, h, first, inputs, QUERY_SIDE, tdq * GRAD_GAIN, DIM)


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave"])
def key_tangent_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, TQ: tl.tensor, TK: tl.tensor, TV: tl.tensor, DOut: tl.tensor,
    DK: tl.tensor, DV: tl.tensor, Stats: tl.tensor, Moments: tl.tensor, Revisited: tl.tensor, Seed: tl.tensor,
    Listings: tl.tensor, inputs: Inputs, q_strides: Strides, k_strides: Strides, v_strides: Strides,
    tq_strides: Strides, tk_strides: Strides, tv_strides: Strides, dout_strides: Strides, dk_strides: Strides,
    dv_strides: Strides, listing_strides: ListingStrides, heads: tl.tensor, group: tl.tensor, low: tl.tensor,
    high: tl.tensor, wave: tl.tensor, last_wave: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr,
    PARTIAL_STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are transposed here: keys run down and queries across."""
    await_inputs()
    if JAGGED:
        if tl.program_id(0) >= listed_items(Listings, heads // group):
            return
        b, kv_head, first, Listings, inputs = take_entry(
            Listings, listing_strides.line, inputs, heads // group, tl.program_id(0)
        )
    else:
        item, items = tl.program_id(0), tl.num_programs(0)
        b, kv_head, first = locate(inputs, heads // group, wave, last_wave, item, items, KEY_SIDE, OWN)
    columns = place(first, tl.arange(0, OWN)[:, None], KEY_SIDE)
    k = load_rows(K, k_strides, b, kv_head, first, inputs, KEY_SIDE, OWN, DIM, DIM_BLOCK, False)
    v = load_rows(V, v_strides, b, kv_head, first, inputs, KEY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False)
    tk = load_tangent(k, TK, tk_strides, b, kv_head, first, inputs, KEY_SIDE, DIM, False)
    tv = load_tangent(v, TV, tv_strides, b, kv_head, first, inputs, KEY_SIDE, VALUE_DIM, False)

    tdk, tdv = tl.zeros([OWN, DIM_BLOCK], tl.float32), tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    for member in range(group):
        h = kv_head * group + member
        pair = pair_of(b, h, heads)
        tiles = schedule(Listings, listing_strides, b, h, first, inputs, -high, -low, KEY_SIDE, OWN, OTHER)
        steps, random = steps_to_take(tiles, Revisited, pair), dropout_keys(Seed, b * heads + h)
        for phase in tl.static_range(2):
            tile = first_tile(steps[phase].begin, tiles, OTHER, phase == 0)
            for step in tl.range(steps[phase].begin, steps[phase].end, num_stages=PARTIAL_STAGES if phase else None):
                start, tile = tile * OTHER, tile_at(step + 1, tiles, OTHER, phase == 0)
                rows = place(start, tl.arange(0, OTHER)[None, :], QUERY_SIDE)
                q = load_rows(Q, q_strides, b, h, start, inputs, QUERY_SIDE, OTHER, DIM, DIM_BLOCK, phase == 0)
                tq = load_tangent(q, TQ, tq_strides, b, h, start, inputs, QUERY_SIDE, DIM, phase == 0)
                dout = load_rows(
                    DOut, dout_strides, b, h, start, inputs, QUERY_SIDE, OTHER, VALUE_DIM, VALUE_BLOCK, phase == 0
                )
                tokens = place(start, tl.arange(0, OTHER), QUERY_SIDE).token
                state = across(load_state(Stats, Moments, pair, tokens, inputs, phase == 0))
                pairs = Pairs(b, h, rows.token, columns.token, inputs, load_tiles(b, h, rows, columns, inputs))
                score = transposed_scores(k, q)
                tscore = product_tangent(k, tk, q, tq, TK is not None, TQ is not None)
                dused = tl.dot(v, tl.trans(dout), input_precision=PRECISION)
                tdused = product_tangent(v, tv, dout, dout, TV is not None, False)
                inside = real_queries(pairs.i, inputs)
                found = tile_tangents(score, tscore, dused, tdused, state, inside, pairs, random, None, phase == 0)
                tdv = tl.dot(found.tused.to(dout.dtype), dout, tdv, input_precision=PRECISION)
                tdk = add_product_tangent(tdk, found, q, tq, TQ is not None)
    store_rows(DK, dk_strides, b, kv_head, first, inputs, KEY_SIDE, tdk * GRAD_GAIN, DIM)
    store_rows(DV, dv_strides, b, kv_head, first, inputs, KEY_SIDE, tdv, VALUE_DIM)
