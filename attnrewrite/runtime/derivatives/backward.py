"""Lets the backward pass of an ordinary call be differentiated, though its forward pass did not know of that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.autograd import has_tangents, in_forward_ad, in_func_transform, is_transformed
from .operator import derive, recorded
from .request import Derived, Request

Ordinary = Callable[[], Sequence[Tensor | None]]  # gives the gradient of each variable by the kernel's own pass


def goes_further(*upstream: Tensor | None) -> bool:
    """Whether the backward pass that is running is itself differentiated or mapped."""
    return torch.is_grad_enabled() or in_func_transform() or (in_forward_ad() and has_tangents(upstream))


def differentiable_gradients(
    request: Request, upstream: Sequence[Any], needs: Sequence[bool], ordinary: Ordinary | None = None
) -> list[Tensor | None]:
    """For each variable. `ordinary` spares a second forward pass."""
    request = request._replace(upstream=upstream, wanted=[n for n, needed in enumerate(needs) if needed])
    if ordinary is None or is_transformed(upstream):
        return list(map(derive(request).pulled.get, range(len(needs))))
    with torch.no_grad():
        grads = ordinary()
    results = Derived([None] * (1 + request.route.with_lse), [], {n: grads[n] for n in request.wanted})
    return list(map(recorded(request, results).pulled.get, range(len(needs))))


def with_any_derivative(out: Tensor, request: Request) -> Tensor:
    """For the output of a kernel whose backward pass is PyTorch's. That pass is left out where it would not do."""
    return _Bypass.apply(request._replace(variables=()), out, *request.variables)


class _Bypass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, out: Tensor, *variables: Tensor | None) -> Tensor:
        ctx.request = request
        ctx.save_for_backward(*variables)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        if not goes_further(grad):
            return None, grad, *[None] * len(needs)
        request = ctx.request._replace(variables=ctx.saved_tensors)
        return None, None, *differentiable_gradients(request, (grad, None), needs)
