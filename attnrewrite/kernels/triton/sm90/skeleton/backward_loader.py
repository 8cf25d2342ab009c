"""The loader of the Hopper kernels for the gradients; see `loader.py`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...arguments import Inputs
from ...skeleton.constants import (
    FULL_FAST_EXP,
    JAGGED,
    MARKS_HUGE_ROWS,
    PEAK_IN_BITS,
    ROW_LOG2_SUM,
    ROW_LOG2_TOTAL,
    ROW_MARK,
    ROW_MAX,
    SOFTMAX,
    STATISTICS,
)
from ...skeleton.rows import corner
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE
from ...skeleton.tiles import load_vector, pair_of, pitch_of
from .loader import advanced, announce, count_items, draw, fill_own, find_block, find_steps, stage, start_of_step
from .products import ROWS, placed, product_layout
from .rings import claim, fill, new_barriers, slot_of
from .signals import synchronise, write_number
from .state import TOTAL_VECTOR, VECTORS, Block, KeyRings, KeyStreams, QueryRings, QueryStreams, Uses, VectorRing, Work


@gluon.jit
def new_vector_ring(OTHER: gl.constexpr, GROUPS: gl.constexpr) -> gl.tuple:
    """For the statistics of the queries, which only a softmax has."""
    if SOFTMAX:
        LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        vectors = gl.allocate_shared_memory(gl.float32, [2 * VECTORS, OTHER], LAYOUT)
        flags = gl.allocate_shared_memory(gl.int32, [2, 1], LAYOUT) if MARKS_HUGE_ROWS else 0
        ring = VectorRing(new_barriers(2, 1), new_barriers(2, GROUPS), vectors, flags)
    else:
        ring = 0  # type: ignore[assignment]
    return ring


@gluon.jit
def read_vector(ring: VectorRing, use: gl.tensor, n: gl.constexpr, OTHER: gl.constexpr) -> gl.tensor:
    """One of those that `load_vectors` gives, across a tile."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, product_layout(OTHER))
    return ring.vectors.index(slot_of(ring, use) * VECTORS + n).load(LAYOUT)[None, :] if SOFTMAX else 0.0


@gluon.jit
def stream_keys(
    block: Block, ticket: gl.tensor, uses: Uses, streamed: KeyStreams, rings: KeyRings, work: Work, OWN: gl.constexpr
) -> Uses:
    OTHER: gl.constexpr = rings.k.buffers.shape[1]
    steps = find_steps(block, block.h, ticket, work, QUERY_SIDE, OWN, OTHER, 0)
    for step in range(steps.total):
        start = start_of_step(step, steps, OTHER)
        at = corner(block.b, block.h // work.group, start, block.inputs, KEY_SIDE)
        fill(rings.k, uses.steps + step, streamed.K, at, KEY_SIDE)
        fill(rings.v, uses.steps + step, streamed.V, at, KEY_SIDE)
        stage(rings.staged, streamed.Staged, uses, step, steps, block, block.h, start, QUERY_SIDE, OWN // ROWS)
    return advanced(uses, steps)


@gluon.jit
def stream_queries(
    block: Block, ticket: gl.tensor, uses: Uses, streamed: QueryStreams, rings: QueryRings, work: Work,
    OWN: gl.constexpr,
) -> Uses:  # fmt: skip
    OTHER: gl.constexpr = rings.q.buffers.shape[1]
    b, kv_head, inputs = block.b, block.h, block.inputs
    for h in range(kv_head * work.group, (kv_head + 1) * work.group):
        steps, pair = find_steps(block, h, ticket, work, KEY_SIDE, OWN, OTHER, 0), pair_of(b, h, work.heads)
        for step in range(steps.total):
            start, use = start_of_step(step, steps, OTHER), uses.steps + step
            offsets = gl.arange(0, OTHER, gl.BlockedLayout([1 if JAGGED else 2], [32], [1], [0]))
            i, at = placed(start, offsets, QUERY_SIDE).token, corner(b, h, start, inputs, QUERY_SIDE)
            fill(rings.q, use, streamed.Q, at, QUERY_SIDE)
            fill(rings.dout, use, streamed.DOut, at, QUERY_SIDE)
            stage(rings.staged, streamed.Staged, uses, step, steps, block, h, start, KEY_SIDE, OWN // ROWS)
            if SOFTMAX:
                pitch = pitch_of(inputs)
                Stats, Delta = streamed.Stats + pair * STATISTICS * pitch, streamed.Delta + pair * pitch
                vectors = load_vectors(Stats, Delta, i, inputs)
                if MARKS_HUGE_ROWS:
                    huge = gl.max((vectors[TOTAL_VECTOR] != vectors[TOTAL_VECTOR]).to(gl.int32), 0)
                slot = claim(rings.rows, use)
                for n in gl.static_range(len(vectors)):
                    rings.rows.vectors.index(slot * VECTORS + n).store(vectors[n])
                if MARKS_HUGE_ROWS:
                    write_number(rings.rows.flags.index(slot), huge)  # which synchronises
                else:
                    synchronise()
                mbarrier.arrive(rings.rows.full.index(slot))
        uses = advanced(uses, steps)
    return uses


@gluon.jit
def load_vectors(Stats: gl.tensor, Delta: gl.tensor, i: gl.tensor, inputs: Inputs) -> gl.tuple:
    """In the order of `DELTA_VECTOR`, which is negated, and the rest."""
    vectors: gl.tuple = -load_vector(Delta, i, inputs), load_vector(Stats + ROW_MAX * pitch_of(inputs), i, inputs)
    vectors += (load_vector(Stats + ROW_LOG2_SUM * pitch_of(inputs), i, inputs),)
    if MARKS_HUGE_ROWS:
        vectors += (load_vector(Stats + ROW_MARK * pitch_of(inputs), i, inputs),)
    elif FULL_FAST_EXP and not PEAK_IN_BITS:
        vectors += (load_vector(Stats + ROW_LOG2_TOTAL * pitch_of(inputs), i, inputs),)
    return vectors


@gluon.jit
def load_items(loads: gl.tuple, SIDE: gl.constexpr) -> None:
    """Rows of the `leading` tensors take a step of their own in the `rings`, ahead of the block's stream."""
    owned, own_rings, leading, streamed, rings, Counters, queue, work = loads
    OWN: gl.constexpr = own_rings[0].full.shape[0] * ROWS
    item, items, turn = gl.program_id(0), count_items(work, SIDE), gl.to_tensor(0)
    uses = Uses(turn, turn)
    while item < items:
        block = find_block(2 * item, work, SIDE, OWN)
        announce(queue, claim(queue, turn), 2 * item, block)
        fill_own(owned, own_rings, turn, block, SIDE, OWN // ROWS)
        if len(leading) > 0:
            for n in gl.static_range(len(leading)):
                fill(rings[n], uses.steps, leading[n], corner(block.b, block.h, block.first, block.inputs, SIDE), SIDE)
            uses = Uses(uses.steps + 1, uses.staged)
        if SIDE == QUERY_SIDE:
            uses = stream_keys(block, 2 * item, uses, streamed, rings, work, OWN)
        else:
            uses = stream_queries(block, 2 * item, uses, streamed, rings, work, OWN)
        item, turn = draw(Counters), turn + 1
    announce(queue, claim(queue, turn), -1, (turn, turn, turn))
