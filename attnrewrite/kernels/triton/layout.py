"""How queries, keys, values and their gradients reach the kernels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

ALIGNMENT = 8  # elements: 16 bytes in half precision


def widths(dim: int, value_dim: int) -> tuple[int, int]:
    """The widths of a tile of keys and a tile of values: powers of two, and equal unless both are 64 or more.

    Narrower tiles of unequal width differ in their layout in shared memory. If they also share an address there,
    ptxas 12.8 drops that address from the operand of a Hopper matrix instruction.
    """
    padded = [max(16, 1 << (n - 1).bit_length()) for n in (dim, value_dim)]
    least = min(64, max(padded))
    return max(padded[0], least), max(padded[1], least)


def is_aligned(x: Tensor) -> bool:
    batch, head, row, column = x.stride()
    return column == 1 and not (batch | head | row | x.size(3)) % ALIGNMENT and not x.data_ptr() % 16


def readable(x: Tensor) -> Tensor:
    """The tensor if its rows can be loaded in wide, pipelined pieces, and else a zero-padded copy whose rows can."""
    if is_aligned(x):
        return x
    copy = x.new_zeros((*x.shape[:3], x.size(3) + -x.size(3) % ALIGNMENT))
    copy[..., : x.size(3)] = x
    return copy


def descriptor(x: Tensor, rows: int, width: int) -> Any:
    """What the copy engine (TMA) needs to move blocks of this tensor, or None if it cannot."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    strides = x.stride()
    return TensorDescriptor(x, x.shape, strides, [1, 1, rows, width]) if all(strides) and is_aligned(x) else None


def needs_wide_offsets(tensors: Iterable[Tensor]) -> bool:
    return any(x.untyped_storage().nbytes() >= 2**31 * x.element_size() for x in tensors)
