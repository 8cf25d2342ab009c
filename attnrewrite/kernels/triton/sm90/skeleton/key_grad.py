"""The gradients of keys and values on Hopper. One warpgroup's arithmetic runs beside another's products.

Given `Sums`, the kernel also adds up the gradient of the queries; see `query_sums.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ...arguments import Inputs, ListingStrides
from ...portable.skeleton.around_sums import PIECES, first_piece
from ...portable.skeleton.backward import Normaliser, along_slopes, normalised, slopes_of, tile_weights
from ...skeleton.constants import (
    DIM,
    DIM_BLOCK,
    DROP_BELOW,
    FULL_FAST_EXP,
    GATED,
    GRAD_GAIN,
    KEY_PARTS,
    MARKS_HUGE_ROWS,
    PARTIAL_FAST_EXP,
    PEAK_IN_BITS,
    SOFTMAX,
    VALUE_BLOCK,
    VALUE_DIM,
    VALUE_PARTS,
)
from ...skeleton.dropout import DropoutKeys, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import token_conditions
from ...skeleton.rows import corner
from ...skeleton.scalars import remainder
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE
from ...skeleton.tiles import real_queries
from .backward_loader import load_items, new_vector_ring, read_vector
from .copying import new_buffers, store_tile
from .holding import let_go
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
    arrived,
    as_operand,
    as_operands,
    await_sums,
    blank_sums,
    features,
    joined,
    places_from,
    start_scores,
    start_sums,
)
from .query_sums import (
    Exchange,
    add_piece,
    add_piece_in_turn,
    announce_tile,
    leave_tile,
    new_exchange,
    start_piece,
)
from .rings import anew, await_slot, new_ring, release, release_loaded, slot_of, take, take_parts
from .signals import read_number
from .state import (
    DELTA_VECTOR,
    MAX_VECTOR,
    SUM_VECTOR,
    TOTAL_VECTOR,
    OwnKeys,
    QueryRings,
    QueryStreams,
    Steps,
    Uses,
    Work,
)


@gluon.jit
def add_queries(
    state: gl.tuple, begin: gl.tensor, end: gl.tensor, steps: Steps, own: OwnKeys, rings: QueryRings, uses: Uses,
    Sums: gl.tensor, exchange: Exchange, b: gl.tensor, h: gl.tensor, heads: gl.tensor, inputs: Inputs,
    random: DropoutKeys, GROUP: gl.constexpr, GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Tiles are transposed here: keys run down and queries across.

    `state` ends with the place in the sums of the step before, whose tiles wait in the exchange, or with -1.
    """
    QUERIES: gl.constexpr = rings.q.buffers.shape[1]
    FAST: gl.constexpr = FULL_FAST_EXP if FULL else PARTIAL_FAST_EXP
    ONE_NUMBER: gl.constexpr = MARKS_HUGE_ROWS if PEAK_IN_BITS else FAST
    PIECE_EACH: gl.constexpr = Sums is not None and PIECES == 2
    STARTS_FROM_DELTA: gl.constexpr = SOFTMAX and not GATED and DROP_BELOW == 0 and Sums is None
    dk, dv, waiting = state
    keys = places_from(own.first, KEY_SIDE, 0, QUERIES)
    for step in range(begin, end):
        use, staged = uses.steps + step, (uses.staged + step) * GROUPS + GROUP
        start = start_of_step(step, steps, QUERIES)
        queries = places_from(start, QUERY_SIDE, 1, QUERIES)
        conditions = token_conditions(b, h, queries.token, keys.token, inputs)
        q = take_parts(rings.q, use, KEY_PARTS)
        scores = start_scores((anew(exchange.keys, GROUP, use),) if PIECE_EACH else own.k, q)
        pairs = take_tiles(rings.staged, staged, b, h, queries, keys, inputs, conditions, KEY_SIDE, FULL)
        if SOFTMAX:
            await_slot(rings.rows, use)
        shift = read_vector(rings.rows, use, TOTAL_VECTOR if ONE_NUMBER else MAX_VECTOR, QUERIES)
        bits = 0.0 if ONE_NUMBER else read_vector(rings.rows, use, SUM_VECTOR, QUERIES)
        huge = read_number(rings.rows.flags.index(slot_of(rings.rows, use))) if MARKS_HUGE_ROWS else 0
        inside = real_queries(queries.token, inputs)
        score = warpgroup_mma_wait(0, deps=[scores])
        if MARKS_HUGE_ROWS and huge != 0:  # no product is under way, so the branch makes none wait
            peak = read_vector(rings.rows, use, MAX_VECTOR, QUERIES)
            score, shift = normalised(score, Normaliser(peak, read_vector(rings.rows, use, SUM_VECTOR, QUERIES)))
        tile = tile_weights(score, Normaliser(shift, bits), inside, pairs, random, FULL)
        used = as_operand(tile.used, q[0].dtype, VALUE_PARTS[0])
        used, slopes = warpgroup_mma_wait(0, deps=[used, slopes_of(score, tile, pairs, FULL)])  # frees the scores
        dout = take_parts(rings.dout, use, VALUE_PARTS)
        offset = read_vector(rings.rows, use, DELTA_VECTOR, QUERIES) if STARTS_FROM_DELTA else None
        dproducts = start_scores((anew(own.value_buffers, GROUP, use),) if PIECE_EACH else own.v, dout, offset)
        dvs = start_sums(used, dout, dv)
        dused = warpgroup_mma_wait(len(VALUE_PARTS), deps=[dproducts])
        if not STARTS_FROM_DELTA:
            dused = dused * tile.dropout * tile.gate + read_vector(rings.rows, use, DELTA_VECTOR, QUERIES)
        dscore = along_slopes(slopes, dused, FULL)
        dscore = as_operand(dscore, q[0].dtype, KEY_PARTS[0])
        if PIECE_EACH:
            await_slot(exchange, use - 1)
            pieces = start_piece(exchange, use - 1, GROUP)
        dks = start_sums(dscore, q, dk)
        release_tiles(rings.staged, staged, FULL)
        if SOFTMAX:
            release(rings.rows, use)
        dv, used = await_sums(3 if PIECE_EACH else len(KEY_PARTS), dvs, (used,))
        release(rings.dout, use)
        if PIECE_EACH:
            leave_tile(exchange, use, dscore, own.first, inputs, GROUP)
            piece = warpgroup_mma_wait(1, deps=[pieces])
            announce_tile(exchange, use)
            add_piece(Sums, piece, waiting, GROUP)
        elif Sums is not None:
            await_slot(exchange, use - 1)
            leave_tile(exchange, use, dscore, own.first, inputs, GROUP)
        dk, dscore = await_sums(0, dks, (dscore,))
        release(rings.q, use)
        if Sums is not None:
            if not PIECE_EACH:
                add_piece_in_turn(Sums, exchange, use, waiting, GROUP)
            waiting = first_piece(b, h, heads, start, inputs)
    return dk, dv, waiting


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    DK, DV, DVRemainder, Sums, Seed, k_ring, v_ring, rings, exchange, dk_buffers, dv_buffers, queue, work = arguments
    QUERIES: gl.constexpr = rings.q.buffers.shape[1]
    GROUPS: gl.constexpr = dk_buffers.shape[0]
    HELD: gl.constexpr = features(KEY_PARTS) + features(VALUE_PARTS) <= 160  # keys and values fit in registers
    ADDS_LAST_PIECE: gl.constexpr = Sums is not None and GROUP < PIECES
    KEY_WIDTH: gl.constexpr = dk_buffers.shape[2]
    VALUE_WIDTH: gl.constexpr = dv_buffers.shape[2]
    TAKE_TURNS: gl.constexpr = Sums is None and DVRemainder is None  # the two buffers
    OTHER_BLOCKS: gl.constexpr = min(KEY_WIDTH, VALUE_WIDTH) // 64 if TAKE_TURNS else 0  # between a buffer's stores
    heads, group, turn = work.heads, work.group, gl.to_tensor(0)
    uses = Uses(turn, turn)
    ticket = read_number(take(queue, turn))
    while ticket >= 0:
        block = announced_block(queue, turn, ticket, work, KEY_SIDE, GROUPS * ROWS)
        b, kv_head, first, _, inputs = block
        first, taken = first + GROUP * ROWS, GROUPS * turn + GROUP
        k, v = take_parts(k_ring, taken, KEY_PARTS), take_parts(v_ring, taken, VALUE_PARTS)
        if Sums is not None:
            await_slot(k_ring, taken ^ 1)  # those of the other warpgroup
        if HELD:
            k, v = arrived(as_operands(k, QUERIES)), arrived(as_operands(v, QUERIES))
            release_loaded(v_ring, taken)  # that fence covers both
            if Sums is None:
                release(k_ring, taken)
        state = blank_sums(KEY_PARTS), blank_sums(VALUE_PARTS), gl.to_tensor(-1)
        own = OwnKeys(first, k, v, v_ring.buffers)
        for h in range(kv_head * group, (kv_head + 1) * group):
            steps = find_steps(block, h, ticket, work, KEY_SIDE, GROUPS * ROWS, QUERIES, 0)
            random = dropout_keys(Seed, b * heads + h)
            for phase in gl.static_range(2):
                state = add_queries(
                    state, 0 if phase == 0 else steps.masked, steps.masked if phase == 0 else steps.total, steps, own,
                    rings, uses, Sums, exchange, b, h, heads, inputs, random, GROUP, GROUPS, phase == 1,
                )  # fmt: skip
            uses = advanced(uses, steps)
        dk, dv, waiting = state
        let_go(k + v, v_ring, taken, HELD)
        if ADDS_LAST_PIECE:
            await_slot(exchange, uses.steps - 1)
            piece = warpgroup_mma_wait(0, deps=[start_piece(exchange, uses.steps - 1, GROUP)])
        if Sums is not None:
            release(k_ring, taken ^ 1)
        if Sums is not None or not HELD:
            release(k_ring, taken)
        release(queue, turn)
        at = corner(b, kv_head, first, inputs, KEY_SIDE)
        store_tile((DV,), at, KEY_SIDE, dv_buffers.index(GROUP), joined(dv, VALUE_WIDTH), VALUE_DIM, OTHER_BLOCKS)
        if ADDS_LAST_PIECE:
            add_piece(Sums, piece, waiting, GROUP)
        store_tile((DK,), at, KEY_SIDE, dk_buffers.index(GROUP), joined(dk, KEY_WIDTH) * GRAD_GAIN, DIM, OTHER_BLOCKS)
        if DVRemainder is not None:
            rest = remainder(joined(dv, VALUE_WIDTH), DV.dtype)
            store_tile((DVRemainder,), at, KEY_SIDE, dv_buffers.index(GROUP), rest, VALUE_DIM)
        turn += 1
        ticket = read_number(take(queue, turn))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["low", "high", "wave", "last_wave", "items"])
