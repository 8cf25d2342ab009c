"""Both kernels of the backward pass, for blocks of only 64 rows with heads of 128 or more.

One warpgroup lacks the registers for that, so two own the same rows and split each step. The *weigher* finds the scores
and the weights, and adds up the gradient of the values. It hands the *slopes*, by which each weight follows its score,
to the *grader*. That finds the gradient of the weights, then of the scores, and adds up that of the keys or queries.

Where a block is of keys, tiles are transposed: keys run down and queries across. `rings[0]` streams queries or keys,
and `rings[1]` the gradient of the output or values.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from ...arguments import Inputs, ListingStrides, Sinks
from ...portable.skeleton.backward import (
    Normaliser,
    along_slopes,
    load_normaliser,
    settle_delta,
    slopes_of,
    tile_weights,
)
from ...skeleton.constants import (
    DIM,
    DIM_BLOCK,
    DROP_BELOW,
    FULL_FAST_EXP,
    GRAD_GAIN,
    KEY_PARTS,
    PARTIAL_FAST_EXP,
    PEAK_IN_BITS,
    SOFTMAX,
    STATISTICS,
    VALUE_BLOCK,
    VALUE_DIM,
    VALUE_PARTS,
)
from ...skeleton.dropout import DropoutKeys, dropout_factors, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import token_conditions
from ...skeleton.rows import corner
from ...skeleton.scalars import remainder
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE
from ...skeleton.tiles import pair_of, pitch_of, real_keys, real_queries
from .backward_loader import load_items, new_vector_ring, read_vector
from .copying import new_buffers, store_tile
from .holding import let_go, take_own
from .loader import (
    advanced,
    announced_block,
    find_steps,
    new_queue,
    new_stage,
    release_tiles,
    specialise,
    start_of_step,
    take_tiles,
)
from .products import (
    ROWS,
    as_operand,
    as_operands,
    await_sums,
    blank_sums,
    dot_by_row,
    hold_until_here,
    joined,
    places_from,
    product_layout,
    queries_from,
    start_scores,
    start_sums,
)
from .rings import Ring, await_slot, claim, new_barriers, new_ring, release, release_loaded, take, take_parts
from .signals import read_number, synchronise
from .state import (
    DELTA_VECTOR,
    MAX_VECTOR,
    SUM_VECTOR,
    TOTAL_VECTOR,
    Block,
    KeyRings,
    KeyStreams,
    QueryRings,
    QueryStreams,
    Steps,
    Uses,
    Work,
)

MAX_HELD = gl.constexpr(144)  # registers for a warpgroup's sums and its own rows together


class Head(NamedTuple):
    """One head of queries as it meets a block."""

    block: Block
    h: gl.tensor
    steps: Steps
    random: DropoutKeys


@gluon.constexpr_function
def fits_registers(own_parts: tuple[int, ...], summed_parts: tuple[int, ...]) -> bool:
    return bool(sum(own_parts) // 4 + sum(summed_parts) // 2 <= MAX_HELD.value)


@gluon.jit
def new_handover(X: gl.tensor) -> Ring:
    """For the slopes, which are rounded as the weights are."""
    return Ring(new_buffers(X, 1, ROWS, ROWS), new_barriers(1, 1), new_barriers(1, 1))


@gluon.jit
def head_of_block(
    block: Block, h: gl.tensor, ticket: gl.tensor, Seed: gl.tensor, work: Work, SIDE: gl.constexpr
) -> Head:
    steps = find_steps(block, h, ticket, work, SIDE, ROWS, ROWS, 0)
    return Head(block, h, steps, dropout_keys(Seed, block.b * work.heads + h))


@gluon.jit
def places_of_step(head: Head, step: gl.tensor, SIDE: gl.constexpr) -> gl.tuple:
    """Its queries and its keys."""
    own = places_from(head.block.first, SIDE, 0, ROWS)
    other = places_from(start_of_step(step, head.steps, ROWS), 1 - SIDE, 1, ROWS)
    return (own, other) if SIDE == QUERY_SIDE else (other, own)


@gluon.jit
def weigh_tiles(
    dv: gl.tuple, own: gl.tuple, head: Head, HeadStats: gl.tensor, rings: gl.tuple, uses: Uses, handover: Ring,
    handed: gl.tensor, SIDE: gl.constexpr, FULL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """So many slopes were `handed` over before this head."""
    ONE_NUMBER: gl.constexpr = (FULL_FAST_EXP if FULL else PARTIAL_FAST_EXP) and not PEAK_IN_BITS
    b, h, inputs, steps = head.block.b, head.h, head.block.inputs, head.steps
    if SIDE == QUERY_SIDE:
        normaliser = load_normaliser(HeadStats, places_from(head.block.first, SIDE, 0, ROWS).token, inputs, FULL, False)
    for step in range(steps.masked if FULL else 0, steps.total if FULL else steps.masked):
        use = uses.steps + step
        queries, keys = places_of_step(head, step, SIDE)
        conditions = token_conditions(b, h, queries.token, keys.token, inputs)
        scores = start_scores(own, take_parts(rings[0], use, KEY_PARTS))
        pairs = take_tiles(rings.staged, uses.staged + step, b, h, queries, keys, inputs, conditions, SIDE, FULL)
        if SIDE == KEY_SIDE:
            if SOFTMAX:
                await_slot(rings.rows, use)
            shift = read_vector(rings.rows, use, TOTAL_VECTOR if ONE_NUMBER else MAX_VECTOR, ROWS)
            normaliser = Normaliser(shift, 0.0 if ONE_NUMBER else read_vector(rings.rows, use, SUM_VECTOR, ROWS))
        inside = real_keys(keys.token, inputs) if SIDE == QUERY_SIDE else real_queries(queries.token, inputs)
        score = warpgroup_mma_wait(0, deps=[scores])
        release(rings[0], use)
        tile = tile_weights(score, normaliser, inside, pairs, head.random, FULL)
        slopes = slopes_of(score, tile, pairs, FULL)
        slot = claim(handover, handed + step)
        handover.buffers.index(slot).store(slopes.to(handover.buffers.dtype))
        synchronise()
        mbarrier.arrive(handover.full.index(slot))
        if SIDE == KEY_SIDE:
            used = as_operand(tile.used, handover.buffers.dtype, VALUE_PARTS[0])
            sums = start_sums(used, take_parts(rings[1], use, VALUE_PARTS), dv)
        release_tiles(rings.staged, uses.staged + step, FULL)
        if SIDE == KEY_SIDE:
            if SOFTMAX:
                release(rings.rows, use)
            dv, used = await_sums(0, sums, (used,))
            release(rings[1], use)
    return dv


@gluon.jit
def grade_tiles(
    sums: gl.tuple, own: gl.tuple, head: Head, delta: gl.tensor, rings: gl.tuple, uses: Uses, handover: Ring,
    handed: gl.tensor, SIDE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Where a block is of keys, each step brings its own `delta`."""
    for step in range(head.steps.total):
        use = uses.steps + step
        dproducts = start_scores(own, take_parts(rings[1], use, VALUE_PARTS))
        if SIDE == KEY_SIDE and SOFTMAX:
            await_slot(rings.rows, use)
        offset = -delta if SIDE == QUERY_SIDE else read_vector(rings.rows, use, DELTA_VECTOR, ROWS)
        dused = warpgroup_mma_wait(0, deps=[dproducts])
        release(rings[1], use)
        if DROP_BELOW > 0:
            queries, keys = places_of_step(head, step, SIDE)
            dused *= dropout_factors(head.random, queries.token, keys.token)
        slopes = take(handover, handed + step).load(product_layout(ROWS))
        dscore = as_operand(along_slopes(slopes.to(gl.float32), dused + offset, False), slopes.dtype, KEY_PARTS[0])
        started = start_sums(dscore, take_parts(rings[0], use, KEY_PARTS), sums)
        release(handover, handed + step)
        if SIDE == KEY_SIDE and SOFTMAX:
            release(rings.rows, use)
        sums, dscore = await_sums(0, started, (dscore,))
        release(rings[0], use)
    return sums


