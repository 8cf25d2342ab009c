"""What the Hopper kernels are made of, in Gluon: layouts, and rings of shared memory.

Make no barrier that the kernel does not use: it would corrupt other data, and `audit.py` rejects the kernel. Triton
evaluates an annotated assignment twice, so a ring must not be made in one.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

ROWS = gl.constexpr(64)  # of one warpgroup
synchronise = getattr(gl, "barrier", None) or gl.thread_barrier


class Ring(NamedTuple):
    """Slots that a writer and its readers take in turn. Both count the uses, which gives the slot and the lap.

    A slot is one buffer. Triton has no tile of 192 columns, so there it is several buffers, the tile's *strips*.
    """

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # a barrier for each slot
    empty: gl.shared_memory_descriptor


@gluon.jit
def truth(VALUE: gl.constexpr) -> gl.tensor:
    return gl.full([1, 1], VALUE, gl.int1)


@gluon.constexpr_function
def product_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def operand_layout(width: int) -> gl.DotOperandLayout:
    """For the left side of a product of this width."""
    return gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16]), 2)


@gluon.jit
def by_row_of(vector: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout))


@gluon.jit
def as_operand(tile: gl.tensor, DTYPE: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(tile.to(DTYPE), operand_layout(WIDTH), assert_trivial=True)


@gluon.jit
def hold_until_here(operand: gl.tensor) -> None:
    """A store that never happens, so that ptxas keeps the registers through the loops before it; see `audit.py`."""
    STORE: gl.constexpr = "{ .reg .pred p; .reg .b32 n; mov.b32 n, %nctaid.y; setp.gt.u32 p, n, 1;"
    STORED: gl.constexpr = STORE + " @p st.shared.v4.b32 [n], {$4, $5, $6, $7}; } // $0 $1 $2 $3"
    gl.inline_asm_elementwise(STORED, "=r,=r,=r,=r,r,r,r,r", [operand], operand.dtype, is_pure=False, pack=8)


@gluon.jit
def tokens_from(start: gl.tensor, AXIS: gl.constexpr, OTHER: gl.constexpr) -> gl.tensor:
    """Down (0) or across (1) a tile of scores."""
    return start + gl.arange(0, OTHER if AXIS else ROWS, gl.SliceLayout(1 - AXIS, product_layout(OTHER)))


@gluon.jit
def start_scores(own: gl.tensor, other: gl.shared_memory_descriptor) -> gl.tensor:
    OTHER: gl.constexpr = other.shape[0]
    blank = gl.zeros([ROWS, OTHER], gl.float32, product_layout(OTHER))
    return warpgroup_mma(own, other.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(barriers.index(n), count=ARRIVALS)
    return barriers


@gluon.jit
def new_buffers(X: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(X.layout.swizzle_byte_width, X.layout.element_bitwidth)
    return gl.allocate_shared_memory(X.dtype, [COUNT, X.block_shape[-2], X.block_shape[-1]], LAYOUT)


@gluon.jit
def new_ring(X: gl.tensor, COUNT: gl.constexpr, READERS: gl.constexpr, STRIPS: gl.constexpr = 1) -> Ring:
    return Ring(new_buffers(X, COUNT * STRIPS), new_barriers(COUNT, 1), new_barriers(COUNT, READERS))


@gluon.jit
def slot_of(ring: gl.tuple, use: gl.tensor) -> gl.tensor:
    return (gl.cast(use, gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def lap_of(ring: gl.tuple, use: gl.tensor) -> gl.tensor:
    return (gl.cast(use, gl.uint32) // ring.full.shape[0] % 2).to(gl.int32)


@gluon.jit
def claim(ring: gl.tuple, use: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.empty.index(slot_of(ring, use)), lap_of(ring, use) ^ 1)
    return slot_of(ring, use)


@gluon.jit
def fill(ring: gl.tuple, use: gl.tensor, X: gl.tensor, coordinates: gl.tuple) -> None:
    STRIPS: gl.constexpr = ring.buffers.shape[0] // ring.full.shape[0]
    slot = claim(ring, use)
    mbarrier.expect(ring.full.index(slot), STRIPS * X.block_type.nbytes)
    for n in gl.static_range(STRIPS):
        at, buffer = to_the_right(coordinates, n * X.block_shape[-1]), ring.buffers.index(slot * STRIPS + n)
        tma.async_copy_global_to_shared(X, at, ring.full.index(slot), as_block(buffer, X))


@gluon.jit
def to_the_right(coordinates: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    return coordinates[:-1] + (coordinates[-1] + COLUMNS,)  # noqa: RUF005, as Triton cannot unpack there


@gluon.jit
def as_block(buffer: gl.shared_memory_descriptor, X: gl.tensor) -> gl.shared_memory_descriptor:
    return buffer._reinterpret(X.dtype, X.block_shape, X.layout)


@gluon.jit
def await_slot(ring: gl.tuple, use: gl.tensor, needed: gl.tensor = True) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring, use)), lap_of(ring, use), needed)


@gluon.jit
def take(ring: gl.tuple, use: gl.tensor, needed: gl.tensor = True) -> gl.shared_memory_descriptor:
    """Unless it is `needed`, the buffer may hold anything."""
    gl.static_assert(ring.buffers.shape[0] == ring.full.shape[0], "use `await_slot` and `strip_of` for several strips")
    await_slot(ring, use, needed)
    return ring.buffers.index(slot_of(ring, use))


@gluon.jit
def strip_of(ring: Ring, use: gl.tensor, N: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.buffers.index(slot_of(ring, use) * (ring.buffers.shape[0] // ring.full.shape[0]) + N)


@gluon.jit
def anew(buffers: gl.shared_memory_descriptor, INDEX: gl.constexpr, step: gl.tensor) -> gl.shared_memory_descriptor:
    """One of the buffers. Its address seems to vary with the step, so no registers keep it through the loop."""
    return buffers.index(INDEX + (step >> 31))


@gluon.jit
def release(ring: gl.tuple, use: gl.tensor) -> None:
    synchronise()  # one thread arrives for all
    mbarrier.arrive(ring.empty.index(slot_of(ring, use)))


@gluon.jit
def release_loaded(ring: gl.tuple, use: gl.tensor) -> None:
    """For a buffer that was read with `load`. Barriers alone let the copy engine overtake loads that are under way."""
    fence_async_shared()
    release(ring, use)


@gluon.jit
def await_turn(GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    """Two warpgroups start their products in turn, so that one's softmax meets the other's products.

    The second passes a turn to begin with, and the first awaits one at the end. The turns are the hardware's barriers 8
    and 9. Triton numbers its own from 0, with one for each group of warps.
    """
    if GROUPS == 2:
        WAIT: gl.constexpr = "bar.sync 8, 256; // $0" if GROUP == 0 else "bar.sync 9, 256; // $0"
        gl.inline_asm_elementwise(WAIT, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def pass_turn(GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    if GROUPS == 2:
        PASS: gl.constexpr = "bar.arrive 9, 256; // $0" if GROUP == 0 else "bar.arrive 8, 256; // $0"
        gl.inline_asm_elementwise(PASS, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def read_number(cell: gl.shared_memory_descriptor) -> gl.tensor:
    number = gl.max(cell.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"  # shows ptxas that all lanes agree
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def write_number(cell: gl.shared_memory_descriptor, number: gl.tensor) -> None:
    cell.store(gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    synchronise()


@gluon.jit
def store_tile(
    X: gl.tensor, coordinates: gl.tuple, buffer: gl.shared_memory_descriptor, tile: gl.tensor, PENDING: gl.constexpr
) -> None:
    """`PENDING` other stores have begun since the last one from this buffer."""
    tma.store_wait(PENDING)
    synchronise()
    buffer.store(tile.to(X.dtype))
    fence_async_shared()
    synchronise()
    tma.async_copy_shared_to_global(X, coordinates, as_block(buffer, X))


@gluon.jit
def await_stores() -> None:
    """Until they have reached global memory. `tma.store_wait` waits only until they have read their buffers."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r", [], gl.int32, is_pure=False, pack=1)
