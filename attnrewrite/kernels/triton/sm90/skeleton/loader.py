"""How the Hopper kernels find their work and are fed, in Gluon.

One program stays on each multiprocessor. Its loader, a single warp, draws items (blocks of rows) from a counter,
announces them in a queue, and has the copy engine fill the rings. Each of its warpgroups owns 64 rows of the block, and
all read the same stream of tiles. `SIDE` says whether a block is of queries or of keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...arguments import Inputs
from ...skeleton.constants import (
    FULL_FAST_EXP,
    JAGGED,
    MAPPED,
    MARKS_HUGE_ROWS,
    PEAK_IN_BITS,
    REVISIT,
    ROW_LOG2_SUM,
    ROW_LOG2_TOTAL,
    ROW_MARK,
    ROW_MAX,
    SOFTMAX,
    SORTED,
    STAGED,
    STAGED_IF_FULL,
    STATISTICS,
)
from ...skeleton.formulas import load_tiles, staged_corner
from ...skeleton.rows import corner, head_of
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs, Place
from ...skeleton.tiles import load_vector, locate, pair_of, pitch_of, schedule, tile_at
from ...skipping.skeleton.entries import take_entry
from .rings import (
    ROWS,
    claim,
    fill,
    new_barriers,
    new_ring,
    read_number,
    release_loaded,
    synchronise,
    take,
    write_number,
)
from .state import (
    TOTAL_VECTOR,
    VECTORS,
    Block,
    KeyRings,
    KeyStreams,
    QueryRings,
    QueryStreams,
    Queue,
    StagedColumns,
    Steps,
    Uses,
    Work,
)


@gluon.jit
def new_queue(GROUPS: gl.constexpr) -> Queue:
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    tickets = gl.allocate_shared_memory(gl.int32, [2, 1], LAYOUT)
    answers = gl.allocate_shared_memory(gl.int32, [2 * GROUPS, 1], LAYOUT)
    return Queue(tickets, new_barriers(2, 1), new_barriers(2, GROUPS), answers)


@gluon.jit
def draw(Counters: gl.tensor) -> gl.tensor:
    """The next item. A program's first is the one with its own number, and each launch has a new counter at zero."""
    return gl.atomic_add(Counters, 1, sem="relaxed") + gl.num_programs(0)


