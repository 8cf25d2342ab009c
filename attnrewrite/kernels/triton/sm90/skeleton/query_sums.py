"""Lets the kernel for the gradients of the keys add up that of the queries too, which saves two of seven products.

Each of its two warpgroups leaves the gradient of its scores in shared memory. One step later, the tiles of both are
multiplied with their keys, and the result is added atomically to float32 sums. The delay lets one warpgroup run
behind the other, so that its arithmetic meets the other's products.

A *piece* of the sums is 64 queries by 64 features. With heads of 128, each warpgroup computes one in every step. With
heads of 64 they take turns.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...arguments import Inputs
from ...portable.skeleton.around_sums import PIECE, PIECES
from ...skeleton.constants import EVEN_KEYS
from ...skeleton.structures import KEY_SIDE
from .products import ROWS, placed, product_layout
from .rings import anew, new_barriers, slot_of
from .signals import synchronise


class Exchange(NamedTuple):
    """A `Ring` of two slots, each with a tile from either warpgroup. A slot is free once the other one is full.

    `await_slot` returns at once for the step before a program's first.
    """

    full: gl.shared_memory_descriptor
    tiles: gl.shared_memory_descriptor
    keys: gl.shared_memory_descriptor  # of both warpgroups


@gluon.jit
def new_exchange(keys: gl.shared_memory_descriptor) -> Exchange:
    tiles = gl.allocate_shared_memory(keys.dtype, [4, ROWS, ROWS], gl.NVMMASharedLayout(128, 16))
    return Exchange(new_barriers(2, 2), tiles, keys)


@gluon.jit
def leave_tile(
    exchange: Exchange, use: gl.tensor, dscore: gl.tensor, first: gl.tensor, inputs: Inputs, GROUP: gl.constexpr
) -> None:
    """After `await_slot` for the step before. Rows past the last key may hold anything, and become zeros."""
    if not EVEN_KEYS:
        j = placed(first, gl.arange(0, ROWS, gl.SliceLayout(1, dscore.type.layout)), KEY_SIDE).token
        bits = gl.where(j < inputs.lengths.keys, -1, 0).to(gl.int16)[:, None]
        dscore = gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [dscore, bits], dscore.dtype, True, pack=2)
    exchange.tiles.index(2 * slot_of(exchange, use) + GROUP).store(dscore)


@gluon.jit
def announce_tile(exchange: Exchange, use: gl.tensor) -> None:
    """It also says that this warpgroup has finished reading the other slot."""
    fence_async_shared()
    synchronise()
    mbarrier.arrive(exchange.full.index(slot_of(exchange, use)))


@gluon.jit
def start_piece(exchange: Exchange, use: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """It starts two products, after `await_slot`. A wide tile of keys lies in memory as two square ones."""
    squares = exchange.keys._reinterpret(exchange.keys.dtype, [2 * PIECES, ROWS, ROWS], exchange.tiles.layout)
    piece = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    for writer in gl.static_range(2):
        dscore = exchange.tiles.index(2 * slot_of(exchange, use) + writer).permute((1, 0))
        k = anew(squares, writer * PIECES + GROUP % PIECES, use + 1)
        piece = warpgroup_mma(dscore, k, piece, use_acc=writer > 0, is_async=True)
    return piece


@gluon.jit
def add_piece(Sums: gl.tensor, piece: gl.tensor, place: gl.tensor, GROUP: gl.constexpr) -> None:
    """`place` is from `first_piece`, or -1 to drop it. It keeps the order of the registers; see `unshuffled`."""
    shuffled = piece.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(PIECE)
    if place >= 0:
        sums = Sums + (place + GROUP % PIECES).to(gl.int64) * PIECE + gl.arange(0, PIECE, shuffled.type.layout)
        gl.atomic_add(sums, shuffled, sem="relaxed")


@gluon.jit
def add_piece_in_turn(
    Sums: gl.tensor, exchange: Exchange, use: gl.tensor, place: gl.tensor, GROUP: gl.constexpr
) -> None:
    """Announces this step's tile, and in every other step adds the piece of the one before."""
    if (use & 1) == GROUP:
        piece = warpgroup_mma_wait(0, deps=[start_piece(exchange, use - 1, GROUP)])
        announce_tile(exchange, use)
        add_piece(Sums, piece, place, GROUP)
    else:
        announce_tile(exchange, use)
