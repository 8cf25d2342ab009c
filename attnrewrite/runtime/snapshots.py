"""A copy that no compiler removes.

A kernel keeps its inputs and its output for the backward pass, where the plain code mostly keeps other tensors. The
caller may therefore edit them in between, as in `out += x`, unless the kernel and the caller each have their own.
`clone` is not enough for that: Inductor drops it, or moves it into the backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import OneLevelFunction, apply_at_this_level, has_tangents, is_transformed, primal_and_tangent
from ..compat.fakes import PLAIN_TENSORS
from ..compat.symbols import hint
from .library import LIBRARY, Function, register


def snapshot(x: Tensor) -> Tensor:
    """Without a tracer, PyTorch's own operators take the host less time."""
    if type(x) not in PLAIN_TENSORS or is_transformed([x]):
        return SNAPSHOT(x)
    return x.clone() if x.requires_grad else _copy(x)


def _copy(x: Tensor) -> Tensor:
    """A broadcast dimension stays one, so a mask that was expanded over the heads is copied once."""
    broadcast = [hint(stride) == 0 for stride in x.stride()]
    if not any(broadcast):
        return x.detach().clone()
    distinct = x[tuple(slice(1 if repeats else None) for repeats in broadcast)]
    return distinct.clone().expand(x.shape).detach()


def _with_autograd(run: Function, x: Tensor) -> Tensor:
    """The tangent is copied here. In `jvp`, forward mode is off, and it would lose its own tangents."""
    tangent = SNAPSHOT(primal_and_tangent(x)[1]) if has_tangents([x]) else None
    return apply_at_this_level(_Snapshot, (run(x), tangent), x)


class _Snapshot(OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, copies: tuple[Tensor, Tensor | None], x: Tensor) -> Tensor:
        copy, ctx.tangent = copies
        return copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> Tensor:
        copy, ctx.tangent = ctx.tangent, None
        return copy


SNAPSHOT = register("snapshot(Tensor x) -> Tensor", _copy, _copy, _with_autograd)
torch.library.register_vmap(SNAPSHOT, lambda _, axes, x: (SNAPSHOT(x), axes[0]), lib=LIBRARY)
