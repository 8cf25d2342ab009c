"""The forward pass on Hopper. A tile's softmax runs while the tensor cores weigh the values of the tile before it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...arguments import Inputs, ListingStrides, Sinks
from ...skeleton.constants import REVISIT, VALUE_BLOCK
from ...skeleton.dropout import DropoutKeys, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import token_conditions
from ...skeleton.rows import corner
from ...skeleton.softmax import decayed, empty_rows, finish, needs_revisit, score_bound, weigh
from ...skeleton.structures import QUERY_SIDE
from ...skeleton.tiles import pair_of
from .loader import (
    advanced,
    find_block,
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
    as_block,
    as_operand,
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
    take,
    tokens_from,
    write_number,
)
from .state import KeyRings, KeyStreams, Steps, Uses, Work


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
def begin_rows(
    peak: gl.tensor, total: gl.tensor, steps: Steps, q: gl.tensor, rings: KeyRings, uses: Uses, b: gl.tensor,
    h: gl.tensor, i: gl.tensor, inputs: Inputs, random: DropoutKeys, GROUP: gl.constexpr, GROUPS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The weights of the first step, with the maximum and the sum. No product stands in a branch; see `audit.py`."""
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    j, staged = tokens_from(start_of_step(0, steps, KEYS), 1, KEYS)[None, :], uses.staged * GROUPS + GROUP
    conditions = token_conditions(b, h, i, j, inputs)
    score = warpgroup_mma_wait(0, deps=[start_scores(q, take(rings.k, uses.steps))])
    release(rings.k, uses.steps)
    if steps.masked > 0:
        pairs = take_tiles(rings.staged, staged, b, h, i, j, inputs, conditions, QUERY_SIDE, False)
        weights, _, peak, total = weigh(score, peak, total, pairs, random, False)
        words = packed(weights, q.dtype)
        release_tiles(rings.staged, staged, False)
    else:
        unmasked = take_tiles(rings.staged, staged, b, h, i, j, inputs, conditions, QUERY_SIDE, True)
        weights, _, peak, total = weigh(score, peak, total, unmasked, random, True)
        words = packed(weights, q.dtype)
        release_tiles(rings.staged, staged, True)
    return words, peak, total


