"""The forward pass on Hopper for heads that are wider than a tile.

The output of 64 queries alone fills the registers of two warpgroups, the *adders*. So a third, the *scorer*, finds the
weights and hands them over. Keys and values stream through in *strips* of 64 features, and the adders take the strips
of the values in turn. If the values are the first features of the keys, as in a latent cache, they come only once.

Each program takes one block of queries, or one part of its keys; see `parts.py`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...arguments import Inputs, ListingStrides, Sinks
from ...skeleton.constants import DIM, MAPPED, PRODUCT_FEATURES, PRODUCTS, REVISIT, SOFTMAX, VALUE_DIM
from ...skeleton.dropout import dropout_keys
from ...skeleton.early import admit_next_kernel, await_inputs
from ...skeleton.formulas import factor_heads, token_conditions, with_products
from ...skeleton.rows import corner
from ...skeleton.softmax import decayed, empty_rows, finish, needs_revisit, score_bound, settled, weigh
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs
from ...skeleton.tiles import INF, locate, pair_of
from .copying import new_buffers, store_tile, to_the_right
from .loader import NO_PARTS, find_steps, new_stage, release_tiles, stage, start_of_step, take_tiles
from .parts import BOUND_COLUMN, PEAK_COLUMN, TOTAL_COLUMN, row_of_part
from .products import ROWS, blank, operand_layout, places_from, product_layout, queries_from
from .rings import Ring, await_slot, claim, fill, new_barriers, new_ring, release, slot_of, take
from .signals import synchronise
from .state import Block, Steps, Uses, Work

STRIP = gl.constexpr(64)
KEY_STRIPS, VALUE_STRIPS = gl.constexpr((DIM + 63) // 64), gl.constexpr((VALUE_DIM + 63) // 64)
FACTOR_STRIPS = gl.constexpr((PRODUCT_FEATURES + 63) // 64)  # of a further product, which follow those of the keys
STRIPS = gl.constexpr(KEY_STRIPS + FACTOR_STRIPS)
ADDERS = gl.constexpr(2)


class Handover(NamedTuple):
    """A `Ring` of one tile of weights, with the factor for the earlier sums. At the end it has each peak and total."""

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    vectors: gl.shared_memory_descriptor


class Rings(NamedTuple):
    q: Ring  # one slot of all strips, through which the output leaves in the end
    factor: gl.tuple  # likewise for the queries' factor of a further product; or empty
    k: Ring
    v: gl.tuple  # a `Ring` of one tile, so that each slot has one reader; or empty if the keys hold the values
    staged: Ring
    handover: Handover


class Task(NamedTuple):
    """What a program does: `count` of the block's steps, from `begin` on."""

    block: Block
    steps: Steps
    begin: gl.tensor
    count: gl.tensor
    part: gl.tensor  # its number among all parts, or negative if it takes the whole block


@gluon.jit
def new_slot(X: gl.tensor, COUNT: gl.constexpr) -> Ring:
    """Of so many strips."""
    return Ring(new_buffers(X, COUNT, ROWS, STRIP), new_barriers(1, 1), new_barriers(1, 1))


