"""Dropout as a hash of the position."""

from typing import NamedTuple

import triton
import triton.language as tl

from .constants import DROP_BELOW, DROP_SCALE


class DropoutKeys(NamedTuple):
    row: tl.tensor
    column: tl.tensor


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    """A bijection of 32 bits in which every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def dropout_keys(Seed: tl.tensor, pair: tl.tensor) -> DropoutKeys:
    """Two random words for one batch and head."""
    if Seed is not None:
        row_key, column_key, _, _ = tl.randint4x(tl.load(Seed), pair)
        keys = DropoutKeys(row_key.to(tl.uint32, bitcast=True), column_key.to(tl.uint32, bitcast=True))
    else:
        keys = DropoutKeys(pair, pair)
    return keys


@triton.jit
def dropout_factors(keys: DropoutKeys, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Every pass draws alike whatever its tiles are."""
    bits = scramble(scramble(i.to(tl.uint32) ^ keys.row) + (j.to(tl.uint32) ^ keys.column) * 0x61C88647)
    return tl.where((bits >> 1) < DROP_BELOW, 0.0, DROP_SCALE)
