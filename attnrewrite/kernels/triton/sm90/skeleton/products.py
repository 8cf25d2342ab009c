"""Tiles in registers and their products, in Gluon.

Triton's tiles have powers of two as sides. So the features of a head come in *parts*, such as 64 and 16 for a head of
72, and a tile with features is a tuple with one entry for each part. Each counts as a product in `warpgroup_mma_wait`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...skeleton.constants import SPATIAL
from ...skeleton.formulas import place
from ...skeleton.structures import QUERY_SIDE, Place

ROWS = gl.constexpr(64)  # of one warpgroup


@gluon.constexpr_function
def product_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def operand_layout(width: int) -> gl.DotOperandLayout:
    """For the left side of a product of this width."""
    return gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16]), 2)


@gluon.constexpr_function
def features(parts: tuple[int, ...]) -> int:
    return sum(parts)


@gluon.jit
def blank(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, WIDTH], gl.float32, product_layout(WIDTH))


@gluon.jit
def by_row_of(vector: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout))


@gluon.jit
def as_operand(tile: gl.tensor, DTYPE: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(tile.to(DTYPE), operand_layout(WIDTH), assert_trivial=True)


@gluon.jit
def as_operands(buffers: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    """Loads the parts, for products of this width."""
    return [part.load(operand_layout(WIDTH)) for part in buffers]


@gluon.jit
def arrived(parts: gl.tuple) -> gl.tuple:
    """The same parts, which are in registers from here on. No product may be under way."""
    return [warpgroup_mma_wait(0, deps=[part]) for part in parts]


@gluon.jit
def hold_until_here(operands: gl.tuple) -> None:
    """A store that never happens, so that ptxas keeps the registers through the loops before it; see `audit.py`."""
    STORE: gl.constexpr = "{ .reg .pred p; .reg .b32 n; mov.b32 n, %nctaid.y; setp.gt.u32 p, n, 1;"
    STORED: gl.constexpr = STORE + " @p st.shared.v4.b32 [n], {$4, $5, $6, $7}; } // $0 $1 $2 $3"
    for n in gl.static_range(len(operands)):
        gl.inline_asm_elementwise(STORED, "=r,=r,=r,=r,r,r,r,r", [operands[n]], operands[n].dtype, False, pack=8)


@gluon.jit
def placed(start: gl.tensor, offsets: gl.tensor, SIDE: gl.constexpr) -> Place:
    """As `place`, for a tile that may span two boxes."""
    if SPATIAL:
        start &= 2**30 - ROWS  # shows the compiler that its digits need only shifts
    return place(start + offsets // ROWS * ROWS, offsets % ROWS, SIDE) if SPATIAL else place(start, offsets, SIDE)


@gluon.jit
def queries_from(first: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """The tokens down a tile of this width, as a vector."""
    return placed(first, gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(WIDTH))), QUERY_SIDE).token


@gluon.jit
def places_from(start: gl.tensor, SIDE: gl.constexpr, AXIS: gl.constexpr, OTHER: gl.constexpr) -> Place:
    """Down (0) or across (1) a tile of scores, in a shape that broadcasts to it, as the formulas take them."""
    offsets = gl.arange(0, OTHER if AXIS else ROWS, gl.SliceLayout(1 - AXIS, product_layout(OTHER)))
    return placed(start, gl.expand_dims(offsets, 1 - AXIS), SIDE)


@gluon.jit
def start_scores(own: gl.tuple, other: gl.tuple, offset: gl.tensor = None) -> gl.tensor:
    """Sums over the features. An `offset` is added at no cost."""
    scores = blank(other[0].shape[0])
    if offset is not None:
        scores = gl.broadcast(offset, scores)[0]
    for n in gl.static_range(len(own)):
        scores = warpgroup_mma(
            own[n], other[n].permute((1, 0)), scores, use_acc=n > 0 or offset is not None, is_async=True
        )
    return scores


@gluon.jit
def dot_by_row(out: gl.tuple, dout: gl.tuple, like: gl.tensor) -> gl.tensor:
    total = (like * 0).to(gl.float32)
    for n in gl.static_range(len(out)):
        total += gl.convert_layout(gl.sum(out[n].to(gl.float32) * dout[n].to(gl.float32), 1), like.type.layout)
    return total


@gluon.jit
def blank_sums(PARTS: gl.constexpr) -> gl.tuple:
    sums: gl.tuple = ()
    for n in gl.static_range(len(PARTS)):
        sums += (blank(PARTS[n]),)
    return sums


@gluon.jit
def start_sums(weights: gl.tensor, other: gl.tuple, sums: gl.tuple) -> gl.tuple:
    """Adds the weighted rows of `other`. The weights come from `as_operand`."""
    started: gl.tuple = ()
    for n in gl.static_range(len(sums)):
        left = as_operand(weights, weights.dtype, other[n].shape[1])
        started += (warpgroup_mma(left, other[n], sums[n], is_async=True),)
    return started


@gluon.jit
def await_sums(PENDING: gl.constexpr, started: gl.tuple, kept: gl.tuple) -> gl.tuple:
    """Gives the sums, followed by what is `kept` in its registers until then. That includes the weights."""
    done = warpgroup_mma_wait(PENDING, deps=started + kept)
    return (done[: len(started)],) + done[len(started) :]  # noqa: RUF005, as Triton cannot unpack there


@gluon.jit
def joined(parts: gl.tuple, WIDTH: gl.constexpr, FIRST: gl.constexpr = 0) -> gl.tensor:
    """The parts from the `FIRST` on as one tile, with zeros to their right."""
    if len(parts) <= FIRST:
        tile = blank(WIDTH)
    elif parts[FIRST].shape[1] == WIDTH:
        tile = parts[FIRST]
    else:
        HALF: gl.constexpr = WIDTH // 2
        halves = gl.join(joined(parts, HALF, FIRST), joined(parts, HALF, FIRST + (HALF + 63) // 64))
        tile = gl.convert_layout(halves.permute(0, 2, 1).reshape(ROWS, WIDTH), product_layout(WIDTH), True)
    return tile
