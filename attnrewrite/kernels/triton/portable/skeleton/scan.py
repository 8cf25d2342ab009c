"""The causal scan, in chunks of `CELL` places. `kernels/scan/fused.py` says what it computes.

The places are cut into *segments* of whole chunks. One kernel sums each segment's state, and the other starts from the
earlier states and carries that sum through its own segment. A reverse scan counts its places from the end.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Strided, Strides
from ...skeleton.constants import ALIGNMENT, CELL, DIM, DIM_BLOCK, MAX_BITS, REVERSE, STRICT, VALUE_BLOCK, VALUE_DIM
from ...skeleton.rows import aligned_strides, head_of

LOG2_E = tl.constexpr(1.4426950408889634)
STATE = tl.constexpr(DIM_BLOCK * VALUE_BLOCK)  # floats


class Rows(NamedTuple):
    """Of one head. Row 0 stands at place `first`."""

    base: tl.tensor
    stride: tl.tensor
    first: tl.tensor
    count: tl.tensor


@triton.jit
def rows_of(X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, first: tl.tensor, count: tl.tensor) -> Rows:
    return Rows(head_of(X, strides, b, h), strides.row, first, count)


@triton.jit
def locate(rows: Rows, start: tl.tensor, places: tl.tensor, feature: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The pointers of a chunk, and which of them are real."""
    place = start + tl.arange(0, CELL)
    row = ((places - 1 - place if REVERSE else place) - rows.first)[:, None]
    real = (row >= 0) & (row < rows.count) & (feature[None, :] < SIZE)
    return rows.base + row.to(tl.int64) * rows.stride + feature[None, :], real


@triton.jit
def load_chunk(rows: Rows, start: tl.tensor, places: tl.tensor, feature: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    pointers, real = locate(rows, start, places, feature, (SIZE + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)
    return tl.load(pointers, real, 0.0)


@triton.jit
def decayed(
    x: tl.tensor, rate: tl.tensor, Levels: tl.tensor, start: tl.tensor, later: tl.tensor, earlier: tl.tensor,
    places: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`x` times the decay between two places that count from `start`. `Levels` are those of one head."""
    if rate is not None:
        if Levels is None:
            gap = later - earlier
        else:
            high, low = tl.minimum(start + later, places - 1), tl.minimum(start + earlier, places - 1)
            if REVERSE:
                high, low = places - 1 - low, places - 1 - high
            gap = tl.load(Levels + high) - tl.load(Levels + low)
        bits = rate * gap * LOG2_E
        x = x * tl.exp2(tl.where(bits > MAX_BITS, MAX_BITS, bits))
    return x


@triton.jit
def rounded_like(x: tl.tensor, half: tl.tensor) -> tl.tensor:
    """`x` is float32, and may exceed the range of float16. TF32 has the same precision, but its products truncate."""
    if half.dtype == tl.float16:
        result = tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)
    else:
        result = x.to(half.dtype)
    return result


@triton.jit
def product_in_range(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`b` may be float32."""
    if b.dtype == tl.float32:
        b = rounded_like(b, a)
    return tl.dot(a.to(b.dtype), b, acc, input_precision="tf32")


@triton.jit
def product_with_state(q: tl.tensor, state: tl.tensor) -> tl.tensor:
    """The state goes in two pieces. It grows with the length, and queries may cancel it, but not its rounding."""
    rest = state - rounded_like(state, q).to(tl.float32)
    return product_in_range(q, rest, product_in_range(q, state, None))


@triton.jit
def carried(
    state: tl.tensor, k: tl.tensor, v: tl.tensor, rate: tl.tensor, Levels: tl.tensor, start: tl.tensor,
    places: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The state at the start of the next chunk."""
    v = decayed(v, rate, Levels, start, CELL, tl.arange(0, CELL)[:, None], places)
    return product_in_range(tl.trans(k), v, decayed(state, rate, Levels, start, CELL, 0, places))


@triton.jit
def of_head(x: Strided, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    return x.pointer + b * x.strides[0] + h * x.strides[1]


@triton.jit
def scan_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, States: tl.tensor, scales: Strided, rates: Strided,
    levels: Strided, q_strides: Strides, k_strides: Strides, v_strides: Strides, out_strides: Strides,
    heads: tl.tensor, segments: tl.tensor, span: tl.tensor, places: tl.tensor, first_query: tl.tensor,
    queries: tl.tensor, first_key: tl.tensor, keys: tl.tensor, SUMS_STATES: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a block of the values' features in one segment of `span` places. The last leaves no state."""
    PARTS: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    count, program = segments - 1 if SUMS_STATES else segments, tl.program_id(0)
    part, segment, pair = program % PARTS, program // PARTS % count, (program // PARTS // count).to(tl.int64)
    b, h = pair // heads, pair % heads
    feature, value = tl.arange(0, DIM_BLOCK), part * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    of_keys = rows_of(K, aligned_strides(k_strides), b, h, first_key, keys)
    values = rows_of(V, aligned_strides(v_strides), b, h, first_key, keys)
    rate = None if rates is None else tl.load(of_head(rates, b, h))
    Levels = None if levels is None else of_head(levels, b, h)
    States += (pair * PARTS + part) * (segments - 1) * STATE
    States += feature[:, None] * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
    state, begin = tl.zeros([DIM_BLOCK, VALUE_BLOCK], tl.float32), segment * span
    if SUMS_STATES:
        for start in range(begin, begin + span, CELL):
            k = load_chunk(of_keys, start, places, feature, DIM)
            v = load_chunk(values, start, places, value, VALUE_DIM)
            state = carried(state, k, v, rate, Levels, start, places)
        tl.store(States + segment * STATE, state)
    else:
        for earlier in range(segment):
            state = decayed(state, rate, Levels, earlier * span, span, 0, places)
            state += tl.load(States + earlier * STATE)
        of_queries = rows_of(Q, aligned_strides(q_strides), b, h, first_query, queries)
        outputs = rows_of(Out, out_strides, b, h, first_query, queries)
        scale = tl.load(of_head(scales, b, h))
        row, column = tl.arange(0, CELL)[:, None], tl.arange(0, CELL)[None, :]
        for start in range(begin, tl.minimum(begin + span, places), CELL):
            q = load_chunk(of_queries, start, places, feature, DIM)
            k = load_chunk(of_keys, start, places, feature, DIM)
            v = load_chunk(values, start, places, value, VALUE_DIM)
            out = decayed(product_with_state(q, state), rate, Levels, start, row, 0, places) * scale
            weights = decayed(tl.dot(q, tl.trans(k)), rate, Levels, start, row, column, places) * scale
            out = tl.dot(tl.where(column < row if STRICT else column <= row, weights, 0.0).to(v.dtype), v, out)
            pointers, real = locate(outputs, start, places, value, VALUE_DIM)
            tl.store(pointers, out.to(v.dtype), real)
            state = carried(state, k, v, rate, Levels, start, places)