@gluon.jit
def find_task(work: Work, whole: gl.tensor, parts: gl.tensor) -> Task:
    """The first `whole` blocks have one program each. Programs that read the same keys are neighbours."""
    beyond, split = gl.program_id(0) - whole, gl.maximum(work.items - whole, 1)
    item = gl.where(beyond < 0, gl.program_id(0), whole + beyond % split)
    b, h, first = locate(work.inputs, work.heads, work.wave, work.last_wave, item, work.items, QUERY_SIDE, ROWS)
    block = Block(b, h, first, work.Listings if MAPPED else 0, work.inputs)
    total, _, in_order, tiles = find_steps(block, block.h, 2 * item, work, QUERY_SIDE, ROWS, ROWS, 0)
    share = gl.cdiv(total, gl.where(beyond < 0, 1, parts))
    begin = gl.minimum(gl.maximum(beyond, 0) // split * share, total)
    return Task(block, Steps(total, total, in_order, tiles), begin, gl.minimum(share, total - begin), beyond)


@gluon.jit
def load_keys(
    Q: gl.tensor, K: gl.tensor, QueryFactor: gl.tensor, KeyFactor: gl.tensor, Staged: gl.tensor, rings: Rings,
    work: Work, whole: gl.tensor, parts: gl.tensor,
) -> None:  # fmt: skip
    block, steps, begin, count, _ = find_task(work, whole, parts)
    b, h, first, _, inputs = block
    fill(rings.q, 0, Q, (b, h, first, 0), QUERY_SIDE)
    if PRODUCTS:
        query_batch, query_head, key_batch, key_head = factor_heads(b, h, 0, 0, inputs)
        fill(rings.factor, 0, QueryFactor, (query_batch, query_head, first, 0), QUERY_SIDE)
    for step in range(count):
        start = start_of_step(begin + step, steps, ROWS)
        for n in range(KEY_STRIPS):
            fill(rings.k, step * STRIPS + n, K, (b, h // work.group, start, n * STRIP), KEY_SIDE)
        for n in gl.static_range(FACTOR_STRIPS):
            fill(rings.k, step * STRIPS + KEY_STRIPS + n, KeyFactor, (key_batch, key_head, start, n * STRIP), KEY_SIDE)
        stage(rings.staged, Staged, Uses(0, 0), step, steps, block, h, start, QUERY_SIDE, 1)


@gluon.jit
def load_values(V: gl.tensor, rings: Rings, work: Work, whole: gl.tensor, parts: gl.tensor) -> None:
    if len(rings.v) > 0:
        block, steps, begin, count, _ = find_task(work, whole, parts)
        for step in range(count):
            start = start_of_step(begin + step, steps, ROWS)
            for n in range(VALUE_STRIPS):
                fill(rings.v, step * VALUE_STRIPS + n, V, (block.b, block.h // work.group, start, n * STRIP), KEY_SIDE)


@gluon.jit
def find_products(rings: Rings, step: gl.tensor) -> gl.tuple:
    """The scores and the further product. A strip is released once it is used, unless an adder needs it too."""
    FIRST_RELEASED: gl.constexpr = 0 if len(rings.v) > 0 else VALUE_STRIPS
    scores, further, first = blank(ROWS), blank(ROWS), step * STRIPS
    for n in gl.static_range(KEY_STRIPS):
        k = take(rings.k, first + n).permute((1, 0))
        scores = warpgroup_mma(rings.q.buffers.index(n), k, scores, use_acc=n > 0, is_async=True)
        if n > FIRST_RELEASED + 1:
            scores = warpgroup_mma_wait(2, deps=[scores])
            release(rings.k, first + n - 2)
    for n in gl.static_range(FACTOR_STRIPS):
        k = take(rings.k, first + KEY_STRIPS + n).permute((1, 0))
        further = warpgroup_mma(rings.factor.buffers.index(n), k, further, use_acc=n > 0, is_async=True)
    if PRODUCTS:
        scores, further = warpgroup_mma_wait(0, deps=[scores, further])
    else:
        scores = warpgroup_mma_wait(0, deps=[scores])
    for n in gl.static_range(max(KEY_STRIPS - 2, FIRST_RELEASED), STRIPS):
        release(rings.k, first + n)
    return scores, further


@gluon.jit
def hand_over(handover: Handover) -> None:
    synchronise()
    mbarrier.arrive(handover.full.index(0))


@gluon.jit
def find_weights(
    Stats: gl.tensor, Sink: Sinks, KeyNorm: gl.tensor, Seed: gl.tensor, Parts: gl.tensor, rings: Rings, work: Work,
    whole: gl.tensor, parts: gl.tensor,
) -> None:  # fmt: skip
    block, steps, begin, count, part = find_task(work, whole, parts)
    b, h, first, inputs, handover = block.b, block.h, block.first, block.inputs, rings.handover
    pair, i, queries = pair_of(b, h, work.heads), queries_from(first, ROWS), places_from(first, QUERY_SIDE, 0, ROWS)
    peak, total = empty_rows(Sink, b, h, i, inputs)
    has_sink = part < work.items - whole  # only a block's first part has
    peak, total, bound = gl.where(has_sink, peak, -INF), gl.where(has_sink, total, 0.0), gl.zeros_like(total)
    random = dropout_keys(Seed, b * work.heads + h)
    await_slot(rings.q, 0)
    if PRODUCTS:
        await_slot(rings.factor, 0)
    if KeyNorm is not None:
        for n in range(KEY_STRIPS):
            strip = score_bound(rings.q.buffers.index(n).load(product_layout(ROWS)), KeyNorm, pair // work.group)
            bound += strip * strip
        bound = gl.sqrt(bound)
    for step in range(count):
        keys = places_from(start_of_step(begin + step, steps, ROWS), KEY_SIDE, 1, ROWS)
        conditions = token_conditions(b, h, queries.token, keys.token, inputs)
        score, further = find_products(rings, step)
        pairs = take_tiles(rings.staged, step, b, h, queries, keys, inputs, conditions, QUERY_SIDE, False)
        if PRODUCTS:
            pairs = Pairs(b, h, pairs.i, pairs.j, inputs, with_products(pairs.loaded, (further,)))
        weights, decay, peak, total = weigh(score, peak, total, pairs, random, False)
        claim(handover, step)
        handover.buffers.index(0).store(weights.to(handover.buffers.dtype))
        handover.vectors.index(0).store(decay)
        hand_over(handover)
        release_tiles(rings.staged, step, False)
    admit_next_kernel()
    if part < 0:
        claim(handover, count)
        handover.vectors.index(0).store(peak)
        handover.vectors.index(1).store(total)
        hand_over(handover)
        marks = needs_revisit(peak, bound, i < inputs.lengths.queries, rings.q.buffers.dtype) if REVISIT else None
        finish(blank(ROWS), peak, total, marks, Stats, pair, i, inputs)
    else:
        Row = row_of_part(Parts, part, i - first)
        gl.store(Row + PEAK_COLUMN, peak)
        gl.store(Row + TOTAL_COLUMN, total)
        gl.store(Row + BOUND_COLUMN, bound)


@gluon.jit
def add_weighted(acc: gl.tuple, weights: gl.tensor, rings: Rings, step: gl.tensor, ADDER: gl.constexpr) -> gl.tuple:
    """Strips of the keys have arrived, as the scorer has read them."""
    ring = rings.v if len(rings.v) > 0 else rings.k
    first = step * (VALUE_STRIPS if len(rings.v) > 0 else STRIPS) + ADDER
    started: gl.tuple = ()
    for n in gl.static_range(len(acc)):
        if len(rings.v) > 0:
            await_slot(ring, first + n * ADDERS)
        strip = ring.buffers.index(slot_of(ring, first + n * ADDERS))
        started += (warpgroup_mma(weights, strip, acc[n], is_async=True),)
    sums: gl.tuple = ()
    for n in gl.static_range(len(acc)):
        done, weights = warpgroup_mma_wait(len(acc) - 1 - n, deps=[started[n], weights])
        sums += (done,)
        release(ring, first + n * ADDERS)
    return sums


@gluon.jit
def add_values(
    Out: gl.tensor, Spare: gl.tensor, Parts: gl.tensor, rings: Rings, work: Work, whole: gl.tensor, parts: gl.tensor,
    ADDER: gl.constexpr,
) -> None:  # fmt: skip
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(STRIP))
    block, _, _, count, part = find_task(work, whole, parts)
    b, h, first, inputs, handover = block.b, block.h, block.first, block.inputs, rings.handover
    acc: gl.tuple = ()
    for _n in gl.static_range(ADDER, VALUE_STRIPS, ADDERS):
        acc += (blank(STRIP),)
    for step in range(count):
        weights = take(handover, step).load(operand_layout(STRIP))
        if SOFTMAX:
            decay = handover.vectors.index(0).load(BY_ROW)
            acc = [decayed(x, decay) for x in acc]
        release(handover, step)
        acc = add_weighted(acc, weights, rings, step, ADDER)
    if part < 0:
        await_slot(handover, count)
        peak, total = handover.vectors.index(0).load(BY_ROW), handover.vectors.index(1).load(BY_ROW)
        targets, at = (Out,) if Spare is None else (Out, Spare), corner(b, h, first, inputs, QUERY_SIDE)
        for n in gl.static_range(len(acc)):
            buffer, out = rings.q.buffers.index(n * ADDERS + ADDER), settled(acc[n], peak, total, inputs).acc
            store_tile(targets, to_the_right(at, (n * ADDERS + ADDER) * STRIP), QUERY_SIDE, buffer, out, STRIP, 8)
        tma.store_wait(0)
    else:
        rows, columns = places_from(0, QUERY_SIDE, 0, STRIP).token, places_from(0, KEY_SIDE, 1, STRIP).token
        for n in gl.static_range(len(acc)):
            Sums = row_of_part(Parts, part, rows) + (n * ADDERS + ADDER) * STRIP + columns
            gl.store(Sums, acc[n], first + rows < inputs.lengths.queries)


@gluon.jit(do_not_specialize=["low", "high", "wave", "last_wave", "items", "whole", "parts"])
def wide_forward_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, Out: gl.tensor, Spare: gl.tensor,
    Stats: gl.tensor, Sink: Sinks, KeyNorm: gl.tensor, Seed: gl.tensor, Listings: gl.tensor, inputs: Inputs,
    QueryFactor: gl.tensor, KeyFactor: gl.tensor, Staged: gl.tensor, Parts: gl.tensor, items: gl.tensor,
    listing_strides: ListingStrides,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor, last_wave: gl.tensor,
    whole: gl.tensor, parts: gl.tensor, KEY_SLOTS: gl.constexpr, KEYS_HOLD_VALUES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    q_ring, factor_ring = new_slot(Q, KEY_STRIPS), new_slot(QueryFactor, FACTOR_STRIPS) if PRODUCTS else ()
    v_ring = () if KEYS_HOLD_VALUES else new_ring(V, VALUE_STRIPS, 1, ROWS, NO_PARTS)
    vectors = gl.allocate_shared_memory(gl.float32, [2, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    handover = Handover(new_buffers(Q, 1, ROWS, ROWS), new_barriers(1, 1), new_barriers(1, ADDERS), vectors)
    k_ring = new_ring(K, KEY_SLOTS, 1, ROWS, NO_PARTS)
    rings = Rings(q_ring, factor_ring, k_ring, v_ring, new_stage(Staged, 1), handover)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, None)
    await_inputs()
    gl.warp_specialize(
        [
            (find_weights, (Stats, Sink, KeyNorm, Seed, Parts, rings, work, whole, parts)),
            (add_values, (Out, Spare, Parts, rings, work, whole, parts, 0)),
            (add_values, (Out, Spare, Parts, rings, work, whole, parts, 1)),
            (load_keys, (Q, K, QueryFactor, KeyFactor, Staged, rings, work, whole, parts)),
            (load_values, (V, rings, work, whole, parts)),
        ],
        [4, 4, 1, 1],
        [184, 184, 24, 24],
    )
