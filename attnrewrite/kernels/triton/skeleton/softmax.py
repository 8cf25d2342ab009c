"""The online softmax that every forward kernel shares. Nothing here makes a tensor, so Gluon can call it too.

At a score of 1e7 one rounding changes a weight by a factor of two. So every tile of every pass must round a row's
exponents alike, and its maximum `peak` and its sum `total` are stored apart. There are two formulas:

- exact: `exp2((logit - peak) * log2(e))`, with the logit rounded first.
- fast: `exp2(score * c - peak)` by one multiply-add, with `peak` in bits. That `peak` is rounded does no harm, as the
  whole row shares it.

Two kinds of site take the fast formula with `peak` in natural units. Under a soft cap no score is huge. With finite
fills, only full tiles are fast, and a head with huge scores is revisited with every tile counted as partial.

On Hopper, `peak` may lag a little behind the maximum; see `weighing.py` there.

The gradient of the keys would pay for reading both numbers with every tile. So a site that `MARKS_HUGE_ROWS` also
stores their rounded sum as the row's mark, or NaN where that is too coarse. Only a NaN makes the kernel read both.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Inputs, Sinks
from .constants import (
    DROP_BELOW,
    FULL_FAST_EXP,
    FULL_GAIN,
    FULL_TILES,
    GATED,
    GLUON,
    LAGGING_PEAK,
    MAPPED,
    MARKS_HUGE_ROWS,
    PADDING,
    PADDING_COUNTS,
    PARTIAL_FAST_EXP,
    PARTIAL_GAIN,
    PEAK_IN_BITS,
    ROW_LOG2_SUM,
    ROW_LOG2_TOTAL,
    ROW_MARK,
    ROW_MAX,
    SOFTMAX,
    STATISTICS,
    UNDERFLOW,
    ZERO_NAN_ROWS,
)
from .dropout import DropoutKeys, dropout_factors
from .formulas import ceiling
from .scalars import approximate, unfused_difference
from .structures import Pairs
from .tiles import INF, LOG2E, gates, masked_logits, pitch_of, real_keys, store_vector

PEAK_UNIT = tl.constexpr(LOG2E if PEAK_IN_BITS else 1.0)  # a logit times this compares with `peak`
TO_BITS = tl.constexpr(1.0 if PEAK_IN_BITS else LOG2E)
HUGE_BITS = tl.constexpr(2.0**12)  # up to here, a rounded logsumexp gives weights as precise as float16
MAX_LAGGING_PEAK = tl.constexpr(2.0**10)  # with the exact formula, a larger peak is always the row's maximum
MAX_LAGGING_WEIGHT = tl.constexpr(2.0**10)  # fits float16, and a key that takes all the weight still becomes the peak
LAG = tl.constexpr(math.log(MAX_LAGGING_WEIGHT.value) + 1)  # more than a logit can exceed a lagging peak by


class Running(NamedTuple):
    """For each row and the tiles so far: the weighted sum of values, the greatest logit and the sum of weights."""

    acc: tl.tensor
    peak: tl.tensor
    total: tl.tensor


class Logits(NamedTuple):
    """Those of one tile as `masked_logits` gives them, with each row's greatest so far."""

    x: tl.tensor
    peak: tl.tensor
    allowed: tl.tensor


@triton.jit
def load_sink(Sink: Sinks, b: tl.tensor, h: tl.tensor, i: tl.tensor, inputs: Inputs) -> tl.tensor:
    """In the unit of `peak`."""
    head = tl.cast(b, tl.int64) * Sink.batch_stride + tl.cast(h, tl.int64) * Sink.head_stride
    sink = tl.load(Sink.pointer + (head + i.to(tl.int64) * Sink.row_stride), i < inputs.lengths.queries, 0.0)
    sink = sink.to(tl.float32)
    return tl.fma(sink, PEAK_UNIT, 0.0) if PEAK_IN_BITS else sink  # a plain product could go unrounded


