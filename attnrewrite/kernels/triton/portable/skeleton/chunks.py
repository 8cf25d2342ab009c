"""The backward pass for wide heads, one *chunk* of keys at a time.

No program has the registers for whole rows of a gradient, and with wide heads a tile costs far more to compute than to
store. So one kernel stores a chunk's weights and the gradients of its scores, and plain products then give the three
gradients. Both work on the same square tiles, and leave out those that lie outside the band.
"""

import triton
import triton.language as tl

from ...arguments import Inputs, Sinks, Strides
from ...skeleton.constants import DIM, GRAD_GAIN, PRECISION, SOFTMAX, STATISTICS, VALUE_DIM
from ...skeleton.dropout import dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import load_tiles, place
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs
from ...skeleton.tiles import clip, load_vector, pair_of, pitch_of, real_keys, real_queries
from .backward import load_normaliser, settle_delta, tile_grads, tile_weights
from .features import dot_of_each_row, load_features, row_products, rows_in, store_features


@triton.jit
def reach(
    first: tl.tensor, Revisited: tl.tensor, pair: tl.tensor, inputs: Inputs, low: tl.tensor, high: tl.tensor,
    SIDE: tl.constexpr, OWN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Where the stored tiles of a block start and end on the other side."""
    length = inputs.lengths[1 - SIDE]
    least, most = (low, high) if SIDE == QUERY_SIDE else (-high, -low)
    begin, end = tl.maximum(first + least, 0) // OWN, tl.cdiv(clip(first + OWN + most, length), OWN)
    if Revisited is not None:
        again = tl.load(Revisited + pair) > 0
        begin, end = tl.where(again, 0, begin), tl.where(again, tl.cdiv(length, OWN), end)
    return begin * OWN, end * OWN


@triton.jit
def stored_pairs(
    Tiles: tl.tensor, pair: tl.tensor, i: tl.tensor, j: tl.tensor, inputs: Inputs, tiles: tl.tensor, OWN: tl.constexpr
) -> tl.tensor:
    """A chunk has so many `tiles` across, and `j` counts from its first key."""
    return Tiles + (pair * tl.cdiv(inputs.lengths.queries, OWN) * OWN + i) * (tiles * OWN) + j


@triton.jit
def delta_kernel(
    Out: tl.tensor, DOut: tl.tensor, Stats: tl.tensor, Delta: tl.tensor, DLse: tl.tensor, Sink: Sinks, DSink: tl.tensor,
    inputs: Inputs, out_strides: Strides, dout_strides: Strides, heads: tl.tensor, ROWS: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each row's `out . dout`."""
    queries = inputs.lengths.queries
    head, first = tl.program_id(0) // tl.cdiv(queries, ROWS), tl.program_id(0) % tl.cdiv(queries, ROWS) * ROWS
    b, h, pair, i = head // heads, head % heads, head.to(tl.int64), first + tl.arange(0, ROWS)
    await_inputs()
    out, dout = (
        rows_in(Out, out_strides, b, h, i[:, None], queries),
        rows_in(DOut, dout_strides, b, h, i[:, None], queries),
    )
    Stats += pair * STATISTICS * pitch_of(inputs)
    settle_delta(dot_of_each_row(out, dout, VALUE_DIM), Delta, DLse, Sink, DSink, Stats, b, h, pair, i, inputs)


@triton.jit(do_not_specialize=["low", "high", "first_tile", "tiles"])
def chunk_tiles_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, Weights: tl.tensor, DScores: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, Revisited: tl.tensor, sums: tl.tuple, Seed: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, dout_strides: Strides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, first_tile: tl.tensor, tiles: tl.tensor,
    OWN: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile, and also adds to the `sums` for learned tensors."""
    queries, keys = inputs.lengths.queries, inputs.lengths.keys
    line, across = tl.program_id(0) // tiles, tl.program_id(0) % tiles * OWN
    head, first, start = line // tl.cdiv(queries, OWN), line % tl.cdiv(queries, OWN) * OWN, first_tile * OWN + across
    b, h, pair, offsets = head // heads, head % heads, head.to(tl.int64), tl.arange(0, OWN)
    await_inputs()
    begin, end = reach(first, Revisited, pair, inputs, low, high, QUERY_SIDE, OWN)
    if (start < begin) | (start >= end):
        return
    rows, columns = place(first, offsets[:, None], QUERY_SIDE), place(start, offsets[None, :], KEY_SIDE)
    i, tokens = rows.token, start + offsets[:, None]
    score = row_products(
        rows_in(Q, q_strides, b, h, i, queries), rows_in(K, k_strides, b, h // group, tokens, keys), DIM
    )
    dout, v = rows_in(DOut, dout_strides, b, h, i, queries), rows_in(V, v_strides, b, h // group, tokens, keys)
    dused = row_products(dout, v, VALUE_DIM)
    pairs = Pairs(b, h, i, columns.token, inputs, load_tiles(b, h, rows, columns, inputs))
    normaliser = load_normaliser(Stats + pair * STATISTICS * pitch_of(inputs), i, inputs, False, False)
    inside = real_queries(i, inputs) & real_keys(pairs.j, inputs)
    tile = tile_weights(score, normaliser, inside, pairs, dropout_keys(Seed, head), False)
    delta = load_vector(Delta + pair * pitch_of(inputs), i, inputs) if SOFTMAX else 0.0
    dscore, j = tile_grads(score, tile, dused, delta, pairs, sums, False).dscore, across + offsets[None, :]
    tl.store(stored_pairs(Weights, pair, i, j, inputs, tiles, OWN), tile.used.to(Weights.dtype.element_ty))
    tl.store(stored_pairs(DScores, pair, i, j, inputs, tiles, OWN), dscore.to(DScores.dtype.element_ty))


@triton.jit
def sum_over_queries(
    Tiles: tl.tensor, X: tl.tensor, x_strides: Strides, b: tl.tensor, kv_head: tl.tensor, across: tl.tensor,
    start: tl.tensor, feature: tl.tensor, Revisited: tl.tensor, inputs: Inputs, heads: tl.tensor, group: tl.tensor,
    low: tl.tensor, high: tl.tensor, tiles: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, SLAB: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    acc, j = tl.zeros([OWN, SLAB], tl.float32), across + tl.arange(0, OWN)[None, :]
    for member in range(group):
        h = kv_head * group + member
        pair = pair_of(b, h, heads)
        begin, end = reach(start, Revisited, pair, inputs, low, high, KEY_SIDE, OWN)
        for first in range(begin, end, OTHER):
            i = first + tl.arange(0, OTHER)[:, None]
            tile = tl.load(stored_pairs(Tiles, pair, i, j, inputs, tiles, OWN))
            rows = load_features(rows_in(X, x_strides, b, h, i, inputs.lengths.queries), feature, SLAB, WIDTH)
            acc = tl.dot(tl.trans(tile), rows, acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["low", "high", "first_tile", "tiles"])
def chunk_key_grad_kernel(
    Q: tl.tensor, DOut: tl.tensor, DK: tl.tensor, DV: tl.tensor, Weights: tl.tensor, DScores: tl.tensor,
    Revisited: tl.tensor, inputs: Inputs,
    q_strides: Strides, dout_strides: Strides, dk_strides: Strides, dv_strides: Strides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, first_tile: tl.tensor, tiles: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, SLAB: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A program gives a slab of the features of a block of keys or of values."""
    KEY_SLABS: tl.constexpr = (DIM + SLAB - 1) // SLAB
    SLABS: tl.constexpr = KEY_SLABS + (VALUE_DIM + SLAB - 1) // SLAB
    block, slab, owners = tl.program_id(0) // SLABS, tl.program_id(0) % SLABS, heads // group
    b, kv_head, across = block // tiles // owners, block // tiles % owners, block % tiles * OWN
    start = first_tile * OWN + across
    tokens = start + tl.arange(0, OWN)[:, None]
    await_inputs()
    if slab < KEY_SLABS:
        dk = sum_over_queries(
            DScores, Q, q_strides, b, kv_head, across, start, slab * SLAB, Revisited, inputs, heads, group, low, high,
            tiles, OWN, OTHER, SLAB, DIM,
        )  # fmt: skip
        store_features(DK, dk_strides, b, kv_head, tokens, inputs.lengths.keys, slab * SLAB, dk * GRAD_GAIN, DIM)
    else:
        feature = (slab - KEY_SLABS) * SLAB
        dv = sum_over_queries(
            Weights, DOut, dout_strides, b, kv_head, across, start, feature, Revisited, inputs, heads, group, low, high,
            tiles, OWN, OTHER, SLAB, VALUE_DIM,
        )  # fmt: skip
        store_features(DV, dv_strides, b, kv_head, tokens, inputs.lengths.keys, feature, dv, VALUE_DIM)


@triton.jit(do_not_specialize=["low", "high", "first_tile", "tiles"])
def chunk_query_grad_kernel(
    K: tl.tensor, DQ: tl.tensor, DScores: tl.tensor, Sums: tl.tensor, Revisited: tl.tensor, inputs: Inputs,
    k_strides: Strides, dq_strides: Strides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, first_tile: tl.tensor, tiles: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, SLAB: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A program gives a slab of a block of queries. Its `Sums` wait in float32 for the last chunk that it reaches."""
    SLABS: tl.constexpr = (DIM + SLAB - 1) // SLAB
    queries, keys = inputs.lengths.queries, inputs.lengths.keys
    line, feature = tl.program_id(0) // SLABS, tl.program_id(0) % SLABS * SLAB
    head, first = line // tl.cdiv(queries, OWN), line % tl.cdiv(queries, OWN) * OWN
    b, h, pair, i = head // heads, head % heads, head.to(tl.int64), first + tl.arange(0, OWN)[:, None]
    start, stop = first_tile * OWN, (first_tile + tiles) * OWN
    await_inputs()
    begin, end = reach(first, Revisited, pair, inputs, low, high, QUERY_SIDE, OWN)
    is_empty = begin >= end  # then the first chunk writes its zeros
    if tl.where(is_empty, start > 0, (end <= start) | (begin >= stop)):
        return
    Sums += (tl.program_id(0).to(tl.int64) * OWN + tl.arange(0, OWN)[:, None]) * SLAB + tl.arange(0, SLAB)[None, :]
    acc = tl.zeros([OWN, SLAB], tl.float32)
    if begin < start:
        acc = tl.load(Sums)
    for key in range(tl.maximum(begin, start), tl.minimum(end, stop), OTHER):
        offsets = tl.multiple_of(key - start, OTHER) + tl.arange(0, OTHER)
        tile = tl.load(stored_pairs(DScores, pair, i, offsets[None, :], inputs, tiles, OWN))
        k = load_features(rows_in(K, k_strides, b, h // group, start + offsets[:, None], keys), feature, SLAB, DIM)
        acc = tl.dot(tile, k, acc, input_precision=PRECISION)
    if is_empty | (end <= stop):
        store_features(DQ, dq_strides, b, h, i, queries, feature, acc * GRAD_GAIN, DIM)
    else:
        tl.store(Sums, acc)