@gluon.jit
def work_on_queries(arguments: gl.tuple, IS_GRADER: gl.constexpr) -> None:
    """A block's queries and output come as a leading step of the stream, and go straight to registers."""
    DQ, Stats, Delta, DLse, Sink, DSink, Seed, dout_ring, rings, handover, outs, queue, work = arguments
    HELD: gl.constexpr = fits_registers(VALUE_PARTS, KEY_PARTS)
    turn = gl.to_tensor(0)
    uses, ticket = Uses(turn, turn), read_number(take(queue, turn))
    while ticket >= 0:
        block = announced_block(queue, turn, ticket, work, QUERY_SIDE, ROWS)
        b, h, first, _, inputs = block
        head, pair = head_of_block(block, h, ticket, Seed, work, QUERY_SIDE), pair_of(b, h, work.heads)
        HeadStats, leading = Stats + pair * STATISTICS * pitch_of(inputs), uses.steps
        uses, handed = Uses(leading + 1, uses.staged), leading - turn
        if IS_GRADER:
            await_slot(rings.k, leading)
            release(rings.k, leading)
            tokens, out = queries_from(first, ROWS), take_parts(rings.v, leading, VALUE_PARTS)
            delta = (tokens * 0).to(gl.float32)
            if SOFTMAX:
                dout = take_parts(dout_ring, turn, VALUE_PARTS)
                delta = dot_by_row(as_operands(out, ROWS), as_operands(dout, ROWS), tokens)
                delta = settle_delta(delta, Delta, DLse, Sink, DSink, HeadStats, b, h, pair, tokens, inputs)
            release_loaded(rings.v, leading)
            dout = take_own(dout_ring, turn, VALUE_PARTS, HELD)
            dq = grade_tiles(
                blank_sums(KEY_PARTS), dout, head, delta[:, None], rings, uses, handover, handed, QUERY_SIDE
            )
            let_go(dout, dout_ring, turn, HELD)
            at = corner(b, h, first, inputs, QUERY_SIDE)
            store_tile((DQ,), at, QUERY_SIDE, outs.index(0), joined(dq, DIM_BLOCK) * GRAD_GAIN, DIM)
        else:
            q = take_own(rings.k, leading, KEY_PARTS, True)
            for phase in gl.static_range(2):
                weigh_tiles((), q, head, HeadStats, rings, uses, handover, handed, QUERY_SIDE, phase == 1)
            hold_until_here(q)
        release(queue, turn)
        turn, uses = turn + 1, advanced(uses, head.steps)
        ticket = read_number(take(queue, turn))
    tma.store_wait(0)


