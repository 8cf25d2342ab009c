"""The gradients of keys and values on Hopper. One warpgroup's arithmetic runs beside another's products."""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

if TYPE_CHECKING:
    from ...portable.skeleton.backward import tile_grads
    from ...skeleton.dropout import dropout_keys
    from ...skeleton.early import await_inputs
    from ...skeleton.generated import (
        DIM_BLOCK,
        FULL_TAME,
        GRAD_GAIN,
        PARTIAL_TAME,
        SOFTMAX,
        VALUE_BLOCK,
        token_conditions,
    )
    from ...skeleton.rows import corner
    from ...skeleton.tiles import real_queries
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
        new_barriers,
        new_buffers,
        new_ring,
        operand_layout,
        product_layout,
        read_number,
        release,
        release_loaded,
        slot_of,
        start_scores,
        store_tile,
        take,
        tokens_from,
    )


@gluon.jit
def new_vector_ring(OTHER: gl.constexpr, GROUPS: gl.constexpr) -> gl.tuple:
    """For the statistics of the queries, which only a softmax has. Each of its two slots holds up to four vectors."""
    if SOFTMAX:
        vectors = gl.allocate_shared_memory(gl.float32, [2 * 4, OTHER], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        full = new_barriers(2, 1)
        ring = full, full, new_barriers(2, GROUPS), vectors
    else:
        ring = 0  # type: ignore[assignment]
    return ring


@gluon.jit
def read_vector(ring: gl.tuple, use: gl.tensor, n: gl.constexpr, i: gl.tensor) -> gl.tensor:
    """One of those that `load_vectors` gives."""
    return ring[3].index(slot_of(ring, use) * 4 + n).load(i.type.layout)[None, :] if SOFTMAX else 0.0


@gluon.jit
def add_queries(
    dk: gl.tensor, dv: gl.tensor, begin: gl.tensor, end: gl.tensor, steps: gl.tuple, k: gl.tensor, v: gl.tensor,
    rings: gl.tuple, uses: gl.tuple, b: gl.tensor, h: gl.tensor, j: gl.tensor, env: gl.tuple, random: gl.tuple,
    GROUP: gl.constexpr, GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Tiles are transposed here: keys run down and queries across."""
    QUERIES: gl.constexpr = rings[0][0].shape[1]
    TAME: gl.constexpr = FULL_TAME if FULL else PARTIAL_TAME
    for step in range(begin, end):
        use, staged = uses[0] + step, (uses[1] + step) * GROUPS + GROUP
        tokens = tokens_from(start_of_step(step, steps, QUERIES), 1, QUERIES)
        i = tokens[None, :]
        conditions = token_conditions(b, h, i, j, env)
        q = take(rings[0], use)
        scores = start_scores(k, q)
        loaded = take_tiles(rings[2], staged, b, h, i, j, env, conditions, 1, FULL)
        if SOFTMAX:
            take(rings[3], use)
        shift = read_vector(rings[3], use, 1 if TAME else 2, tokens)
        normaliser, inside = (shift, shift if TAME else read_vector(rings[3], use, 3, tokens)), real_queries(i, env)
        score = warpgroup_mma_wait(0, deps=[scores])
        used = tile_grads(score, score, normaliser, 0.0, inside, b, h, i, j, env, loaded, random, None, FULL)[0]
        used, dout = warpgroup_mma_wait(0, deps=[as_operand(used, q.dtype, VALUE_BLOCK)]), take(rings[1], use)
        dproducts, dvs = start_scores(v, dout), warpgroup_mma(used, dout, dv, is_async=True)
        dused, delta = warpgroup_mma_wait(1, deps=[dproducts]), read_vector(rings[3], use, 0, tokens)
        dscore = tile_grads(score, dused, normaliser, delta, inside, b, h, i, j, env, loaded, random, None, FULL)[1]
        dscore = as_operand(dscore, q.dtype, DIM_BLOCK)
        dks = warpgroup_mma(dscore, q, dk, is_async=True)
        release_tiles(rings[2], staged, FULL)
        if SOFTMAX:
            release(rings[3], use)
        dv, used = warpgroup_mma_wait(1, deps=[dvs, used])
        release(rings[1], use)
        dk, dscore = warpgroup_mma_wait(0, deps=[dks, dscore])
        release(rings[0], use)
    return dk, dv


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    DK, DV, Seed, own_rings, rings, outs, board, site = arguments
    QUERIES: gl.constexpr = rings[0][0].shape[1]
    GROUPS: gl.constexpr = outs[0].shape[0]
    HELD: gl.constexpr = DIM_BLOCK + VALUE_BLOCK <= 128  # keys and values fit in registers
    heads, group, turn = site[3], site[4], gl.to_tensor(0)
    uses = turn, turn
    notice = read_number(take(board, turn))
    while notice >= 0:
        block = find_block(notice, site, 1, GROUPS * ROWS)
        b, kv_head, first, _, env = block
        first, taken = first + GROUP * ROWS, GROUPS * turn + GROUP
        j, k, v = tokens_from(first, 0, QUERIES)[:, None], take(own_rings[0], taken), take(own_rings[1], taken)
        if HELD:
            k, v = warpgroup_mma_wait(0, deps=[k.load(operand_layout(QUERIES)), v.load(operand_layout(QUERIES))])
            release_loaded(own_rings[0], taken)
            release(own_rings[1], taken)  # that fence covers both
        dk = gl.zeros([ROWS, DIM_BLOCK], gl.float32, product_layout(DIM_BLOCK))
        dv = gl.zeros([ROWS, VALUE_BLOCK], gl.float32, product_layout(VALUE_BLOCK))
        for h in range(kv_head * group, (kv_head + 1) * group):
            steps = find_steps(block, h, notice, site, 1, GROUPS * ROWS, QUERIES, 0)
            random = dropout_keys(Seed, b * heads + h)
            for phase in gl.static_range(2):
                dk, dv = add_queries(
                    dk, dv, 0 if phase == 0 else steps[1], steps[1 - phase], steps, k, v, rings, uses,
                    b, h, j, env, random, GROUP, GROUPS, phase == 1,
                )  # fmt: skip
            uses = advanced(uses, steps)
        if HELD:
            hold_until_here(k)
            hold_until_here(v)
        else:
            release(own_rings[0], taken)
            release(own_rings[1], taken)
        release(board, turn)
        store_tile(DV, corner(b, kv_head, first, env, 1), outs[1].index(GROUP), dv, 1)
        store_tile(DK, corner(b, kv_head, first, env, 1), outs[0].index(GROUP), dk * GRAD_GAIN, 1)
        turn += 1
        notice = read_number(take(board, turn))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["low", "high", "wave", "items"])
def hopper_key_grad_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, DOut: gl.tensor, DK: gl.tensor, DV: gl.tensor,
    Stats: gl.tensor, Delta: gl.tensor, Revisited: gl.tensor, Seed: gl.tensor, Listings: gl.tensor, env: gl.tuple,
    Matrix: gl.tensor, Counter: gl.tensor, items: gl.tensor, listing_strides: gl.tuple,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor,
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    GROUPS: gl.constexpr = OWN // ROWS
    own_rings, outs = (
        (new_ring(K, GROUPS, 1), new_ring(V, GROUPS, 1)),
        (new_buffers(DK, GROUPS), new_buffers(DV, GROUPS)),
    )
    rings = (
        new_ring(Q, STAGES, GROUPS),
        new_ring(DOut, STAGES, GROUPS),
        new_stage(Matrix, MASKED_STAGES * GROUPS),
        new_vector_ring(OTHER, GROUPS),
    )
    board = new_board(GROUPS)
    fence_async_shared()
    site = Listings, listing_strides, env, heads, group, low, high, wave, items, Revisited
    await_inputs()
    specialise(
        (DK, DV, Seed, own_rings, rings, outs, board, site),
        ((K, V), own_rings, (Q, DOut, Matrix, Stats, Delta), rings, Counter, board, site), GROUPS, 1, 0,
    )  # fmt: skip
