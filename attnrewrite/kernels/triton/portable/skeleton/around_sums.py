"""The two small kernels before and after one that adds up the gradient of the queries.

Each program takes a block of queries. Both kernels go through the heads backwards, so that each begins with what the
kernel before it has left in the L2 cache.
"""

import triton
import triton.language as tl

from ...arguments import Inputs, Sinks, Strides
from ...skeleton.constants import DIM, DIM_BLOCK, GRAD_GAIN, SOFTMAX, STATISTICS, VALUE_BLOCK, VALUE_DIM
from ...skeleton.early import admit_next_kernel, await_inputs
from ...skeleton.formulas import place
from ...skeleton.rows import aligned_strides, load_rows, store_rows
from ...skeleton.structures import QUERY_SIDE
from ...skeleton.tiles import pair_of, pitch_of
from .backward import settle_delta
from .query_sums import padded_queries

ROWS = tl.constexpr(64)
PIECE, PIECES = tl.constexpr(ROWS * ROWS), tl.constexpr(DIM_BLOCK // ROWS)  # its floats, and how many make up a block


@triton.jit
def blocks_of(inputs: Inputs) -> tl.tensor:
    """In the sums of one head."""
    return padded_queries(inputs) // ROWS


@triton.jit
def first_piece(b: tl.tensor, h: tl.tensor, heads: tl.tensor, start: tl.tensor, inputs: Inputs) -> tl.tensor:
    """Of the block of queries from `start` on."""
    return ((b * heads + h) * blocks_of(inputs) + start // ROWS) * PIECES


@triton.jit
def own_block(Sums: tl.tensor, heads: tl.tensor, inputs: Inputs) -> tl.tuple:
    """Its batch, head and first row, and pointers to its sums."""
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    pair, first = block // blocks_of(inputs), block % blocks_of(inputs) * ROWS
    sums = Sums + block.to(tl.int64) * (PIECES * PIECE) + tl.arange(0, PIECES * PIECE)
    return pair // heads, pair % heads, first, sums


@triton.jit
def begin_sums_kernel(
    Out: tl.tensor, DOut: tl.tensor, Sums: tl.tensor, Counters: tl.tensor, Stats: tl.tensor, Delta: tl.tensor,
    DLse: tl.tensor, Sink: Sinks, DSink: tl.tensor, inputs: Inputs, out_strides: Strides, dout_strides: Strides,
    heads: tl.tensor, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Zeroes the sums and the next kernel's counter, and writes `Delta`, each row's `out . dout`."""
    await_inputs()
    b, h, first, sums = own_block(Sums, heads, inputs)
    if SOFTMAX:
        i, pair, pitch = place(first, tl.arange(0, ROWS), QUERY_SIDE).token, pair_of(b, h, heads), pitch_of(inputs)
        out = load_rows(Out, out_strides, b, h, first, inputs, QUERY_SIDE, ROWS, VALUE_DIM, VALUE_BLOCK, False)
        dout = load_rows(DOut, dout_strides, b, h, first, inputs, QUERY_SIDE, ROWS, VALUE_DIM, VALUE_BLOCK, False)
        delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
        settle_delta(delta, Delta, DLse, Sink, DSink, Stats + pair * STATISTICS * pitch, b, h, pair, i, inputs)
    tl.store(sums, 0.0)
    if Counters is not None:
        tl.store(Counters, 0, tl.program_id(0) == 0)
    admit_next_kernel()


@triton.jit
def unshuffled(sums: tl.tensor) -> tl.tensor:
    """Hopper lays a block out by piece, eighth of its columns, warp, row of 8, pair of columns, half, and column."""
    return sums.reshape(PIECES, 8, 4, 8, 4, 2, 2).permute(2, 5, 3, 0, 1, 4, 6).reshape(ROWS, DIM_BLOCK)


@triton.jit
def end_sums_kernel(
    Sums: tl.tensor, DQ: tl.tensor, inputs: Inputs, dq_strides: Strides, heads: tl.tensor, SHUFFLED: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    b, h, first, sums = own_block(Sums, heads, inputs)
    dq = (tl.load(sums) * GRAD_GAIN).to(DQ.dtype.element_ty)
    block = unshuffled(dq) if SHUFFLED else dq.reshape(ROWS, DIM_BLOCK)
    store_rows(DQ, aligned_strides(dq_strides), b, h, first, inputs, QUERY_SIDE, block, DIM)
