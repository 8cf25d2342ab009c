"""How queries, keys, values, their gradients and the statistics of rows lie in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 8  # elements: 16 bytes in half precision
PITCH = 16  # vectors over the queries are padded with zeros to a multiple of this, so that they load in wide pieces


class Statistic(IntEnum):
    """What the forward pass leaves for each row, if the backward pass needs it. A huge fill would swallow the sum."""

    MAX = 0
    LOG2_SUM = 1
    LOG2_TOTAL = 2  # both in one
    REVISITED = 3


class Layout(NamedTuple):
    """All that a launch depends on in a tensor, its values and its address aside."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int

    @property
    def is_aligned(self) -> bool:
        batch, head, row, column = self.strides_with(ALIGNMENT)
        return column == 1 and not (batch | head | row | self.shape[3]) % ALIGNMENT and not self.misalignment

    def strides_with(self, idle: int) -> list[int]:
        """The strides, with `idle` wherever an axis of length 1 makes a stride arbitrary."""
        return [stride if n > 1 else idle for n, stride in zip(self.shape, self.strides, strict=True)]

    def padded(self, batch: int, limit: int) -> Layout:
        """Jagged sequences as a batch, in which a sequence's start takes the place of `b`."""
        _, head, row, column = self.strides_with(ALIGNMENT)
        return self._replace(shape=(batch, self.shape[1], limit, self.shape[3]), strides=(row, head, row, column))

    @property
    def chunk(self) -> tuple[int, int] | None:
        """The dimension whose lines all start at a multiple of 16 bytes, and the elements in 16 bytes.

        Memory is allocated in larger units, so the rest of a line's last 16 bytes can be read.
        """
        elements = 16 // self.dtype.itemsize
        loose = [dim for dim, n in enumerate(self.shape) if n > 1 and self.strides[dim] % elements]
        fits = len(loose) == 1 and self.strides[loose[0]] == 1 and not self.misalignment
        return (loose[0], elements) if fits else None


def layout_of(x: Tensor) -> Layout:
    return Layout(x.shape, x.stride(), x.dtype, x.data_ptr() % 16)


def needs_wide_offsets(layouts: Iterable[Layout]) -> bool:
    return any(sum(n * stride for n, stride in zip(x.shape, x.strides, strict=True)) >= 2**31 for x in layouts)


def widths(dim: int, value_dim: int) -> tuple[int, int]:
    """The widths of a tile of keys and a tile of values: powers of two, and equal unless both are 64 or more.

    Narrower tiles of unequal width differ in their layout in shared memory. If they also share an address there,
    ptxas 12.8 drops that address from the operand of a Hopper matrix instruction.
    """
    padded = [max(16, 1 << (n - 1).bit_length()) for n in (dim, value_dim)]
    least = min(64, max(padded))
    return max(padded[0], least), max(padded[1], least)


def readable(x: Tensor) -> Tensor:
    """The tensor if its rows can be loaded in wide, pipelined pieces, and else a zero-padded copy whose rows can."""
    if layout_of(x).is_aligned:
        return x
    distinct = x[tuple(slice(None if stride else 1) for stride in x.stride()[:3])]
    copy = x.new_zeros((*distinct.shape[:3], x.size(3) + -x.size(3) % ALIGNMENT))
    copy[..., : x.size(3)] = distinct
    return copy.expand(*x.shape[:3], -1)


def is_describable(layout: Layout) -> bool:
    """Whether the copy engine (TMA) can move its tiles."""
    *outer, last = layout.strides_with(16)
    aligned = all(n > 0 and n * layout.dtype.itemsize % 16 == 0 for n in outer)
    return aligned and last == 1 and not layout.misalignment


def describer(layout: Layout, rows: int, width: int, jagged: bool, gluon: bool) -> Callable[[Tensor], Any]:
    """Describes tensors of this layout to the copy engine."""
    from triton.tools.ragged_tma import create_ragged_descriptor
    from triton.tools.tensor_descriptor import TensorDescriptor

    dtype = torch.uint8 if layout.dtype == torch.bool else layout.dtype
    if jagged:
        stand_in = torch.empty_strided(layout.shape[1:], layout.strides[1:], dtype=dtype, device="meta")
        model = create_ragged_descriptor(stand_in, [1, rows, width], ragged_dim=1)
    else:
        block = [*[1] * (len(layout.shape) - 2), rows, width]
        model = TensorDescriptor(
            torch.empty(0, dtype=dtype, device="meta"), layout.shape, layout.strides_with(16), block
        )
    if gluon:
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia import hopper

        shared = NVMMASharedLayout(min(128, width * dtype.itemsize), 8 * dtype.itemsize, len(model.shape))
        model = hopper.TensorDescriptor(model.base, model.shape, model.strides, model.block_shape, shared)
    kind, checked, as_bytes = type(model), vars(model), dtype != layout.dtype

    def describe(x: Tensor) -> Any:
        descriptor = object.__new__(kind)  # skips the checks, which take longer than the launch
        vars(descriptor).update(checked, base=x.view(dtype) if as_bytes else x)
        return descriptor

    return describe
