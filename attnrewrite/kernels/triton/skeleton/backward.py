"""The backward pass as two kernels that recompute the weights, so that no gradient of q, k or v needs atomics."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from .generated import (
        DIM,
        DIM_BLOCK,
        DROP_BELOW,
        EXACT_DELTA,
        FULL_GAIN,
        FULL_TAME,
        GATED,
        GRAD_GAIN,
        PARTIAL_GAIN,
        PARTIAL_TAME,
        PRECISION,
        ROW_LOG2_SUM,
        ROW_LOG2_TOTAL,
        ROW_MAX,
        SOFTMAX,
        STATISTICS,
        VALUE_BLOCK,
        VALUE_DIM,
        ZERO_NAN_ROWS,
        add_learned_grads,
        load_tiles,
        score_grad,
    )
    from .rows import load_rows, store_rows
    from .tiles import (
        INF,
        LOG2E,
        dropout_factors,
        dropout_keys,
        gates,
        load_vector,
        locate,
        masked_logits,
        pitch_of,
        schedule,
        store_vector,
        tile_at,
    )


@triton.jit
def load_normaliser(Stats: tl.tensor, i: tl.tensor, queries: tl.tensor, FULL: tl.constexpr) -> tl.tuple:
    """What `tile_grads` needs of each row: a shift in natural units, and one in bits."""
    if FULL_TAME if FULL else PARTIAL_TAME:
        bits = load_vector(Stats + ROW_LOG2_TOTAL * pitch_of(queries), i, queries)
        shift = bits
    else:
        bits = load_vector(Stats + ROW_LOG2_SUM * pitch_of(queries), i, queries)
        shift = load_vector(Stats + ROW_MAX * pitch_of(queries), i, queries)
    return shift, bits


@triton.jit
def tile_grads(
    score: tl.tensor, dused: tl.tensor, normaliser: tl.tuple, delta: tl.tensor, inside: tl.tensor,
    b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple, loaded: tl.tuple,
    random: tl.tuple, sums: tl.tuple, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights as they met the values, and the gradient of the scores. Works on a transposed tile too."""
    x, kept = masked_logits(score, inside, b, h, i, j, env, loaded, FULL)
    shift, bits = normaliser
    if not SOFTMAX:
        weights = x
    elif FULL_TAME if FULL else PARTIAL_TAME:
        weights = tl.exp2(x * ((FULL_GAIN if FULL else PARTIAL_GAIN) * LOG2E) - bits)
    else:  # beside a huge fill, a score that rounds differently from the forward pass could exceed the maximum
        weights = tl.exp2(tl.minimum(x - shift, 0.0) * LOG2E - bits)
    if ZERO_NAN_ROWS:
        weights = tl.where(shift == INF, 0.0, weights)
    used = weights
    if DROP_BELOW > 0:
        factors = dropout_factors(random, i, j)
        used, dused = used * factors, dused * factors
    dgate = weights * dused
    if GATED:
        factors = gates(kept, b, h, i, j, env, loaded)
        used, dused = used * factors, dused * factors
    dlogit = weights * (dused - delta) if SOFTMAX else dused
    if sums is not None:
        add_learned_grads(score, dlogit, dgate, kept & (i < env[0]), b, h, i, j, env, loaded, sums)
    dscore = score_grad(score, dlogit, b, h, i, j, env, loaded, FULL)
    if not FULL:
        dscore = tl.where(kept, dscore, 0.0)
    return used, dscore


