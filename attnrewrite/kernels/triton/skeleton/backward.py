"""The backward pass as two kernels that recompute the weights, so that no gradient of q, k or v needs atomics."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from .generated import (
        DIM,
        DIM_BLOCK,
        DROP_BELOW,
        FULL_GAIN,
        FULL_TAME,
        GATED,
        GRAD_GAIN,
        PARTIAL_GAIN,
        PARTIAL_TAME,
        PRECISION,
        SOFTMAX,
        VALUE_BLOCK,
        VALUE_DIM,
        ZERO_NAN_ROWS,
        add_learned_grads,
        score_grad,
    )
    from .tiles import (
        INF,
        LOG2E,
        ROW_LOG2_SUM,
        ROW_LOG2_TOTAL,
        ROW_MAX,
        STATISTICS,
        dropout_factors,
        dropout_keys,
        gates,
        head_of,
        load_rows,
        locate,
        masked_logits,
        schedule,
        store_rows,
        tile_start,
    )


@triton.jit
def load_normaliser(Stats: tl.tensor, i: tl.tensor, queries: tl.tensor, FULL: tl.constexpr) -> tl.tuple:
    """What `tile_grads` needs of each row: a shift in natural units, and one in bits."""
    if FULL_TAME if FULL else PARTIAL_TAME:
        bits = tl.load(Stats + ROW_LOG2_TOTAL * queries + i, i < queries, 0.0)
        shift = bits
    else:
        bits = tl.load(Stats + ROW_LOG2_SUM * queries + i, i < queries, 0.0)
        shift = tl.load(Stats + ROW_MAX * queries + i, i < queries, 0.0)
    return shift, bits


@triton.jit
def tile_grads(
    score: tl.tensor, dused: tl.tensor, normaliser: tl.tuple, delta: tl.tensor,
    b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple, random: tl.tuple, sums: tl.tuple,
    FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights as they met the values, and the gradient of the scores. Works on a transposed tile too."""
    x, kept = masked_logits(score, b, h, i, j, env, FULL)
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
        factors = gates(kept, b, h, i, j, env)
        used, dused = used * factors, dused * factors
    dlogit = weights * (dused - delta) if SOFTMAX else dused
    if sums is not None:
        add_learned_grads(score, dlogit, dgate, kept, b, h, i, j, env, sums)
    dscore = score_grad(score, dlogit, b, h, i, j, env, FULL)
    if not FULL:
        dscore = tl.where(kept, dscore, 0.0)
    return used, dscore


