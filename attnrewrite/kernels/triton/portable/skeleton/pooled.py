"""Both passes for a site that is one tile, such as a window of an image. A program steps through a head's batch.

What the batch shares is loaded once, and the gradient of a shared bias is added up in registers.
"""

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import (
    DIM,
    DIM_BLOCK,
    GRAD_GAIN,
    POOLED,
    PRECISION,
    SHARED_TILES,
    STATISTICS,
    VALUE_BLOCK,
    VALUE_DIM,
)
from ...skeleton.dropout import dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import add_learned_grads, load_tiles
from ...skeleton.rows import load_rows, store_rows
from ...skeleton.scalars import remainder, second_output
from ...skeleton.softmax import empty_rows, finish, weigh
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs, Place
from ...skeleton.tiles import pair_of, pitch_of
from .backward import Normaliser, load_normaliser, settle_delta, tile_grads, tile_weights


@triton.jit(do_not_specialize=["low", "high", "batch"])
def pooled_forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Spare: tl.tensor,
    Stats: tl.tensor, Sink: Sinks, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, out_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, batch: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    h, i, j = tl.program_id(0) % heads, tl.arange(0, OWN)[:, None], tl.arange(0, OTHER)[None, :]
    await_inputs()
    shared = load_tiles(0, h, Place(i, (), 0), Place(j, (), 0), inputs)
    for b in range(tl.program_id(0) // heads, batch, tl.num_programs(0) // heads):
        q = load_rows(Q, q_strides, b, h, 0, inputs, QUERY_SIDE, OWN, DIM, DIM_BLOCK, False)
        k = load_rows(K, k_strides, b, h, 0, inputs, KEY_SIDE, OTHER, DIM, DIM_BLOCK, False)
        v = load_rows(V, v_strides, b, h, 0, inputs, KEY_SIDE, OTHER, VALUE_DIM, VALUE_BLOCK, False)
        loaded = shared if SHARED_TILES else load_tiles(b, h, Place(i, (), 0), Place(j, (), 0), inputs)
        pairs = Pairs(b, h, i, j, inputs, loaded)
        peak, total = empty_rows(Sink, b, h, tl.arange(0, OWN), inputs)
        score, random = tl.dot(q, tl.trans(k), input_precision=PRECISION), dropout_keys(Seed, b * heads + h)
        weights, _, peak, total = weigh(score, peak, total, pairs, random, False)
        acc = tl.dot(weights.to(v.dtype), v, input_precision=PRECISION)
        out = finish(acc, peak, total, None, Stats, pair_of(b, h, heads), tl.arange(0, OWN), inputs)
        store_rows(Out, out_strides, b, h, 0, inputs, QUERY_SIDE, out, VALUE_DIM)
        if Spare is not None:
            store_rows(Spare, out_strides, b, h, 0, inputs, QUERY_SIDE, second_output(out, v.dtype), VALUE_DIM)


@triton.jit(do_not_specialize=["low", "high", "batch"])
def pooled_backward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, DQ: tl.tensor, DK: tl.tensor, DV: tl.tensor,
    DVRemainder: tl.tensor,
    Stats: tl.tensor, DLse: tl.tensor, Sink: Sinks, DSink: tl.tensor, sums: tl.tuple,
    Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, dout_strides: Strides,
    dq_strides: Strides, dk_strides: Strides, dv_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, batch: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    h, i, j = tl.program_id(0) % heads, tl.arange(0, OWN)[:, None], tl.arange(0, OTHER)[None, :]
    inside, pitch, pooled = (
        (i < inputs.lengths.queries) & (j < inputs.lengths.keys),
        pitch_of(inputs),
        tl.zeros([OWN, OTHER], tl.float32),
    )
    await_inputs()
    shared = load_tiles(0, h, Place(i, (), 0), Place(j, (), 0), inputs)
    for b in range(tl.program_id(0) // heads, batch, tl.num_programs(0) // heads):
        pair, random = pair_of(b, h, heads), dropout_keys(Seed, b * heads + h)
        q = load_rows(Q, q_strides, b, h, 0, inputs, QUERY_SIDE, OWN, DIM, DIM_BLOCK, False)
        k = load_rows(K, k_strides, b, h, 0, inputs, KEY_SIDE, OTHER, DIM, DIM_BLOCK, False)
        v = load_rows(V, v_strides, b, h, 0, inputs, KEY_SIDE, OTHER, VALUE_DIM, VALUE_BLOCK, False)
        dout = load_rows(DOut, dout_strides, b, h, 0, inputs, QUERY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False)
        loaded = shared if SHARED_TILES else load_tiles(b, h, Place(i, (), 0), Place(j, (), 0), inputs)
        pairs = Pairs(b, h, i, j, inputs, loaded)
        Rows, tokens = Stats + pair * STATISTICS * pitch, tl.arange(0, OWN)
        shift, bits = load_normaliser(Rows, tokens, inputs, False, False)
        normaliser = Normaliser(shift[:, None], bits[:, None])
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        dused = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
        tile = tile_weights(score, normaliser, inside, pairs, random, False)
        delta = settle_delta(tl.sum(tile.used * dused, 1), None, DLse, Sink, DSink, Rows, b, h, pair, tokens, inputs)
        dscore, dlogit = tile_grads(score, tile, dused, delta[:, None], pairs, None if POOLED else sums, False)
        pooled += dlogit
        used, dscore = tile.used.to(q.dtype), dscore.to(q.dtype)
        dq = tl.dot(dscore, k, input_precision=PRECISION)
        dk = tl.dot(tl.trans(dscore), q, input_precision=PRECISION)
        dv = tl.dot(tl.trans(used), dout, input_precision=PRECISION)
        store_rows(DQ, dq_strides, b, h, 0, inputs, QUERY_SIDE, dq * GRAD_GAIN, DIM)
        store_rows(DK, dk_strides, b, h, 0, inputs, KEY_SIDE, dk * GRAD_GAIN, DIM)
        store_rows(DV, dv_strides, b, h, 0, inputs, KEY_SIDE, dv, VALUE_DIM)
        if DVRemainder is not None:
            store_rows(DVRemainder, dv_strides, b, h, 0, inputs, KEY_SIDE, remainder(dv, v.dtype), VALUE_DIM)
    if POOLED:
        add_learned_grads(pooled, pooled, pooled, inside, Pairs(0, h, i, j, inputs, shared), sums)
