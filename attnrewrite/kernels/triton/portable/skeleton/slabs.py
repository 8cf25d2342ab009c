"""The forward pass for wide heads. A program gives a *slab* of the output's features, and finds all scores for it."""

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import DIM, PRECISION, PRODUCTS, REVISIT, ROW_MARK, STATISTICS, VALUE_DIM
from ...skeleton.dropout import dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import load_factors, load_tiles, place, product_tiles, with_products
from ...skeleton.softmax import bound_by_norms, decayed, empty_rows, needs_revisit, settled, store_statistics, weigh
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs
from ...skeleton.tiles import all_partial, load_vector, locate, pair_of, pitch_of, schedule, tile_at
from .features import dot_of_each_row, load_features, row_products, rows_in, store_features


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave"])
def slab_forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Spare: tl.tensor,
    Stats: tl.tensor, Sink: Sinks, KeyNorm: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, out_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor, last_wave: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, SLAB: tl.constexpr, AGAIN: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """It only marks the rows that need the skipped tiles. Launched `AGAIN`, it redoes their blocks with all tiles."""
    SLABS: tl.constexpr = (VALUE_DIM + SLAB - 1) // SLAB
    item, items, feature = tl.program_id(0) // SLABS, tl.num_programs(0) // SLABS, tl.program_id(0) % SLABS * SLAB
    b, h, first = locate(inputs, heads, wave, last_wave, item, items, QUERY_SIDE, OWN)
    pair, i = pair_of(b, h, heads), first + tl.arange(0, OWN)
    queries, keys = inputs.lengths.queries, inputs.lengths.keys
    await_inputs()
    marks = None
    if AGAIN:
        marks = load_vector(Stats + (pair * STATISTICS + ROW_MARK) * pitch_of(inputs), i, inputs)
        if tl.max(marks, 0) == 0:
            return
    tiles = all_partial(schedule(Listings, listing_strides, b, h, first, inputs, low, high, QUERY_SIDE, OWN, OTHER))
    q, rows = rows_in(Q, q_strides, b, h, i[:, None], queries), place(first, tl.arange(0, OWN)[:, None], QUERY_SIDE)
    random, acc = dropout_keys(Seed, b * heads + h), tl.zeros([OWN, SLAB], tl.float32)
    peak, total = empty_rows(Sink, b, h, i, inputs)
    for step in range(tiles.total if AGAIN else tiles.live):
        start = tl.cast(step if AGAIN else tile_at(step, tiles, OTHER, False), tl.int32) * OTHER
        tokens, columns = start + tl.arange(0, OTHER)[:, None], place(start, tl.arange(0, OTHER)[None, :], KEY_SIDE)
        score = row_products(q, rows_in(K, k_strides, b, h // group, tokens, keys), DIM)
        v = load_features(rows_in(V, v_strides, b, h // group, tokens, keys), feature, SLAB, VALUE_DIM)
        loaded = load_tiles(b, h, rows, columns, inputs)
        if PRODUCTS:
            of_queries = load_factors(b, h, rows.token, inputs, QUERY_SIDE)
            of_keys = load_factors(b, h, tokens, inputs, KEY_SIDE)
            loaded = with_products(loaded, product_tiles(of_queries, of_keys, b, h, rows, columns, inputs, QUERY_SIDE))
        pairs = Pairs(b, h, rows.token, columns.token, inputs, loaded)
        weights, decay, peak, total = weigh(score, peak, total, pairs, random, False)
        acc = tl.dot(weights.to(v.dtype), v, decayed(acc, decay), input_precision=PRECISION)
    if REVISIT and not AGAIN:
        bound = 0.0
        if KeyNorm is not None:
            bound = bound_by_norms(dot_of_each_row(q, q, DIM), KeyNorm, pair // group)
        marks = needs_revisit(peak, bound, i < queries, Q.dtype.element_ty)
    out, peak, total = settled(acc, peak, total, inputs)
    if feature == 0:
        store_statistics(peak, total, marks, Stats, pair, i, inputs)
    store_features(Out, out_strides, b, h, i[:, None], queries, feature, out, VALUE_DIM)
    if Spare is not None:
        store_features(Spare, out_strides, b, h, i[:, None], queries, feature, out, VALUE_DIM)
