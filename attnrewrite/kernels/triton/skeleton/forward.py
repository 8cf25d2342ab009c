"""The forward pass: each program takes one block of queries through an online softmax."""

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
    )
    from .rows import load_rows, store_rows
    from .tiles import (
        INF,
        LOG2E,
        dropout_factors,
        dropout_keys,
        gates,
        locate,
        masked_logits,
        pitch_of,
        schedule,
        store_vector,
        tile_at,
    )


@triton.jit
def attend(
    acc: tl.tensor, peak: tl.tensor, total: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple,
    q: tl.tensor, K: tl.tensor, V: tl.tensor, k_strides: tl.tuple, v_strides: tl.tuple,
    b: tl.tensor, h: tl.tensor, kv_head: tl.tensor, i: tl.tensor, env: tl.tuple, random: tl.tuple,
    KEYS: tl.constexpr, STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    GAIN: tl.constexpr = FULL_GAIN if FULL else PARTIAL_GAIN
    TAME: tl.constexpr = FULL_TAME if FULL else PARTIAL_TAME
    tile = tile_at(begin, plan, KEYS, FULL)
    for step in tl.range(begin, end, num_stages=None if FULL else STAGES):
        start, tile = tile * KEYS, tile_at(step + 1, plan, KEYS, FULL)
        j = start + tl.arange(0, KEYS)[None, :]
        k = load_rows(K, k_strides, b, kv_head, start, env[1], KEYS, DIM, DIM_BLOCK, FULL)
        loaded = load_tiles(b, h, i, j, env)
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
        v = load_rows(V, v_strides, b, kv_head, start, env[1], KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
        acc = tl.dot(weights.to(v.dtype), v, acc, input_precision=PRECISION)
    return acc, peak, total


@triton.jit(do_not_specialize=["low", "high", "wave"])
def forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor,
    Stats: tl.tensor, Sink: tl.tensor, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    queries, keys = env[0], env[1]
    b, h, first = locate(queries, heads, wave, OWN, True)
    pair, kv_head = (b * heads + h).to(tl.int64), h // group
    rows = first + tl.arange(0, OWN)
    real = rows < queries
    plan = schedule(Listings, listing_strides, b, h, first, queries, keys, low, high, OWN, OTHER)
    q = load_rows(Q, q_strides, b, h, first, queries, OWN, DIM, DIM_BLOCK, False)
    random = dropout_keys(Seed, b * heads + h)
    if KeyNorm is not None:  # Cauchy-Schwarz bounds the scores; the margin covers rounding
        wide_q = q.to(tl.float32)
        bound = tl.sqrt(tl.sum(wide_q * wide_q, 1)) * tl.load(KeyNorm + pair // group) * 1.01
    else:
        bound = tl.zeros([OWN], tl.float32)

    acc = tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    if Sink is not None:
        peak, total = tl.load(Sink + pair * queries + rows, real, 0.0), tl.full([OWN], 1.0, tl.float32)
    else:
        peak, total = tl.full([OWN], -INF, tl.float32), tl.zeros([OWN], tl.float32)
    for phase in tl.static_range(2):
        acc, peak, total = attend(
            acc, peak, total, 0 if phase == 0 else plan[0], plan[phase], plan, q, K, V, k_strides, v_strides,
            b, h, kv_head, rows[:, None], env, random, OTHER, STAGES, phase == 0,
        )  # fmt: skip
    revisited = tl.zeros([OWN], tl.float32)
    if REVISIT:
        revisited = tl.where(real & ~(peak > ceiling(bound) + UNDERFLOW), 1.0, 0.0)
        end = tl.where(tl.max(revisited, 0) > 0, plan[2], plan[1])
        acc, peak, total = attend(
            acc, peak, total, plan[1], end, plan, q, K, V, k_strides, v_strides,
            b, h, kv_head, rows[:, None], env, random, OTHER, STAGES, False,
        )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)
    peak = tl.where(peak == -INF, 0.0, peak)
    if ZERO_NAN_ROWS:
        broken = total != total
        acc = tl.where(broken[:, None], 0.0, acc)
        peak, total = tl.where(broken, INF, peak), tl.where(broken, 1.0, total)
    store_rows(Out, out_strides, b, h, first, queries, acc * (1 / total)[:, None], VALUE_DIM)
    pitch = pitch_of(queries)
    Stats += pair * STATISTICS * pitch
    store_vector(Stats + ROW_MAX * pitch, rows, peak, queries)
    store_vector(Stats + ROW_LOG2_SUM * pitch, rows, tl.log2(total), queries)
    store_vector(Stats + ROW_LOG2_TOTAL * pitch, rows, peak * LOG2E + tl.log2(total), queries)
    store_vector(Stats + ROW_REVISITED * pitch, rows, revisited, queries)