@triton.jit
def steps_to_take(plan: tl.tuple, Revisited: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """If any row of this head needed the skipped tiles, the backward pass visits them too."""
    end = plan[1]
    if Revisited is not None:
        end = tl.where(tl.load(Revisited + pair) > 0, plan[2], end)
    return end


@triton.jit
def sum_over_keys(
    acc: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple, q: tl.tensor, dout: tl.tensor, delta: tl.tensor,
    K: tl.tensor, V: tl.tensor, Stats: tl.tensor, k_strides: tl.tuple, v_strides: tl.tuple,
    b: tl.tensor, h: tl.tensor, kv_head: tl.tensor, i: tl.tensor, env: tl.tuple, random: tl.tuple, sums: tl.tuple,
    KEYS: tl.constexpr, STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds to the gradient of the queries, or to each row's `out . dout` if `acc` is a vector."""
    normaliser = load_normaliser(Stats, i, env[0], FULL)
    tile = tile_at(begin, plan, KEYS, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else STAGES):
        start, tile = tile * KEYS, tile_at(step + 1, plan, KEYS, FULL)
        j = start + tl.arange(0, KEYS)[None, :]
        k = load_rows(K, k_strides, b, kv_head, start, env[1], KEYS, DIM, DIM_BLOCK, FULL)
        v = load_rows(V, v_strides, b, kv_head, start, env[1], KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
        loaded = load_tiles(b, h, i, j, env)
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        dused = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
        used, dscore = tile_grads(
            score, dused, normaliser, delta, j < env[1], b, h, i, j, env, loaded, random, sums, FULL
        )
        if len(acc.shape) == 1:
            acc += tl.sum(used * dused, 1)
        else:
            acc = tl.dot(dscore.to(k.dtype), k, acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["low", "high", "wave"])
def query_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQ: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, Revisited: tl.tensor, sums: tl.tuple,
    Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    out_strides: tl.tuple, dout_strides: tl.tuple, dq_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `Delta`, each row's `out . dout`, and adds up the gradients of learned tensors."""
    queries, keys, pitch = env[0], env[1], pitch_of(env[0])
    b, h, first = locate(queries, heads, wave, OWN, True)
    pair, kv_head = (b * heads + h).to(tl.int64), h // group
    rows = first + tl.arange(0, OWN)
    Stats += pair * STATISTICS * pitch
    plan = schedule(Listings, listing_strides, b, h, first, queries, keys, low, high, OWN, OTHER)
    steps = 0, plan[0], steps_to_take(plan, Revisited, pair)
    random = dropout_keys(Seed, b * heads + h)
    q = load_rows(Q, q_strides, b, h, first, queries, OWN, DIM, DIM_BLOCK, False)
    dout = load_rows(DOut, dout_strides, b, h, first, queries, OWN, VALUE_DIM, VALUE_BLOCK, False)

    if EXACT_DELTA:
        delta = tl.zeros([OWN], tl.float32)
        for phase in tl.static_range(2):
            delta = sum_over_keys(
                delta, steps[phase], steps[phase + 1], plan, q, dout, 0.0, K, V, Stats, k_strides, v_strides,
                b, h, kv_head, rows[:, None], env, random, None, OTHER, STAGES, phase == 0,
            )  # fmt: skip
    else:
        out = load_rows(Out, out_strides, b, h, first, queries, OWN, VALUE_DIM, VALUE_BLOCK, False)
        delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    store_vector(Delta + pair * pitch, rows, delta, queries)

    dq = tl.zeros([OWN, DIM_BLOCK], tl.float32)
    for phase in tl.static_range(2):
        dq = sum_over_keys(
            dq, steps[phase], steps[phase + 1], plan, q, dout, delta[:, None], K, V, Stats, k_strides, v_strides,
            b, h, kv_head, rows[:, None], env, random, sums, OTHER, STAGES, phase == 0,
        )  # fmt: skip
    store_rows(DQ, dq_strides, b, h, first, queries, dq * GRAD_GAIN, DIM)


@triton.jit
def sum_over_queries(
    dk: tl.tensor, dv: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple, k: tl.tensor, v: tl.tensor,
    Q: tl.tensor, DOut: tl.tensor, Stats: tl.tensor, Delta: tl.tensor, q_strides: tl.tuple, dout_strides: tl.tuple,
    b: tl.tensor, h: tl.tensor, j: tl.tensor, env: tl.tuple, random: tl.tuple,
    QUERIES: tl.constexpr, STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Tiles are transposed here: keys run down and queries across."""
    tile = tile_at(begin, plan, QUERIES, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else STAGES):
        start, tile = tile * QUERIES, tile_at(step + 1, plan, QUERIES, FULL)
        rows = start + tl.arange(0, QUERIES)
        q = load_rows(Q, q_strides, b, h, start, env[0], QUERIES, DIM, DIM_BLOCK, FULL)
        dout = load_rows(DOut, dout_strides, b, h, start, env[0], QUERIES, VALUE_DIM, VALUE_BLOCK, FULL)
        shift, bits = load_normaliser(Stats, rows, env[0], FULL)
        normaliser, i = (shift[None, :], bits[None, :]), rows[None, :]
        delta = load_vector(Delta, rows, env[0])[None, :]
        loaded = load_tiles(b, h, i, j, env)
        score = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        dused = tl.dot(v, tl.trans(dout), input_precision=PRECISION)
        used, dscore = tile_grads(
            score, dused, normaliser, delta, i < env[0], b, h, i, j, env, loaded, random, None, FULL
        )
        dv = tl.dot(used.to(dout.dtype), dout, dv, input_precision=PRECISION)
        dk = tl.dot(dscore.to(q.dtype), q, dk, input_precision=PRECISION)
    return dk, dv


@triton.jit(do_not_specialize=["low", "high", "wave"])
def key_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, DK: tl.tensor, DV: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, Revisited: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    dout_strides: tl.tuple, dk_strides: tl.tuple, dv_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """One program serves all the query heads that share its keys."""
    queries, keys, pitch = env[0], env[1], pitch_of(env[0])
    b, kv_head, first = locate(keys, heads // group, wave, OWN, False)
    j = first + tl.arange(0, OWN)[:, None]
    k = load_rows(K, k_strides, b, kv_head, first, keys, OWN, DIM, DIM_BLOCK, False)
    v = load_rows(V, v_strides, b, kv_head, first, keys, OWN, VALUE_DIM, VALUE_BLOCK, False)

    dk, dv = tl.zeros([OWN, DIM_BLOCK], tl.float32), tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    for member in range(group):
        h = kv_head * group + member
        pair = (b * heads + h).to(tl.int64)
        plan = schedule(Listings, listing_strides, b, h, first, keys, queries, -high, -low, OWN, OTHER)
        steps = 0, plan[0], steps_to_take(plan, Revisited, pair)
        random = dropout_keys(Seed, b * heads + h)
        for phase in tl.static_range(2):
            dk, dv = sum_over_queries(
                dk, dv, steps[phase], steps[phase + 1], plan, k, v, Q, DOut,
                Stats + pair * STATISTICS * pitch, Delta + pair * pitch, q_strides, dout_strides,
                b, h, j, env, random, OTHER, STAGES, phase == 0,
            )  # fmt: skip
    store_rows(DK, dk_strides, b, kv_head, first, keys, dk * GRAD_GAIN, DIM)
    store_rows(DV, dv_strides, b, kv_head, first, keys, dv, VALUE_DIM)