@gluon.jit
def work_on_keys(arguments: gl.tuple, IS_GRADER: gl.constexpr) -> None:
    """The weigher owns the keys and sums for the values, and the grader does the reverse."""
    DK, DV, DVRemainder, Seed, k_ring, v_ring, rings, handover, outs, queue, work = arguments
    OWN_PARTS: gl.constexpr = VALUE_PARTS if IS_GRADER else KEY_PARTS
    SUMMED_PARTS: gl.constexpr = KEY_PARTS if IS_GRADER else VALUE_PARTS
    HELD: gl.constexpr = fits_registers(OWN_PARTS, SUMMED_PARTS)
    own_ring, turn = v_ring if IS_GRADER else k_ring, gl.to_tensor(0)
    uses, ticket = Uses(turn, turn), read_number(take(queue, turn))
    while ticket >= 0:
        block = announced_block(queue, turn, ticket, work, KEY_SIDE, ROWS)
        own, sums = take_own(own_ring, turn, OWN_PARTS, HELD), blank_sums(SUMMED_PARTS)
        for h in range(block.h * work.group, (block.h + 1) * work.group):
            head = head_of_block(block, h, ticket, Seed, work, KEY_SIDE)
            if IS_GRADER:
                sums = grade_tiles(sums, own, head, None, rings, uses, handover, uses.steps, KEY_SIDE)
            else:
                for phase in gl.static_range(2):
                    sums = weigh_tiles(sums, own, head, None, rings, uses, handover, uses.steps, KEY_SIDE, phase == 1)
            uses = advanced(uses, head.steps)
        let_go(own, own_ring, turn, HELD)
        release(queue, turn)
        at = corner(block.b, block.h, block.first, block.inputs, KEY_SIDE)
        if IS_GRADER:
            store_tile((DK,), at, KEY_SIDE, outs.index(1), joined(sums, DIM_BLOCK) * GRAD_GAIN, DIM)
        else:
            store_tile((DV,), at, KEY_SIDE, outs.index(0), joined(sums, VALUE_BLOCK), VALUE_DIM)
            if DVRemainder is not None:
                rest = remainder(joined(sums, VALUE_BLOCK), DV.dtype)
                store_tile((DVRemainder,), at, KEY_SIDE, outs.index(0), rest, VALUE_DIM)
        turn += 1
        ticket = read_number(take(queue, turn))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["low", "high", "wave", "last_wave", "items"])