def hopper_key_grad_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, DOut: gl.tensor, DK: gl.tensor, DV: gl.tensor, DVRemainder: gl.tensor,
    Sums: gl.tensor,
    Stats: gl.tensor, Delta: gl.tensor, Revisited: gl.tensor, Seed: gl.tensor, Listings: gl.tensor, inputs: Inputs,
    Staged: gl.tensor, Counters: gl.tensor, items: gl.tensor, listing_strides: ListingStrides,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor, last_wave: gl.tensor,
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    GROUPS: gl.constexpr = OWN // ROWS
    k_ring = new_ring(K, GROUPS, 1 if Sums is None else GROUPS, ROWS, KEY_PARTS)
    v_ring = new_ring(V, GROUPS, 1, ROWS, VALUE_PARTS)
    dv_buffers = new_buffers(DV, GROUPS, ROWS, max(VALUE_BLOCK, 64))
    # With sums, both gradients leave through the same buffers, which makes room for the exchange.
    dk_buffers = new_buffers(DK, GROUPS, ROWS, max(DIM_BLOCK, 64)) if Sums is None else dv_buffers
    exchange = 0 if Sums is None else new_exchange(k_ring.buffers)
    rings = QueryRings(
        new_ring(Q, STAGES, GROUPS, OTHER, KEY_PARTS),
        new_ring(DOut, STAGES, GROUPS, OTHER, VALUE_PARTS),
        new_stage(Staged, MASKED_STAGES * GROUPS),
        new_vector_ring(OTHER, GROUPS),
    )
    queue = new_queue(GROUPS)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, Revisited)
    streamed = QueryStreams(Q, DOut, Staged, Stats, Delta)
    await_inputs()
    specialise(
        work_on_items,
        (DK, DV, DVRemainder, Sums, Seed, k_ring, v_ring, rings, exchange, dk_buffers, dv_buffers, queue, work),
        load_items, ((K, V), (k_ring, v_ring), (), streamed, rings, Counters, queue, work), GROUPS, KEY_SIDE,
    )  # fmt: skip
