"""The forward pass for few queries, as in decoding, where reading the keys and values is all the work.

A block of rows holds the queries of several heads that share their keys. Its live tiles are dealt out to programs in
chunks, and the last program to finish merges their results in a fixed order.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from ...skeleton.early import await_inputs
    from ...skeleton.generated import DIM, DIM_BLOCK, PITCH, REVISIT, SOFTMAX, STATISTICS, VALUE_BLOCK, VALUE_DIM
    from ...skeleton.rows import row_pointers
    from ...skeleton.softmax import empty_rows, finish, needs_skipped_tiles, score_bound
    from ...skeleton.tiles import INF, pair_of, pitch_of, schedule, tile_at
    from .forward import attend, revisit


@triton.jit
def part_pointers(Parts: tl.tensor, part: tl.tensor, OWN: tl.constexpr) -> tl.tuple:
    rows = tl.arange(0, OWN)
    Part = Parts + tl.cast(part, tl.int64) * (OWN * (VALUE_BLOCK + 2))
    Peak = Part + OWN * VALUE_BLOCK + rows
    return Part + rows[:, None] * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :], Peak, Peak + OWN


@triton.jit
def merge_parts(Parts: tl.tensor, first: tl.tensor, count: tl.tensor, real: tl.tensor, OWN: tl.constexpr) -> tl.tuple:
    acc, total = tl.zeros([OWN, VALUE_BLOCK], tl.float32), tl.zeros([OWN], tl.float32)
    peak = total - INF
    for part in tl.range(first, first + count, loop_unroll_factor=4 if OWN * VALUE_BLOCK <= 2048 else 1):
        Acc, Peak, Total = part_pointers(Parts, part, OWN)
        more = tl.load(Acc, real[:, None], 0.0, cache_modifier=".cg")
        if SOFTMAX:
            its_peak, its_total = tl.load(Peak, cache_modifier=".cg"), tl.load(Total, cache_modifier=".cg")
            new_peak = tl.maximum(peak, its_peak)
            shift = tl.where(new_peak == -INF, 0.0, new_peak)
            old, new = tl.exp(peak - shift), tl.exp(its_peak - shift)
            acc, peak, total = acc * old[:, None] + more * new[:, None], new_peak, total * old + its_total * new
        else:
            acc += more
    return acc, peak, total


@triton.jit
def clear_padding(Stats: tl.tensor, pairs: tl.tensor, env: tl.tuple) -> None:
    rows = pitch_of(env) - PITCH + tl.arange(0, PITCH)[None, :]
    for n in tl.static_range(STATISTICS):
        tl.store(Stats + (pairs[:, None] * STATISTICS + n) * pitch_of(env) + rows, 0.0, rows >= env[0])


@triton.jit(do_not_specialize=["low", "high", "pack", "chunk", "chunks"])
def split_forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Spare: tl.tensor,
    Stats: tl.tensor, Sink: tl.tuple, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, env: tl.tuple,
    Counters: tl.tensor, Parts: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple, listing_strides: tl.tuple,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor,
    pack: tl.tensor, chunk: tl.tensor, chunks: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A block holds `pack` heads, and has `chunks` programs that take `chunk` tiles each."""
    blocks = tl.num_programs(0) // chunks
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    b, leader = block * pack // heads, block * pack % heads
    await_inputs()
    plan = schedule(Listings, listing_strides, b, leader, 0, env, low, high, 0, OWN, OTHER)
    parts = tl.maximum(tl.cdiv(plan[1], chunk), 1)
    if part >= parts:
        return
    member = tl.arange(0, OWN) // env[0]
    real, h = member < pack, leader + tl.minimum(member, pack - 1)
    i = tl.where(real, tl.arange(0, OWN) % env[0], 2 * OWN)  # the other rows lie past the statistics too
    rows, keys, heads_down = (i[:, None],), (K, k_strides, V, v_strides, leader // group), h[:, None]
    features = tl.arange(0, DIM_BLOCK)[None, :]
    q = tl.load(row_pointers(Q, q_strides, b, heads_down, rows[0], features), real[:, None] & (features < DIM), 0.0)

    fresh = empty_rows(Sink, b, h, i, env)
    peak, total = tl.where(part == 0, fresh[0], -INF), tl.where(part == 0, fresh[1], 0.0)
    state = tl.zeros([OWN, VALUE_BLOCK], tl.float32), peak, total
    for phase in tl.static_range(2):
        begin, end = tl.maximum(part * chunk, phase * plan[0]), tl.minimum(part * chunk + chunk, plan[phase])
        if begin < end:
            tile = tile_at(begin, plan, OTHER, phase == 0)
            state = attend(
                state, tile, begin, end, plan, q, keys, b, heads_down, rows, env, (b, b), OTHER, STAGES, phase == 0
            )
    if parts > 1:
        Acc, Peak, Total = part_pointers(Parts, block * chunks + part, OWN)
        tl.store(Acc, state[0], real[:, None])
        tl.store(Peak, state[1])
        tl.store(Total, state[2])
        tl.debug_barrier()
        if tl.atomic_add(Counters + block, 1, sem="acq_rel") < parts - 1:
            return
        state = merge_parts(Parts, block * chunks, parts, real, OWN)

    revisited = None
    if REVISIT:
        bound = 0.0
        if KeyNorm is not None:
            bound = score_bound(q, KeyNorm, pair_of(b, leader, heads) // group)
        revisited = needs_skipped_tiles(state[1], bound, real)
        state = revisit(state, revisited, fresh, plan, q, keys, b, heads_down, rows, env, (b, b), OTHER, STAGES)
    clear_padding(Stats, pair_of(b, h, heads), env)
    out = finish(state[0], state[1], state[2], revisited, Stats, Sink, pair_of(b, h, heads), i, env)
    features = tl.arange(0, VALUE_BLOCK)[None, :]
    out, inside = out.to(Out.dtype.element_ty), real[:, None] & (features < VALUE_DIM)
    tl.store(row_pointers(Out, out_strides, b, heads_down, rows[0], features), out, inside)
    if Spare is not None:
        tl.store(row_pointers(Spare, out_strides, b, heads_down, rows[0], features), out, inside)
