"""The forward pass in 8 bits on Hopper.

A warpgroup starts the scores of one tile together with the product of the tile before and its values. It finds the
weights while that second product and those of the other warpgroup run. A product with ones gives each row's sum.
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
from ...skeleton.constants import DIM_BLOCK, VALUE_BLOCK, VALUE_DIM
from ...skeleton.early import await_inputs
from ...skeleton.eight_bits import (
    TOP_WEIGHT,
    Levels,
    Queries,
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
from .rings import Ring, await_slot, claim, new_barriers, new_ring, release, release_loaded, slot_of, take
from .signals import read_number, synchronise
from .state import Block, KeyStreams, Steps, Uses, Work

QUERY_PARTS = gl.constexpr((int(DIM_BLOCK),))
NARROWEST = gl.constexpr(8)  # of products
ONE = gl.constexpr(0x38)  # as a float8


class Rows(NamedTuple):
    """The queries of one warpgroup."""

    b: gl.tensor
    h: gl.tensor
    places: Place
    inputs: Inputs
    codes: gl.shared_memory_descriptor
    queries: Queries
    TileScales: gl.tensor  # of their head


class Tiles(NamedTuple):
    """A ring whose slots have a tile of keys in `buffers`, and their values."""

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    value_buffers: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor  # as values, they give the sum of the weights
    staged: gl.tuple


class Progress(NamedTuple):
    """The last tile's weights have not met their values yet. `total` is in their units already, and `acc` is not."""

    acc: gl.tensor
    total: gl.tensor  # in each of a row's four lanes
    levels: Levels
    words: gl.tensor  # see `packed`
    acc_factor: gl.tensor
    start: gl.tensor  # of the next tile


