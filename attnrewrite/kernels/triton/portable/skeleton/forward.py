"""The forward pass: each program takes one block of queries through an online softmax."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from ...skeleton.dropout import dropout_keys
    from ...skeleton.early import await_inputs
    from ...skeleton.generated import (
        DIM,
        DIM_BLOCK,
        JAGGED,
        MAPPED,
        PRECISION,
        REVISIT,
        VALUE_BLOCK,
        VALUE_DIM,
        load_tiles,
        place,
    )
    from ...skeleton.rows import load_rows, store_rows
    from ...skeleton.softmax import decayed, empty_rows, finish, needs_skipped_tiles, score_bound, weigh
    from ...skeleton.tiles import first_tile, locate, pair_of, schedule, tile_at
    from ...skipping.skeleton.work_list import take_entry


@triton.jit
def attend(
    state: tl.tuple, tile: tl.tensor, begin: tl.tensor, end: tl.tensor, plan: tl.tuple, q: tl.tensor, keys: tl.tuple,
    b: tl.tensor, h: tl.tensor, rows: tl.tuple, env: tl.tuple, random: tl.tuple,
    KEYS: tl.constexpr, STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`state` is the weighted sum of values, the maximum and the sum of weights. `tile` is that of step `begin`."""
    acc, peak, total = state
    for step in tl.range(begin, end, num_stages=None if FULL else STAGES):
        start, tile = tile * KEYS, tile_at(step + 1, plan, KEYS, FULL)
        columns = place(start, tl.arange(0, KEYS)[None, :], 1)
        k = load_rows(keys[0], keys[1], b, keys[4], start, env, 1, KEYS, DIM, DIM_BLOCK, FULL)
        loaded = load_tiles(b, h, rows, columns, env)
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        weights, decay, peak, total = weigh(score, peak, total, b, h, rows[0], columns[0], env, loaded, random, FULL)
        acc = decayed(acc, decay)
        v = load_rows(keys[2], keys[3], b, keys[4], start, env, 1, KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
        acc = tl.dot(weights.to(v.dtype), v, acc, input_precision=PRECISION)
    return acc, peak, total


@triton.jit
def revisit(
    state: tl.tuple, revisited: tl.tensor, fresh: tl.tuple, plan: tl.tuple, q: tl.tensor, keys: tl.tuple,
    b: tl.tensor, h: tl.tensor, rows: tl.tuple, env: tl.tuple, random: tl.tuple,
    KEYS: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Starts over with all tiles if any row needs the skipped ones."""
    again = tl.max(revisited, 0) > 0
    state = tl.where(again, 0.0, state[0]), tl.where(again, fresh[0], state[1]), tl.where(again, fresh[1], state[2])
    begin, end = plan[1], plan[1] + tl.where(again, plan[2], 0)
    tile = tile_at(begin, plan, KEYS, False)
    return attend(state, tile, begin, end, plan, q, keys, b, h, rows, env, random, KEYS, STAGES, False)


@triton.jit(do_not_specialize=["low", "high", "wave"])
def forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Spare: tl.tensor,
    Stats: tl.tensor, Sink: tl.tuple, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    if JAGGED:
        await_inputs()
        b, h, first, Listings, env = take_entry(Listings, listing_strides[0], env, heads, tl.program_id(0))
        if env[0] == 0:
            return
    else:
        b, h, first = locate(env, heads, wave, tl.program_id(0), tl.num_programs(0), 0, OWN)
        await_inputs()
    pair, keys = pair_of(b, h, heads), (K, k_strides, V, v_strides, h // group)
    i, rows = place(first, tl.arange(0, OWN), 0)[0], place(first, tl.arange(0, OWN)[:, None], 0)
    plan = schedule(Listings, listing_strides, b, h, first, env, low, high, 0, OWN, OTHER)
    q = load_rows(Q, q_strides, b, h, first, env, 0, OWN, DIM, DIM_BLOCK, False)
    random = dropout_keys(Seed, b * heads + h)
    bound = 0.0
    if KeyNorm is not None:
        bound = score_bound(q, KeyNorm, pair // group)

    peak, total = empty_rows(Sink, b, h, i, env)
    state = tl.zeros([OWN, VALUE_BLOCK], tl.float32), peak, total
    for phase in tl.static_range(2):
        if (phase == 0 or not MAPPED) or plan[0] < plan[1]:  # even an empty pipeline takes time to set up
            begin = 0 if phase == 0 else plan[0]
            tile = first_tile(begin, plan, OTHER, phase == 0)
            state = attend(
                state, tile, begin, plan[phase], plan, q, keys, b, h, rows, env, random, OTHER, STAGES, phase == 0
            )
    revisited = None
    if REVISIT:
        revisited = needs_skipped_tiles(state[1], bound, i < env[0])
        fresh = empty_rows(Sink, b, h, i, env)
        state = revisit(state, revisited, fresh, plan, q, keys, b, h, rows, env, random, OTHER, STAGES)
    out = finish(state[0], state[1], state[2], revisited, Stats, Sink, pair, i, env)
    store_rows(Out, out_strides, b, h, first, env, 0, out, VALUE_DIM)
    if Spare is not None:
        store_rows(Spare, out_strides, b, h, first, env, 0, out, VALUE_DIM)
