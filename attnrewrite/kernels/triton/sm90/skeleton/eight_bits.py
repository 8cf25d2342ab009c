"""The forward pass in 8 bits on Hopper.

A warpgroup starts the product of one tile's weights and values together with the scores of the next. It finds the
weights while the other warpgroup's two products run.
"""

import os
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
from ...skeleton.constants import DIM_BLOCK, VALUE_BLOCK, VALUE_DIM
from ...skeleton.early import await_inputs
from ...skeleton.eight_bits import (
    Levels,
    Queries,
    Scales,
    as_weights,
    doubts,
    first_levels,
    in_true_units,
    load_scales,
    quantised_queries,
    weigh,
)
from ...skeleton.formulas import token_conditions
from ...skeleton.rows import corner
from ...skeleton.softmax import bound_by_norms, empty_rows, settled, store_statistics
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Place
from ...skeleton.tiles import pair_of, pitch_of, store_vector
from .copying import new_buffers, store_tile
from .loader import (
    advanced,
    announce,
    announced_block,
    draw,
    fill_own,
    find_block,
    find_steps,
    new_queue,
    new_stage,
    release_tiles,
    specialise,
    stage,
    start_of_step,
    take_tiles,
)
from .products import ROWS, blank, by_row_of, places_from, product_layout, queries_from
from .rings import Ring, await_slot, claim, new_ring, release, release_loaded, slot_of, take
from .signals import await_turn, pass_turn, read_number
from .state import Block, KeyRings, KeyStreams, Steps, Uses, Work

TURNS = gl.constexpr(not os.environ.get("NO_TURNS"))
QUERY_PARTS, NO_PARTS = gl.constexpr((DIM_BLOCK.value,)), gl.constexpr((0,))


class Rows(NamedTuple):
    """The queries of one warpgroup."""

    b: gl.tensor
    h: gl.tensor
    places: Place
    inputs: Inputs
    codes: gl.shared_memory_descriptor
    queries: Queries
    TileScales: gl.tensor  # of their head


class Progress(NamedTuple):
    """The sums over the tiles so far, and the next tile, whose products with the queries have arrived."""

    acc: gl.tensor
    total: gl.tensor
    levels: Levels
    products: gl.tensor
    start: gl.tensor
    scales: Scales


