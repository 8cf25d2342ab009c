"""The steps of a launch plan that prepare a kernel's inputs with PyTorch's own operators."""

from __future__ import annotations

from typing import cast

from torch import Tensor

from ...compat.symbols import sometimes
from ...runtime.plans import Buffer
from .launch import KernelDraft
from .layout import ALIGNMENT, has_aligned_rows


def readable(x: Buffer) -> Buffer:
    """The matrix itself if it `has_aligned_rows`, and else a copy that has. A broadcast axis stays one."""
    if has_aligned_rows(x):
        return x
    distinct = [n if sometimes(stride != 0) else 1 for n, stride in zip(x.shape[:3], x.strides, strict=False)]
    copy = x.new_empty([*distinct, width := x.size(3) + -x.size(3) % ALIGNMENT])
    cast(KernelDraft, x.draft).run(copy_padded, copy, x)
    return copy.expand(*x.shape[:3], width)


def filled(x: Buffer, value: int) -> Buffer:
    cast(KernelDraft, x.draft).run(Tensor.fill_, x, value)
    return x


def copy_padded(copy: Tensor, x: Tensor) -> None:
    """Its rows are padded with zeros. Where it has fewer of them, it takes the first."""
    copy[..., : x.size(-1)] = x[tuple(map(slice, copy.shape[:-1]))]
    copy[..., x.size(-1) :].zero_()
