"""The forward pass for few queries, as in decoding, where reading the keys and values is all the work.

A block of rows holds the queries of several heads that share their keys. Its live tiles are dealt out to programs in
chunks, and the last program to finish merges their results in a fixed order.
"""

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import DIM, DIM_BLOCK, PITCH, REVISIT, SOFTMAX, STATISTICS, VALUE_BLOCK, VALUE_DIM
from ...skeleton.dropout import dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.rows import row_pointers
from ...skeleton.softmax import TO_BITS, Running, empty_rows, finish, needs_revisit, score_bound
from ...skeleton.structures import QUERY_SIDE, Place
from ...skeleton.tiles import INF, pair_of, pitch_of, schedule, tile_at
from .forward import KeysAndValues, attend, revisit


@triton.jit
def part_pointers(Parts: tl.tensor, part: tl.tensor, OWN: tl.constexpr) -> tl.tuple:
    rows = tl.arange(0, OWN)
    Part = Parts + tl.cast(part, tl.int64) * (OWN * (VALUE_BLOCK + 2))
    Peak = Part + OWN * VALUE_BLOCK + rows
    return Part + rows[:, None] * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :], Peak, Peak + OWN


@triton.jit
def merge_parts(Parts: tl.tensor, first: tl.tensor, count: tl.tensor, real: tl.tensor, OWN: tl.constexpr) -> Running:
    acc, total = tl.zeros([OWN, VALUE_BLOCK], tl.float32), tl.zeros([OWN], tl.float32)
    peak = total - INF
    for part in tl.range(first, first + count, loop_unroll_factor=4 if OWN * VALUE_BLOCK <= 2048 else 1):
        Acc, Peak, Total = part_pointers(Parts, part, OWN)
        more = tl.load(Acc, real[:, None], 0.0, cache_modifier=".cg")
        if SOFTMAX:
            its_peak, its_total = tl.load(Peak, cache_modifier=".cg"), tl.load(Total, cache_modifier=".cg")
            new_peak = tl.maximum(peak, its_peak)
            shift = tl.where(new_peak == -INF, 0.0, new_peak)
            old, new = tl.exp2((peak - shift) * TO_BITS), tl.exp2((its_peak - shift) * TO_BITS)
            acc, peak, total = acc * old[:, None] + more * new[:, None], new_peak, total * old + its_total * new
        else:
            acc += more
    return Running(acc, peak, total)


@triton.jit
def clear_padding(Stats: tl.tensor, pairs: tl.tensor, inputs: Inputs) -> None:
    rows = pitch_of(inputs) - PITCH + tl.arange(0, PITCH)[None, :]
    for n in tl.static_range(STATISTICS):
        tl.store(
            Stats + (pairs[:, None] * STATISTICS + n) * pitch_of(inputs) + rows, 0.0, rows >= inputs.lengths.queries
        )


@triton.jit(do_not_specialize=["low", "high", "pack", "chunk", "chunks"])
def split_forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Spare: tl.tensor,
    Stats: tl.tensor, Sink: Sinks, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    Counters: tl.tensor, Parts: tl.tensor,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, out_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor,
    pack: tl.tensor, chunk: tl.tensor, chunks: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A block holds `pack` heads, and has `chunks` programs that take `chunk` tiles each."""
    blocks = tl.num_programs(0) // chunks
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    b, leader = block * pack // heads, block * pack % heads
    await_inputs()
    tiles = schedule(Listings, listing_strides, b, leader, 0, inputs, low, high, QUERY_SIDE, OWN, OTHER)
    parts = tl.maximum(tl.cdiv(tiles.live, chunk), 1)
    if part >= parts:
        return
    member = tl.arange(0, OWN) // inputs.lengths.queries
    real, h = member < pack, leader + tl.minimum(member, pack - 1)
    i = tl.where(
        real, tl.arange(0, OWN) % inputs.lengths.queries, 2 * OWN
    )  # the other rows lie past the statistics too
    rows, heads_down, random = Place(i[:, None], ()), h[:, None], dropout_keys(None, b)
    kv = KeysAndValues(K, k_strides, V, v_strides, leader // group)
    features = tl.arange(0, DIM_BLOCK)[None, :]
    q = tl.load(row_pointers(Q, q_strides, b, heads_down, rows.token, features), real[:, None] & (features < DIM), 0.0)

    fresh = empty_rows(Sink, b, h, i, inputs)
    peak, total = fresh
    peak, total = tl.where(part == 0, peak, -INF), tl.where(part == 0, total, 0.0)
    state = Running(tl.zeros([OWN, VALUE_BLOCK], tl.float32), peak, total)
    for phase in tl.static_range(2):
        begin = tl.maximum(part * chunk, phase * tiles.full)
        end = tl.minimum(part * chunk + chunk, tiles.full if phase == 0 else tiles.live)
        if begin < end:
            tile = tile_at(begin, tiles, OTHER, phase == 0)
            state = attend(
                state, tile, begin, end, tiles, q, kv, b, heads_down, rows, inputs, random,
                OTHER, PARTIAL_STAGES, phase == 0,
            )  # fmt: skip
    if parts > 1:
        Acc, Peak, Total = part_pointers(Parts, block * chunks + part, OWN)
        tl.store(Acc, state.acc, real[:, None])
        tl.store(Peak, state.peak)
        tl.store(Total, state.total)
        tl.debug_barrier()
        if tl.atomic_add(Counters + block, 1, sem="acq_rel") < parts - 1:
            return
        state = merge_parts(Parts, block * chunks, parts, real, OWN)

    revisited = None
    if REVISIT:
        bound = 0.0
        if KeyNorm is not None:
            bound = score_bound(q, KeyNorm, pair_of(b, leader, heads) // group)
        revisited = needs_revisit(state.peak, bound, real, q.dtype)
        state = revisit(
            state, revisited, fresh, tiles, q, kv, b, heads_down, rows, inputs, random, OTHER, PARTIAL_STAGES
        )
    clear_padding(Stats, pair_of(b, h, heads), inputs)
    out = finish(state.acc, state.peak, state.total, revisited, Stats, pair_of(b, h, heads), i, inputs)
    features = tl.arange(0, VALUE_BLOCK)[None, :]
    out, inside = out.to(Out.dtype.element_ty), real[:, None] & (features < VALUE_DIM)
    tl.store(row_pointers(Out, out_strides, b, heads_down, rows.token, features), out, inside)
    if Spare is not None:
        tl.store(row_pointers(Spare, out_strides, b, heads_down, rows.token, features), out, inside)
