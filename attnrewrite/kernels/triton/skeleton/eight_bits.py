"""The softmax of the kernels in 8 bits. Nothing here makes a tensor, so Gluon can call it too.

Scores are products of int8, with a scale for each query and for each tile of centred keys. Weights and values are
float8 (E4M3), with a scale for each tile of values.

- A row's weights are taken relative to its greatest logit in the same tile, so a long tail is not rounded to zero.
- A float8 is nearly an exponential function of its own bits. So a weight's byte is its logit, scaled and rounded.
- Tensor cores add float8 products in about 14 bits. So each tile's product starts at zero, and is added in float32.

A row is *in doubt* if 8 bits may not do for it. The kernel only marks it, and one in half precision redoes its block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Inputs
from .constants import (
    DIM,
    FULL_FAST_EXP,
    FULL_GAIN,
    FULL_LINEAR,
    PARTIAL_FAST_EXP,
    PARTIAL_GAIN,
    PARTIAL_LINEAR,
    PTX,
    REVISIT,
    SLOPE,
)
from .formulas import logit_slope, masked_products
from .penalties import PENALTY
from .scalars import unfused_difference
from .softmax import PEAK_UNIT, TO_BITS, Running, needs_revisit
from .structures import Pairs
from .tiles import INF, LOG2E, masked_logits, real_keys

# Of queries and of keys. With it, a `PENALTY` lowers a logit by 16 or more, which leaves no weight.
LEAST_SCALE = tl.constexpr((16 / PENALTY.value / PARTIAL_GAIN) ** 0.5 if PARTIAL_LINEAR else 2.0**-40)
DEPTH = tl.constexpr(30 / TO_BITS.value)  # how far a tile's reference may lie below the row's peak
TOP_WEIGHT = tl.constexpr(256.0)  # that of a tile's greatest logit
# Its byte is 120. Between powers of two, a float8 lies 0.45 of a byte above the exponential on average.
TOP_BYTE = tl.constexpr(119.55)
HALF_STEP = tl.constexpr(2.0**-24)  # the least float16. The bits of a small multiple of it are that multiple
PER_BIT, TOP = tl.constexpr(8 * HALF_STEP.value), tl.constexpr(TOP_BYTE.value * HALF_STEP.value)
NOISE = tl.constexpr(14 * DIM**0.5)  # that rounding adds to a product, if typical numbers are 35 of 127
# The last bits of this float32 are its units. Adding an integer to them is faster than converting it.
CARRIER, BITS_OF_CARRIER = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
MAX_NOISE = tl.constexpr(0.4)  # of a logit
MAX_PEAK = tl.constexpr(2.0**15)


class Queries(NamedTuple):
    """A score is `product * scale * the keys' scale + offset`."""

    scale: tl.tensor
    offset: tl.tensor  # the product with the centre of the keys
    squares: tl.tensor  # the sum over the features


class Scales(NamedTuple):
    """Of one tile. Either is NaN if 8 bits cannot hold the tile."""

    of_keys: tl.tensor
    of_values: tl.tensor  # its logarithm to base 2


class Levels(NamedTuple):
    """For each row and the tiles so far. Its sums count in units of the last tile's reference and scale of values."""

    peak: tl.tensor
    reference: tl.tensor
    value_scale: tl.tensor  # as in `Scales`
    coarsest: tl.tensor  # the greatest scale of keys; without a `SLOPE`, the greatest step of each row's logits


class Weighed(NamedTuple):
    """One tile. The factors take the sums of earlier tiles to its units."""

    steps: tl.tensor  # the bytes of the weights times `HALF_STEP`, not yet rounded, and in `operand_order`
    total_factor: tl.tensor
    acc_factor: tl.tensor
    levels: Levels


@triton.jit
def to_int8(x: tl.tensor, inverse_scale: tl.tensor) -> tl.tensor:
    """Rounded to the nearest, by a sum whose last bits are its units."""
    return tl.fma(x, inverse_scale, 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def quantised_queries(q: tl.tensor, centre: tl.tensor) -> tl.tuple:
    wide = q.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1) * (1 / 127), LEAST_SCALE)
    queries = Queries(scale, tl.sum(wide * centre[None, :], 1), tl.sum(wide * wide, 1))
    return to_int8(wide, (1 / scale)[:, None]), queries


@triton.jit
def load_scales(TileScales: tl.tensor, tile: tl.tensor) -> Scales:
    return Scales(tl.load(TileScales + 2 * tile), tl.load(TileScales + 2 * tile + 1))


