"""The backward pass as two kernels that recompute the weights, so that no gradient of q, k or v needs atomics."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from ...skeleton.dropout import dropout_factors, dropout_keys
    from ...skeleton.early import await_inputs
    from ...skeleton.generated import (
        DIM,
        DIM_BLOCK,
        DROP_BELOW,
        EXACT_DELTA,
        FULL_GAIN,
        FULL_TAME,
        GATED,
        GRAD_GAIN,
        JAGGED,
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
        place,
        score_grad,
    )
    from ...skeleton.rows import load_rows, store_rows
    from ...skeleton.softmax import load_sink
    from ...skeleton.tiles import (
        INF,
        LOG2E,
        first_tile,
        gates,
        load_vector,
        locate,
        masked_logits,
        pair_of,
        pitch_of,
        real_keys,
        real_queries,
        schedule,
        store_vector,
        tile_at,
    )
    from ...skipping.skeleton.work_list import take_entry


@triton.jit
def load_normaliser(Stats: tl.tensor, i: tl.tensor, env: tl.tuple, FULL: tl.constexpr) -> tl.tuple:
    """What `tile_grads` needs of each row: a shift in natural units, and one in bits."""
    if not SOFTMAX:
        bits = (i * 0).to(tl.float32)
        shift = bits
    elif FULL_TAME if FULL else PARTIAL_TAME:
        bits = load_vector(Stats + ROW_LOG2_TOTAL * pitch_of(env), i, env)
        shift = bits
    else:
        bits = load_vector(Stats + ROW_LOG2_SUM * pitch_of(env), i, env)
        shift = load_vector(Stats + ROW_MAX * pitch_of(env), i, env)
    return shift, bits


@triton.jit
def tile_grads(
    score: tl.tensor, dused: tl.tensor, normaliser: tl.tuple, delta: tl.tensor, inside: tl.tensor,
    b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple, loaded: tl.tuple,
    random: tl.tuple, sums: tl.tuple, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights as they met the values, and the gradients of scores and logits. Works on a transposed tile too."""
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
        dscore, dlogit = tl.where(kept, dscore, 0.0), tl.where(kept, dlogit, 0.0)
    return used, dscore, dlogit


@triton.jit
def store_sink_grad(
    DSink: tl.tensor, Sink: tl.tuple, Stats: tl.tensor, delta: tl.tensor,
    b: tl.tensor, h: tl.tensor, pair: tl.tensor, i: tl.tensor, env: tl.tuple,
) -> None:  # fmt: skip
    excess = load_sink(Sink, b, h, i, env) - load_vector(Stats + ROW_MAX * pitch_of(env), i, env)
    weight = tl.exp2(excess * LOG2E - load_vector(Stats + ROW_LOG2_SUM * pitch_of(env), i, env))
    tl.store(DSink + pair * env[0] + i, -weight * delta, i < env[0])


@triton.jit
def steps_to_take(plan: tl.tuple, Revisited: tl.tensor, pair: tl.tensor) -> tl.tuple:
    """For full and for partial tiles. If any row of this head needed the skipped tiles, all count as partial."""
    full, begin, end = plan[0], plan[0], plan[1]
    if Revisited is not None:
        again = tl.load(Revisited + pair) > 0
        full, begin, end = tl.where(again, 0, full), tl.where(again, end, begin), end + tl.where(again, plan[2], 0)
    return 0, full, begin, end


