"""The forward pass on Hopper. A tile's softmax runs while the tensor cores weigh the values of the tile before it."""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

if TYPE_CHECKING:
    from ...skeleton.dropout import dropout_keys
    from ...skeleton.early import await_inputs
    from ...skeleton.generated import REVISIT, VALUE_BLOCK, token_conditions
    from ...skeleton.rows import corner
    from ...skeleton.softmax import decayed, empty_rows, finish, needs_skipped_tiles, score_bound, weigh
    from ...skeleton.tiles import pair_of
    from .loader import (
        advanced,
        find_block,
        find_steps,
        new_board,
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
        by_row_of,
        new_buffers,
        new_ring,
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
    peak: gl.tensor, total: gl.tensor, steps: gl.tuple, q: gl.tensor, rings: gl.tuple, uses: gl.tuple,
    b: gl.tensor, h: gl.tensor, i: gl.tensor, env: gl.tuple, random: gl.tuple,
    GROUP: gl.constexpr, GROUPS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The weights of the first step, with the maximum and the sum. No product stands in a branch; see `audit.py`."""
    KEYS: gl.constexpr = rings[0][0].shape[1]
    j, staged = tokens_from(start_of_step(0, steps, KEYS), 1, KEYS)[None, :], uses[1] * GROUPS + GROUP
    conditions = token_conditions(b, h, i, j, env)
    score = warpgroup_mma_wait(0, deps=[start_scores(q, take(rings[0], uses[0]))])
    release(rings[0], uses[0])
    if steps[1] > 0:
        loaded = take_tiles(rings[2], staged, b, h, i, j, env, conditions, 0, False)
        weights, _, peak, total = weigh(score, peak, total, b, h, i, j, env, loaded, random, False)
        words = packed(weights, q.dtype)
        release_tiles(rings[2], staged, False)
    else:
        unmasked = take_tiles(rings[2], staged, b, h, i, j, env, conditions, 0, True)
        weights, _, peak, total = weigh(score, peak, total, b, h, i, j, env, unmasked, random, True)
        words = packed(weights, q.dtype)
        release_tiles(rings[2], staged, True)
    return words, peak, total


@gluon.jit
def attend_beside_products(
    state: gl.tuple, begin: gl.tensor, end: gl.tensor, steps: gl.tuple, q: gl.tensor, rings: gl.tuple, uses: gl.tuple,
    b: gl.tensor, h: gl.tensor, i: gl.tensor, env: gl.tuple, random: gl.tuple,
    GROUP: gl.constexpr, GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`state` ends with the weights of the step before, which have not met their values yet."""
    KEYS: gl.constexpr = rings[0][0].shape[1]
    acc, peak, total, words = state
    use = uses[0]
    for step in range(begin, end):
        j, waiting = tokens_from(start_of_step(step, steps, KEYS), 1, KEYS)[None, :], unpacked(words, q.dtype)
        conditions = token_conditions(b, h, i, j, env)
        scores, staged = start_scores(q, take(rings[0], use + step)), (uses[1] + step) * GROUPS + GROUP
        sums = warpgroup_mma(waiting, take(rings[1], use + step - 1), acc, is_async=True)
        score = warpgroup_mma_wait(1, deps=[scores])
        release(rings[0], use + step)
        loaded = take_tiles(rings[2], staged, b, h, i, j, env, conditions, 0, FULL)
        weights, decay, peak, total = weigh(score, peak, total, b, h, i, j, env, loaded, random, FULL)
        weights = warpgroup_mma_wait(1, deps=[weights])
        release_tiles(rings[2], staged, FULL)
        take(rings[1], use + step - 1)  # returns at once, but its branch keeps ptxas from waiting ahead of the softmax
        acc, waiting = warpgroup_mma_wait(0, deps=[sums, waiting])
        release(rings[1], use + step - 1)
        acc, words = decayed(acc, by_row_of(decay, acc)), packed(weights, q.dtype)
    return acc, peak, total, words


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    Out, Spare, Stats, Sink, KeyNorm, Seed, own_ring, rings, outs, board, site = arguments
    KEYS: gl.constexpr = rings[0][0].shape[1]
    GROUPS: gl.constexpr = outs.shape[0]
    heads, zero = site[3], gl.to_tensor(0)
    turn, taken, uses, idle = zero, zero + GROUP, (zero, zero), zero
    while idle < 2:
        notice = read_number(take(board, turn))
        idle = gl.where(notice < 0, idle + 1, 0)
        if notice >= 0:
            block = find_block(notice, site, 0, GROUPS * ROWS)
            b, h, first, _, env = block
            steps = find_steps(block, h, notice, site, 0, GROUPS * ROWS, KEYS, 1)
            pair, random, first = pair_of(b, h, heads), dropout_keys(Seed, b * heads + h), first + GROUP * ROWS
            tokens = tokens_from(first, 0, KEYS)
            peak, total = empty_rows(Sink, b, h, tokens, env)
            i, q = tokens[:, None], take(own_ring, taken)
            bound = 0.0
            if KeyNorm is not None:
                bound = score_bound(q.load(product_layout(KEYS)), KeyNorm, pair // site[4])
                fence_async_shared()  # as in `release_loaded`
            words, peak, total = begin_rows(peak, total, steps, q, rings, uses, b, h, i, env, random, GROUP, GROUPS)
            acc = gl.zeros([ROWS, VALUE_BLOCK], gl.float32, product_layout(VALUE_BLOCK))
            state = acc, peak, total, words
            for phase in gl.static_range(2):
                state = attend_beside_products(
                    state, gl.maximum(phase * steps[1], 1), steps[1 - phase], steps, q, rings, uses,
                    b, h, i, env, random, GROUP, GROUPS, phase == 1,
                )  # fmt: skip
            release(own_ring, taken)
            acc, peak, total, words = state
            taken, uses, waiting = taken + GROUPS, advanced(uses, steps), unpacked(words, Out.dtype)
            sums = warpgroup_mma(waiting, take(rings[1], uses[0] - 1), acc, is_async=True)
            acc, waiting = warpgroup_mma_wait(0, deps=[sums, waiting])
            release(rings[1], uses[0] - 1)

            revisited = None
            if REVISIT:
                revisited = by_row_of(needs_skipped_tiles(peak, bound, tokens < env[0]), acc)
                again = (gl.max(revisited, 0) > 0) & (notice % 2 == 0)
                write_number(board[3].index(slot_of(board, turn) * GROUPS + GROUP), again.to(gl.int32))
            peak, total, tokens = by_row_of(peak, acc), by_row_of(total, acc), by_row_of(tokens, acc)
            out = finish(acc, peak, total, revisited, Stats, Sink, pair, tokens, env)
            at, buffer = corner(b, h, first, env, 0), outs.index(GROUP)
            store_tile(Out, at, buffer, out, 0)
            if Spare is not None:
                tma.async_copy_shared_to_global(Spare, at, as_block(buffer, Spare))
        release(board, turn)
        turn += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["low", "high", "wave", "items"])
def hopper_forward_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, Out: gl.tensor, Spare: gl.tensor,
    Stats: gl.tensor, Sink: gl.tuple, KeyNorm: gl.tensor, Seed: gl.tensor, Listings: gl.tensor, env: gl.tuple,
    Matrix: gl.tensor, Counter: gl.tensor, items: gl.tensor, listing_strides: gl.tuple,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor,
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    GROUPS: gl.constexpr = OWN // ROWS
    own_ring = new_ring(Q, GROUPS, 1)
    rings = new_ring(K, STAGES, GROUPS), new_ring(V, STAGES, GROUPS), new_stage(Matrix, MASKED_STAGES * GROUPS)
    outs, board = new_buffers(Out, GROUPS), new_board(GROUPS)
    fence_async_shared()
    site = Listings, listing_strides, env, heads, group, low, high, wave, items, None
    await_inputs()
    specialise(
        (Out, Spare, Stats, Sink, KeyNorm, Seed, own_ring, rings, outs, board, site),
        ((Q,), (own_ring,), (K, V, Matrix), rings, Counter, board, site), GROUPS, 0, 1,
    )  # fmt: skip
