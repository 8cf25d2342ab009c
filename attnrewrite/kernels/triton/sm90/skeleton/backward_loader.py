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
from .loader import advanced, announce, draw, fill_own, find_block, find_steps, stage, start_of_step
from .rings import ROWS, claim, fill, synchronise, write_number
from .state import TOTAL_VECTOR, VECTORS, Block, KeyRings, KeyStreams, QueryRings, QueryStreams, Uses, Work


@gluon.jit
def stream_keys(
    block: Block, ticket: gl.tensor, uses: Uses, streamed: KeyStreams, rings: KeyRings, work: Work, OWN: gl.constexpr
) -> Uses:
    OTHER: gl.constexpr = rings.k.buffers.shape[1]
    steps = find_steps(block, block.h, ticket, work, QUERY_SIDE, OWN, OTHER, 0)
    for step in range(steps.total):
        start = start_of_step(step, steps, OTHER)
        at = corner(block.b, block.h // work.group, start, block.inputs, KEY_SIDE)
        fill(rings.k, uses.steps + step, streamed.K, at)
        fill(rings.v, uses.steps + step, streamed.V, at)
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
            i = start + gl.arange(0, OTHER, gl.BlockedLayout([1 if JAGGED else 2], [32], [1], [0]))
            fill(rings.q, use, streamed.Q, corner(b, h, start, inputs, QUERY_SIDE))
            fill(rings.dout, use, streamed.DOut, corner(b, h, start, inputs, QUERY_SIDE))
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
    """In the order of `DELTA_VECTOR` and the rest."""
    vectors: gl.tuple = load_vector(Delta, i, inputs), load_vector(Stats + ROW_MAX * pitch_of(inputs), i, inputs)
    vectors += (load_vector(Stats + ROW_LOG2_SUM * pitch_of(inputs), i, inputs),)
    if MARKS_HUGE_ROWS:
        vectors += (load_vector(Stats + ROW_MARK * pitch_of(inputs), i, inputs),)
    elif FULL_FAST_EXP and not PEAK_IN_BITS:
        vectors += (load_vector(Stats + ROW_LOG2_TOTAL * pitch_of(inputs), i, inputs),)
    return vectors


@gluon.jit
def load_items(loads: gl.tuple, SIDE: gl.constexpr) -> None:
    owned, own_rings, streamed, rings, Counters, queue, work = loads
    OWN: gl.constexpr = own_rings[0].full.shape[0] * ROWS
    item, turn = gl.program_id(0), gl.to_tensor(0)
    uses = Uses(turn, turn)
    while item < work.items:
        block = find_block(2 * item, work, SIDE, OWN)
        announce(queue, claim(queue, turn), 2 * item, block)
        fill_own(owned, own_rings, turn, block, SIDE)
        if SIDE == QUERY_SIDE:
            uses = stream_keys(block, 2 * item, uses, streamed, rings, work, OWN)
        else:
            uses = stream_queries(block, 2 * item, uses, streamed, rings, work, OWN)
        item, turn = draw(Counters), turn + 1
    announce(queue, claim(queue, turn), -1, (turn, turn, turn))
