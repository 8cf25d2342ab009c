"""How queries, keys, values, their gradients and the statistics of rows lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import always, sometimes
from ...runtime.driver import SMALL_TENSOR_BYTES
from ...runtime.numbers import Size
from ...runtime.plans import Buffer
from .arguments import Strided

ALIGNMENT = 8  # elements: 16 bytes in half precision
MAX_TILE_WIDTH = 256  # features. A head with more is *wide*, and has schemes of its own
MAX_DIM = 1024
FOLDED_HEADS = 2**30  # see `Descriptor.in_boxes`
PITCH = 16  # vectors over the queries are padded with zeros to a multiple of this, so that they load in wide pieces


class Statistic(IntEnum):
    """What the forward pass leaves for each row, if the backward pass needs it. A huge fill would swallow the sum."""

    MAX = 0  # or a number near it, in bits or in natural units; see `skeleton/softmax.py`
    LOG2_SUM = 1
    LOG2_TOTAL = 2  # both in one
    MARK = 3  # 1 if the row was revisited; at a site that `MARKS_HUGE_ROWS`, `LOG2_TOTAL` or NaN


class Moment(IntEnum):
    """What the kernel for a tangent leaves for each row, beside the statistics."""

    MEAN = 0  # of the logits' tangents under the weights, which is the tangent of the logsumexp
    DELTA = 1  # `out . dout`, less the gradient of the logsumexp
    TDELTA = 2  # the tangent of that


@dataclass(frozen=True)
class Unspecialised:
    """An integer argument that never calls for a new kernel, whatever its value."""

    value: Size


def strides_with(x: Buffer, idle: int) -> list[Size]:
    """The strides, with `idle` wherever an axis of length 1 makes a stride arbitrary."""
    return [stride if sometimes(n > 1) else idle for n, stride in zip(x.shape, x.strides, strict=True)]


def has_aligned_rows(x: Buffer) -> bool:
    """Whether its rows can be loaded in wide, pipelined pieces."""
    batch, head, row, column = strides_with(x, ALIGNMENT)
    aligned = (always(n % ALIGNMENT == 0) for n in (x.size(3), row, head, batch))
    return always(column == 1) and all(aligned) and x.starts_aligned


def chunk_of(x: Buffer) -> tuple[int, int] | None:
    """The dimension whose lines all start at a multiple of 16 bytes, and the elements in 16 bytes.

    Memory is allocated in larger units, so the rest of a line's last 16 bytes can be read.
    """
    elements = 16 // x.itemsize
    loose = [dim for dim, n in enumerate(x.shape) if sometimes(x.strides[dim] % elements != 0) and sometimes(n > 1)]
    fits = len(loose) == 1 and always(x.strides[loose[0]] == 1) and x.starts_aligned
    return (loose[0], elements) if fits else None


def captured(
    tensors: Sequence[Buffer], matrices: Iterable[int], lengths_vary: bool
) -> tuple[tuple[Strided, ...], tuple[tuple[int, int] | None, ...]]:
    """The captured tensors as a kernel takes them, and `chunk_of` each.

    Where lengths vary, only those in the slots `matrices` are worth a kernel for their alignment.
    """
    loose = set(range(len(tensors))) - set(matrices) if lengths_vary else set()
    strides = [
        tuple(Unspecialised(n) if slot in loose and sometimes(n != 1) else n for n in x.strides)
        for slot, x in enumerate(tensors)
    ]
    chunks = tuple(None if slot in loose else chunk_of(x) for slot, x in enumerate(tensors))
    return tuple(map(Strided, tensors, strides)), chunks


def last_offset(x: Buffer) -> Size:
    return sum((n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True))


def needs_wide_offsets(tensors: Iterable[Buffer]) -> bool:
    """The margin covers loads that finish an aligned piece."""
    return any(sometimes(last_offset(x) >= 2**31 - 64) for x in tensors)


def widths(dim: int, value_dim: int) -> tuple[int, int]:
    """The widths of a tile of keys and a tile of values: powers of two, and equal unless both are 64 or more.

    Narrower tiles of unequal width differ in their layout in shared memory. If they also share an address there,
    ptxas 12.8 drops that address from the operand of a Hopper matrix instruction.
    """
    padded = [max(16, 1 << (n - 1).bit_length()) for n in (dim, value_dim)]
    least = min(64, max(padded))
    return max(padded[0], least), max(padded[1], least)


def is_describable(x: Buffer) -> bool:
    """Whether TMA, the copy engine of Hopper, can move its tiles."""
    *outer, last = strides_with(x, 16)
    return last == 1 and x.starts_aligned and all(n > 0 and n % (16 // x.itemsize) == 0 for n in outer)


def can_fold_heads(x: Buffer) -> bool:
    """Whether `Descriptor.in_boxes` takes it, given that it `is_describable`."""
    batch, head = _outer_strides(x)
    return batch % head == 0 and batch // head * x.size(0) + x.size(1) < FOLDED_HEADS


def _outer_strides(x: Buffer) -> tuple[Size, Size]:
    batch, head, _, _ = strides_with(x, 16)
    return batch if x.size(0) > 1 else 0, head if x.size(1) > 1 else batch


def _is_small(x: Buffer) -> bool:
    return last_offset(x) < SMALL_TENSOR_BYTES // x.itemsize


@dataclass(frozen=True)
class Descriptor:
    """A tensor as TMA takes it, in blocks that span the last axes."""

    base: Buffer
    shape: Sequence[Size]
    strides: Sequence[Size]
    block: tuple[int, ...]
    gluon: bool
    is_small: bool

    @staticmethod
    def of(x: Buffer, rows: int, width: int, gluon: bool, jagged: bool = False) -> Descriptor:
        """For jagged sequences it has the axes that `triton.tools.ragged_tma` counts on to keep a tile in its own."""
        if not jagged:
            return Descriptor(x, x.shape, strides_with(x, 16), (rows, width), gluon, _is_small(x))
        _, head, row, _ = strides_with(x, 16)
        shape = 0x7FFF0000, 0x7FFF0000, x.size(1), 2**30, x.size(3)
        return Descriptor(x, shape, (2**34 - row, row, head, row, 1), (rows, width), gluon, False)

    @staticmethod
    def in_boxes(x: Buffer, grid: Sequence[int], box: Sequence[int], width: int) -> Descriptor:
        """Batch and heads share the first axis. Its length, less `FOLDED_HEADS`, gives the step of the batch."""
        (batch, head), row = _outer_strides(x), x.strides[2]
        steps = [row * math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        shape = FOLDED_HEADS + batch // head, *grid, x.size(3)
        return Descriptor(x, shape, (head, *steps, 1), (*box, width), True, _is_small(x))

    def example(self) -> Any:
        """What Triton builds a kernel for. Only the dtype and the tile count."""
        dtype, rank = torch.uint8 if self.base.dtype == torch.bool else self.base.dtype, len(self.shape)
        return self.describe(torch.empty(0, dtype=dtype, device="meta"), [1] * rank, [*[16] * (rank - 1), 1])

    def describe(self, base: Tensor, shape: list[int], strides: list[int]) -> Any:
        """As Triton's own object."""
        from triton.tools.tensor_descriptor import TensorDescriptor

        described = base, shape, strides, [*[1] * (len(shape) - len(self.block)), *self.block]
        if not self.gluon:
            return TensorDescriptor(*described)
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia import hopper

        shared = NVMMASharedLayout(min(128, self.block[-1] * base.itemsize), 8 * base.itemsize, len(shape))
        return hopper.TensorDescriptor(*described, shared)