@gluon.jit
def find_block(ticket: gl.tensor, work: Work, SIDE: gl.constexpr, OWN: gl.constexpr) -> Block:
    Listings, listing_strides, inputs = work.Listings, work.listing_strides, work.inputs
    owners = work.heads // work.group if SIDE == KEY_SIDE else work.heads
    if JAGGED:
        b, h, first, Listings, inputs = take_entry(Listings, listing_strides.line, inputs, owners, ticket // 2)
    else:
        b, h, first = locate(inputs, owners, work.wave, work.last_wave, ticket // 2, work.items, SIDE, OWN)
        if SORTED:  # the last entry of a line names the block to take in its place
            next_line = (first // OWN + 1).to(gl.int64) * listing_strides.line
            first = gl.load(head_of(Listings, listing_strides, b, h) + next_line - 1) * OWN
        Listings = Listings if MAPPED else 0  # Triton cannot return None
    return Block(b, h, first, Listings, inputs)


@gluon.jit
def find_steps(
    block: Block, h: gl.tensor, ticket: gl.tensor, work: Work, SIDE: gl.constexpr, OWN: gl.constexpr,
    OTHER: gl.constexpr, LEAST: gl.constexpr,
) -> Steps:  # fmt: skip
    """There are at least `LEAST` of them."""
    b, _, first, Listings, inputs = block
    low, high = (work.low, work.high) if SIDE == QUERY_SIDE else (-work.high, -work.low)
    tiles = schedule(Listings, work.listing_strides, b, h, first, inputs, low, high, SIDE, OWN, OTHER)
    again = ticket < 0
    if work.Revisited is not None:
        again = gl.load(work.Revisited + pair_of(b, h, work.heads)) > 0
    elif REVISIT:
        again = ticket % 2 == 1
    in_order = again | (tiles.live < LEAST)
    steps = gl.maximum(gl.where(again, tiles.total, tiles.live), LEAST)
    return Steps(steps, gl.where(in_order, steps, tiles.live - tiles.full), in_order, tiles)


@gluon.jit
def start_of_step(step: gl.tensor, steps: Steps, OTHER: gl.constexpr) -> gl.tensor:
    """The schedule is walked backwards, which puts its partial tiles first."""
    tiles = steps.tiles
    place = gl.maximum(tiles.live - 1 - step, 0)
    tile = tile_at(place, tiles, OTHER, True)
    if not MAPPED:
        tile = gl.where(place < tiles.full, tile, tile_at(place, tiles, OTHER, False))
    return gl.where(steps.in_order, step, tile) * OTHER


@gluon.jit
def new_stage(Staged: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """The ring for tiles of a mask or bias, one for each warpgroup and step."""
    return new_ring(Staged, COUNT, 1) if STAGED else 0


@gluon.jit
def advanced(uses: Uses, steps: Steps) -> Uses:
    return Uses(uses.steps + steps.total, uses.staged + (steps.total if STAGED_IF_FULL else steps.masked))


@gluon.jit
def stage(
    ring: gl.tuple, Staged: gl.tensor, uses: Uses, step: gl.tensor, steps: Steps, block: Block, h: gl.tensor,
    start: gl.tensor, SIDE: gl.constexpr, GROUPS: gl.constexpr,
) -> None:  # fmt: skip
    if STAGED:  # noqa: SIM102, as Triton would trace the rest
        if step < (steps.total if STAGED_IF_FULL else steps.masked):
            for n in gl.static_range(GROUPS):
                own = block.first + n * ROWS
                i, j = (own, start) if SIDE == QUERY_SIDE else (start, own)
                at = staged_corner(block.b, h, i, j, block.inputs)
                fill(ring, (uses.staged + step) * GROUPS + n, Staged, at)


@gluon.jit
def take_tiles(
    ring: gl.tuple, use: gl.tensor, b: gl.tensor, h: gl.tensor, i: gl.tensor, j: gl.tensor, inputs: Inputs,
    conditions: gl.tuple, SIDE: gl.constexpr, FULL: gl.constexpr,
) -> Pairs:  # fmt: skip
    """`conditions` are found ahead of the scores, while there are registers for what they load."""
    tile = j
    if STAGED and (STAGED_IF_FULL or not FULL):
        buffer = take(ring, use)
        tile = (buffer.permute((1, 0)) if SIDE == KEY_SIDE else buffer).load(j.type.layout)
    loaded = load_tiles(b, h, Place(i, ()), StagedColumns(j, tile, conditions), inputs)
    return Pairs(b, h, i, j, inputs, loaded)


@gluon.jit
def release_tiles(ring: gl.tuple, use: gl.tensor, FULL: gl.constexpr) -> None:
    if STAGED and (STAGED_IF_FULL or not FULL):
        release_loaded(ring, use)


@gluon.jit
def stream_keys(
    block: Block, ticket: gl.tensor, uses: Uses, streamed: KeyStreams, rings: KeyRings, work: Work, OWN: gl.constexpr,
    FORWARD: gl.constexpr,
) -> Uses:  # fmt: skip
    """The forward pass needs each tile of values one step after its keys."""
    OTHER: gl.constexpr = rings.k.buffers.shape[1]
    b, h, inputs = block.b, block.h, block.inputs
    steps, start, use = find_steps(block, h, ticket, work, QUERY_SIDE, OWN, OTHER, FORWARD), ticket, uses.steps
    for step in range(steps.total):
        before, start = start, start_of_step(step, steps, OTHER)
        fill(rings.k, use + step, streamed.K, corner(b, h // work.group, start, inputs, KEY_SIDE))
        if step >= FORWARD:
            at = corner(b, h // work.group, before if FORWARD else start, inputs, KEY_SIDE)
            fill(rings.v, use + step - FORWARD, streamed.V, at)
        stage(rings.staged, streamed.Staged, uses, step, steps, block, h, start, QUERY_SIDE, OWN // ROWS)
    if FORWARD:
        fill(rings.v, use + steps.total - 1, streamed.V, corner(b, h // work.group, start, inputs, KEY_SIDE))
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
def load_items(loads: gl.tuple, SIDE: gl.constexpr, FORWARD: gl.constexpr) -> None:
    owned, own_rings, streamed, rings, Counters, queue, work = loads
    GROUPS: gl.constexpr = queue.answers.shape[0] // 2
    items, fresh, zero = work.items, gl.program_id(0), gl.to_tensor(0)
    turn, taken, uses, idle, older, newer = zero, zero, Uses(zero, zero), zero, zero - 1, zero - 1
    while idle < 2:
        slot, redo = claim(queue, turn), idle < 0
        if FORWARD and REVISIT:
            for n in gl.static_range(GROUPS):
                redo |= (older >= 0) & (read_number(queue.answers.index(slot * GROUPS + n)) > 0)
        ticket = gl.where(redo, older + 1, gl.where(fresh < items, 2 * fresh, -1))
        write_number(queue.buffers.index(slot), ticket)
        mbarrier.arrive(queue.full.index(slot))
        turn, older, newer, idle = turn + 1, newer, ticket, gl.where(ticket < 0, idle + 1, 0)
        if ticket >= 0:
            block = find_block(ticket, work, SIDE, GROUPS * ROWS)
            for n in gl.static_range(GROUPS):
                at = corner(block.b, block.h, block.first + n * ROWS, block.inputs, SIDE)
                for m in gl.static_range(len(owned)):
                    fill(own_rings[m], taken * GROUPS + n, owned[m], at)
            taken += 1
            if SIDE == QUERY_SIDE:
                uses = stream_keys(block, ticket, uses, streamed, rings, work, GROUPS * ROWS, FORWARD)
            else:
                uses = stream_queries(block, ticket, uses, streamed, rings, work, GROUPS * ROWS)
            if not redo:
                fresh = draw(Counters)


@gluon.jit
def call(WORKER: gl.constexpr, arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    """`warp_specialize` takes no function that came as an argument."""
    WORKER(arguments, GROUP)


@gluon.jit
def specialise(
    WORKER: gl.constexpr, arguments: gl.tuple, loads: gl.tuple, GROUPS: gl.constexpr, SIDE: gl.constexpr,
    FORWARD: gl.constexpr,
) -> None:  # fmt: skip
    """Each warpgroup runs `WORKER(arguments, its number)`. The loader leaves them its registers."""
    if GROUPS == 1:
        gl.warp_specialize([(call, (WORKER, arguments, 0)), (load_items, (loads, SIDE, FORWARD))], [1], [24])
    else:
        gl.warp_specialize(
            [(call, (WORKER, arguments, 0)), (call, (WORKER, arguments, 1)), (load_items, (loads, SIDE, FORWARD))],
            [4, 1],
            [240, 24],
        )
