"""The gradient of the queries on Hopper. One warpgroup's arithmetic runs beside another's products."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ...arguments import Inputs, ListingStrides, Sinks
from ...portable.skeleton.backward import load_normaliser, rounding_factor, settle_delta, tile_grads, tile_weights
from ...skeleton.constants import DIM_BLOCK, GRAD_GAIN, PEAK_IN_BITS, SOFTMAX, STATISTICS
from ...skeleton.dropout import DropoutKeys, dropout_keys
from ...skeleton.early import await_inputs
from ...skeleton.formulas import token_conditions
from ...skeleton.rows import corner
from ...skeleton.structures import QUERY_SIDE
from ...skeleton.tiles import pair_of, pitch_of, real_keys
from .backward_loader import load_items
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
    as_operand,
    by_row_of,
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
from .state import KeyRings, KeyStreams, Steps, Uses, Work


class OwnRings(NamedTuple):
    """For the rows of a block. Only a softmax needs the output."""

    q: Ring
    dout: Ring
    out: gl.tuple


@gluon.jit
def add_keys(
    dq: gl.tensor, begin: gl.tensor, end: gl.tensor, steps: Steps, q: gl.tensor, dout: gl.tensor, delta: gl.tensor,
    Stats: gl.tensor, rings: KeyRings, uses: Uses, b: gl.tensor, h: gl.tensor, i: gl.tensor, inputs: Inputs,
    random: DropoutKeys, GROUP: gl.constexpr, GROUPS: gl.constexpr, FULL: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    normaliser = load_normaliser(Stats, i, inputs, FULL, True)
    for step in range(begin, end):
        use, staged = uses.steps + step, (uses.staged + step) * GROUPS + GROUP
        j = tokens_from(start_of_step(step, steps, KEYS), 1, KEYS)[None, :]
        conditions = token_conditions(b, h, i, j, inputs)
        k, v = take(rings.k, use), take(rings.v, use)
        scores, dproducts = start_scores(q, k), start_scores(dout, v)
        pairs = take_tiles(rings.staged, staged, b, h, i, j, inputs, conditions, QUERY_SIDE, FULL)
        score = warpgroup_mma_wait(1, deps=[scores])
        dused = warpgroup_mma_wait(0, deps=[dproducts])
        tile = tile_weights(score, normaliser, real_keys(j, inputs), pairs, random, FULL)
        dscore = as_operand(tile_grads(score, tile, dused, delta, pairs, None, FULL).dscore, q.dtype, DIM_BLOCK)
        sums = warpgroup_mma(dscore, k, dq, is_async=True)
        release_tiles(rings.staged, staged, FULL)
        release(rings.v, use)
        dq, dscore = warpgroup_mma_wait(0, deps=[sums, dscore])
        release(rings.k, use)
    return dq


@gluon.jit
def work_on_items(arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    DQ, Stats, Delta, DLse, Sink, DSink, Seed, own_rings, rings, outs, queue, work = arguments
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    GROUPS: gl.constexpr = outs.shape[0]
    heads, turn = work.heads, gl.to_tensor(0)
    uses = Uses(turn, turn)
    ticket = read_number(take(queue, turn))
    while ticket >= 0:
        block = announced_block(queue, turn, ticket, work, QUERY_SIDE, GROUPS * ROWS)
        b, h, first, _, inputs = block
        steps = find_steps(block, h, ticket, work, QUERY_SIDE, GROUPS * ROWS, KEYS, 0)
        pair, random, first = pair_of(b, h, heads), dropout_keys(Seed, b * heads + h), first + GROUP * ROWS
        tokens, pitch, taken = tokens_from(first, 0, KEYS), pitch_of(inputs), GROUPS * turn + GROUP
        Rows = Stats + pair * STATISTICS * pitch
        gain = rounding_factor(Rows, tokens, inputs) * GRAD_GAIN if PEAK_IN_BITS else GRAD_GAIN
        q = take(own_rings.q, taken).load(operand_layout(KEYS))
        dout = take(own_rings.dout, taken).load(operand_layout(KEYS))
        delta = (tokens * 0).to(gl.float32)
        if SOFTMAX:
            out = take(own_rings.out, taken).load(operand_layout(KEYS))
            delta = gl.convert_layout(gl.sum(out.to(gl.float32) * dout.to(gl.float32), 1), tokens.type.layout)
            delta = settle_delta(delta, Delta, DLse, Sink, DSink, Rows, b, h, pair, tokens, inputs)
        q, dout = warpgroup_mma_wait(0, deps=[q, dout])  # they are in registers before their buffers are refilled
        release_loaded(own_rings.q, taken)  # its fence covers the others too
        release(own_rings.dout, taken)
        if SOFTMAX:
            release(own_rings.out, taken)
        dq = gl.zeros([ROWS, DIM_BLOCK], gl.float32, product_layout(DIM_BLOCK))
        for phase in gl.static_range(2):
            dq = add_keys(
                dq, 0 if phase == 0 else steps.masked, steps.masked if phase == 0 else steps.total, steps, q, dout,
                delta[:, None], Rows, rings, uses, b, h, tokens[:, None], inputs, random, GROUP, GROUPS, phase == 1,
            )  # fmt: skip
        hold_until_here(q)
        hold_until_here(dout)
        dq *= by_row_of(gain, dq)[:, None] if PEAK_IN_BITS else gain
        store_tile(DQ, corner(b, h, first, inputs, QUERY_SIDE), outs.index(GROUP), dq, 0)
        release(queue, turn)
        turn, uses = turn + 1, advanced(uses, steps)
        ticket = read_number(take(queue, turn))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["low", "high", "wave", "last_wave", "items"])
def hopper_query_grad_kernel(
    Q: gl.tensor, K: gl.tensor, V: gl.tensor, Out: gl.tensor, DOut: gl.tensor, DQ: gl.tensor,
    Stats: gl.tensor, Delta: gl.tensor, DLse: gl.tensor, Revisited: gl.tensor, Sink: Sinks, DSink: gl.tensor,
    sums: gl.tuple, Seed: gl.tensor, Listings: gl.tensor, inputs: Inputs,
    Staged: gl.tensor, Counters: gl.tensor, items: gl.tensor, listing_strides: ListingStrides,
    heads: gl.tensor, group: gl.tensor, low: gl.tensor, high: gl.tensor, wave: gl.tensor, last_wave: gl.tensor,
    OWN: gl.constexpr, OTHER: gl.constexpr, STAGES: gl.constexpr, MASKED_STAGES: gl.constexpr, DIGEST: gl.constexpr,
) -> None:  # fmt: skip
    """Also writes `Delta`, each row's `out . dout`. It takes no learned tensors."""
    GROUPS: gl.constexpr = OWN // ROWS
    owned = (Q, DOut, Out) if SOFTMAX else (Q, DOut)
    own_rings = OwnRings(new_ring(Q, GROUPS, 1), new_ring(DOut, GROUPS, 1), new_ring(Out, GROUPS, 1) if SOFTMAX else 0)
    rings = KeyRings(
        new_ring(K, STAGES, GROUPS), new_ring(V, STAGES, GROUPS), new_stage(Staged, MASKED_STAGES * GROUPS)
    )
    outs, queue = new_buffers(DQ, GROUPS), new_queue(GROUPS)
    fence_async_shared()
    work = Work(Listings, listing_strides, inputs, heads, group, low, high, wave, last_wave, items, Revisited)
    await_inputs()
    specialise(
        work_on_items, (DQ, Stats, Delta, DLse, Sink, DSink, Seed, own_rings, rings, outs, queue, work),
        load_items, (owned, own_rings, KeyStreams(K, V, Staged), rings, Counters, queue, work), GROUPS, QUERY_SIDE,
    )  # fmt: skip
