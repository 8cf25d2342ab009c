"""The forward pass on Hopper.

A warpgroup starts the scores of one tile together with the product of the tile before and its values. It finds the
weights while the other warpgroup's two products run.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from ...arguments import Inputs, ListingStrides, Sinks
from ...skeleton.constants import KEY_PARTS, LAGGING_PEAK, REMAINDERS, REVISIT, VALUE_BLOCK, VALUE_DIM, VALUE_PARTS
from ...skeleton.dropout import DropoutKeys, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import logit, token_conditions
from ...skeleton.rows import corner
from ...skeleton.scalars import remainder
from ...skeleton.softmax import (
    Logits,
    empty_rows,
    find_logits,
    needs_revisit,
    score_bound,
    settled,
    store_statistics,
)
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Place
from ...skeleton.tiles import pair_of
from .copying import await_stores, new_buffers, store_tile
from .forward_loader import load_items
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
    await_sums,
    blank_sums,
    by_row_of,
    joined,
    places_from,
    product_layout,
    queries_from,
    start_scores,
    start_sums,
)
from .rings import Ring, await_slot, new_ring, parts_in, release, slot_of, take, take_parts
from .signals import await_turn, pass_turn, read_number, write_number
from .state import Block, KeyRings, KeyStreams, Steps, Uses, Work
from .weighing import RowState, before_any_tile, unpacked, with_new_peak, with_old_peak


class Rows(NamedTuple):
    """The queries of one warpgroup, as the formulas take them."""

    b: gl.tensor
    h: gl.tensor
    places: Place
    inputs: Inputs
    random: DropoutKeys


@gluon.jit
def release_keys(rings: KeyRings, use: gl.tensor, q_ring: Ring, q_use: gl.tensor, is_last: gl.tensor) -> None:
    """After an item's last step, the queries too."""
    release(rings.k, use)
    mbarrier.arrive(q_ring.empty.index(slot_of(q_ring, q_use)), pred=is_last)


