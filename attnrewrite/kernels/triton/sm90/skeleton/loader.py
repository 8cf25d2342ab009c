"""How the Hopper kernels find their work, in Gluon, and what the loaders of both passes share.

One program stays on each multiprocessor. Its loader, a single warp, draws items (blocks of rows) from a counter,
announces them in a queue, and has the copy engine fill the rings. Each of its warpgroups owns 64 rows of the block, and
all read the same stream of tiles. `SIDE` says whether a block is of queries or of keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...arguments import Inputs
from ...skeleton.constants import JAGGED, MAPPED, REVISIT, SORTED, STAGED, STAGED_IF_FULL
from ...skeleton.formulas import load_tiles, staged_corner
from ...skeleton.rows import corner, head_of
from ...skeleton.structures import KEY_SIDE, QUERY_SIDE, Pairs, Place
from ...skeleton.tiles import locate, pair_of, schedule, tile_at
from ...skipping.skeleton.entries import listed_items, take_entry
from .products import ROWS
from .rings import fill, new_barriers, new_ring, release_loaded, slot_of, take
from .signals import read_number, write_number
from .state import PLACE, Block, Queue, StagedColumns, Steps, Uses, Work

NO_PARTS = gl.constexpr((0,))  # a slot is one block of its descriptor


@gluon.jit
def new_queue(GROUPS: gl.constexpr) -> Queue:
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    tickets = gl.allocate_shared_memory(gl.int32, [2, 1], LAYOUT)
    answers = gl.allocate_shared_memory(gl.int32, [2 * GROUPS, 1], LAYOUT)
    places = 0 if JAGGED else gl.allocate_shared_memory(gl.int32, [2 * PLACE, 1], LAYOUT)
    return Queue(tickets, new_barriers(2, 1), new_barriers(2, GROUPS), places, answers)


@gluon.jit
def draw(Counters: gl.tensor) -> gl.tensor:
    """The next item. A program's first is the one with its own number, and each launch has a new counter at zero."""
    return gl.atomic_add(Counters, 1, sem="relaxed") + gl.num_programs(0)


@gluon.jit
def announce(queue: Queue, slot: gl.tensor, ticket: gl.tensor, block: Block) -> None:
    """The warpgroups get the block's place too, which takes a chain of divisions to find."""
    if not JAGGED:
        for n in gl.static_range(PLACE):
            write_number(queue.places.index(slot * PLACE + n), block[n])
    write_number(queue.buffers.index(slot), ticket)
    mbarrier.arrive(queue.full.index(slot))


@gluon.jit
def announced_block(
    queue: Queue, turn: gl.tensor, ticket: gl.tensor, work: Work, SIDE: gl.constexpr, OWN: gl.constexpr
) -> Block:
    if JAGGED:
        block = find_block(ticket, work, SIDE, OWN)
    else:
        start, places = slot_of(queue, turn) * PLACE, queue.places
        b, h = read_number(places.index(start)), read_number(places.index(start + 1))
        block = Block(b, h, read_number(places.index(start + 2)), work.Listings if MAPPED else 0, work.inputs)
    return block


@gluon.jit
def fill_own(
    owned: gl.tuple, rings: gl.tuple, taken: gl.tensor, block: Block, SIDE: gl.constexpr, GROUPS: gl.constexpr
) -> None:
    """Brings each warpgroup its rows of the `owned` tensors. The program has `taken` so many items before this one."""
    for n in gl.static_range(GROUPS):
        at = corner(block.b, block.h, block.first + n * ROWS, block.inputs, SIDE)
        for m in gl.static_range(len(owned)):
            fill(rings[m], taken * GROUPS + n, owned[m], at, SIDE)


@gluon.jit
def owners_of(work: Work, SIDE: gl.constexpr) -> gl.tensor:
    """The heads that have blocks."""
    return work.heads // work.group if SIDE == KEY_SIDE else work.heads


@gluon.jit
def count_items(work: Work, SIDE: gl.constexpr) -> gl.tensor:
    return listed_items(work.Listings, owners_of(work, SIDE)) if JAGGED else work.items


@gluon.jit
def find_block(ticket: gl.tensor, work: Work, SIDE: gl.constexpr, OWN: gl.constexpr) -> Block:
    """The block of the ticket's item. A negative ticket, which means no item, gives the first item's block."""
    Listings, listing_strides, inputs, item = (
        work.Listings,
        work.listing_strides,
        work.inputs,
        gl.maximum(ticket, 0) // 2,
    )
    owners = owners_of(work, SIDE)
    if JAGGED:
        b, h, first, Listings, inputs = take_entry(Listings, listing_strides.line, inputs, owners, item)
    else:
        b, h, first = locate(inputs, owners, work.wave, work.last_wave, item, work.items, SIDE, OWN)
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
    """At least `LEAST` of them count as masked."""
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
    return Steps(steps, gl.where(in_order, steps, gl.maximum(tiles.live - tiles.full, LEAST)), in_order, tiles)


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
    return new_ring(Staged, COUNT, 1, Staged.block_shape[-2], NO_PARTS) if STAGED else 0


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
                fill(ring, (uses.staged + step) * GROUPS + n, Staged, at, QUERY_SIDE)


@gluon.jit
def take_tiles(
    ring: gl.tuple, use: gl.tensor, b: gl.tensor, h: gl.tensor, queries: Place, keys: Place, inputs: Inputs,
    conditions: gl.tuple, SIDE: gl.constexpr, FULL: gl.constexpr,
) -> Pairs:  # fmt: skip
    """`conditions` are found ahead of the scores, while there are registers for what they load."""
    tile = keys.token
    if STAGED and (STAGED_IF_FULL or not FULL):
        buffer = take(ring, use)
        tile = (buffer.permute((1, 0)) if SIDE == KEY_SIDE else buffer).load(keys.token.type.layout)
    loaded = load_tiles(b, h, queries, StagedColumns(keys.token, keys.digits, keys.first, tile, conditions), inputs)
    return Pairs(b, h, queries.token, keys.token, inputs, loaded)


@gluon.jit
def release_tiles(ring: gl.tuple, use: gl.tensor, FULL: gl.constexpr) -> None:
    if STAGED and (STAGED_IF_FULL or not FULL):
        release_loaded(ring, use)


@gluon.jit
def call(PART: gl.constexpr, arguments: gl.tuple, WHICH: gl.constexpr) -> None:
    """`warp_specialize` takes no function that came as an argument."""
    PART(arguments, WHICH)


@gluon.jit
def specialise(
    WORKER: gl.constexpr, arguments: gl.tuple, LOADER: gl.constexpr, loads: gl.tuple, GROUPS: gl.constexpr,
    SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """Each warpgroup runs `WORKER(arguments, its number)`. `LOADER(loads, SIDE)` leaves them its registers."""
    if GROUPS == 1:
        gl.warp_specialize([(call, (WORKER, arguments, 0)), (call, (LOADER, loads, SIDE))], [1], [24])
    else:
        gl.warp_specialize(
            [(call, (WORKER, arguments, 0)), (call, (WORKER, arguments, 1)), (call, (LOADER, loads, SIDE))],
            [4, 1],
            [240, 24],
        )
