"""Attention over listed pairs. A program is one warp with one query or key, and gathers `STEP` partners at a time."""

import triton
import triton.language as tl

from ...arguments import ListingStrides, Strides
from ...skeleton.constants import ALIGNMENT, DIM, DIM_BLOCK, DROP_BELOW, VALUE_BLOCK, VALUE_DIM
from ...skeleton.dropout import DropoutKeys, dropout_factors, dropout_keys
from ...skeleton.rows import aligned_strides, head_of, row_pointers

INF = tl.constexpr(float("inf"))


@triton.jit
def gather(
    X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, rows: tl.tensor, real: tl.tensor, SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows of a tensor that went through `layout.readable`, in float32."""
    columns = tl.arange(0, WIDTH)[None, :]
    steps = aligned_strides(strides)
    inside = real & (columns < (SIZE + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)
    return tl.load(row_pointers(X, steps, b, h, rows, columns), inside, 0.0).to(tl.float32)


@triton.jit
def own_row(
    X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, row: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return gather(X, strides, b, h, row + tl.zeros([1, 1], tl.int32), tl.full([1, 1], 1, tl.int1), SIZE, WIDTH)


@triton.jit
def store_row(
    X: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, row: tl.tensor, values: tl.tensor, SIZE: tl.constexpr
) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(row_pointers(X, strides, b, h, row, columns), values.to(X.dtype.element_ty), columns < SIZE)


@triton.jit
def span_of(Offsets: tl.tensor, strides: ListingStrides, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Where the partners of a row start, and how many it has."""
    begin = tl.load(head_of(Offsets, strides, b, h) + row)
    return begin, (tl.load(head_of(Offsets, strides, b, h) + row + 1) - begin).to(tl.int32)


@triton.jit
def partners(Indices: tl.tensor, start: tl.tensor, count: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """-1 past the last. Loops ask one step early, so that the gathers need not wait."""
    places = start + tl.arange(0, STEP)[:, None]
    return tl.load(Indices + places, places < count, -1)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    """The host passes no floats, only their 32 bits."""
    return tl.cast(bits, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def dots(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a * b, 1, keep_dims=True)


@triton.jit
def forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Stats: tl.tensor,
    Offsets: tl.tensor, Indices: tl.tensor, Seed: tl.tensor,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, out_strides: Strides, scale_bits: tl.tensor,
    offset_strides: ListingStrides, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    STEP: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    scale = float_of(scale_bits)
    pair, i = tl.program_id(0) // queries, tl.program_id(0) % queries
    b, h = pair // heads, pair % heads
    begin, count = span_of(Offsets, offset_strides, b, h, i)
    q, random = own_row(Q, q_strides, b, h, i, DIM, DIM_BLOCK), dropout_keys(Seed, pair)
    peak, total, acc = tl.full([], -INF, tl.float32), 0.0, tl.zeros([1, VALUE_BLOCK], tl.float32)
    ahead = partners(Indices + begin, 0, count, STEP)
    for start in range(0, count, STEP):
        j, ahead = ahead, partners(Indices + begin, start + STEP, count, STEP)
        k = gather(K, k_strides, b, h // group, j, j >= 0, DIM, DIM_BLOCK)
        v = gather(V, v_strides, b, h // group, j, j >= 0, VALUE_DIM, VALUE_BLOCK)
        x = tl.where(j >= 0, dots(q, k) * scale, -INF)
        new_peak = tl.maximum(peak, tl.max(tl.max(x, 0), 0))
        shift = tl.where(new_peak == -INF, 0.0, new_peak)
        weights, decay, peak = tl.exp(x - shift), tl.exp(peak - shift), new_peak
        total = total * decay + tl.sum(tl.sum(weights, 0), 0)
        if DROP_BELOW > 0:
            weights *= dropout_factors(random, i, j)
        acc = acc * decay + tl.sum(weights * v, 0, keep_dims=True)
    total = tl.where(total == 0, 1.0, total)
    store_row(Out, out_strides, b, h, i, acc / total, VALUE_DIM)
    tl.store(Stats + pair.to(tl.int64) * 2 * queries + i, peak)
    tl.store(Stats + (pair.to(tl.int64) * 2 + 1) * queries + i, 1 / total)


@triton.jit
def pair_grads(
    score: tl.tensor, dused: tl.tensor, delta: tl.tensor, Stats: tl.tensor, queries: tl.tensor, i: tl.tensor,
    j: tl.tensor, random: DropoutKeys,
) -> tl.tuple:  # fmt: skip
    """The weights as they met the values, and the gradient of the logits."""
    peak, inverse = tl.load(Stats + i, i >= 0, 0.0), tl.load(Stats + queries + i, i >= 0, 0.0)
    weights = tl.where((i >= 0) & (j >= 0), tl.exp(score - peak) * inverse, 0.0)
    factors = dropout_factors(random, i, j) if DROP_BELOW > 0 else 1.0
    return weights * factors, weights * (dused * factors - delta)


@triton.jit
def query_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQ: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, Offsets: tl.tensor, Indices: tl.tensor, Seed: tl.tensor,
    q_strides: Strides, k_strides: Strides, v_strides: Strides,
    out_strides: Strides, dout_strides: Strides, dq_strides: Strides, scale_bits: tl.tensor,
    offset_strides: ListingStrides, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    STEP: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `Delta`, each row's `out . dout`."""
    scale = float_of(scale_bits)
    pair, i = tl.program_id(0) // queries, tl.program_id(0) % queries
    b, h = pair // heads, pair % heads
    begin, count = span_of(Offsets, offset_strides, b, h, i)
    q, random = own_row(Q, q_strides, b, h, i, DIM, DIM_BLOCK), dropout_keys(Seed, pair)
    dout = own_row(DOut, dout_strides, b, h, i, VALUE_DIM, VALUE_BLOCK)
    delta = tl.sum(dout * own_row(Out, out_strides, b, h, i, VALUE_DIM, VALUE_BLOCK))
    tl.store(Delta + tl.program_id(0), delta)
    Stats += pair.to(tl.int64) * 2 * queries
    dq, ahead = tl.zeros([1, DIM_BLOCK], tl.float32), partners(Indices + begin, 0, count, STEP)
    for start in range(0, count, STEP):
        j, ahead = ahead, partners(Indices + begin, start + STEP, count, STEP)
        k = gather(K, k_strides, b, h // group, j, j >= 0, DIM, DIM_BLOCK)
        v = gather(V, v_strides, b, h // group, j, j >= 0, VALUE_DIM, VALUE_BLOCK)
        _, dlogit = pair_grads(dots(q, k) * scale, dots(dout, v), delta, Stats, queries, i, j, random)
        dq += tl.sum(dlogit * k, 0, keep_dims=True)
    store_row(DQ, dq_strides, b, h, i, dq * scale, DIM)


@triton.jit
def key_grad_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, DK: tl.tensor, DV: tl.tensor,
    Stats: tl.tensor, Delta: tl.tensor, Offsets: tl.tensor, Indices: tl.tensor, Seed: tl.tensor,
    q_strides: Strides, k_strides: Strides, v_strides: Strides,
    dout_strides: Strides, dk_strides: Strides, dv_strides: Strides, scale_bits: tl.tensor,
    offset_strides: ListingStrides, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    STEP: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """One program serves all the query heads that share its key."""
    scale = float_of(scale_bits)
    kv_pair, j = tl.program_id(0) // keys, tl.program_id(0) % keys
    b, kv_head = kv_pair // (heads // group), kv_pair % (heads // group)
    k = own_row(K, k_strides, b, kv_head, j, DIM, DIM_BLOCK)
    v = own_row(V, v_strides, b, kv_head, j, VALUE_DIM, VALUE_BLOCK)
    dk, dv = tl.zeros([1, DIM_BLOCK], tl.float32), tl.zeros([1, VALUE_BLOCK], tl.float32)
    for member in range(group):
        h = kv_head * group + member
        first = (b * heads + h).to(tl.int64) * queries
        begin, count = span_of(Offsets, offset_strides, b, h, j)
        random, ahead = dropout_keys(Seed, b * heads + h), partners(Indices + begin, 0, count, STEP)
        for start in range(0, count, STEP):
            i, ahead = ahead, partners(Indices + begin, start + STEP, count, STEP)
            q = gather(Q, q_strides, b, h, i, i >= 0, DIM, DIM_BLOCK)
            dout = gather(DOut, dout_strides, b, h, i, i >= 0, VALUE_DIM, VALUE_BLOCK)
            delta = tl.load(Delta + first + i, i >= 0, 0.0)
            used, dlogit = pair_grads(
                dots(q, k) * scale, dots(dout, v), delta, Stats + 2 * first, queries, i, j, random
            )
            dv += tl.sum(used * dout, 0, keep_dims=True)
            dk += tl.sum(dlogit * q, 0, keep_dims=True)
    store_row(DK, dk_strides, b, kv_head, j, dk * scale, DIM)
    store_row(DV, dv_strides, b, kv_head, j, dv, VALUE_DIM)
