"""The backward pass as two kernels that recompute the weights, so that no gradient of q, k or v needs atomics.

The other schemes share the arithmetic on one tile, `tile_weights` and `tile_grads`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Inputs, ListingStrides, Sinks, Strides
from ...skeleton.constants import (
    CONFINED,
    DIM,
    DIM_BLOCK,
    DROP_BELOW,
    EXACT_DELTA,
    FULL_FAST_EXP,
    FULL_GAIN,
    GATED,
    GRAD_GAIN,
    JAGGED,
    MARKS_HUGE_ROWS,
    PARTIAL_FAST_EXP,
    PEAK_IN_BITS,
    PRECISION,
    PRODUCTS,
    ROW_LOG2_SUM,
    ROW_LOG2_TOTAL,
    ROW_MARK,
    ROW_MAX,
    SOFTMAX,
    STATISTICS,
    VALUE_BLOCK,
    VALUE_DIM,
    ZERO_NAN_ROWS,
)
from ...skeleton.dropout import DropoutKeys, dropout_factors, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import (
    add_factor_grads,
    add_learned_grads,
    finish_factor_grads,
    keep,
    load_factors,
    load_tiles,
    logit,
    place,
    product_tiles,
    score_grad,
    with_products,
    zero_factor_grads,
)
from ...skeleton.rows import load_rows, store_rows
from ...skeleton.scalars import compare, opaque, remainder, unfused_difference
from ...skeleton.softmax import TO_BITS, fast_exponent, load_sink
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs, Place
from ...skeleton.tiles import (
    INF,
    LOG2E,
    Schedule,
    all_partial,
    allowed_pairs,
    first_tile,
    gates,
    load_vector,
    locate,
    only_where,
    pair_of,
    pitch_of,
    real_keys,
    real_queries,
    schedule,
    store_vector,
    tile_at,
)
from ...skipping.skeleton.entries import listed_items, take_entry
from .products import add_product, deal_rows_to_warps
from .query_sums import add_to_sums, padded_queries


class Normaliser(NamedTuple):
    """What turns a row's logits into its weights: its maximum, and the logarithm of its sum in bits."""

    shift: tl.tensor
    bits: tl.tensor


class TileWeights(NamedTuple):
    used: tl.tensor  # as they met the values: the product of the next three, or zero
    weights: tl.tensor  # anything where they are not allowed
    dropout: tl.tensor
    gate: tl.tensor
    allowed: tl.tensor


class TileGrads(NamedTuple):
    dscore: tl.tensor
    dlogit: tl.tensor


class StepRange(NamedTuple):
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def load_normaliser(
    Stats: tl.tensor, i: tl.tensor, inputs: Inputs, FULL: tl.constexpr, RESCALED: tl.constexpr
) -> Normaliser:
    """The rounded sum of both numbers saves a subtraction for each pair.

    It is enough in a fast tile whose scores cannot be huge, and if the result is `RESCALED` by `rounding_factor`.
    """
    zeros = (i * 0).to(tl.float32)
    if not SOFTMAX:
        shift, bits = zeros, zeros
    elif RESCALED if PEAK_IN_BITS else (FULL_FAST_EXP if FULL else PARTIAL_FAST_EXP):
        shift, bits = load_vector(Stats + ROW_LOG2_TOTAL * pitch_of(inputs), i, inputs), zeros
    else:
        bits = load_vector(Stats + ROW_LOG2_SUM * pitch_of(inputs), i, inputs)
        shift = load_vector(Stats + ROW_MAX * pitch_of(inputs), i, inputs)
    return Normaliser(shift, bits)


@triton.jit
def rounding_factor(Stats: tl.tensor, i: tl.tensor, inputs: Inputs) -> tl.tensor:
    """A row's true weights over those that its rounded normaliser gives. Only for `PEAK_IN_BITS`."""
    exact, rounded = load_normaliser(Stats, i, inputs, True, False), load_normaliser(Stats, i, inputs, True, True)
    return tl.where(exact.shift == INF, 1.0, tl.exp2(rounded.shift - exact.shift - exact.bits))