@gluon.constexpr_function
def deep_layout(width: int) -> gl.NVMMADistributedLayout:
    """`product_layout` for operands of 8 bits, which a product takes 32 at a time. The registers are the same."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.constexpr_function
def weights_layout(width: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, deep_layout(width), 4)


@gluon.jit
def packed(steps: gl.tensor) -> gl.tensor:
    """As float8, with each four in their first word. A loop would carry bytes apart and join them each time."""
    ROUND: gl.constexpr = (
        "cvt.rn.relu.f16x2.f32 $1, $5, $4; cvt.rn.relu.f16x2.f32 $2, $7, $6; prmt.b32 $0, $1, $2, 0x6420;"
        " mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    )
    steps = gl.convert_layout(steps, weights_layout(VALUE_BLOCK), assert_trivial=True)
    return gl.inline_asm_elementwise(ROUND, "=&r,=&r,=&r,=&r,f,f,f,f", [steps], gl.int32, is_pure=True, pack=4)


@gluon.jit
def start_product(left: gl.tensor, right: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = right.shape[0]
    nothing = gl.zeros([ROWS, WIDTH], DTYPE, deep_layout(WIDTH))
    return warpgroup_mma(left, right.permute((1, 0)), nothing, use_acc=False, is_async=True)


@gluon.jit
def start_weighted(words: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    words = gl.convert_layout(words, weights_layout(right.shape[0]), assert_trivial=True)
    codes = gl.inline_asm_elementwise("mov.b32 $0, $1; // $2 $3 $4", "=r,r,r,r,r", [words], gl.int8, True, 4)
    return start_product(codes.to(gl.float8e4nv, bitcast=True), right, gl.float32)


@gluon.jit
def as_usual(tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(tile, product_layout(tile.shape[1]), assert_trivial=True)


@gluon.jit
def by_lane(sums: gl.tensor) -> gl.tensor:
    """Each lane has two equal columns, and keeps one."""
    return as_usual(sums).reshape(ROWS, NARROWEST // 2, 2).split()[0]


@gluon.jit
def accumulated(sums: gl.tensor, factor: gl.tensor, added: gl.tensor) -> gl.tensor:
    return gl.fma(sums, by_row_of(factor, sums)[:, None], as_usual(added))


@gluon.jit
def attend(
    progress: Progress, rows: Rows, steps: Steps, tiles: Tiles, uses: Uses, GROUP: gl.constexpr,
    GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> Progress:  # fmt: skip
    """An item's first step adds its own values with weights of zero, as no product may stand in a branch."""
    KEYS: gl.constexpr = tiles.buffers.shape[1]
    b, h, places, inputs, codes, queries, TileScales = rows
    acc, total, levels, words, acc_factor, start = progress
    for step in range(steps.masked if FULL else 0, steps.total if FULL else steps.masked):
        use, staged = uses.steps + step, (uses.staged + step) * GROUPS + GROUP
        last_slot = slot_of(tiles, use - 1 if FULL else gl.maximum(use - 1, uses.steps))
        keys, scales = places_from(start, KEY_SIDE, 1, KEYS), load_scales(TileScales, start // KEYS)
        conditions = token_conditions(b, h, places.token, keys.token, inputs)
        await_slot(tiles, use)
        scoring = start_product(codes, tiles.buffers.index(slot_of(tiles, use)), gl.int32)
        adding, summing = start_weighted(words, tiles.value_buffers.index(last_slot)), start_weighted(words, tiles.ones)
        start = start_of_step(gl.minimum(step + 1, steps.total - 1), steps, KEYS)
        products = as_usual(warpgroup_mma_wait(2, deps=[scoring]))
        if not FULL:  # the mask needs the registers of this product
            added, summed = warpgroup_mma_wait(0, deps=[adding, summing])
            acc = warpgroup_mma_wait(0, deps=[accumulated(acc, acc_factor, added)])
        pairs = take_tiles(tiles.staged, staged, b, h, places, keys, inputs, conditions, QUERY_SIDE, FULL)
        unrounded, total_factor, next_factor, levels = weigh(products, levels, queries, scales, pairs, FULL)
        release_tiles(tiles.staged, staged, FULL)
        if FULL:
            unrounded = warpgroup_mma_wait(2, deps=[unrounded])
            await_slot(tiles, use)  # returns at once, but its branch keeps ptxas from waiting ahead of the logits
            added, summed, unrounded = warpgroup_mma_wait(0, deps=[adding, summing, unrounded])
            acc = accumulated(acc, acc_factor, added)
        synchronise()
        mbarrier.arrive(tiles.empty.index(last_slot), pred=FULL or step > 0)
        total = (total + by_lane(summed)) * by_row_of(total_factor, total)[:, None]
        words, acc_factor = packed(unrounded), next_factor
    return Progress(acc, total, levels, words, acc_factor, start)


@gluon.jit
def last_sums(progress: Progress, tiles: Tiles, use: gl.tensor) -> gl.tuple:
    adding = start_weighted(progress.words, tiles.value_buffers.index(slot_of(tiles, use)))
    added, summed = warpgroup_mma_wait(0, deps=[adding, start_weighted(progress.words, tiles.ones)])
    release(tiles, use)
    total = gl.max(progress.total + by_lane(summed), 1) * (1 / TOP_WEIGHT)
    return accumulated(progress.acc, progress.acc_factor, added), by_row_of(total, blank(tiles.buffers.shape[1]))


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
    acc: gl.tensor, total: gl.tensor, levels: Levels, queries: Queries, block: Block, results: gl.tuple,
    outs: gl.shared_memory_descriptor, KeyNorm: gl.tensor, work: Work, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    b, h, first, inputs = block.b, block.h, block.first + GROUP * ROWS, block.inputs
    Out, Stats, Doubts = results
    pair, bound = pair_of(b, h, work.heads), 0.0
    if KeyNorm is not None:
        bound = bound_by_norms(queries.squares, KeyNorm, pair // work.group)
    acc, peak, total = in_true_units(acc, total, levels)
    checksum = gl.convert_layout(gl.sum(acc, 1), total.type.layout) + total
    i = gl.convert_layout(queries_from(first, VALUE_BLOCK), total.type.layout)
    found = doubts(checksum, levels, queries, bound, i, inputs, Out.dtype)
    out, peak, total = settled(acc, by_row_of(peak, acc), by_row_of(total, acc), inputs)
    store_tile((Out,), corner(b, h, first, inputs, QUERY_SIDE), QUERY_SIDE, outs.index(GROUP), out, VALUE_DIM)
    store_statistics(peak, total, None, Stats, pair, queries_from(first, VALUE_BLOCK), inputs)
    store_vector(Doubts + pair * pitch_of(inputs), i, found, inputs)


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    results, Sink, KeyNorm, TileScales, Centres, tile_count, q_ring, all_codes, tiles, outs, queue, work = arguments
    KEYS: gl.constexpr = tiles.buffers.shape[1]
    GROUPS: gl.constexpr = outs.shape[0]
    turn, codes = gl.to_tensor(0), all_codes.index(GROUP)
    uses, ticket = Uses(turn, turn), read_number(take(queue, turn))
    while ticket >= 0:
        block = announced_block(queue, turn, ticket, work, QUERY_SIDE, GROUPS * ROWS)
        release(queue, turn)
        steps = find_steps(block, block.h, ticket, work, QUERY_SIDE, GROUPS * ROWS, KEYS, 1)
        b, h, first, inputs = block.b, block.h, block.first + GROUP * ROWS, block.inputs
        key_pair, start = pair_of(b, h, work.heads) // work.group, start_of_step(0, steps, KEYS)
        OwnScales = TileScales + key_pair * tile_count * 2
        peak, total = empty_rows(Sink, b, h, queries_from(first, KEYS), inputs)
        queries = take_queries(q_ring, turn * GROUPS + GROUP, codes, Centres + key_pair * DIM_BLOCK, peak)
        rows = Rows(b, h, places_from(first, QUERY_SIDE, 0, KEYS), inputs, codes, queries, OwnScales)
        totals = by_lane(blank(NARROWEST))
        totals += by_row_of(total * TOP_WEIGHT, totals)[:, None]
        words = gl.zeros([ROWS, KEYS], gl.int32, weights_layout(VALUE_BLOCK))
        progress = Progress(blank(VALUE_BLOCK), totals, first_levels(peak), words, gl.full_like(peak, 1.0), start)
        for phase in gl.static_range(2):
            progress = attend(progress, rows, steps, tiles, uses, GROUP, GROUPS, phase == 1)
        acc, total = last_sums(progress, tiles, uses.steps + steps.total - 1)
        end_rows(acc, total, progress.levels, queries, block, results, outs, KeyNorm, work, GROUP)
        turn, uses = turn + 1, advanced(uses, steps)
        ticket = read_number(take(queue, turn))
    tma.store_wait(0)


@gluon.jit
def load_tile(X: gl.tensor, at: gl.tuple, buffer: gl.shared_memory_descriptor, barrier: gl.tensor) -> None:
    """`quantise_kernel` wrote each tile as one block. `at` is the sample, the head and the tile."""
    block = buffer._reinterpret(X.dtype, X.block_shape, X.layout)
    tma.async_copy_global_to_shared(X, (at[0], at[1], at[2] * buffer.shape[0], 0), barrier, block)


@gluon.jit
def load_items(loads: gl.tuple, SIDE: gl.constexpr) -> None:
    Q, q_ring, streamed, tiles, Counters, queue, work = loads
    KEYS: gl.constexpr = tiles.buffers.shape[1]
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
                start, slot = start_of_step(step, steps, KEYS), claim(tiles, uses.steps + step)
                at, barrier = (block.b, block.h // work.group, start // KEYS), tiles.full.index(slot)
                mbarrier.expect(barrier, KEYS * (DIM_BLOCK + VALUE_BLOCK))
                load_tile(streamed.K, at, tiles.buffers.index(slot), barrier)
                load_tile(streamed.V, at, tiles.value_buffers.index(slot), barrier)
                stage(tiles.staged, streamed.Staged, uses, step, steps, block, block.h, start, SIDE, GROUPS)
            turn, uses, ticket = turn + 1, advanced(uses, steps), 2 * draw(Counters)


@gluon.jit(do_not_specialize=["low", "high", "wave", "last_wave", "items", "tile_count"])
def hopper_eight_bit_kernel(
    Q: gl.tensor, Keys: gl.tensor, Values: gl.tensor, Out: gl.tensor, TileScales: gl.tensor, Centres: gl.tensor,
    Stats: gl.tensor, Doubts: gl.tensor, Sink: Sinks, KeyNorm: gl.tensor, Listings: gl.tensor, inputs: Inputs,
    Staged: gl.tensor, Counters: gl.tensor, items: gl.tensor, listing_strides: ListingStrides, tile_count: gl.tensor,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor, last_wave: gl.tensor,
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    gl.static_assert(STAGES > 1, "a slot is released only after the next has arrived")
    GROUPS: gl.constexpr = OWN // ROWS
    q_ring, codes = new_ring(Q, GROUPS, 1, ROWS, QUERY_PARTS), new_buffers(Keys, GROUPS, ROWS, DIM_BLOCK)
    ones = new_buffers(Values, 1, NARROWEST, OTHER).index(0)
    bytes_of_ones = gl.full([NARROWEST, OTHER], ONE, gl.int8, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    ones.store(bytes_of_ones.to(ones.dtype, bitcast=True))
    tiles = Tiles(
        new_buffers(Keys, STAGES, OTHER, DIM_BLOCK), new_barriers(STAGES, 1), new_barriers(STAGES, GROUPS),
        new_buffers(Values, STAGES, VALUE_BLOCK, OTHER), ones, new_stage(Staged, MASKED_STAGES * GROUPS),
    )  # fmt: skip
    outs, queue = new_buffers(Out, GROUPS, ROWS, VALUE_BLOCK), new_queue(GROUPS)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, None)
    await_inputs()
    specialise(
        work_on_items,
        ((Out, Stats, Doubts), Sink, KeyNorm, TileScales, Centres, tile_count, q_ring, codes, tiles, outs, queue, work),
        load_items, (Q, q_ring, KeyStreams(Keys, Values, Staged), tiles, Counters, queue, work), GROUPS, QUERY_SIDE,
    )  # fmt: skip
