"""The forward pass for few queries, as in decoding, where reading the keys and values is all the work.

A block of rows holds the queries of several heads that share their keys. Its live tiles are dealt out to programs in
chunks, and a second launch merges their results in a fixed order.
"""

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import DIM, DIM_BLOCK, PITCH, REVISIT, STATISTICS, VALUE_BLOCK, VALUE_DIM
from ...skeleton.dropout import dropout_keys
from ...skeleton.early import admit_next_kernel, await_inputs
from ...skeleton.rows import row_pointers
from ...skeleton.scalars import second_output
from ...skeleton.softmax import Running, empty_rows, finish, needs_revisit, score_bound
from ...skeleton.structures import QUERY_SIDE, Place
from ...skeleton.tiles import INF, pair_of, pitch_of, schedule, tile_at
from .forward import KeysAndValues, attend, revisit
from .merging import as_one, merged, no_parts

MERGED_FLOATS = tl.constexpr(8192)


@triton.jit
def part_pointers(
    Parts: tl.tensor, part: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, PART: tl.constexpr
) -> tl.tuple:
    """`part` and `rows` broadcast together. The sums of the values have one more axis."""
    Part = Parts + tl.cast(part, tl.int64) * PART
    Peak = Part + ROWS * VALUE_BLOCK + rows
    return tl.expand_dims(Part + rows * VALUE_BLOCK, -1) + tl.arange(0, VALUE_BLOCK), Peak, Peak + ROWS


@triton.jit
def repeated(x: tl.tensor, OWN: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(x[None, :, :], OWN // x.shape[0], x.shape[0], x.shape[1]).reshape(OWN, x.shape[1])


@triton.jit
def merge_parts(
    Parts: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, PART: tl.constexpr, OWN: tl.constexpr
) -> Running:
    """Each step waits for the memory once, so it takes as many parts as the registers hold."""
    AT_ONCE: tl.constexpr = min(max(MERGED_FLOATS // (ROWS * VALUE_BLOCK), 1), 32)
    state = no_parts(AT_ONCE, ROWS)
    for start in tl.range(0, count, AT_ONCE, num_stages=1):
        parts = start + tl.arange(0, AT_ONCE)[:, None]
        Acc, Peak, Total = part_pointers(Parts, first + parts, tl.arange(0, ROWS)[None, :], ROWS, PART)
        acc = tl.load(Acc, (parts < count)[:, :, None], 0.0)
        peak = tl.load(Peak, parts < count, -INF)
        state = merged(state, Running(acc, peak, tl.load(Total, parts < count, 0.0)))
    acc, peak, total = as_one(state)
    peak, total = repeated(peak[:, None], OWN), repeated(total[:, None], OWN)
    return Running(repeated(acc, OWN), peak.reshape(OWN), total.reshape(OWN))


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
    Parts: tl.tensor,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, out_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor,
    pack: tl.tensor, chunk: tl.tensor, chunks: tl.tensor,
    ROWS: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr, MERGES: tl.constexpr,
    PART: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A block holds `pack` heads in its first `ROWS` rows, and has `chunks` programs that take `chunk` tiles each.

    A launch that `MERGES` has one program for each block, and ends those blocks that took more than one.
    """
    blocks = tl.num_programs(0) // (1 if MERGES else chunks)
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    b, leader = block * pack // heads, block * pack % heads
    await_inputs()
    if not MERGES:
        admit_next_kernel()
    tiles = schedule(Listings, listing_strides, b, leader, 0, inputs, low, high, QUERY_SIDE, OWN, OTHER)
    parts = tl.maximum(tl.cdiv(tiles.live, chunk), 1)
    if (parts == 1) if MERGES else (part >= parts):
        return
    member = tl.arange(0, OWN) // inputs.lengths.queries
    real, h = member < pack, leader + tl.minimum(member, pack - 1)
    i = tl.where(
        real, tl.arange(0, OWN) % inputs.lengths.queries, 2 * OWN
    )  # the other rows lie past the statistics too
    rows, heads_down, random = Place(i[:, None], (), 0), h[:, None], dropout_keys(None, b)
    formulas_head = leader if ROWS == 1 else heads_down  # a lone row's bias is then loaded once, not for each of `OWN`
    kv = KeysAndValues(K, k_strides, V, v_strides, leader // group)
    features = tl.arange(0, DIM_BLOCK)[None, :]
    q = tl.load(row_pointers(Q, q_strides, b, heads_down, rows.token, features), real[:, None] & (features < DIM), 0.0)

    fresh = empty_rows(Sink, b, h, i, inputs)
    if MERGES:
        state = merge_parts(Parts, block * chunks, parts, ROWS, PART, OWN)
    else:
        peak, total = fresh
        peak, total = tl.where(part == 0, peak, -INF), tl.where(part == 0, total, 0.0)
        state = Running(tl.zeros([OWN, VALUE_BLOCK], tl.float32), peak, total)
        for phase in tl.static_range(2):
            begin = tl.maximum(part * chunk, phase * tiles.full)
            end = tl.minimum(part * chunk + chunk, tiles.full if phase == 0 else tiles.live)
            if begin < end:
                tile = tile_at(begin, tiles, OTHER, phase == 0)
                state = attend(
                    state, tile, begin, end, tiles, q, kv, b, formulas_head, rows, inputs, random,
                    OTHER, PARTIAL_STAGES, phase == 0,
                )  # fmt: skip
        if parts > 1:
            Acc, Peak, Total = part_pointers(Parts, block * chunks + part, tl.arange(0, OWN), ROWS, PART)
            kept = tl.arange(0, OWN) < ROWS
            tl.store(Acc, state.acc, kept[:, None])
            tl.store(Peak, state.peak, kept)
            tl.store(Total, state.total, kept)
            return

    revisited = None
    if REVISIT:
        bound = 0.0
        if KeyNorm is not None:
            bound = score_bound(q, KeyNorm, pair_of(b, leader, heads) // group)
        revisited = needs_revisit(state.peak, bound, real, q.dtype)
        state = revisit(
            state, revisited, fresh, tiles, q, kv, b, formulas_head, rows, inputs, random, OTHER, PARTIAL_STAGES
        )
    clear_padding(Stats, pair_of(b, h, heads), inputs)
    out = finish(state.acc, state.peak, state.total, revisited, Stats, pair_of(b, h, heads), i, inputs)
    features = tl.arange(0, VALUE_BLOCK)[None, :]
    DTYPE: tl.constexpr = Out.dtype.element_ty
    inside = real[:, None] & (features < VALUE_DIM)
    tl.store(row_pointers(Out, out_strides, b, heads_down, rows.token, features), out.to(DTYPE), inside)
    if Spare is not None:
        second = second_output(out, DTYPE).to(DTYPE)
        tl.store(row_pointers(Spare, out_strides, b, heads_down, rows.token, features), second, inside)