@gluon.jit
def attend_beside_products(
    state: gl.tuple, begin: gl.tensor, end: gl.tensor, steps: Steps, q: gl.tensor, rings: KeyRings, uses: Uses,
    b: gl.tensor, h: gl.tensor, i: gl.tensor, inputs: Inputs, random: DropoutKeys, GROUP: gl.constexpr,
    GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`state` ends with the weights of the step before, which have not met their values yet."""
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    acc, peak, total, words = state
    use = uses.steps
    for step in range(begin, end):
        j, waiting = tokens_from(start_of_step(step, steps, KEYS), 1, KEYS)[None, :], unpacked(words, q.dtype)
        conditions = token_conditions(b, h, i, j, inputs)
        k, staged = take(rings.k, use + step), (uses.staged + step) * GROUPS + GROUP
        await_turn(GROUP, GROUPS)
        scores = start_scores(q, k)
        sums = warpgroup_mma(waiting, take(rings.v, use + step - 1), acc, is_async=True)
        pass_turn(GROUP, GROUPS)
        score = warpgroup_mma_wait(1, deps=[scores])
        release(rings.k, use + step)
        pairs = take_tiles(rings.staged, staged, b, h, i, j, inputs, conditions, QUERY_SIDE, FULL)
        weights, decay, peak, total = weigh(score, peak, total, pairs, random, FULL)
        weights = warpgroup_mma_wait(1, deps=[weights])
        release_tiles(rings.staged, staged, FULL)
        take(rings.v, use + step - 1)  # returns at once, but its branch keeps ptxas from waiting ahead of the softmax
        acc, waiting = warpgroup_mma_wait(0, deps=[sums, waiting])
        release(rings.v, use + step - 1)
        acc, words = decayed(acc, by_row_of(decay, acc)), packed(weights, q.dtype)
    return acc, peak, total, words


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    Out, Spare, Stats, Sink, KeyNorm, Seed, own_ring, rings, outs, queue, work = arguments
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    GROUPS: gl.constexpr = outs.shape[0]
    heads, zero = work.heads, gl.to_tensor(0)
    turn, taken, uses, idle = zero, zero + GROUP, Uses(zero, zero), zero
    if GROUP == 1:
        pass_turn(GROUP, GROUPS)
    while idle < 2:
        ticket = read_number(take(queue, turn))
        idle = gl.where(ticket < 0, idle + 1, 0)
        if ticket >= 0:
            block = find_block(ticket, work, QUERY_SIDE, GROUPS * ROWS)
            b, h, first, _, inputs = block
            steps = find_steps(block, h, ticket, work, QUERY_SIDE, GROUPS * ROWS, KEYS, 1)
            pair, random, first = pair_of(b, h, heads), dropout_keys(Seed, b * heads + h), first + GROUP * ROWS
            tokens = tokens_from(first, 0, KEYS)
            peak, total = empty_rows(Sink, b, h, tokens, inputs)
            i, q = tokens[:, None], take(own_ring, taken)
            bound = 0.0
            if KeyNorm is not None:
                bound = score_bound(q.load(product_layout(KEYS)), KeyNorm, pair // work.group)
                fence_async_shared()  # as in `release_loaded`
            words, peak, total = begin_rows(peak, total, steps, q, rings, uses, b, h, i, inputs, random, GROUP, GROUPS)
            acc = gl.zeros([ROWS, VALUE_BLOCK], gl.float32, product_layout(VALUE_BLOCK))
            state = acc, peak, total, words
            for phase in gl.static_range(2):
                state = attend_beside_products(
                    state, gl.maximum(phase * steps.masked, 1), steps.masked if phase == 0 else steps.total,
                    steps, q, rings, uses, b, h, i, inputs, random, GROUP, GROUPS, phase == 1,
                )  # fmt: skip
            release(own_ring, taken)
            acc, peak, total, words = state
            taken, uses, waiting = taken + GROUPS, advanced(uses, steps), unpacked(words, Out.dtype)
            sums = warpgroup_mma(waiting, take(rings.v, uses.steps - 1), acc, is_async=True)
            acc, waiting = warpgroup_mma_wait(0, deps=[sums, waiting])
            release(rings.v, uses.steps - 1)

            revisited = None
            if REVISIT:
                revisited = by_row_of(needs_revisit(peak, bound, tokens < inputs.lengths.queries, q.dtype), acc)
                again = (gl.max(revisited, 0) > 0) & (ticket % 2 == 0)
                write_number(queue.answers.index(slot_of(queue, turn) * GROUPS + GROUP), again.to(gl.int32))
            peak, total, tokens = by_row_of(peak, acc), by_row_of(total, acc), by_row_of(tokens, acc)
            out = finish(acc, peak, total, revisited, Stats, pair, tokens, inputs)
            at, buffer = corner(b, h, first, inputs, QUERY_SIDE), outs.index(GROUP)
            store_tile(Out, at, buffer, out, 0)
            if Spare is not None:
                tma.async_copy_shared_to_global(Spare, at, as_block(buffer, Spare))
        release(queue, turn)
        turn += 1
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
    own_ring = new_ring(Q, GROUPS, 1)
    rings = KeyRings(
        new_ring(K, STAGES, GROUPS), new_ring(V, STAGES, GROUPS), new_stage(Staged, MASKED_STAGES * GROUPS)
    )
    outs, queue = new_buffers(Out, GROUPS), new_queue(GROUPS)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, None)
    await_inputs()
    specialise(
        work_on_items, (Out, Spare, Stats, Sink, KeyNorm, Seed, own_ring, rings, outs, queue, work),
        ((Q,), (own_ring,), KeyStreams(K, V, Staged), rings, Counters, queue, work), GROUPS, QUERY_SIDE, 1,
    )  # fmt: skip