@triton.jit
def empty_rows(Sink: Sinks, b: tl.tensor, h: tl.tensor, i: tl.tensor, inputs: Inputs) -> tl.tuple:
    """The maximum and the sum before any key."""
    zeros = (i * 0).to(tl.float32)
    if Sink is not None:  # noqa: SIM108, as Triton would trace both sides
        state = load_sink(Sink, b, h, i, inputs), zeros + 1
    else:
        state = zeros - INF, zeros
    return state


@triton.jit
def fast_exponent(x: tl.tensor, bits: tl.tensor, FULL: tl.constexpr) -> tl.tensor:
    """Left to itself, the compiler fuses this in some tiles only. A factor of -1 is free, unlike Triton's minus."""
    return tl.fma(x, (FULL_GAIN if FULL else PARTIAL_GAIN) * LOG2E, bits * -1.0)


@triton.jit
def raised_peak(peak: tl.tensor, x: tl.tensor, FULL: tl.constexpr) -> tl.tensor:
    return tl.maximum(peak, tl.max(x, 1) * ((FULL_GAIN if FULL else PARTIAL_GAIN) * PEAK_UNIT))


@triton.jit
def find_logits(score: tl.tensor, peak: tl.tensor, pairs: Pairs, FULL: tl.constexpr) -> Logits:
    x, allowed = masked_logits(score, real_keys(pairs.j, pairs.inputs), pairs, FULL)
    return Logits(x, raised_peak(peak, x, FULL) if SOFTMAX else peak, allowed)


@triton.jit
def exponentiate(logits: Logits, old_peak: tl.tensor, FULL: tl.constexpr) -> tl.tuple:
    """The weights as the sum counts them, and the factor for what earlier tiles gave."""
    if SOFTMAX:
        shift = tl.where(logits.peak == -INF, 0.0, logits.peak)
        if FULL_FAST_EXP if FULL else PARTIAL_FAST_EXP:
            weights = tl.exp2(fast_exponent(logits.x, (shift * TO_BITS)[:, None], FULL))
        else:
            weights = tl.exp2(unfused_difference(logits.x, shift[:, None]) * LOG2E)
        decay = tl.exp2((old_peak - shift) * TO_BITS)
    else:
        weights, decay = logits.x, old_peak
    return weights, decay


@triton.jit
def as_used(weights: tl.tensor, allowed: tl.tensor, pairs: Pairs, random: DropoutKeys) -> tl.tensor:
    """After the gate and the dropout."""
    if GATED:
        weights *= gates(allowed, pairs)
    if DROP_BELOW > 0:
        weights *= dropout_factors(random, pairs.i, pairs.j)
    return weights


@triton.jit
def weigh(
    score: tl.tensor, peak: tl.tensor, total: tl.tensor, pairs: Pairs, random: DropoutKeys, FULL: tl.constexpr
) -> tl.tuple:
    """One tile's weights, the factor for what earlier tiles gave, and the new maximum and sum."""
    logits = find_logits(score, peak, pairs, FULL)
    weights, decay = exponentiate(logits, peak, FULL)
    if SOFTMAX:
        total = total * decay + tl.sum(weights, 1)
    return as_used(weights, logits.allowed, pairs, random), decay, logits.peak, total