@triton.jit
def sum_over_keys(
    acc: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple, q: tl.tensor, dout: tl.tensor, delta: tl.tensor,
    K: tl.tensor, V: tl.tensor, Stats: tl.tensor, k_strides: tl.tuple, v_strides: tl.tuple,
    b: tl.tensor, h: tl.tensor, kv_head: tl.tensor, rows: tl.tuple, env: tl.tuple, random: tl.tuple, sums: tl.tuple,
    KEYS: tl.constexpr, STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds to the gradient of the queries, or to each row's `out . dout` if `acc` is a vector."""
    normaliser = load_normaliser(Stats, rows[0], env, FULL)
    tile = first_tile(begin, plan, KEYS, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else STAGES):
        start, tile = tile * KEYS, tile_at(step + 1, plan, KEYS, FULL)
        columns = place(start, tl.arange(0, KEYS)[None, :], 1)
        i, j = rows[0], columns[0]
        k = load_rows(K, k_strides, b, kv_head, start, env, 1, KEYS, DIM, DIM_BLOCK, FULL)
        v = load_rows(V, v_strides, b, kv_head, start, env, 1, KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
        loaded = load_tiles(b, h, rows, columns, env)
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        dused = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
        used, dscore, _ = tile_grads(
            score, dused, normaliser, delta, real_keys(j, env), b, h, i, j, env, loaded, random, sums, FULL
        )
        if len(acc.shape) == 1:
            acc += tl.sum(used * dused, 1)
        else:
            acc = tl.dot(dscore.to(k.dtype), k, acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["low", "high", "wave"])
def query_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQ: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, DLse: tl.tensor, Revisited: tl.tensor, Sink: tl.tuple, DSink: tl.tensor,
    sums: tl.tuple, Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    out_strides: tl.tuple, dout_strides: tl.tuple, dq_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `Delta`, each row's `out . dout`, and adds up the gradients of learned tensors."""
    await_inputs()
    if JAGGED:
        b, h, first, Listings, env = take_entry(Listings, listing_strides[0], env, heads, tl.program_id(0))
        if env[0] == 0:
            return
    else:
        b, h, first = locate(env, heads, wave, tl.program_id(0), tl.num_programs(0), 0, OWN)
    pitch, pair, kv_head = pitch_of(env), pair_of(b, h, heads), h // group
    i, rows = place(first, tl.arange(0, OWN), 0)[0], place(first, tl.arange(0, OWN)[:, None], 0)
    Stats += pair * STATISTICS * pitch
    plan = schedule(Listings, listing_strides, b, h, first, env, low, high, 0, OWN, OTHER)
    steps = steps_to_take(plan, Revisited, pair)
    random = dropout_keys(Seed, b * heads + h)
    q = load_rows(Q, q_strides, b, h, first, env, 0, OWN, DIM, DIM_BLOCK, False)
    dout = load_rows(DOut, dout_strides, b, h, first, env, 0, OWN, VALUE_DIM, VALUE_BLOCK, False)

    delta = tl.zeros([OWN], tl.float32)
    if EXACT_DELTA:
        for phase in tl.static_range(2):
            delta = sum_over_keys(
                delta, steps[2 * phase], steps[2 * phase + 1], plan, q, dout, 0.0, K, V, Stats, k_strides, v_strides,
                b, h, kv_head, rows, env, random, None, OTHER, STAGES, phase == 0,
            )  # fmt: skip
    elif SOFTMAX:
        out = load_rows(Out, out_strides, b, h, first, env, 0, OWN, VALUE_DIM, VALUE_BLOCK, False)
        delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    if DLse is not None:
        delta -= load_vector(DLse + pair * pitch, i, env)
    if SOFTMAX:
        store_vector(Delta + pair * pitch, i, delta, env)
    if Sink is not None:
        store_sink_grad(DSink, Sink, Stats, delta, b, h, pair, i, env)

    dq = tl.zeros([OWN, DIM_BLOCK], tl.float32)
    for phase in tl.static_range(2):
        dq = sum_over_keys(
            dq, steps[2 * phase], steps[2 * phase + 1], plan, q, dout, delta[:, None],
            K, V, Stats, k_strides, v_strides, b, h, kv_head, rows, env, random, sums, OTHER, STAGES, phase == 0,
        )  # fmt: skip
    store_rows(DQ, dq_strides, b, h, first, env, 0, dq * GRAD_GAIN, DIM)


@triton.jit
def sum_over_queries(
    dk: tl.tensor, dv: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple, k: tl.tensor, v: tl.tensor,
    Q: tl.tensor, DOut: tl.tensor, Stats: tl.tensor, Delta: tl.tensor, q_strides: tl.tuple, dout_strides: tl.tuple,
    b: tl.tensor, h: tl.tensor, columns: tl.tuple, env: tl.tuple, random: tl.tuple,
    QUERIES: tl.constexpr, STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Tiles are transposed here: keys run down and queries across."""
    tile = first_tile(begin, plan, QUERIES, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else STAGES):
        start, tile = tile * QUERIES, tile_at(step + 1, plan, QUERIES, FULL)
        tokens, rows = place(start, tl.arange(0, QUERIES), 0)[0], place(start, tl.arange(0, QUERIES)[None, :], 0)
        q = load_rows(Q, q_strides, b, h, start, env, 0, QUERIES, DIM, DIM_BLOCK, FULL)
        dout = load_rows(DOut, dout_strides, b, h, start, env, 0, QUERIES, VALUE_DIM, VALUE_BLOCK, FULL)
        shift, bits = load_normaliser(Stats, tokens, env, FULL)
        normaliser, i, j = (shift[None, :], bits[None, :]), rows[0], columns[0]
        delta = load_vector(Delta, tokens, env)[None, :] if SOFTMAX else 0.0
        loaded = load_tiles(b, h, rows, columns, env)
        score = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        dused = tl.dot(v, tl.trans(dout), input_precision=PRECISION)
        used, dscore, _ = tile_grads(
            score, dused, normaliser, delta, real_queries(i, env), b, h, i, j, env, loaded, random, None, FULL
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
    await_inputs()
    if JAGGED:
        b, kv_head, first, Listings, env = take_entry(
            Listings, listing_strides[0], env, heads // group, tl.program_id(0)
        )
        if env[1] == 0:
            return
    else:
        b, kv_head, first = locate(env, heads // group, wave, tl.program_id(0), tl.num_programs(0), 1, OWN)
    pitch, columns = pitch_of(env), place(first, tl.arange(0, OWN)[:, None], 1)
    k = load_rows(K, k_strides, b, kv_head, first, env, 1, OWN, DIM, DIM_BLOCK, False)
    v = load_rows(V, v_strides, b, kv_head, first, env, 1, OWN, VALUE_DIM, VALUE_BLOCK, False)

    dk, dv = tl.zeros([OWN, DIM_BLOCK], tl.float32), tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    for member in range(group):
        h = kv_head * group + member
        pair = pair_of(b, h, heads)
        plan = schedule(Listings, listing_strides, b, h, first, env, -high, -low, 1, OWN, OTHER)
        steps = steps_to_take(plan, Revisited, pair)
        random = dropout_keys(Seed, b * heads + h)
        for phase in tl.static_range(2):
            dk, dv = sum_over_queries(
                dk, dv, steps[2 * phase], steps[2 * phase + 1], plan, k, v, Q, DOut,
                Stats + pair * STATISTICS * pitch, Delta + pair * pitch, q_strides, dout_strides,
                b, h, columns, env, random, OTHER, STAGES, phase == 0,
            )  # fmt: skip
    store_rows(DK, dk_strides, b, kv_head, first, env, 1, dk * GRAD_GAIN, DIM)
    store_rows(DV, dv_strides, b, kv_head, first, env, 1, dv, VALUE_DIM)