def relay_query_grad_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, Out: gl.tensor, DOut: gl.tensor, DQ: gl.tensor,
    Stats: gl.tensor, Delta: gl.tensor, DLse: gl.tensor, Revisited: gl.tensor, Sink: Sinks, DSink: gl.tensor,
    Seed: gl.tensor, Listings: gl.tensor, inputs: Inputs,
    Staged: gl.tensor, Counters: gl.tensor, items: gl.tensor, listing_strides: ListingStrides,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor, last_wave: gl.tensor,
    STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    """Also writes `Delta`, each row's `out . dout`. Keys stay for all three products, and so have one more stage."""
    dout_ring = new_ring(DOut, 1, 1, ROWS, VALUE_PARTS)
    rings = KeyRings(
        new_ring(K, STAGES + 1, 2, ROWS, KEY_PARTS),
        new_ring(V, STAGES, 1, ROWS, VALUE_PARTS),
        new_stage(Staged, MASKED_STAGES),
    )
    handover, outs, queue = new_handover(Q), new_buffers(DQ, 1, ROWS, 64), new_queue(2)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, Revisited)
    await_inputs()
    specialise(
        work_on_queries, (DQ, Stats, Delta, DLse, Sink, DSink, Seed, dout_ring, rings, handover, outs, queue, work),
        load_items, ((DOut,), (dout_ring,), (Q, Out), KeyStreams(K, V, Staged), rings, Counters, queue, work),
        2, QUERY_SIDE,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["low", "high", "wave", "last_wave", "items"])
def relay_key_grad_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, DOut: gl.tensor, DK: gl.tensor, DV: gl.tensor, DVRemainder: gl.tensor,
    Stats: gl.tensor, Delta: gl.tensor, Revisited: gl.tensor, Seed: gl.tensor, Listings: gl.tensor, inputs: Inputs,
    Staged: gl.tensor, Counters: gl.tensor, items: gl.tensor, listing_strides: ListingStrides,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor, last_wave: gl.tensor,
    STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    k_ring, v_ring = new_ring(K, 1, 1, ROWS, KEY_PARTS), new_ring(V, 1, 1, ROWS, VALUE_PARTS)
    rings = QueryRings(
        new_ring(Q, STAGES, 2, ROWS, KEY_PARTS),
        new_ring(DOut, STAGES, 2, ROWS, VALUE_PARTS),
        new_stage(Staged, MASKED_STAGES),
        new_vector_ring(ROWS, 2),
    )
    handover, outs, queue = new_handover(Q), new_buffers(DK, 2, ROWS, 64), new_queue(2)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, Revisited)
    streamed = QueryStreams(Q, DOut, Staged, Stats, Delta)
    await_inputs()
    specialise(
        work_on_keys, (DK, DV, DVRemainder, Seed, k_ring, v_ring, rings, handover, outs, queue, work),
        load_items, ((K, V), (k_ring, v_ring), (), streamed, rings, Counters, queue, work), 2, KEY_SIDE,
    )  # fmt: skip
