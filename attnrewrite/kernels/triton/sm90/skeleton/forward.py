"""The forward pass on Hopper.

A warpgroup starts the scores of one tile together with the product of the tile before and its values. It finds the
maximum while that product runs, and the weights while the other warpgroup's two products run. What limits the kernel is
the length of this chain in one warp, more than the tensor cores.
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
from ...skeleton.constants import DIM, REVISIT, SOFTMAX, VALUE_BLOCK
from ...skeleton.dropout import DropoutKeys, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import token_conditions
from ...skeleton.rows import corner
from ...skeleton.softmax import (
    Logits,
    as_used,
    decayed,
    empty_rows,
    exponentiate,
    find_logits,
    finish,
    needs_revisit,
    score_bound,
    weigh,
)
from ...skeleton.structures import QUERY_SIDE
from ...skeleton.tiles import pair_of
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
from .rings import (
    ROWS,
    Ring,
    as_block,
    as_operand,
    await_slot,
    await_stores,
    await_turn,
    by_row_of,
    new_buffers,
    new_ring,
    pass_turn,
    product_layout,
    read_number,
    release,
    slot_of,
    start_scores,
    store_tile,
    strip_of,
    take,
    to_the_right,
    tokens_from,
    write_number,
)
from .state import Block, KeyRings, KeyStreams, Steps, Uses, Work


class Rows(NamedTuple):
    """The queries of one warpgroup, as the formulas take them."""

    b: gl.tensor
    h: gl.tensor
    tokens: gl.tensor
    inputs: Inputs
    random: DropoutKeys


@gluon.jit
def packed(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounded, with each pair in its first word. A loop would carry 16-bit numbers apart and join them each time."""
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(ROUND + " mov.b32 $1, 0;", "=r,=r,r,r", [weights], gl.int32, is_pure=True, pack=2)


