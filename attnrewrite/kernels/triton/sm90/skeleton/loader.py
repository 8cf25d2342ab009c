"""How the Hopper kernels find their work and are fed, in Gluon.

One program stays on each multiprocessor. Its loader, a single warp, draws items (blocks of rows) from a counter,
announces them on a board, and has the copy engine fill the rings. Each of its warpgroups owns 64 rows of the block, and
all read the same stream of tiles. `SIDE` is 0 where a block is of queries, and 1 where it is of keys.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

if TYPE_CHECKING:
    from ...skeleton.generated import (
        FULL_TAME,
        JAGGED,
        MAPPED,
        PARTIAL_TAME,
        REVISIT,
        ROW_LOG2_SUM,
        ROW_LOG2_TOTAL,
        ROW_MAX,
        SOFTMAX,
        SORTED,
        STAGED,
        STAGED_IF_FULL,
        STATISTICS,
        load_tiles,
        staged_corner,
    )
    from ...skeleton.rows import corner, head_of
    from ...skeleton.tiles import load_vector, locate, pair_of, pitch_of, schedule, tile_at
    from ...skipping.skeleton.work_list import take_entry
    from .forward import work_on_items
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


@gluon.jit
def new_board(GROUPS: gl.constexpr) -> gl.tuple:
    """A ring of two notices, and for each the warpgroups' answers: whether the item must be redone with all tiles.

    A notice is twice an item's number, plus one if it is being redone; or -1 for no item. The answers are read when
    their place comes up again, so the end is two notices of no item in a row.
    """
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    notices = gl.allocate_shared_memory(gl.int32, [2, 1], LAYOUT)
    answers = gl.allocate_shared_memory(gl.int32, [2 * GROUPS, 1], LAYOUT)
    return notices, new_barriers(2, 1), new_barriers(2, GROUPS), answers


@gluon.jit
def draw(Counter: gl.tensor) -> gl.tensor:
    """The next item. A program's first is the one with its own number, and each launch has a new counter at zero."""
    return gl.atomic_add(Counter, 1, sem="relaxed") + gl.num_programs(0)