@gluon.jit
def weigh_first(
    score: gl.tensor, state: RowState, rows: Rows, steps: Steps, rings: KeyRings, uses: Uses, GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> RowState:  # fmt: skip
    """An item's first step. It always counts as masked, which shortens the code: a launch fetches only 64 KiB ahead."""
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    b, h, queries, inputs, random = rows
    keys = places_from(start_of_step(0, steps, KEYS), KEY_SIDE, 1, KEYS)
    conditions, staged = token_conditions(b, h, queries.token, keys.token, inputs), uses.staged * GROUPS + GROUP
    pairs = take_tiles(rings.staged, staged, b, h, queries, keys, inputs, conditions, QUERY_SIDE, False)
    logits = find_logits(score, state.peak, pairs, False)
    _, peak, lane_sums, words = with_new_peak(state, logits, pairs, random, rings.v.buffers.dtype, False)
    release_tiles(rings.staged, staged, False)
    return RowState(state.acc, peak, lane_sums, words)


@gluon.jit
def attend_beside_products(
    state: RowState, rows: Rows, steps: Steps, q_ring: Ring, q_use: gl.tensor, rings: KeyRings, uses: Uses,
    GROUP: gl.constexpr, GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> RowState:  # fmt: skip
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    LAGS: gl.constexpr = LAGGING_PEAK and FULL
    b, h, queries, inputs, random = rows
    for step in range(steps.masked if FULL else 1, steps.total if FULL else steps.masked):
        use, staged = uses.steps + step, (uses.staged + step) * GROUPS + GROUP
        keys, waiting = places_from(start_of_step(step, steps, KEYS), KEY_SIDE, 1, KEYS), unpacked(state.words, DTYPE)
        conditions = token_conditions(b, h, queries.token, keys.token, inputs)
        k = take_parts(rings.k, use, KEY_PARTS)
        await_turn(GROUP, GROUPS)
        scores = start_scores(parts_in(q_ring, q_use, KEY_PARTS), k)
        sums = start_sums(waiting, take_parts(rings.v, use - 1, VALUE_PARTS), state.acc)
        pass_turn(GROUP, GROUPS)
        score = warpgroup_mma_wait(len(VALUE_PARTS), deps=[scores])
        release_keys(rings, use, q_ring, q_use, step == steps.total - 1)
        pairs = take_tiles(rings.staged, staged, b, h, queries, keys, inputs, conditions, QUERY_SIDE, FULL)
        if LAGS:
            x = logit(score, pairs, True)
        else:
            x, new_peak, allowed = find_logits(score, state.peak, pairs, FULL)
            x, new_peak = warpgroup_mma_wait(len(VALUE_PARTS), deps=[x, new_peak])
        release_tiles(rings.staged, staged, FULL)
        await_slot(rings.v, use - 1)  # returns at once, but its branch keeps ptxas from waiting ahead of the logits
        acc, waiting, x = await_sums(0, sums, (waiting, x))
        release(rings.v, use - 1)
        state = RowState(acc, state.peak, state.lane_sums, state.words)
        if LAGS:
            state = with_old_peak(state, x, pairs, random, DTYPE, GROUP)
        else:
            state = with_new_peak(state, Logits(x, new_peak, allowed), pairs, random, DTYPE, FULL)
    return state


@gluon.jit
def end_rows(
    sums: gl.tuple, peak: gl.tensor, total: gl.tensor, bound: gl.tensor, block: Block, ticket: gl.tensor,
    answer: gl.shared_memory_descriptor, Out: gl.tensor, Spare: gl.tensor, Stats: gl.tensor,
    outs: gl.shared_memory_descriptor, heads: gl.tensor, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Stores their output and statistics, and answers whether the item must be redone."""
    b, h, first, inputs = block.b, block.h, block.first + GROUP * ROWS, block.inputs
    acc = joined(sums, max(VALUE_BLOCK, outs.shape[2]))
    peak, total, tokens = by_row_of(peak, acc), by_row_of(total, acc), queries_from(first, acc.shape[1])
    revisited = None
    if REVISIT:
        revisited = needs_revisit(peak, by_row_of(bound, acc), tokens < inputs.lengths.queries, Out.dtype)
        write_number(answer, ((gl.max(revisited, 0) > 0) & (ticket % 2 == 0)).to(gl.int32))
        if ticket % 2 == 1:  # or the first attempt's output could land after this one
            await_stores()
    out, peak, total = settled(acc, peak, total, inputs)
    targets, at = (Out,) if Spare is None or REMAINDERS else (Out, Spare), corner(b, h, first, inputs, QUERY_SIDE)
    store_tile(targets, at, QUERY_SIDE, outs.index(GROUP), out, VALUE_DIM)
    if Spare is not None and REMAINDERS:
        store_tile((Spare,), at, QUERY_SIDE, outs.index(GROUP), remainder(out, Out.dtype), VALUE_DIM)
    # Only now, or the fence in `store_tile` would wait for them.
    store_statistics(peak, total, revisited, Stats, pair_of(b, h, heads), tokens, inputs)


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    """Each round ends the item of the `last_ticket`, and takes the next one up to its last product.

    Where either is missing, its product works on stale numbers and is dropped, as none may stand in a branch; see
    `audit.py`.
    """
    Out, Spare, Stats, Sink, KeyNorm, Seed, q_ring, rings, outs, queue, work = arguments
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    GROUPS: gl.constexpr = outs.shape[0]
    heads, zero = work.heads, gl.to_tensor(0)
    rounds, q_use, uses, last_ticket = zero, zero + GROUP, Uses(zero, zero), zero - 1
    acc, words = blank_sums(VALUE_PARTS), gl.zeros([ROWS, KEYS], gl.int32, product_layout(KEYS))
    peak = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, product_layout(KEYS)))
    total, bound = peak, peak
    if GROUP == 1:
        pass_turn(GROUP, GROUPS)
    ticket = read_number(take(queue, rounds))
    last_block = announced_block(queue, rounds, ticket, work, QUERY_SIDE, GROUPS * ROWS)
    while (ticket >= 0) | (last_ticket >= 0):
        v, waiting = take_parts(rings.v, uses.steps - 1, VALUE_PARTS, last_ticket >= 0), unpacked(words, Out.dtype)
        await_turn(GROUP, GROUPS)
        sums = start_sums(waiting, v, acc)
        k = take_parts(rings.k, uses.steps, KEY_PARTS, ticket >= 0)
        q = take_parts(q_ring, q_use, KEY_PARTS, ticket >= 0)
        scores = start_scores(q, k)
        pass_turn(GROUP, GROUPS)
        block = announced_block(queue, rounds, ticket, work, QUERY_SIDE, GROUPS * ROWS)
        steps = find_steps(block, block.h, ticket, work, QUERY_SIDE, GROUPS * ROWS, KEYS, 1)
        acc, waiting = await_sums(len(KEY_PARTS), sums, (waiting,))
        if last_ticket >= 0:
            release(rings.v, uses.steps - 1)
            answer = queue.answers.index(slot_of(queue, rounds - 1) * GROUPS + GROUP)
            end_rows(acc, peak, total, bound, last_block, last_ticket, answer, Out, Spare, Stats, outs, heads, GROUP)
        if rounds > 0:
            release(queue, rounds - 1)
        score, acc = warpgroup_mma_wait(0, deps=[scores]), blank_sums(VALUE_PARTS)
        words, peak, total = gl.zeros_like(words), gl.zeros_like(peak), gl.zeros_like(total)  # frees their registers
        if ticket >= 0:
            b, h, first, _, inputs = block
            if KeyNorm is not None:
                bound = gl.zeros_like(bound)
                for n in gl.static_range(len(q)):
                    part = q[n].load(product_layout(KEYS))
                    bound += score_bound(part, KeyNorm, pair_of(b, h, heads) // work.group)
                fence_async_shared()  # as in `release_loaded`
            release_keys(rings, uses.steps, q_ring, q_use, steps.total == 1)
            first += GROUP * ROWS
            rows = Rows(b, h, places_from(first, QUERY_SIDE, 0, KEYS), inputs, dropout_keys(Seed, b * heads + h))
            peak, total = empty_rows(Sink, b, h, queries_from(first, KEYS), inputs)
            state = weigh_first(
                score, before_any_tile(acc, peak, total, words), rows, steps, rings, uses, GROUP, GROUPS
            )
            for phase in gl.static_range(2):
                state = attend_beside_products(
                    state, rows, steps, q_ring, q_use, rings, uses, GROUP, GROUPS, phase == 1
                )
            acc, peak, lane_sums, words = state
            total = gl.convert_layout(gl.sum(lane_sums, 1), total.type.layout)
            q_use, uses = q_use + GROUPS, advanced(uses, steps)
        rounds, last_ticket, last_block = rounds + 1, ticket, block
        ticket = read_number(take(queue, rounds))
    if GROUP == 0:
        await_turn(GROUP, GROUPS)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["low", "high", "wave", "last_wave", "items"])
def hopper_forward_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, Out: gl.tensor, Spare: gl.tensor,
    Stats: gl.tensor, Sink: Sinks, KeyNorm: gl.tensor, Seed: gl.tensor, Listings: gl.tensor, inputs: Inputs,
    Staged: gl.tensor, Counters: gl.tensor, items: gl.tensor, listing_strides: ListingStrides,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor, last_wave: gl.tensor,
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr,
    QUERY_STAGES: gl.constexpr, OUT_WIDTH: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    GROUPS: gl.constexpr = OWN // ROWS
    q_ring = new_ring(Q, GROUPS * QUERY_STAGES, 1, ROWS, KEY_PARTS)
    rings = KeyRings(
        new_ring(K, STAGES, GROUPS, OTHER, KEY_PARTS),
        new_ring(V, STAGES, GROUPS, OTHER, VALUE_PARTS),
        new_stage(Staged, MASKED_STAGES * GROUPS),
    )
    outs, queue = new_buffers(Out, GROUPS, ROWS, OUT_WIDTH), new_queue(GROUPS)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, None)
    await_inputs()
    specialise(
        work_on_items, (Out, Spare, Stats, Sink, KeyNorm, Seed, q_ring, rings, outs, queue, work),
        load_items, (Q, q_ring, KeyStreams(K, V, Staged), rings, Counters, queue, work), GROUPS, QUERY_SIDE,
    )  # fmt: skip