@gluon.constexpr_function
def deep_layout(width: int) -> gl.NVMMADistributedLayout:
    """`product_layout` for operands of 8 bits, which a product takes 32 at a time. The registers are the same."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def start_product(left: gl.tensor, ring: Ring, use: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    right = ring.buffers.index(slot_of(ring, use))
    WIDTH: gl.constexpr = right.shape[0]
    nothing = gl.zeros([ROWS, WIDTH], DTYPE, deep_layout(WIDTH))
    return warpgroup_mma(left, right.permute((1, 0)), nothing, use_acc=False, is_async=True)


@gluon.jit
def as_usual(tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(tile, product_layout(tile.shape[1]), assert_trivial=True)


@gluon.jit
def attend(
    progress: Progress, rows: Rows, steps: Steps, rings: KeyRings, uses: Uses, GROUP: gl.constexpr,
    GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> Progress:  # fmt: skip
    """In an item's last step, the scores come from stale keys and are dropped, as no product may stand in a branch."""
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    b, h, places, inputs, codes, queries, TileScales = rows
    acc, total, levels, products, start, scales = progress
    for step in range(steps.masked if FULL else 0, steps.total if FULL else steps.masked):
        use, staged, goes_on = uses.steps + step, (uses.staged + step) * GROUPS + GROUP, step + 1 < steps.total
        keys = places_from(start, KEY_SIDE, 1, KEYS)
        start = start_of_step(gl.minimum(step + 1, steps.total - 1), steps, KEYS)
        conditions = token_conditions(b, h, places.token, keys.token, inputs)
        pairs = take_tiles(rings.staged, staged, b, h, places, keys, inputs, conditions, QUERY_SIDE, FULL)
        weighed = weigh(products, levels, queries, scales, pairs, FULL)
        release_tiles(rings.staged, staged, FULL)
        weights = as_weights(
            gl.convert_layout(weighed.steps, gl.DotOperandLayout(0, deep_layout(VALUE_BLOCK), 4), True)
        )
        await_slot(rings.v, use)
        await_slot(rings.k, use + 1, goes_on)
        await_turn(GROUP, GROUPS if TURNS else 1)
        adding = start_product(weights, rings.v, use, gl.float32)
        scoring = start_product(codes, rings.k, use + 1, gl.int32)
        pass_turn(GROUP, GROUPS if TURNS else 1)
        scales, levels = load_scales(TileScales, start // KEYS), weighed.levels
        total = total * weighed.total_factor + gl.convert_layout(weighed.total, total.type.layout)
        added = warpgroup_mma_wait(1, deps=[adding])
        acc = gl.fma(acc, by_row_of(weighed.acc_factor, acc)[:, None], as_usual(added))
        products, acc = warpgroup_mma_wait(0, deps=[scoring, acc])
        products = as_usual(products)
        release(rings.v, use)
        mbarrier.arrive(rings.k.empty.index(slot_of(rings.k, use + 1)), pred=goes_on)
    return Progress(acc, total, levels, products, start, scales)


@gluon.jit
def take_queries(
    q_ring: Ring, use: gl.tensor, codes: gl.shared_memory_descriptor, Centre: gl.tensor, like: gl.tensor
) -> Queries:
    """Leaves them in `codes` as int8."""
    centre = gl.load(Centre + gl.arange(0, DIM_BLOCK, gl.SliceLayout(0, product_layout(DIM_BLOCK))))
    q, queries = quantised_queries(take(q_ring, use).load(product_layout(DIM_BLOCK)), centre)
    codes.store(q)
    release_loaded(q_ring, use)  # its fence and barrier also publish the codes
    LAYOUT: gl.constexpr = like.type.layout
    scale, offset, squares = [gl.convert_layout(x, LAYOUT) for x in (queries.scale, queries.offset, queries.squares)]
    return Queries(scale, offset, squares)


@gluon.jit
def end_rows(
    progress: Progress, queries: Queries, block: Block, results: gl.tuple, outs: gl.shared_memory_descriptor,
    KeyNorm: gl.tensor, work: Work, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    b, h, first, inputs = block.b, block.h, block.first + GROUP * ROWS, block.inputs
    Out, Stats, Doubts = results
    pair, bound = pair_of(b, h, work.heads), 0.0
    if KeyNorm is not None:
        bound = bound_by_norms(queries.squares, KeyNorm, pair // work.group)
    acc, peak, total = in_true_units(progress.acc, progress.total, progress.levels)
    checksum, i = by_row_of(gl.sum(acc, 1), progress.products) + total, queries_from(first, progress.products.shape[1])
    found = doubts(checksum, progress.levels, queries, bound, i, inputs, Out.dtype)
    out, peak, total = settled(acc, by_row_of(peak, acc), by_row_of(total, acc), inputs)
    store_tile((Out,), corner(b, h, first, inputs, QUERY_SIDE), QUERY_SIDE, outs.index(GROUP), out, VALUE_DIM)
    store_statistics(peak, total, None, Stats, pair, queries_from(first, VALUE_BLOCK), inputs)
    store_vector(Doubts + pair * pitch_of(inputs), i, found, inputs)


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    results, Sink, KeyNorm, TileScales, Centres, tile_count, q_ring, all_codes, rings, outs, queue, work = arguments
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    GROUPS: gl.constexpr = outs.shape[0]
    turn, codes = gl.to_tensor(0), all_codes.index(GROUP)
    uses, ticket = Uses(turn, turn), read_number(take(queue, turn))
    if GROUP == 1:
        pass_turn(GROUP, GROUPS if TURNS else 1)
    while ticket >= 0:
        block = announced_block(queue, turn, ticket, work, QUERY_SIDE, GROUPS * ROWS)
        release(queue, turn)
        steps = find_steps(block, block.h, ticket, work, QUERY_SIDE, GROUPS * ROWS, KEYS, 1)
        b, h, first, inputs = block.b, block.h, block.first + GROUP * ROWS, block.inputs
        key_pair, start = pair_of(b, h, work.heads) // work.group, start_of_step(0, steps, KEYS)
        OwnScales = TileScales + key_pair * tile_count * 2
        scales = load_scales(OwnScales, start // KEYS)
        peak, total = empty_rows(Sink, b, h, queries_from(first, KEYS), inputs)
        queries = take_queries(q_ring, turn * GROUPS + GROUP, codes, Centres + key_pair * DIM_BLOCK, peak)
        await_slot(rings.k, uses.steps)
        products = warpgroup_mma_wait(0, deps=[start_product(codes, rings.k, uses.steps, gl.int32)])
        release(rings.k, uses.steps)
        rows = Rows(b, h, places_from(first, QUERY_SIDE, 0, KEYS), inputs, codes, queries, OwnScales)
        progress = Progress(blank(VALUE_BLOCK), total, first_levels(peak), as_usual(products), start, scales)
        for phase in gl.static_range(2):
            progress = attend(progress, rows, steps, rings, uses, GROUP, GROUPS, phase == 1)
        end_rows(progress, queries, block, results, outs, KeyNorm, work, GROUP)
        turn, uses = turn + 1, advanced(uses, steps)
        ticket = read_number(take(queue, turn))
    if GROUP == 0:
        await_turn(GROUP, GROUPS if TURNS else 1)
    tma.store_wait(0)


@gluon.jit
def fill_tile(ring: Ring, use: gl.tensor, X: gl.tensor, b: gl.tensor, h: gl.tensor, tile: gl.tensor) -> None:
    """`quantise_kernel` wrote each tile as one block."""
    slot = claim(ring, use)
    buffer, barrier = ring.buffers.index(slot), ring.full.index(slot)
    mbarrier.expect(barrier, buffer.shape[0] * buffer.shape[1])
    block = buffer._reinterpret(X.dtype, X.block_shape, X.layout)
    tma.async_copy_global_to_shared(X, (b, h, tile * buffer.shape[0], 0), barrier, block)


@gluon.jit
def load_items(loads: gl.tuple, SIDE: gl.constexpr) -> None:
    Q, q_ring, streamed, rings, Counters, queue, work = loads
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    GROUPS: gl.constexpr = q_ring.full.shape[0]
    turn, ticket = gl.to_tensor(0), 2 * gl.program_id(0)
    uses = Uses(turn, turn)
    while ticket >= 0:
        ticket = gl.where(ticket < 2 * work.items, ticket, -1)
        block = find_block(ticket, work, SIDE, GROUPS * ROWS)
        announce(queue, claim(queue, turn), ticket, block)
        if ticket >= 0:
            fill_own((Q,), (q_ring,), turn, block, SIDE, GROUPS)
            steps = find_steps(block, block.h, ticket, work, SIDE, GROUPS * ROWS, KEYS, 1)
            for step in range(steps.total):
                start, key_head = start_of_step(step, steps, KEYS), block.h // work.group
                fill_tile(rings.k, uses.steps + step, streamed.K, block.b, key_head, start // KEYS)
                fill_tile(rings.v, uses.steps + step, streamed.V, block.b, key_head, start // KEYS)
                stage(rings.staged, streamed.Staged, uses, step, steps, block, block.h, start, SIDE, GROUPS)
            turn, uses, ticket = turn + 1, advanced(uses, steps), 2 * draw(Counters)


@gluon.jit(do_not_specialize=["low", "high", "wave", "last_wave", "items", "tile_count"])
def hopper_eight_bit_kernel(
    Q: gl.tensor, Keys: gl.tensor, Values: gl.tensor, Out: gl.tensor, TileScales: gl.tensor, Centres: gl.tensor,
    Stats: gl.tensor, Doubts: gl.tensor, Sink: Sinks, KeyNorm: gl.tensor, Listings: gl.tensor, inputs: Inputs,
    Staged: gl.tensor, Counters: gl.tensor, items: gl.tensor, listing_strides: ListingStrides, tile_count: gl.tensor,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor, last_wave: gl.tensor,
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    GROUPS: gl.constexpr = OWN // ROWS
    q_ring, codes = new_ring(Q, GROUPS, 1, ROWS, QUERY_PARTS), new_buffers(Keys, GROUPS, ROWS, DIM_BLOCK)
    rings = KeyRings(
        new_ring(Keys, STAGES, GROUPS, OTHER, NO_PARTS),
        new_ring(Values, STAGES, GROUPS, VALUE_BLOCK, NO_PARTS),
        new_stage(Staged, MASKED_STAGES * GROUPS),
    )
    outs, queue = new_buffers(Out, GROUPS, ROWS, VALUE_BLOCK), new_queue(GROUPS)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, None)
    await_inputs()
    specialise(
        work_on_items,
        ((Out, Stats, Doubts), Sink, KeyNorm, TileScales, Centres, tile_count, q_ring, codes, rings, outs, queue, work),
        load_items, (Q, q_ring, KeyStreams(Keys, Values, Staged), rings, Counters, queue, work), GROUPS, QUERY_SIDE,
    )  # fmt: skip
