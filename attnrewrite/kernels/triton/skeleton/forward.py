"""The forward pass: each program takes one block of queries through an online softmax."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from .dropout import dropout_factors, dropout_keys
    from .early import await_inputs
    from .generated import (
        DIM,
        DIM_BLOCK,
        DROP_BELOW,
        FULL_GAIN,
        FULL_TAME,
        GATED,
        JAGGED,
        MAPPED,
        PADDING,
        PADDING_COUNTS,
        PARTIAL_GAIN,
        PARTIAL_TAME,
        PRECISION,
        REVISIT,
        ROW_LOG2_SUM,
        ROW_LOG2_TOTAL,
        ROW_MAX,
        ROW_REVISITED,
        SOFTMAX,
        STATISTICS,
        UNDERFLOW,
        VALUE_BLOCK,
        VALUE_DIM,
        ZERO_NAN_ROWS,
        ceiling,
        load_tiles,
        place,
    )
    from .rows import load_rows, store_rows
    from .tiles import (
        INF,
        LOG2E,
        first_tile,
        gates,
        locate,
        masked_logits,
        pair_of,
        pitch_of,
        schedule,
        store_vector,
        tile_at,
    )
    from .work_list import take_entry


@triton.jit
def attend(
    acc: tl.tensor, peak: tl.tensor, total: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple,
    q: tl.tensor, K: tl.tensor, V: tl.tensor, k_strides: tl.tuple, v_strides: tl.tuple,
    b: tl.tensor, h: tl.tensor, kv_head: tl.tensor, rows: tl.tuple, env: tl.tuple, random: tl.tuple,
    KEYS: tl.constexpr, STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    GAIN: tl.constexpr = FULL_GAIN if FULL else PARTIAL_GAIN
    TAME: tl.constexpr = FULL_TAME if FULL else PARTIAL_TAME
    tile = first_tile(begin, plan, KEYS, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else STAGES):
        start, tile = tile * KEYS, tile_at(step + 1, plan, KEYS, FULL)
        columns = place(start, tl.arange(0, KEYS)[None, :], 1)
        i, j = rows[0], columns[0]
        k = load_rows(K, k_strides, b, kv_head, start, env, 1, KEYS, DIM, DIM_BLOCK, FULL)
        loaded = load_tiles(b, h, rows, columns, env)
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        x, kept = masked_logits(score, j < env[1], b, h, i, j, env, loaded, FULL)
        if SOFTMAX:
            new_peak = tl.maximum(peak, tl.max(x, 1) * GAIN)
            shift = tl.where(new_peak == -INF, 0.0, new_peak)
            if TAME:
                weights = tl.exp2(x * (GAIN * LOG2E) - (shift * LOG2E)[:, None])
            else:
                weights = tl.exp2((x - shift[:, None]) * LOG2E)
            decay = tl.exp2((peak - shift) * LOG2E)
            total = total * decay + tl.sum(weights, 1)
            acc *= decay[:, None]
            peak = new_peak
        else:
            weights = x
        if GATED:
            weights *= gates(kept, b, h, i, j, env, loaded)
        if DROP_BELOW > 0:
            weights *= dropout_factors(random, i, j)
        v = load_rows(V, v_strides, b, kv_head, start, env, 1, KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
        acc = tl.dot(weights.to(v.dtype), v, acc, input_precision=PRECISION)
    return acc, peak, total


@triton.jit
def empty_rows(Sink: tl.tensor, pair: tl.tensor, i: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """The maximum and the sum before any key."""
    if Sink is not None:
        state = tl.load(Sink + pair * queries + i, i < queries, 0.0), tl.full(i.shape, 1.0, tl.float32)
    else:
        state = tl.full(i.shape, -INF, tl.float32), tl.zeros(i.shape, tl.float32)
    return state


@triton.jit
def add_padding(acc: tl.tensor, peak: tl.tensor, total: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Keys with one logit and no value. A row with no other key stays empty, and gives zeros as it is."""
    counted = (count > 0) & (peak > -INF)
    new_peak = tl.where(counted, tl.maximum(peak, PADDING), peak)
    decay = tl.where(counted, tl.exp(peak - new_peak), 1.0)
    return acc * decay[:, None], new_peak, total * decay + tl.where(counted, count * tl.exp(PADDING - new_peak), 0.0)


