"""A copy that no compiler removes.

A kernel keeps its inputs and its output for the backward pass, where the plain code mostly keeps other tensors. The
caller may therefore edit them in between, as in `out += x`, unless the kernel and the caller each have their own.
`clone` is not enough for that: Inductor drops it, or moves it into the backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..compat.fakes import PLAIN_TENSORS
from ..compat.symbols import hint
from .derivatives import Function, define


def snapshot(x: Tensor) -> Tensor:
    """Without a tracer, PyTorch's own operators take the host less time."""
    if type(x) not in PLAIN_TENSORS:
        return SNAPSHOT(x)
    return x.clone() if x.requires_grad else _copy(x)


def _copy(x: Tensor) -> Tensor:
    """A broadcast dimension stays one, so a mask that was expanded over the heads is copied once."""
    broadcast = [hint(stride) == 0 for stride in x.stride()]
    if not any(broadcast):
        return x.clone()
    distinct = x[tuple(slice(1 if repeats else None) for repeats in broadcast)]
    return distinct.clone().expand(x.shape).detach()


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, x: Tensor) -> Tensor:
        return run(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


SNAPSHOT = define("snapshot(Tensor x) -> Tensor", _copy, _copy, _Snapshot.apply)
