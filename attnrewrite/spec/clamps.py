"""The gradients of `torch.clamp`. At a bound they differ between releases, so the installed one is asked."""

from __future__ import annotations

from functools import cache

import torch

from .algebra import ZERO, eq, le, lt, mul, where
from .expr import Expr, const
from .isolation import isolated


@cache
@isolated
def shares(*values: float, tensors: int) -> tuple[float, ...]:
    """The gradients of `torch.clamp(*values)` for its first arguments, which are `tensors`. Others are numbers."""
    leaves = [torch.tensor(x, dtype=torch.float32, device="cpu", requires_grad=True) for x in values[:tensors]]
    result = torch.clamp(*leaves, *values[tensors:])  # type: ignore[call-overload]
    return tuple(x.item() for x in torch.autograd.grad(result, leaves))


def _part(grad: Expr, share: float) -> Expr:
    return mul(grad, const(share)) if share else ZERO


def _by_order(a: Expr, b: Expr, less: Expr, equal: Expr, greater: Expr) -> Expr:
    if less is equal:
        return where(le(a, b), less, greater)
    return where(lt(a, b), less, greater if equal is greater else where(eq(a, b), equal, greater))


def by_a_number(grad: Expr, x: Expr, low: Expr) -> tuple[Expr, Expr]:
    (tie,) = shares(0, 0, tensors=1)
    return _by_order(low, x, grad, _part(grad, tie), ZERO), where(lt(x, low), grad, ZERO)


def between_tensors(grad: Expr, x: Expr, low: Expr, high: Expr) -> tuple[Expr, ...]:
    def of(operand: int) -> Expr:
        def at(*values: float) -> Expr:
            return _part(grad, shares(*values, tensors=3)[operand])

        above = _by_order(x, high, at(1, 0, 2), at(2, 0, 2), at(3, 0, 2))
        ordered = _by_order(x, low, at(-1, 0, 2), at(0, 0, 2), above)
        collapsed = _by_order(x, low, at(-1, 0, 0), at(0, 0, 0), at(1, 0, 0))
        return _by_order(low, high, ordered, collapsed, at(1, 2, 0))

    return of(0), of(1), of(2)
