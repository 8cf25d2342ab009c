"""Both passes for a site that is one tile, such as a window of an image. A program steps through a head's batch.

What the batch shares is loaded once, and the gradient of a shared bias is added up in registers.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from ...skeleton.dropout import dropout_keys
    from ...skeleton.early import await_inputs
    from ...skeleton.generated import (
        DIM,
        DIM_BLOCK,
        GRAD_GAIN,
        POOLED,
        PRECISION,
        SHARED_TILES,
        STATISTICS,
        VALUE_BLOCK,
        VALUE_DIM,
        add_learned_grads,
        load_tiles,
    )
    from ...skeleton.rows import load_rows, store_rows
    from ...skeleton.softmax import empty_rows, finish, weigh
    from ...skeleton.tiles import load_vector, pair_of, pitch_of
    from .backward import load_normaliser, store_sink_grad, tile_grads


@triton.jit(do_not_specialize=["low", "high", "batch"])
def pooled_forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Spare: tl.tensor,
    Stats: tl.tensor, Sink: tl.tuple, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, batch: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    h, i, j = tl.program_id(0) % heads, tl.arange(0, OWN)[:, None], tl.arange(0, OTHER)[None, :]
    await_inputs()
    shared = load_tiles(0, h, (i,), (j,), env)
    for b in range(tl.program_id(0) // heads, batch, tl.num_programs(0) // heads):
        q = load_rows(Q, q_strides, b, h, 0, env, 0, OWN, DIM, DIM_BLOCK, False)
        k = load_rows(K, k_strides, b, h, 0, env, 1, OTHER, DIM, DIM_BLOCK, False)
        v = load_rows(V, v_strides, b, h, 0, env, 1, OTHER, VALUE_DIM, VALUE_BLOCK, False)
        loaded = shared if SHARED_TILES else load_tiles(b, h, (i,), (j,), env)
        peak, total = empty_rows(Sink, b, h, tl.arange(0, OWN), env)
        score, random = tl.dot(q, tl.trans(k), input_precision=PRECISION), dropout_keys(Seed, b * heads + h)
        weights, _, peak, total = weigh(score, peak, total, b, h, i, j, env, loaded, random, False)
        acc = tl.dot(weights.to(v.dtype), v, input_precision=PRECISION)
        out = finish(acc, peak, total, None, Stats, Sink, pair_of(b, h, heads), tl.arange(0, OWN), env)
        store_rows(Out, out_strides, b, h, 0, env, 0, out, VALUE_DIM)
        if Spare is not None:
            store_rows(Spare, out_strides, b, h, 0, env, 0, out, VALUE_DIM)


@triton.jit(do_not_specialize=["low", "high", "batch"])
def pooled_backward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, DQ: tl.tensor, DK: tl.tensor, DV: tl.tensor,
    Stats: tl.tensor, DLse: tl.tensor, Sink: tl.tuple, DSink: tl.tensor, sums: tl.tuple,
    Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, dout_strides: tl.tuple,
    dq_strides: tl.tuple, dk_strides: tl.tuple, dv_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, batch: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    h, i, j = tl.program_id(0) % heads, tl.arange(0, OWN)[:, None], tl.arange(0, OTHER)[None, :]
    inside, pitch, pooled = (i < env[0]) & (j < env[1]), pitch_of(env), tl.zeros([OWN, OTHER], tl.float32)
    await_inputs()
    shared = load_tiles(0, h, (i,), (j,), env)
    for b in range(tl.program_id(0) // heads, batch, tl.num_programs(0) // heads):
        pair, random = pair_of(b, h, heads), dropout_keys(Seed, b * heads + h)
        q = load_rows(Q, q_strides, b, h, 0, env, 0, OWN, DIM, DIM_BLOCK, False)
        k = load_rows(K, k_strides, b, h, 0, env, 1, OTHER, DIM, DIM_BLOCK, False)
        v = load_rows(V, v_strides, b, h, 0, env, 1, OTHER, VALUE_DIM, VALUE_BLOCK, False)
        dout = load_rows(DOut, dout_strides, b, h, 0, env, 0, OWN, VALUE_DIM, VALUE_BLOCK, False)
        loaded = shared if SHARED_TILES else load_tiles(b, h, (i,), (j,), env)
        shift, bits = load_normaliser(Stats + pair * STATISTICS * pitch, tl.arange(0, OWN), env, False)
        normaliser = shift[:, None], bits[:, None]
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        dused = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
        used = tile_grads(score, dused, normaliser, 0.0, inside, b, h, i, j, env, loaded, random, None, False)[0]
        delta = tl.sum(used * dused, 1)
        if DLse is not None:
            delta -= load_vector(DLse + pair * pitch, tl.arange(0, OWN), env)
        if Sink is not None:
            store_sink_grad(DSink, Sink, Stats + pair * STATISTICS * pitch, delta, b, h, pair, tl.arange(0, OWN), env)
        used, dscore, dlogit = tile_grads(
            score, dused, normaliser, delta[:, None], inside, b, h, i, j, env, loaded, random,
            None if POOLED else sums, False,
        )  # fmt: skip
        pooled += dlogit
        used, dscore = used.to(q.dtype), dscore.to(q.dtype)
        dq = tl.dot(dscore, k, input_precision=PRECISION)
        dk = tl.dot(tl.trans(dscore), q, input_precision=PRECISION)
        dv = tl.dot(tl.trans(used), dout, input_precision=PRECISION)
        store_rows(DQ, dq_strides, b, h, 0, env, 0, dq * GRAD_GAIN, DIM)
        store_rows(DK, dk_strides, b, h, 0, env, 1, dk * GRAD_GAIN, DIM)
        store_rows(DV, dv_strides, b, h, 0, env, 1, dv, VALUE_DIM)
    if POOLED:
        add_learned_grads(pooled, pooled, pooled, inside, 0, h, i, j, env, shared, sums)