@gluon.jit
def unpacked(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1; // $2", "=r,r,r", [words], DTYPE.value, is_pure=True, pack=2)
    return as_operand(weights, DTYPE, VALUE_BLOCK)


@gluon.jit
def sums_by_lane(weights: gl.tensor) -> gl.tensor:
    """Four for each row. Each stays in its thread, so that no step waits for an exchange."""
    return gl.sum(gl.sum(weights.reshape(ROWS, weights.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def start_all_strips(q_ring: Ring, q_use: gl.tensor, k_ring: Ring, use: gl.tensor) -> gl.tensor:
    """The scores of queries and keys that have arrived. Each strip counts as a product in `warpgroup_mma_wait`."""
    scores = start_scores(strip_of(q_ring, q_use, 0), strip_of(k_ring, use, 0))
    for n in gl.static_range(1, k_ring.buffers.shape[0] // k_ring.full.shape[0]):
        k = strip_of(k_ring, use, n).permute((1, 0))
        scores = warpgroup_mma(strip_of(q_ring, q_use, n), k, scores, is_async=True)
    return scores


@gluon.jit
def release_keys(rings: KeyRings, use: gl.tensor, q_ring: Ring, q_use: gl.tensor, is_last: gl.tensor) -> None:
    """After an item's last step, the queries too."""
    release(rings.k, use)
    mbarrier.arrive(q_ring.empty.index(slot_of(q_ring, q_use)), pred=is_last)


@gluon.jit
def weigh_first(
    score: gl.tensor, rows: Rows, steps: Steps, rings: KeyRings, uses: Uses, Sink: Sinks, GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The maximum, the sum and the weights of an item's first step."""
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    b, h, tokens, inputs, random = rows
    i, j = tokens[:, None], tokens_from(start_of_step(0, steps, KEYS), 1, KEYS)[None, :]
    peak, total = empty_rows(Sink, b, h, tokens, inputs)
    conditions, staged = token_conditions(b, h, i, j, inputs), uses.staged * GROUPS + GROUP
    if steps.masked > 0:
        pairs = take_tiles(rings.staged, staged, b, h, i, j, inputs, conditions, QUERY_SIDE, False)
        weights, _, peak, total = weigh(score, peak, total, pairs, random, False)
        words = packed(weights, rings.v.buffers.dtype)
        release_tiles(rings.staged, staged, False)
    else:
        unmasked = take_tiles(rings.staged, staged, b, h, i, j, inputs, conditions, QUERY_SIDE, True)
        weights, _, peak, total = weigh(score, peak, total, unmasked, random, True)
        words = packed(weights, rings.v.buffers.dtype)
        release_tiles(rings.staged, staged, True)
    lane_sums = sums_by_lane(gl.zeros_like(score))  # each lane starts with a quarter of the row's sum
    return peak, lane_sums + by_row_of(total * 0.25, lane_sums)[:, None], words


@gluon.jit
def attend_beside_products(
    state: gl.tuple, begin: gl.tensor, end: gl.tensor, rows: Rows, steps: Steps, q_ring: Ring, q_use: gl.tensor,
    rings: KeyRings, uses: Uses, GROUP: gl.constexpr, FULL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`state` ends with the weights of the step before, which have not met their values yet."""
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    GROUPS: gl.constexpr = q_ring.full.shape[0]
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    acc, peak, lane_sums, words = state
    b, h, tokens, inputs, random = rows
    i = tokens[:, None]
    for step in range(begin, end):
        use, staged = uses.steps + step, (uses.staged + step) * GROUPS + GROUP
        j, waiting = tokens_from(start_of_step(step, steps, KEYS), 1, KEYS)[None, :], unpacked(words, DTYPE)
        conditions = token_conditions(b, h, i, j, inputs)
        await_slot(rings.k, use)
        await_turn(GROUP, GROUPS)
        scores = start_all_strips(q_ring, q_use, rings.k, use)
        sums = warpgroup_mma(waiting, take(rings.v, use - 1), acc, is_async=True)
        pass_turn(GROUP, GROUPS)
        score = warpgroup_mma_wait(1, deps=[scores])
        release_keys(rings, use, q_ring, q_use, step == steps.total - 1)
        pairs = take_tiles(rings.staged, staged, b, h, i, j, inputs, conditions, QUERY_SIDE, FULL)
        x, new_peak, allowed = find_logits(score, peak, pairs, FULL)
        x, new_peak = warpgroup_mma_wait(1, deps=[x, new_peak])
        release_tiles(rings.staged, staged, FULL)
        await_slot(rings.v, use - 1)  # returns at once, but its branch keeps ptxas from waiting ahead of the maximum
        acc, waiting, x = warpgroup_mma_wait(0, deps=[sums, waiting, x])
        release(rings.v, use - 1)
        weights, decay = exponentiate(Logits(x, new_peak, allowed), peak, FULL)
        if SOFTMAX:
            lane_sums = lane_sums * by_row_of(decay, lane_sums)[:, None] + sums_by_lane(weights)
        acc, peak = decayed(acc, by_row_of(decay, acc)), new_peak
        words = packed(as_used(weights, allowed, pairs, random), DTYPE)
    return acc, peak, lane_sums, words


@gluon.jit
def store_output(
    Out: gl.tensor, Spare: gl.tensor, at: gl.tuple, buffer: gl.shared_memory_descriptor, out: gl.tensor
) -> None:
    """A wide one passes through the buffer in parts."""
    HALF: gl.constexpr = out.shape[1] // 2
    if out.shape[1] > buffer.shape[1]:
        left, right = out.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        store_output(Out, Spare, at, buffer, left)
        store_output(Out, Spare, to_the_right(at, HALF), buffer, right)
    else:
        store_tile(Out, at, buffer, out, 0)
        if Spare is not None:
            tma.async_copy_shared_to_global(Spare, at, as_block(buffer, Spare))


@gluon.jit
def end_rows(
    acc: gl.tensor, peak: gl.tensor, total: gl.tensor, bound: gl.tensor, block: Block, ticket: gl.tensor,
    answer: gl.shared_memory_descriptor, Out: gl.tensor, Spare: gl.tensor, Stats: gl.tensor,
    outs: gl.shared_memory_descriptor, heads: gl.tensor, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Stores their output and statistics, and answers whether the item must be redone."""
    b, h, first, inputs = block.b, block.h, block.first + GROUP * ROWS, block.inputs
    peak, total, tokens = by_row_of(peak, acc), by_row_of(total, acc), tokens_from(first, 0, VALUE_BLOCK)
    revisited = None
    if REVISIT:
        revisited = needs_revisit(peak, by_row_of(bound, acc), tokens < inputs.lengths.queries, Out.dtype)
        write_number(answer, ((gl.max(revisited, 0) > 0) & (ticket % 2 == 0)).to(gl.int32))
        if ticket % 2 == 1:  # or the first attempt's output could land after this one
            await_stores()
    out = finish(acc, peak, total, revisited, Stats, pair_of(b, h, heads), tokens, inputs)
    store_output(Out, Spare, corner(b, h, first, inputs, QUERY_SIDE), outs.index(GROUP), out)


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    """Each round ends the item of the `last_ticket`, and takes the next one up to its last product.

    Where either is missing, its product works on stale numbers and is dropped, as none may stand in a branch; see
    `audit.py`.
    """
    Out, Spare, Stats, Sink, KeyNorm, Seed, q_ring, rings, outs, queue, work = arguments
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    GROUPS: gl.constexpr = outs.shape[0]
    STRIPS: gl.constexpr = q_ring.buffers.shape[0] // GROUPS
    heads, zero = work.heads, gl.to_tensor(0)
    rounds, q_use, uses, last_ticket = zero, zero + GROUP, Uses(zero, zero), zero - 1
    blank = gl.zeros([ROWS, VALUE_BLOCK], gl.float32, product_layout(VALUE_BLOCK))
    acc, words = blank, gl.zeros([ROWS, KEYS], gl.int32, product_layout(KEYS))
    peak = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, product_layout(KEYS)))
    total, bound = peak, peak
    if GROUP == 1:
        pass_turn(GROUP, GROUPS)
    ticket = read_number(take(queue, rounds))
    last_block = announced_block(queue, rounds, ticket, work, QUERY_SIDE, GROUPS * ROWS)
    while (ticket >= 0) | (last_ticket >= 0):
        v, waiting = take(rings.v, uses.steps - 1, last_ticket >= 0), unpacked(words, Out.dtype)
        await_turn(GROUP, GROUPS)
        sums = warpgroup_mma(waiting, v, acc, is_async=True)
        await_slot(rings.k, uses.steps, ticket >= 0)
        await_slot(q_ring, q_use, ticket >= 0)
        scores = start_all_strips(q_ring, q_use, rings.k, uses.steps)
        pass_turn(GROUP, GROUPS)
        block = announced_block(queue, rounds, ticket, work, QUERY_SIDE, GROUPS * ROWS)
        steps = find_steps(block, block.h, ticket, work, QUERY_SIDE, GROUPS * ROWS, KEYS, 1)
        acc, waiting = warpgroup_mma_wait(STRIPS, deps=[sums, waiting])
        if last_ticket >= 0:
            release(rings.v, uses.steps - 1)
            answer = queue.answers.index(slot_of(queue, rounds - 1) * GROUPS + GROUP)
            end_rows(acc, peak, total, bound, last_block, last_ticket, answer, Out, Spare, Stats, outs, heads, GROUP)
        if rounds > 0:
            release(queue, rounds - 1)
        score, acc = warpgroup_mma_wait(0, deps=[scores]), blank
        words, peak, total = gl.zeros_like(words), gl.zeros_like(peak), gl.zeros_like(total)  # frees their registers
        if ticket >= 0:
            b, h, first, _, inputs = block
            if KeyNorm is not None:
                bound = gl.zeros_like(bound)
                for n in gl.static_range(STRIPS):
                    q = strip_of(q_ring, q_use, n).load(product_layout(KEYS))
                    bound += score_bound(q, KeyNorm, pair_of(b, h, heads) // work.group)
                fence_async_shared()  # as in `release_loaded`
            release_keys(rings, uses.steps, q_ring, q_use, steps.total == 1)
            rows = Rows(b, h, tokens_from(first + GROUP * ROWS, 0, KEYS), inputs, dropout_keys(Seed, b * heads + h))
            peak, lane_sums, words = weigh_first(score, rows, steps, rings, uses, Sink, GROUP, GROUPS)
            state = blank, peak, lane_sums, words
            for phase in gl.static_range(2):
                state = attend_beside_products(
                    state, gl.maximum(phase * steps.masked, 1), steps.masked if phase == 0 else steps.total,
                    rows, steps, q_ring, q_use, rings, uses, GROUP, phase == 1,
                )  # fmt: skip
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
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    GROUPS: gl.constexpr = OWN // ROWS
    STRIPS: gl.constexpr = (DIM + K.block_shape[-1] - 1) // K.block_shape[-1]
    q_ring = new_ring(Q, GROUPS, 1, STRIPS)
    rings = KeyRings(
        new_ring(K, STAGES, GROUPS, STRIPS), new_ring(V, STAGES, GROUPS), new_stage(Staged, MASKED_STAGES * GROUPS)
    )
    outs, queue = new_buffers(Out, GROUPS), new_queue(GROUPS)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, None)
    await_inputs()
    specialise(
        work_on_items, (Out, Spare, Stats, Sink, KeyNorm, Seed, q_ring, rings, outs, queue, work),
        load_items, (Q, q_ring, KeyStreams(K, V, Staged), rings, Counters, queue, work), GROUPS, QUERY_SIDE,
    )  # fmt: skip