@triton.jit
def normalised(score: tl.tensor, exact: Normaliser) -> tl.tuple:
    """For a tile with a huge row: the scores less each row's logsumexp, and the shift that is left.

    That is zero, or infinity for a row without keys. Only for `MARKS_HUGE_ROWS`.
    """
    exponent = fast_exponent(score, exact.shift, True) - exact.bits
    return exponent * (1 / (FULL_GAIN * LOG2E)), tl.where(exact.shift == INF, exact.shift, 0.0)


@triton.jit
def tile_weights(
    score: tl.tensor, normaliser: Normaliser, inside: tl.tensor, pairs: Pairs, random: DropoutKeys, FULL: tl.constexpr
) -> TileWeights:
    """Works on a transposed tile too."""
    x, allowed = logit(score, pairs, FULL), allowed_pairs(inside, pairs, FULL)
    shift, bits = normaliser
    if not SOFTMAX:
        weights = x
    elif FULL_FAST_EXP if FULL else PARTIAL_FAST_EXP:
        weights = tl.exp2(fast_exponent(x, shift, FULL) - bits)
    else:  # beside a huge fill, a score that rounds differently from the forward pass could exceed the maximum
        weights = tl.exp2(tl.minimum(unfused_difference(x, shift), 0.0) * LOG2E - bits)
    if ZERO_NAN_ROWS:
        weights = tl.where(shift == INF, 0.0, weights)
    dropout = dropout_factors(random, pairs.i, pairs.j) if DROP_BELOW > 0 else 1.0
    gate = gates(allowed, pairs) if GATED else 1.0
    return TileWeights(only_where(allowed, weights, FULL) * dropout * gate, weights, dropout, gate, allowed)


@triton.jit
def slopes_of(score: tl.tensor, tile: TileWeights, pairs: Pairs, FULL: tl.constexpr) -> tl.tensor:
    """How each weight follows its own score, and zero where it is masked."""
    slopes = only_where(tile.allowed, score_grad(score, tile.weights if SOFTMAX else 1.0, pairs, FULL), FULL)
    if not SOFTMAX:  # those of a plain product are one number
        slopes, _ = tl.broadcast(slopes, score)
    return slopes


@triton.jit
def along_slopes(slopes: tl.tensor, excess: tl.tensor, FULL: tl.constexpr) -> tl.tensor:
    """The gradient of the scores. A slope of zero stands for the mask, which then needs no registers."""
    return only_where(~compare("eq", slopes, 0.0), slopes * excess, FULL)


@triton.jit
def tile_grads(
    score: tl.tensor, tile: TileWeights, dused: tl.tensor, delta: tl.tensor, pairs: Pairs, sums: tl.tuple,
    FULL: tl.constexpr,
) -> TileGrads:  # fmt: skip
    """It also adds to the `sums` for learned tensors."""
    dused *= tile.dropout
    dlogit = tile.weights * (dused * tile.gate - delta) if SOFTMAX else dused * tile.gate
    if sums is not None:
        counted = tile.allowed & (pairs.i < pairs.inputs.lengths.queries)
        add_learned_grads(score, dlogit, tile.weights * dused, counted, pairs, sums)
    dscore = score_grad(score, dlogit, pairs, FULL)
    return TileGrads(only_where(tile.allowed, dscore, FULL), only_where(tile.allowed, dlogit, FULL))


@triton.jit
def settle_delta(
    delta: tl.tensor, Delta: tl.tensor, DLse: tl.tensor, Sink: Sinks, DSink: tl.tensor, Stats: tl.tensor, b: tl.tensor,
    h: tl.tensor, pair: tl.tensor, i: tl.tensor, inputs: Inputs,
) -> tl.tensor:  # fmt: skip
    """Each row's `out . dout`, less the gradient of its logsumexp. It stores that, and the gradient of the sink."""
    pitch = pitch_of(inputs)
    if DLse is not None:
        delta -= load_vector(DLse + pair * pitch, i, inputs)
    if SOFTMAX and Delta is not None:
        store_vector(Delta + pair * pitch, i, delta, inputs)
    if Sink is not None:
        excess = load_sink(Sink, b, h, i, inputs) - load_vector(Stats + ROW_MAX * pitch, i, inputs)
        weight = tl.exp2(excess * TO_BITS - load_vector(Stats + ROW_LOG2_SUM * pitch, i, inputs))
        tl.store(DSink + pair * inputs.lengths.queries + i, -weight * delta, i < inputs.lengths.queries)
    return delta


