"""Merges the results of programs that have split a row's keys among them. The first axis runs over such *parts*."""

import triton
import triton.language as tl

from ...skeleton.constants import SOFTMAX, VALUE_BLOCK
from ...skeleton.softmax import TO_BITS, Running
from ...skeleton.tiles import INF


@triton.jit
def share_of(peak: tl.tensor, higher: tl.tensor) -> tl.tensor:
    return tl.exp2((peak - tl.where(higher == -INF, 0.0, higher)) * TO_BITS)


@triton.jit
def no_parts(COUNT: tl.constexpr, ROWS: tl.constexpr) -> Running:
    total = tl.zeros([COUNT, ROWS], tl.float32)
    return Running(tl.zeros([COUNT, ROWS, VALUE_BLOCK], tl.float32), total - INF, total)


@triton.jit
def merged(old: Running, new: Running) -> Running:
    if SOFTMAX:
        peak = tl.maximum(old.peak, new.peak)
        a, b = share_of(old.peak, peak), share_of(new.peak, peak)
        both = Running(old.acc * a[:, :, None] + new.acc * b[:, :, None], peak, old.total * a + new.total * b)
    else:
        both = Running(old.acc + new.acc, old.peak, old.total)
    return both


@triton.jit
def as_one(parts: Running) -> Running:
    acc, peak, total = parts
    highest = tl.max(peak, 0)
    if SOFTMAX:
        shares = share_of(peak, highest[None, :])
        acc, total = acc * shares[:, :, None], total * shares
    return Running(tl.sum(acc, 0), highest, tl.sum(total, 0))
