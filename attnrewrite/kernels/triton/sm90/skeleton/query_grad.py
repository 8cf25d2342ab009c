"""The gradient of the queries on Hopper. One warpgroup's arithmetic runs beside another's products."""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

if TYPE_CHECKING:
    from ...portable.skeleton.backward import load_normaliser, store_sink_grad, tile_grads
    from ...skeleton.dropout import dropout_keys
    from ...skeleton.early import await_inputs
    from ...skeleton.generated import DIM_BLOCK, GRAD_GAIN, SOFTMAX, STATISTICS, token_conditions
    from ...skeleton.rows import corner
    from ...skeleton.tiles import load_vector, pair_of, pitch_of, real_keys, store_vector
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
        as_operand,
        hold_until_here,
        new_buffers,
        new_ring,
        operand_layout,
        product_layout,
        read_number,
        release,
        release_loaded,
        start_scores,
        store_tile,
        take,
        tokens_from,
    )


@gluon.jit
def add_keys(
    dq: gl.tensor, begin: gl.tensor, end: gl.tensor, steps: gl.tuple, q: gl.tensor, dout: gl.tensor, delta: gl.tensor,
    Stats: gl.tensor, rings: gl.tuple, uses: gl.tuple, b: gl.tensor, h: gl.tensor, i: gl.tensor, env: gl.tuple,
    random: gl.tuple, GROUP: gl.constexpr, GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    KEYS: gl.constexpr = rings[0][0].shape[1]
    normaliser = load_normaliser(Stats, i, env, FULL)
    for step in range(begin, end):
        use, staged = uses[0] + step, (uses[1] + step) * GROUPS + GROUP
        j = tokens_from(start_of_step(step, steps, KEYS), 1, KEYS)[None, :]
        conditions = token_conditions(b, h, i, j, env)
        k, v = take(rings[0], use), take(rings[1], use)
        scores, dproducts = start_scores(q, k), start_scores(dout, v)
        loaded = take_tiles(rings[2], staged, b, h, i, j, env, conditions, 0, FULL)
        score = warpgroup_mma_wait(1, deps=[scores])
        dused = warpgroup_mma_wait(0, deps=[dproducts])
        dscore = tile_grads(
            score, dused, normaliser, delta, real_keys(j, env), b, h, i, j, env, loaded, random, None, FULL
        )[1]
        dscore = as_operand(dscore, q.dtype, DIM_BLOCK)
        sums = warpgroup_mma(dscore, k, dq, is_async=True)
        release_tiles(rings[2], staged, FULL)
        release(rings[1], use)
        dq, dscore = warpgroup_mma_wait(0, deps=[sums, dscore])
        release(rings[0], use)
    return dq


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    DQ, Stats, Delta, DLse, Sink, DSink, Seed, own_rings, rings, outs, board, site = arguments
    KEYS: gl.constexpr = rings[0][0].shape[1]
    GROUPS: gl.constexpr = outs.shape[0]
    heads, turn = site[3], gl.to_tensor(0)
    uses = turn, turn
    notice = read_number(take(board, turn))
    while notice >= 0:
        block = find_block(notice, site, 0, GROUPS * ROWS)
        b, h, first, _, env = block
        steps = find_steps(block, h, notice, site, 0, GROUPS * ROWS, KEYS, 0)
        pair, random, first = pair_of(b, h, heads), dropout_keys(Seed, b * heads + h), first + GROUP * ROWS
        tokens, pitch, taken = tokens_from(first, 0, KEYS), pitch_of(env), GROUPS * turn + GROUP
        Rows = Stats + pair * STATISTICS * pitch
        q = take(own_rings[0], taken).load(operand_layout(KEYS))
        dout = take(own_rings[1], taken).load(operand_layout(KEYS))
        delta = (tokens * 0).to(gl.float32)
        if SOFTMAX:
            out = take(own_rings[2], taken).load(operand_layout(KEYS))
            delta = gl.convert_layout(gl.sum(out.to(gl.float32) * dout.to(gl.float32), 1), tokens.type.layout)
            if DLse is not None:
                delta -= load_vector(DLse + pair * pitch, tokens, env)
            store_vector(Delta + pair * pitch, tokens, delta, env)
            if Sink is not None:
                store_sink_grad(DSink, Sink, Rows, delta, b, h, pair, tokens, env)
        q, dout = warpgroup_mma_wait(0, deps=[q, dout])  # they are in registers before their buffers are refilled
        release_loaded(own_rings[0], taken)  # its fence covers the others too
        for n in gl.static_range(1, len(own_rings)):
            release(own_rings[n], taken)
        dq = gl.zeros([ROWS, DIM_BLOCK], gl.float32, product_layout(DIM_BLOCK))
        for phase in gl.static_range(2):
            dq = add_keys(
                dq, 0 if phase == 0 else steps[1], steps[1 - phase], steps, q, dout, delta[:, None], Rows, rings, uses,
                b, h, tokens[:, None], env, random, GROUP, GROUPS, phase == 1,
            )  # fmt: skip
        hold_until_here(q)
        hold_until_here(dout)
        store_tile(DQ, corner(b, h, first, env, 0), outs.index(GROUP), dq * GRAD_GAIN, 0)
        release(board, turn)
        turn, uses = turn + 1, advanced(uses, steps)
        notice = read_number(take(board, turn))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["low", "high", "wave", "items"])
def hopper_query_grad_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, Out: gl.tensor, DOut: gl.tensor, DQ: gl.tensor,
    Stats: gl.tensor, Delta: gl.tensor, DLse: gl.tensor, Revisited: gl.tensor, Sink: gl.tuple, DSink: gl.tensor,
    sums: gl.tuple, Seed: gl.tensor, Listings: gl.tensor, env: gl.tuple,
    Matrix: gl.tensor, Counter: gl.tensor, items: gl.tensor, listing_strides: gl.tuple,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor,
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    """Also writes `Delta`, each row's `out . dout`. It takes no learned tensors."""
    GROUPS: gl.constexpr = OWN // ROWS
    owned, own_rings = (Q, DOut), (new_ring(Q, GROUPS, 1), new_ring(DOut, GROUPS, 1))
    if SOFTMAX:
        owned, own_rings = (Q, DOut, Out), (own_rings[0], own_rings[1], new_ring(Out, GROUPS, 1))  # type: ignore[assignment]
    rings = new_ring(K, STAGES, GROUPS), new_ring(V, STAGES, GROUPS), new_stage(Matrix, MASKED_STAGES * GROUPS)
    outs, board = new_buffers(DQ, GROUPS), new_board(GROUPS)
    fence_async_shared()
    site = Listings, listing_strides, env, heads, group, low, high, wave, items, Revisited
    await_inputs()
    specialise(
        (DQ, Stats, Delta, DLse, Sink, DSink, Seed, own_rings, rings, outs, board, site),
        (owned, own_rings, (K, V, Matrix), rings, Counter, board, site), GROUPS, 0, 0,
    )  # fmt: skip