@triton.jit
def steps_to_take(tiles: Schedule, Revisited: tl.tensor, pair: tl.tensor) -> tl.tuple:
    """For full and for partial tiles. If any row of this head was revisited, all count as partial."""
    full, begin, end = tiles.full, tiles.full, tiles.live
    if Revisited is not None:
        again = tl.load(Revisited + pair) > 0
        full, begin, end = tl.where(again, 0, full), tl.where(again, end, begin), end + tl.where(again, tiles.total, 0)
    return StepRange(0, full), StepRange(begin, end)


@triton.jit
def sum_over_keys(
    acc: tl.tensor, steps: StepRange, tiles: Schedule, q: tl.tensor, dout: tl.tensor, delta: tl.tensor, K: tl.tensor,
    V: tl.tensor, Stats: tl.tensor, k_strides: Strides, v_strides: Strides, b: tl.tensor, h: tl.tensor,
    kv_head: tl.tensor, rows: Place, inputs: Inputs, random: DropoutKeys, sums: tl.tuple, KEYS: tl.constexpr,
    PARTIAL_STAGES: tl.constexpr, FULL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds to the gradient of the queries, or to each row's `out . dout` if `acc` is a vector."""
    normaliser = load_normaliser(Stats, rows.token, inputs, FULL, len(acc.shape) == 2 and sums is None)
    tile = first_tile(steps.begin, tiles, KEYS, FULL)
    if PRODUCTS:
        of_queries, totals = load_factors(b, h, rows.token, inputs, QUERY_SIDE), zero_factor_grads(q.shape[0])
    for step in tl.range(steps.begin, steps.end, num_stages=None if FULL else PARTIAL_STAGES):
        start, tile = tile * KEYS, tile_at(step + 1, tiles, KEYS, FULL)
        columns = place(start, tl.arange(0, KEYS)[None, :], KEY_SIDE)
        k = load_rows(K, k_strides, b, kv_head, start, inputs, KEY_SIDE, KEYS, DIM, DIM_BLOCK, FULL)
        v = load_rows(V, v_strides, b, kv_head, start, inputs, KEY_SIDE, KEYS, VALUE_DIM, VALUE_BLOCK, FULL)
        loaded = load_tiles(b, h, rows, columns, inputs)
        if PRODUCTS:
            of_keys = load_factors(b, h, tl.trans(columns.token), inputs, KEY_SIDE)
            loaded = with_products(loaded, product_tiles(of_queries, of_keys, b, h, rows, columns, inputs, QUERY_SIDE))
        pairs = Pairs(b, h, rows.token, columns.token, inputs, loaded)
        score = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        dused = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
        inside = real_keys(pairs.j, inputs)
        weighed = tile_weights(score, normaliser, inside, pairs, random, FULL)
        dscore, dlogit = tile_grads(score, weighed, dused, delta, pairs, sums, FULL)
        if PRODUCTS and sums is not None:
            counted = weighed.allowed & real_queries(pairs.i, inputs)
            totals = add_factor_grads(totals, score, dlogit, counted, pairs, of_queries, of_keys, rows, columns, sums)
        if len(acc.shape) == 1:
            shares = weighed.used * dused
            acc += tl.sum(tl.where(inside & keep(pairs), shares, 0.0) if CONFINED and not FULL else shares, 1)
        else:
            acc = add_product(acc, dscore, k, inside, pairs, FULL)
            deal_rows_to_warps(dscore, k.dtype)
    if PRODUCTS and sums is not None:  # noqa: SIM102, as only the first condition is a constant
        if steps.begin < steps.end:
            finish_factor_grads(totals, b, h, rows.token, inputs, sums)
    return acc


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave"])
def query_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQ: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, DLse: tl.tensor, Revisited: tl.tensor, Sink: Sinks, DSink: tl.tensor,
    sums: tl.tuple, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides,
    out_strides: Strides, dout_strides: Strides, dq_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor, last_wave: tl.tensor,
    OnlyIf: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr, PARTIAL_STAGES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `Delta`, each row's `out . dout`, and adds up the gradients of learned tensors."""
    await_inputs()
    if OnlyIf is not None:  # noqa: SIM102, as Triton would trace the load
        if tl.load(OnlyIf) == 0:
            return
    if JAGGED:
        if tl.program_id(0) >= listed_items(Listings, heads):
            return
        b, h, first, Listings, inputs = take_entry(Listings, listing_strides.line, inputs, heads, tl.program_id(0))
    else:
        b, h, first = locate(inputs, heads, wave, last_wave, tl.program_id(0), tl.num_programs(0), QUERY_SIDE, OWN)
    pitch, pair, kv_head = pitch_of(inputs), pair_of(b, h, heads), h // group
    i, rows = place(first, tl.arange(0, OWN), QUERY_SIDE).token, place(first, tl.arange(0, OWN)[:, None], QUERY_SIDE)
    Stats += pair * STATISTICS * pitch
    tiles = schedule(Listings, listing_strides, b, h, first, inputs, low, high, QUERY_SIDE, OWN, OTHER)
    steps = steps_to_take(tiles, Revisited, pair)
    random = dropout_keys(Seed, b * heads + h)
    q = load_rows(Q, q_strides, b, h, first, inputs, QUERY_SIDE, OWN, DIM, DIM_BLOCK, False)
    dout = load_rows(DOut, dout_strides, b, h, first, inputs, QUERY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False)

    delta = tl.zeros([OWN], tl.float32)
    if EXACT_DELTA:
        for phase in tl.static_range(2):
            delta = sum_over_keys(
                delta, steps[phase], tiles, q, dout, 0.0, K, V, Stats, k_strides, v_strides,
                b, h, kv_head, rows, inputs, random, None, OTHER, PARTIAL_STAGES, phase == 0,
            )  # fmt: skip
    elif SOFTMAX:
        out = load_rows(Out, out_strides, b, h, first, inputs, QUERY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False)
        delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    delta = settle_delta(delta, Delta, DLse, Sink, DSink, Stats, b, h, pair, i, inputs)

    dq = tl.zeros([OWN, DIM_BLOCK], tl.float32)
    for phase in tl.static_range(2):
        dq = sum_over_keys(
            dq, steps[phase], tiles, q, dout, delta[:, None], K, V, Stats, k_strides, v_strides,
            b, h, kv_head, rows, inputs, random, sums, OTHER, PARTIAL_STAGES, phase == 0,
        )  # fmt: skip
    if PEAK_IN_BITS and sums is None:
        dq *= rounding_factor(Stats, i, inputs)[:, None]
    store_rows(DQ, dq_strides, b, h, first, inputs, QUERY_SIDE, dq * GRAD_GAIN, DIM)


@triton.jit
def bfloat16_pieces(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def transposed_scores(k: tl.tensor, q: tl.tensor) -> tl.tensor:
    """With the same bits as the forward pass. So Triton's six products for float32 come in the order of `dot(q, k)`."""
    if PRECISION == "bf16x6":
        k_high, k_middle, k_low = bfloat16_pieces(k)
        q_high, q_middle, q_low = bfloat16_pieces(tl.trans(q))
        small = tl.dot(k_low, q_high, tl.dot(k_high, q_low, tl.dot(k_middle, q_middle)))
        small = tl.dot(k_middle, q_high, tl.dot(k_high, q_middle, small))
        score = tl.dot(k_high, q_high, tl.where(small != small, 0.0, small))  # an infinity has NaN for its rest
    else:
        score = tl.dot(k, tl.trans(q), input_precision=PRECISION)
    return score


@triton.jit
def sum_over_queries(
    dk: tl.tensor, dv: tl.tensor, steps: StepRange, tiles: Schedule, k: tl.tensor, v: tl.tensor, Q: tl.tensor,
    DOut: tl.tensor, Stats: tl.tensor, Delta: tl.tensor, Sums: tl.tensor, q_strides: Strides, dout_strides: Strides,
    b: tl.tensor, h: tl.tensor, columns: Place, inputs: Inputs, random: DropoutKeys, QUERIES: tl.constexpr,
    PARTIAL_STAGES: tl.constexpr, FULL: tl.constexpr, BY_MARKS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Tiles are transposed here: keys run down and queries across."""
    tile = first_tile(steps.begin, tiles, QUERIES, FULL)
    if PRODUCTS:
        of_keys = load_factors(b, h, columns.token, inputs, KEY_SIDE)
    for step in tl.range(steps.begin, steps.end, num_stages=None if FULL else PARTIAL_STAGES):
        start, tile = tile * QUERIES, tile_at(step + 1, tiles, QUERIES, FULL)
        tokens = place(start, tl.arange(0, QUERIES), QUERY_SIDE).token
        rows = place(start, tl.arange(0, QUERIES)[None, :], QUERY_SIDE)
        q = load_rows(Q, q_strides, b, h, start, inputs, QUERY_SIDE, QUERIES, DIM, DIM_BLOCK, FULL)
        dout = load_rows(DOut, dout_strides, b, h, start, inputs, QUERY_SIDE, QUERIES, VALUE_DIM, VALUE_BLOCK, FULL)
        if BY_MARKS:
            normaliser = Normaliser(load_vector(Stats + ROW_MARK * pitch_of(inputs), tokens, inputs)[None, :], 0.0)
        else:
            shift, bits = load_normaliser(Stats, tokens, inputs, FULL, False)
            normaliser = Normaliser(shift[None, :], bits[None, :])
        delta = load_vector(Delta, tokens, inputs)[None, :] if SOFTMAX else 0.0
        loaded = load_tiles(b, h, rows, columns, inputs)
        if PRODUCTS:
            of_queries = load_factors(b, h, tokens[:, None], inputs, QUERY_SIDE)
            loaded = with_products(loaded, product_tiles(of_queries, of_keys, b, h, rows, columns, inputs, KEY_SIDE))
        pairs = Pairs(b, h, rows.token, columns.token, inputs, loaded)
        score = transposed_scores(k, q)
        dused = tl.dot(v, tl.trans(dout), input_precision=PRECISION)
        inside = real_queries(pairs.i, inputs)
        weighed = tile_weights(score, normaliser, inside, pairs, random, FULL)
        dscore = tile_grads(score, weighed, dused, delta, pairs, None, FULL).dscore
        dv = add_product(dv, weighed.used, dout, inside, pairs, FULL)
        dk = add_product(dk, dscore, q, inside, pairs, FULL)
        deal_rows_to_warps(dscore, q.dtype)
        if Sums is not None:
            add_to_sums(Sums, start, dscore, k, pairs)
    return dk, dv


@triton.jit
def sum_over_heads(
    k: tl.tensor, v: tl.tensor, Q: tl.tensor, DOut: tl.tensor, Stats: tl.tensor, Delta: tl.tensor, Sums: tl.tensor,
    Revisited: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs, q_strides: Strides,
    dout_strides: Strides, listing_strides: ListingStrides, b: tl.tensor, kv_head: tl.tensor, first: tl.tensor,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, OTHER: tl.constexpr,
    PARTIAL_STAGES: tl.constexpr, BY_MARKS: tl.constexpr, ALL_PARTIAL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The gradients of a block of keys and values, from all the query heads that share it."""
    OWN: tl.constexpr = k.shape[0]
    pitch, columns = pitch_of(inputs), place(first, tl.arange(0, OWN)[:, None], KEY_SIDE)
    dk, dv = tl.zeros([OWN, DIM_BLOCK], tl.float32), tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    for member in range(group):
        h = kv_head * group + member
        pair = pair_of(b, h, heads)
        tiles = schedule(Listings, listing_strides, b, h, first, inputs, -high, -low, KEY_SIDE, OWN, OTHER)
        if ALL_PARTIAL:
            tiles = all_partial(tiles)
        steps = steps_to_take(tiles, Revisited, pair)
        random = dropout_keys(Seed, b * heads + h)
        OfHead = None if Sums is None else Sums + pair * padded_queries(inputs) * DIM_BLOCK
        for phase in tl.static_range(1 if ALL_PARTIAL else 0, 2):
            dk, dv = sum_over_queries(
                dk, dv, steps[phase], tiles, k, v, Q, DOut,
                Stats + pair * STATISTICS * pitch, Delta + pair * pitch, OfHead, q_strides, dout_strides,
                b, h, columns, inputs, random, OTHER, PARTIAL_STAGES, phase == 0, BY_MARKS,
            )  # fmt: skip
    return dk, dv


@triton.jit(do_not_specialize=["low", "high", "wave", "last_wave"])
def key_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, DK: tl.tensor, DV: tl.tensor, DVRemainder: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, Revisited: tl.tensor, Seed: tl.tensor, Listings: tl.tensor, inputs: Inputs,
    q_strides: Strides, k_strides: Strides, v_strides: Strides,
    dout_strides: Strides, dk_strides: Strides, dv_strides: Strides, listing_strides: ListingStrides,
    heads: tl.tensor, group: tl.tensor, low: tl.tensor, high: tl.tensor, wave: tl.tensor, last_wave: tl.tensor,
    OnlyIf: tl.tensor, Sums: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr,
    PARTIAL_STAGES: tl.constexpr, READS_MARKS: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A huge row's mark turns the sums into NaN. The program then starts over, in one loop that is not pipelined.

    With `Sums` it adds up the gradient of the queries too. It then cannot start over, so `READS_MARKS` must be off.
    """
    await_inputs()
    if OnlyIf is not None:  # noqa: SIM102, as Triton would trace the load
        if tl.load(OnlyIf) == 0:
            return
    if JAGGED:
        if tl.program_id(0) >= listed_items(Listings, heads // group):
            return
        b, kv_head, first, Listings, inputs = take_entry(
            Listings, listing_strides.line, inputs, heads // group, tl.program_id(0)
        )
    else:
        item, items = tl.program_id(0), tl.num_programs(0)
        b, kv_head, first = locate(inputs, heads // group, wave, last_wave, item, items, KEY_SIDE, OWN)
    k = load_rows(K, k_strides, b, kv_head, first, inputs, KEY_SIDE, OWN, DIM, DIM_BLOCK, False)
    v = load_rows(V, v_strides, b, kv_head, first, inputs, KEY_SIDE, OWN, VALUE_DIM, VALUE_BLOCK, False)

    BY_MARKS: tl.constexpr = MARKS_HUGE_ROWS and READS_MARKS and not CONFINED
    dk, dv = sum_over_heads(
        k, v, Q, DOut, Stats, Delta, Sums, Revisited, Seed, Listings, inputs, q_strides, dout_strides, listing_strides,
        b, kv_head, first, heads, group, low, high, OTHER, PARTIAL_STAGES, BY_MARKS, False,
    )  # fmt: skip
    if BY_MARKS:
        total = tl.sum(tl.sum(dv, 1), 0)
        if total != total:
            dk, dv = sum_over_heads(
                k, v, Q, DOut, Stats, Delta, None, Revisited, Seed, Listings, inputs, q_strides, dout_strides,
                listing_strides, opaque(b), opaque(kv_head), opaque(first), heads, group, low, high, OTHER, 1, False,
                True,
            )  # fmt: skip
    store_rows(DK, dk_strides, b, kv_head, first, inputs, KEY_SIDE, dk * GRAD_GAIN, DIM)
    store_rows(DV, dv_strides, b, kv_head, first, inputs, KEY_SIDE, dv, VALUE_DIM)
    if DVRemainder is not None:
        store_rows(DVRemainder, dv_strides, b, kv_head, first, inputs, KEY_SIDE, remainder(dv, v.dtype), VALUE_DIM)