@triton.jit
def operand_order(tile: tl.tensor) -> tl.tensor:
    """Reorders the columns, so that a thread's own scores are what it must give to a product of 8 bits.

    It holds two of each 8 scores, and must give four adjacent weights of each 16. Values are stored in this order too.
    """
    return tile.reshape(tile.shape[0], tile.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def add_halves(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("add.rn.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def rounded_bytes(steps: tl.tensor) -> tl.tensor:
    """As int16, without PTX."""
    return tl.maximum(steps, 0.0).to(tl.float16).to(tl.int16, bitcast=True)


@triton.jit
def as_weights(steps: tl.tensor) -> tl.tensor:
    """As float8. A NaN stays one."""
    if PTX:
        FOUR: tl.constexpr = (
            "{ .reg .b32 a, b; cvt.rn.relu.f16x2.f32 a, $2, $1; cvt.rn.relu.f16x2.f32 b, $4, $3;"
            " prmt.b32 $0, a, b, 0x6420; }"
        )
        codes = tl.inline_asm_elementwise(FOUR, "=r,f,f,f,f", [steps], tl.int8, True, 4)
    else:
        codes = rounded_bytes(steps).to(tl.int8)
    return codes.to(tl.float8e4nv, bitcast=True)


@triton.jit
def total_of(steps: tl.tensor) -> tl.tensor:
    """Each row's sum of `as_weights`, over `TOP_WEIGHT`. The assembler rounds each pair only once for both.

    A float8 that is shifted by 7 bits is a float16 of 1/256 its value.
    """
    if PTX:
        TWO: tl.constexpr = "cvt.rn.relu.f16x2.f32 $0, $2, $1;"
        even, odd = steps.reshape(steps.shape[0], steps.shape[1] // 2, 2).split()
        halves = tl.reduce(tl.inline_asm_elementwise(TWO, "=r,f,f", [even, odd], tl.int32, True, 1) << 7, 1, add_halves)
        low, high = halves.to(tl.int16), (halves >> 16).to(tl.int16)
        total = low.to(tl.float16, bitcast=True).to(tl.float32) + high.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        weights = (rounded_bytes(steps) << 7).to(tl.float16, bitcast=True).to(tl.float32)
        total = tl.sum(tl.where(steps == steps, weights, steps), 1)
    return total


@triton.jit
def weigh(
    products: tl.tensor, levels: Levels, queries: Queries, scales: Scales, pairs: Pairs, FULL: tl.constexpr
) -> Weighed:
    """A logit is `x * slope + shift`. Where it is linear in the score, `x` stays the bare product."""
    GAIN: tl.constexpr = FULL_GAIN if FULL else PARTIAL_GAIN
    step, inside = queries.scale * scales.of_keys, real_keys(pairs.j, pairs.inputs)
    coarseness = scales.of_keys
    if FULL_LINEAR if FULL else PARTIAL_LINEAR:
        slope, shift = step * GAIN, queries.offset * GAIN
        if FULL:
            x, greatest = (products + BITS_OF_CARRIER).to(tl.float32, bitcast=True), tl.max(products, 1)
        else:  # a penalty is too great for the carrier
            products = masked_products(products, inside, pairs)
            x, greatest = products.to(tl.float32), tl.max(products, 1)
            shift = tl.where(greatest > -PENALTY // 2, shift, -INF)
        top = tl.fma(greatest.to(tl.float32), slope, shift) * PEAK_UNIT
        slope, shift = slope[:, None], tl.fma(slope, -CARRIER, shift) if FULL else shift
    else:
        score = tl.fma(products.to(tl.float32), step[:, None], queries.offset[:, None])
        if SLOPE == 0:
            coarseness = tl.max(tl.abs(step[:, None] * logit_slope(score, pairs)), 1)
        x, _ = masked_logits(score, inside, pairs, FULL)
        slope, shift, top = GAIN, 0.0, tl.max(x, 1) * (GAIN * PEAK_UNIT)
    peak = tl.maximum(levels.peak, top)
    reference = tl.maximum(top, peak - DEPTH)
    base = tl.where(reference == -INF, 0.0, reference)
    if FULL_FAST_EXP if FULL else PARTIAL_FAST_EXP:
        start = (shift * PEAK_UNIT - base) * (TO_BITS * PER_BIT) + TOP
        steps = tl.fma(x, slope * (LOG2E * PER_BIT), start[:, None])
    else:
        steps = tl.fma(unfused_difference(x, base[:, None]), LOG2E * PER_BIT, TOP)
    fall, value_scale = (levels.reference - base) * TO_BITS, scales.of_values + scales.of_keys * 0.0
    now = Levels(peak, reference, value_scale, tl.maximum(levels.coarsest, coarseness))
    return Weighed(operand_order(steps), tl.exp2(fall), tl.exp2(fall + (levels.value_scale - value_scale)), now)


@triton.jit
def first_levels(peak: tl.tensor) -> Levels:
    zero = tl.cast(0.0, tl.float32)
    return Levels(peak, peak, zero, tl.minimum(peak, zero) if SLOPE == 0 else zero)


@triton.jit
def in_true_units(acc: tl.tensor, total: tl.tensor, levels: Levels) -> Running:
    """After the last tile. The reference stands for the peak."""
    return Running(acc * (tl.exp2(levels.value_scale) * (1 / TOP_WEIGHT)), levels.reference, total)


@triton.jit
def doubts(
    checksum: tl.tensor, levels: Levels, queries: Queries, bound: tl.tensor, i: tl.tensor, inputs: Inputs,
    DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """1 for each row in doubt. `checksum` adds up its sums, and `bound` is as for `needs_revisit`."""
    real, noise = (
        i < inputs.lengths.queries,
        levels.coarsest * (NOISE if SLOPE == 0 else queries.scale * (SLOPE * NOISE)),
    )
    is_tame = ((tl.abs(levels.peak) < MAX_PEAK) | (levels.peak == -INF)) & (tl.abs(queries.offset) < INF)
    found = tl.where(real & ~(is_tame & (tl.abs(checksum) < INF) & (noise < MAX_NOISE)), 1.0, 0.0)
    if REVISIT:
        found = tl.maximum(found, needs_revisit(levels.peak, bound, real, DTYPE))
    return found