@triton.jit
def steps_to_take(plan: tl.tuple, Revisited: tl.tensor, pair: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """If any row of this head needed the skipped tiles, the backward pass visits them too."""
    end = plan[1]
    if Revisited is not None:
        end = tl.where(tl.load(Revisited + pair) > 0, tiles, end)
    return end


@triton.jit
def sum_query_grads(
    dq: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple, q: tl.tensor, dout: tl.tensor, delta: tl.tensor,
    K: tl.tensor, V: tl.tensor, Stats: tl.tensor, k_strides: tl.tuple, v_strides: tl.tuple,
    b: tl.tensor, h: tl.tensor, i: tl.tensor, env: tl.tuple, random: tl.tuple, sums: tl.tuple,
    KEYS: tl.constexpr, MAPPED: tl.constexpr, FULL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    normaliser = load_normaliser(Stats, i, env[0], FULL)
    for step in range(begin, end):
        keys = tile_start(step, plan, KEYS, MAPPED, FULL) + tl.arange(0, KEYS)
        k = load_rows(K, k_strides, keys, env[1], DIM, DIM_BLOCK, FULL)
        v = load_rows(V, v_strides, keys, env[1], VALUE_DIM, VALUE_BLOCK, FULL)
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        dused = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
        _, dscore = tile_grads(score, dused, normaliser, delta, b, h, i, keys[None, :], env, random, sums, FULL)
        dq = tl.dot(dscore.to(k.dtype), k, dq, input_precision=PRECISION)
    return dq


@triton.jit(do_not_specialize=["low", "high"])
def query_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQ: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, Revisited: tl.tensor, Seed: tl.tensor, Order: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple, dout_strides: tl.tuple,
    dq_strides: tl.tuple, order_strides: tl.tuple,
    env: tl.tuple, sums: tl.tuple, heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `Delta`, each row's `out . dout`, and adds up the gradients of learned tensors."""
    MAPPED: tl.constexpr = Order is not None
    queries, keys = env[0], env[1]
    b, h, block = locate(queries, heads, OWN, True)
    pair = (b * heads + h).to(tl.int64)
    rows = block * OWN + tl.arange(0, OWN)
    q = load_rows(head_of(Q, q_strides, b, h), q_strides, rows, queries, DIM, DIM_BLOCK, False)
    out = load_rows(head_of(Out, out_strides, b, h), out_strides, rows, queries, VALUE_DIM, VALUE_BLOCK, False)
    dout = load_rows(head_of(DOut, dout_strides, b, h), dout_strides, rows, queries, VALUE_DIM, VALUE_BLOCK, False)
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    tl.store(Delta + pair * queries + rows, delta, rows < queries)
    K, V = head_of(K, k_strides, b, h // group), head_of(V, v_strides, b, h // group)
    Stats += pair * STATISTICS * queries
    plan = schedule(Order, order_strides, b, h, block, queries, keys, low, high, OWN, OTHER)
    end = steps_to_take(plan, Revisited, pair, tl.cdiv(keys, OTHER))
    random = dropout_keys(Seed, b * heads + h)

    dq = tl.zeros([OWN, DIM_BLOCK], tl.float32)
    for phase in tl.static_range(2):
        dq = sum_query_grads(
            dq, 0 if phase == 0 else plan[0], plan[0] if phase == 0 else end, plan, q, dout, delta[:, None],
            K, V, Stats, k_strides, v_strides, b, h, rows[:, None], env, random, sums, OTHER, MAPPED, phase == 0,
        )  # fmt: skip
    store_rows(head_of(DQ, dq_strides, b, h), dq_strides, rows, queries, dq * GRAD_GAIN, DIM)


@triton.jit
def sum_key_grads(
    dk: tl.tensor, dv: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple, k: tl.tensor, v: tl.tensor,
    Q: tl.tensor, DOut: tl.tensor, Stats: tl.tensor, Delta: tl.tensor, q_strides: tl.tuple, dout_strides: tl.tuple,
    b: tl.tensor, h: tl.tensor, j: tl.tensor, env: tl.tuple, random: tl.tuple,
    QUERIES: tl.constexpr, MAPPED: tl.constexpr, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Tiles are transposed here: keys run down and queries across."""
    for step in range(begin, end):
        rows = tile_start(step, plan, QUERIES, MAPPED, FULL) + tl.arange(0, QUERIES)
        q = load_rows(Q, q_strides, rows, env[0], DIM, DIM_BLOCK, FULL)
        dout = load_rows(DOut, dout_strides, rows, env[0], VALUE_DIM, VALUE_BLOCK, FULL)
        shift, bits = load_normaliser(Stats, rows, env[0], FULL)
        delta = tl.load(Delta + rows, rows < env[0], 0.0)
        score = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        dused = tl.dot(v, tl.trans(dout), input_precision=PRECISION)
        used, dscore = tile_grads(
            score,
            dused,
            (shift[None, :], bits[None, :]),
            delta[None, :],
            b,
            h,
            rows[None, :],
            j,
            env,
            random,
            None,
            FULL,
        )
        dv = tl.dot(used.to(dout.dtype), dout, dv, input_precision=PRECISION)
        dk = tl.dot(dscore.to(q.dtype), q, dk, input_precision=PRECISION)
    return dk, dv


@triton.jit(do_not_specialize=["low", "high"])
def key_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, DK: tl.tensor, DV: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, Revisited: tl.tensor, Seed: tl.tensor, Order: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, dout_strides: tl.tuple,
    dk_strides: tl.tuple, dv_strides: tl.tuple, order_strides: tl.tuple,
    env: tl.tuple, heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """One program serves all the query heads that share its keys."""
    MAPPED: tl.constexpr = Order is not None
    queries, keys = env[0], env[1]
    b, kv_head, block = locate(keys, heads // group, OWN, False)
    rows = block * OWN + tl.arange(0, OWN)
    k = load_rows(head_of(K, k_strides, b, kv_head), k_strides, rows, keys, DIM, DIM_BLOCK, False)
    v = load_rows(head_of(V, v_strides, b, kv_head), v_strides, rows, keys, VALUE_DIM, VALUE_BLOCK, False)

    dk, dv = tl.zeros([OWN, DIM_BLOCK], tl.float32), tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    for member in range(group):
        h = kv_head * group + member
        pair = (b * heads + h).to(tl.int64)
        plan = schedule(Order, order_strides, b, h, block, keys, queries, -high, -low, OWN, OTHER)
        end = steps_to_take(plan, Revisited, pair, tl.cdiv(queries, OTHER))
        random = dropout_keys(Seed, b * heads + h)
        for phase in tl.static_range(2):
            dk, dv = sum_key_grads(
                dk, dv, 0 if phase == 0 else plan[0], plan[0] if phase == 0 else end, plan, k, v,
                head_of(Q, q_strides, b, h), head_of(DOut, dout_strides, b, h),
                Stats + pair * STATISTICS * queries, Delta + pair * queries, q_strides, dout_strides,
                b, h, rows[:, None], env, random, OTHER, MAPPED, phase == 0,
            )  # fmt: skip
    store_rows(head_of(DK, dk_strides, b, kv_head), dk_strides, rows, keys, dk * GRAD_GAIN, DIM)
    store_rows(head_of(DV, dv_strides, b, kv_head), dv_strides, rows, keys, dv, VALUE_DIM)