@triton.jit(do_not_specialize=["low", "high", "wave"])
def forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor,
    Stats: tl.tensor, Sink: tl.tensor, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    if JAGGED:
        b, h, first, Listings, env = take_entry(Listings, listing_strides[0], env, heads)
        if env[0] == 0:
            return
    else:
        b, h, first = locate(env, heads, wave, 0, OWN)
    queries, pair, kv_head = env[0], pair_of(b, h, heads), h // group
    i, rows = place(first, tl.arange(0, OWN), 0)[0], place(first, tl.arange(0, OWN)[:, None], 0)
    real = i < queries
    await_inputs()
    plan = schedule(Listings, listing_strides, b, h, first, env, low, high, 0, OWN, OTHER)
    q = load_rows(Q, q_strides, b, h, first, env, 0, OWN, DIM, DIM_BLOCK, False)
    random = dropout_keys(Seed, b * heads + h)
    if KeyNorm is not None:  # Cauchy-Schwarz bounds the scores; the margin covers rounding
        wide_q = q.to(tl.float32)
        bound = tl.sqrt(tl.sum(wide_q * wide_q, 1)) * tl.load(KeyNorm + pair // group) * 1.01
    else:
        bound = tl.zeros([OWN], tl.float32)

    acc = tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    peak, total = empty_rows(Sink, pair, i, queries)
    for phase in tl.static_range(2):
        if (phase == 0 or not MAPPED) or plan[0] < plan[1]:  # even an empty pipeline takes time to set up
            acc, peak, total = attend(
                acc, peak, total, 0 if phase == 0 else plan[0], plan[phase], plan, q, K, V, k_strides, v_strides,
                b, h, kv_head, rows, env, random, OTHER, STAGES, phase == 0,
            )  # fmt: skip
    if REVISIT:
        revisited = tl.where(real & ~(peak > ceiling(bound) + UNDERFLOW), 1.0, 0.0)
        again = tl.max(revisited, 0) > 0
        fresh_peak, fresh_total = empty_rows(Sink, pair, i, queries)
        acc, peak, total = attend(
            tl.where(again, 0.0, acc), tl.where(again, fresh_peak, peak), tl.where(again, fresh_total, total),
            plan[1], plan[1] + tl.where(again, plan[2], 0), plan, q, K, V, k_strides, v_strides,
            b, h, kv_head, rows, env, random, OTHER, STAGES, False,
        )  # fmt: skip

    if PADDING_COUNTS:
        acc, peak, total = add_padding(acc, peak, total, env[-1])
    total = tl.where(total == 0, 1.0, total)
    peak = tl.where(peak == -INF, INF, peak)  # marks a row without keys, and gives it no weight in the backward pass
    if JAGGED:
        peak += env[-2]
    if ZERO_NAN_ROWS:
        broken = total != total
        acc = tl.where(broken[:, None], 0.0, acc)
        peak, total = tl.where(broken, INF, peak), tl.where(broken, 1.0, total)
    store_rows(Out, out_strides, b, h, first, env, 0, acc * (1 / total)[:, None], VALUE_DIM)
    pitch = pitch_of(env)
    Stats += pair * STATISTICS * pitch
    if SOFTMAX:
        store_vector(Stats + ROW_LOG2_TOTAL * pitch, i, peak * LOG2E + tl.log2(total), env)
        if Sink is not None or not (FULL_TAME and PARTIAL_TAME):
            store_vector(Stats + ROW_MAX * pitch, i, peak, env)
            store_vector(Stats + ROW_LOG2_SUM * pitch, i, tl.log2(total), env)
    if REVISIT:
        store_vector(Stats + ROW_REVISITED * pitch, i, revisited, env)