@triton.jit
def decayed(acc: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return acc * decay[:, None] if SOFTMAX else acc


@triton.jit
def score_bound(q: tl.tensor, KeyNorm: tl.tensor, kv_pair: tl.tensor) -> tl.tensor:
    wide = q.to(tl.float32)
    return bound_by_norms(tl.sum(wide * wide, 1), KeyNorm, kv_pair)


@triton.jit
def bound_by_norms(squares: tl.tensor, KeyNorm: tl.tensor, kv_pair: tl.tensor) -> tl.tensor:
    """By Cauchy-Schwarz, from the sum of squares of each query. The margin covers rounding."""
    return tl.sqrt(squares) * tl.load(KeyNorm + kv_pair) * 1.01


@triton.jit
def needs_revisit(peak: tl.tensor, bound: tl.tensor, real: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """1 for a row in which skipped tiles count, or in which the fast formula is off by the rounding of `DTYPE`."""
    needs = ~(peak > ceiling(bound) + UNDERFLOW)
    if FULL_FAST_EXP and (MAPPED or FULL_TILES):
        needs |= tl.abs(peak) > (2.0**15 if DTYPE.is_bf16() else 2.0**12)
    return tl.where(real & needs, 1.0, 0.0)


@triton.jit
def add_padding(acc: tl.tensor, peak: tl.tensor, total: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Keys with one logit and no value. A row with no other key stays empty, and gives zeros as it is."""
    counted = (count > 0) & (peak > -INF)
    new_peak = tl.where(counted, tl.maximum(peak, PADDING), peak)
    decay = tl.where(counted, tl.exp2((peak - new_peak) * TO_BITS), 1.0)
    share = tl.exp2((-new_peak + PADDING) * TO_BITS)  # Triton 3.8 cannot interpret a constant minus a tensor
    return acc * decay[:, None], new_peak, total * decay + tl.where(counted, count * share, 0.0)


@triton.jit
def settled(acc: tl.tensor, peak: tl.tensor, total: tl.tensor, inputs: Inputs) -> Running:
    """After the last tile. `acc` becomes the output."""
    if PADDING_COUNTS:
        acc, peak, total = add_padding(acc, peak, total, inputs.sequence.padding)
    total = tl.where(total == 0, 1.0, total)
    peak = tl.where(peak == -INF, INF, peak)  # marks a row without keys, and gives it no weight in the backward pass
    if ZERO_NAN_ROWS:
        broken = total != total
        acc = tl.where(broken[:, None], 0.0, acc)
        peak, total = tl.where(broken, INF, peak), tl.where(broken, 1.0, total)
    return Running(decayed(acc, 1 / total), peak, total)


@triton.jit
def store_statistics(
    peak: tl.tensor, total: tl.tensor, revisited: tl.tensor, Stats: tl.tensor, pair: tl.tensor, i: tl.tensor,
    inputs: Inputs,
) -> None:  # fmt: skip
    """Of rows that are `settled`."""
    pitch = pitch_of(inputs)
    Stats += pair * STATISTICS * pitch
    if SOFTMAX:
        bits = approximate("lg2.approx.ftz.f32 $0, $1;", total) if GLUON else tl.log2(total)  # good to 2^-22
        rounded = peak * TO_BITS + bits
        if LAGGING_PEAK and not PARTIAL_FAST_EXP:  # the backward pass counts on no logit lying above the maximum
            lags = tl.abs(peak) < 2 * MAX_LAGGING_PEAK
            above = tl.where(lags, peak + LAG, peak)
            peak, bits = above, bits - tl.where(lags, above - peak, 0.0) * LOG2E
        store_vector(Stats + ROW_LOG2_TOTAL * pitch, i, rounded, inputs)
        store_vector(Stats + ROW_MAX * pitch, i, peak, inputs)
        store_vector(Stats + ROW_LOG2_SUM * pitch, i, bits, inputs)
    if MARKS_HUGE_ROWS:
        huge = (tl.abs(rounded) > HUGE_BITS) & (peak != INF)
        store_vector(Stats + ROW_MARK * pitch, i, tl.where(huge, float("nan"), rounded), inputs)
    elif revisited is not None:
        store_vector(Stats + ROW_MARK * pitch, i, revisited, inputs)


@triton.jit
def finish(
    acc: tl.tensor, peak: tl.tensor, total: tl.tensor, revisited: tl.tensor, Stats: tl.tensor, pair: tl.tensor,
    i: tl.tensor, inputs: Inputs,
) -> tl.tensor:  # fmt: skip
    """Stores the statistics of the rows, and gives their output."""
    out, peak, total = settled(acc, peak, total, inputs)
    store_statistics(peak, total, revisited, Stats, pair, i, inputs)
    return out