@gluon.jit
def find_block(notice: gl.tensor, site: gl.tuple, SIDE: gl.constexpr, OWN: gl.constexpr) -> gl.tuple:
    """The batch, head, first row, listings and `env` of an item."""
    Listings, listing_strides, env, heads, group, _, _, wave, items, _ = site
    owners = heads // group if SIDE == 1 else heads
    if JAGGED:
        b, h, first, Listings, env = take_entry(Listings, listing_strides[0], env, owners, notice // 2)
    else:
        b, h, first = locate(env, owners, wave, notice // 2, items, SIDE, OWN)
        if SORTED:
            listing = head_of(Listings, listing_strides, b, h) + (first // OWN + 1).to(gl.int64) * listing_strides[2]
            first = gl.load(listing - 1) * OWN
        Listings = Listings if MAPPED else 0  # Triton cannot return None
    return b, h, first, Listings, env


@gluon.jit
def find_steps(
    block: gl.tuple, h: gl.tensor, notice: gl.tensor, site: gl.tuple,
    SIDE: gl.constexpr, OWN: gl.constexpr, OTHER: gl.constexpr, LEAST: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The count of steps, at least `LEAST`; how many of the first ones have a mask; and what gives their tiles."""
    b, _, first, Listings, env = block
    low, high = (site[5], site[6]) if SIDE == 0 else (-site[6], -site[5])
    plan = schedule(Listings, site[1], b, h, first, env, low, high, SIDE, OWN, OTHER)
    again = notice < 0
    if site[9] is not None:
        again = gl.load(site[9] + pair_of(b, h, site[3])) > 0
    elif REVISIT:
        again = notice % 2 == 1
    in_order = again | (plan[1] < LEAST)
    steps = gl.maximum(gl.where(again, plan[2], plan[1]), LEAST)
    return steps, gl.where(in_order, steps, plan[1] - plan[0]), in_order, plan


@gluon.jit
def start_of_step(step: gl.tensor, steps: gl.tuple, OTHER: gl.constexpr) -> gl.tensor:
    """The plan is walked backwards, which puts its partial tiles first."""
    _, _, in_order, plan = steps
    place = gl.maximum(plan[1] - 1 - step, 0)
    tile = tile_at(place, plan, OTHER, True)
    if not MAPPED:
        tile = gl.where(place < plan[0], tile, tile_at(place, plan, OTHER, False))
    return gl.where(in_order, step, tile) * OTHER


@gluon.jit
def new_stage(Matrix: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """The ring for tiles of a mask or bias, one for each warpgroup and step."""
    return new_ring(Matrix, COUNT, 1) if STAGED else 0


@gluon.jit
def advanced(uses: gl.tuple, steps: gl.tuple) -> gl.tuple:
    """`uses` counts the steps so far, and those among them that had a staged tile."""
    return uses[0] + steps[0], uses[1] + steps[0 if STAGED_IF_FULL else 1]


@gluon.jit
def stage(
    ring: gl.tuple, Matrix: gl.tensor, uses: gl.tuple, step: gl.tensor, steps: gl.tuple, block: gl.tuple, h: gl.tensor,
    start: gl.tensor, SIDE: gl.constexpr, GROUPS: gl.constexpr,
) -> None:  # fmt: skip
    if STAGED:  # noqa: SIM102, as Triton would trace the rest
        if step < steps[0 if STAGED_IF_FULL else 1]:
            for n in gl.static_range(GROUPS):
                own = block[2] + n * ROWS
                at = staged_corner(block[0], h, start if SIDE else own, own if SIDE else start, block[4])
                fill(ring, (uses[1] + step) * GROUPS + n, Matrix, at)


@gluon.jit
def take_tiles(
    ring: gl.tuple, use: gl.tensor, b: gl.tensor, h: gl.tensor, i: gl.tensor, j: gl.tensor, env: gl.tuple,
    conditions: gl.tuple, SIDE: gl.constexpr, FULL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`conditions` are found ahead of the scores, while there are registers for what they load."""
    tile = j
    if STAGED and (STAGED_IF_FULL or not FULL):
        buffer = take(ring, use)
        tile = (buffer.permute((1, 0)) if SIDE else buffer).load(j.type.layout)
    return load_tiles(b, h, (i,), (j, tile, conditions), env)


@gluon.jit
def release_tiles(ring: gl.tuple, use: gl.tensor, FULL: gl.constexpr) -> None:
    if STAGED and (STAGED_IF_FULL or not FULL):
        release_loaded(ring, use)


@gluon.jit
def stream_keys(
    block: gl.tuple, notice: gl.tensor, uses: gl.tuple, streamed: gl.tuple, rings: gl.tuple, site: gl.tuple,
    OWN: gl.constexpr, FORWARD: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The forward pass needs each tile of values one step after its keys."""
    OTHER: gl.constexpr = rings[0][0].shape[1]
    b, h, _, _, env = block
    steps, start, use = find_steps(block, h, notice, site, 0, OWN, OTHER, FORWARD), notice, uses[0]
    for step in range(steps[0]):
        before, start = start, start_of_step(step, steps, OTHER)
        fill(rings[0], use + step, streamed[0], corner(b, h // site[4], start, env, 1))
        if step >= FORWARD:
            at = corner(b, h // site[4], before if FORWARD else start, env, 1)
            fill(rings[1], use + step - FORWARD, streamed[1], at)
        stage(rings[2], streamed[2], uses, step, steps, block, h, start, 0, OWN // ROWS)
    if FORWARD:
        fill(rings[1], use + steps[0] - 1, streamed[1], corner(b, h // site[4], start, env, 1))
    return advanced(uses, steps)


@gluon.jit
def stream_queries(
    block: gl.tuple, notice: gl.tensor, uses: gl.tuple, streamed: gl.tuple, rings: gl.tuple, site: gl.tuple,
    OWN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The last ring holds the statistics of the queries and their `out . dout`."""
    OTHER: gl.constexpr = rings[0][0].shape[1]
    b, kv_head, _, _, env = block
    Stats, Delta = streamed[3], streamed[4]
    for h in range(kv_head * site[4], (kv_head + 1) * site[4]):
        steps, pair = find_steps(block, h, notice, site, 1, OWN, OTHER, 0), pair_of(b, h, site[3])
        for step in range(steps[0]):
            start, use = start_of_step(step, steps, OTHER), uses[0] + step
            i = start + gl.arange(0, OTHER, gl.BlockedLayout([1 if JAGGED else 2], [32], [1], [0]))
            fill(rings[0], use, streamed[0], corner(b, h, start, env, 0))
            fill(rings[1], use, streamed[1], corner(b, h, start, env, 0))
            stage(rings[2], streamed[2], uses, step, steps, block, h, start, 1, OWN // ROWS)
            if SOFTMAX:
                vectors = load_vectors(Stats + pair * STATISTICS * pitch_of(env), Delta + pair * pitch_of(env), i, env)
                slot = claim(rings[3], use)
                for n in gl.static_range(len(vectors)):
                    rings[3][3].index(slot * 4 + n).store(vectors[n])
                synchronise()
                mbarrier.arrive(rings[3][1].index(slot))
        uses = advanced(uses, steps)
    return uses


@gluon.jit
def load_vectors(Stats: gl.tensor, Delta: gl.tensor, i: gl.tensor, env: gl.tuple) -> gl.tuple:
    vectors: gl.tuple = load_vector(Delta, i, env), load_vector(Stats + ROW_LOG2_TOTAL * pitch_of(env), i, env)
    if not (FULL_TAME and PARTIAL_TAME):
        vectors += (load_vector(Stats + ROW_MAX * pitch_of(env), i, env),)
        vectors += (load_vector(Stats + ROW_LOG2_SUM * pitch_of(env), i, env),)
    return vectors


@gluon.jit
def load_items(loads: gl.tuple, SIDE: gl.constexpr, FORWARD: gl.constexpr) -> None:
    owned, own_rings, streamed, rings, Counter, board, site = loads
    GROUPS: gl.constexpr = board[3].shape[0] // 2
    items, fresh, zero = site[8], gl.program_id(0), gl.to_tensor(0)
    turn, taken, uses, idle, older, newer = zero, zero, (zero, zero), zero, zero - 1, zero - 1
    while idle < 2:
        slot, redo = claim(board, turn), idle < 0
        if FORWARD and REVISIT:
            for n in gl.static_range(GROUPS):
                redo |= (older >= 0) & (read_number(board[3].index(slot * GROUPS + n)) > 0)
        notice = gl.where(redo, older + 1, gl.where(fresh < items, 2 * fresh, -1))
        write_number(board[0].index(slot), notice)
        mbarrier.arrive(board[1].index(slot))
        turn, older, newer, idle = turn + 1, newer, notice, gl.where(notice < 0, idle + 1, 0)
        if notice >= 0:
            block = find_block(notice, site, SIDE, GROUPS * ROWS)
            for n in gl.static_range(GROUPS):
                at = corner(block[0], block[1], block[2] + n * ROWS, block[4], SIDE)
                for m in gl.static_range(len(owned)):
                    fill(own_rings[m], taken * GROUPS + n, owned[m], at)
            taken += 1
            if SIDE == 0:
                uses = stream_keys(block, notice, uses, streamed, rings, site, GROUPS * ROWS, FORWARD)
            else:
                uses = stream_queries(block, notice, uses, streamed, rings, site, GROUPS * ROWS)
            if not redo:
                fresh = draw(Counter)


@gluon.jit
def specialise(
    arguments: gl.tuple, loads: gl.tuple, GROUPS: gl.constexpr, SIDE: gl.constexpr, FORWARD: gl.constexpr
) -> None:
    """Each warpgroup runs its pass's `work_on_items`. The loader leaves them its registers."""
    if GROUPS == 1:
        gl.warp_specialize([(work_on_items, (arguments, 0)), (load_items, (loads, SIDE, FORWARD))], [1], [24])
    else:
        gl.warp_specialize(
            [(work_on_items, (arguments, 0)), (work_on_items, (arguments, 1)), (load_items, (loads, SIDE, FORWARD))],
            [4, 1],
            [240, 24],
        )
