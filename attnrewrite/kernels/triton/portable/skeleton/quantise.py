"""Writes keys as int8 and values as float8, tile by tile in the order in which they are visited.

The centre of a head's keys is taken out first. Any vector would do, as each query adds its product with it back.
"""

import triton
import triton.language as tl

from ...arguments import Inputs, Strides
from ...skeleton.constants import DIM, DIM_BLOCK, PTX, SPATIAL, VALUE_BLOCK, VALUE_DIM
from ...skeleton.early import await_inputs
from ...skeleton.eight_bits import LEAST_SCALE, operand_order, to_int8
from ...skeleton.formulas import place
from ...skeleton.rows import aligned_strides, load_rows, row_pointers
from ...skeleton.structures import KEY_SIDE
from ...skeleton.tiles import INF

SAMPLED_KEYS = tl.constexpr(32)
BOX = tl.constexpr(64)
# The most by which a tile's greatest number may exceed that of one of its tokens. Pretrained models reach 10 and 112.
KEY_SPREAD, VALUE_SPREAD = tl.constexpr(32.0), tl.constexpr(1024.0)
MAX_VALUE = tl.constexpr(2.0**24)  # with its inverse, it bounds the factors between the sums of two tiles


@triton.jit
def centre_of(K: tl.tensor, strides: Strides, b: tl.tensor, h: tl.tensor, inputs: Inputs) -> tl.tensor:
    """The mean of a sample. Steps of the golden ratio follow no period of a grid."""
    places = (tl.arange(1, 1 + SAMPLED_KEYS) * 40503 % 2**16).to(tl.int64)
    rows, columns = (places * inputs.lengths.keys >> 16).to(tl.int32), tl.arange(0, DIM_BLOCK)[None, :]
    pointers = row_pointers(K, aligned_strides(strides), b, h, rows[:, None], columns)
    sample = tl.load(pointers, columns < DIM, 0.0).to(tl.float32)
    return tl.sum(tl.where(tl.abs(sample) < INF, sample, 0.0), 0) * (1 / SAMPLED_KEYS)


@triton.jit
def greatest_if_even(stored: tl.tensor, given: tl.tensor, SPREAD: tl.constexpr) -> tl.tensor:
    """The greatest magnitude to be `stored`. NaN if it is not finite, or would drown a token that is not zero."""
    greatest, own = tl.max(tl.max(tl.where(stored == stored, tl.abs(stored), INF), 1), 0), tl.max(tl.abs(given), 1)
    return tl.where(greatest < SPREAD * tl.min(tl.where(own > 0, own, INF), 0), greatest, float("nan"))


@triton.jit
def to_float8(x: tl.tensor) -> tl.tensor:
    """Triton's interpreter drops the carry where a number rounds up to a power of two."""
    if PTX:
        codes = x.to(tl.float8e4nv)
    else:
        bits = ((tl.abs(x) * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True) + 64) >> 7
        codes = (bits + tl.where(x < 0, 128, 0)).to(tl.int8).to(tl.float8e4nv, bitcast=True)
    return codes


@triton.jit
def quantise_kernel(
    K: tl.tensor, V: tl.tensor, Keys: tl.tensor, Values: tl.tensor, TileScales: tl.tensor, Centres: tl.tensor,
    inputs: Inputs, k_strides: Strides, v_strides: Strides, key_heads: tl.tensor, tile_count: tl.tensor,
    OTHER: tl.constexpr, DIGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Even programs take a tile of keys, and odd ones a tile of values, which they transpose.

    Heads run fastest, as they are adjacent in most layouts.
    """
    item, offsets = tl.program_id(0) // 2, tl.arange(0, OTHER)[:, None]
    h, tile, b = item % key_heads, item // key_heads % tile_count, item // key_heads // tile_count
    pair = (b * key_heads + h).to(tl.int64)
    number, start = pair * tile_count + tile, tile * OTHER
    if SPATIAL:  # a tile may span two boxes
        start += offsets // BOX * BOX
    await_inputs()
    if tl.program_id(0) % 2 == 0:
        k = load_rows(K, k_strides, b, h, start, inputs, KEY_SIDE, OTHER, DIM, DIM_BLOCK, False).to(tl.float32)
        centre, features = centre_of(K, k_strides, b, h, inputs), tl.arange(0, DIM_BLOCK)
        centred = tl.where(place(start, offsets, KEY_SIDE).token < inputs.lengths.keys, k - centre[None, :], 0.0)
        scale = tl.maximum(greatest_if_even(centred, k, KEY_SPREAD) * (1 / 127), LEAST_SCALE, tl.PropagateNan.ALL)
        tl.store(Keys + (number * OTHER + offsets) * DIM_BLOCK + features[None, :], to_int8(centred, 1 / scale))
        tl.store(Centres + pair * DIM_BLOCK + features, centre, tile == 0)
    else:
        v = load_rows(V, v_strides, b, h, start, inputs, KEY_SIDE, OTHER, VALUE_DIM, VALUE_BLOCK, False).to(tl.float32)
        greatest = greatest_if_even(v, v, VALUE_SPREAD)
        scale = tl.where(greatest < MAX_VALUE, tl.maximum(greatest, 1 / MAX_VALUE) * (1 / 448), float("nan"))
        lines = number * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[:, None]
        codes = operand_order(tl.trans(to_float8(v * (1 / scale))))
        tl.store(Values + lines * OTHER + tl.arange(0, OTHER)[None, :], codes)
        scale = tl.log2(scale)
    tl.store(TileScales + 2 * number + tl.program_id(0) % 2, scale)
