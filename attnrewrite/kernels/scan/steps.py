"""Small steps of a scan whose gradients PyTorch would compute in a slower or less precise way."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat.symbols import always, is_static
from ...runtime.provider import Target
from ..triton.device import uses_tf32

TF32_BITS = -0x2000


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for equal batch axes. Autocast does not touch it, and no gradient needs a transposing copy."""
    return _Product.apply(a, b, *(not x.is_contiguous() for x in (a, b)))


def shifted(x: Tensor, shift: Any, length: Any) -> Tensor:
    """Moves row `n` to `n + shift` among `length` rows. Rows are dropped, or filled with zeros."""
    if always(shift == 0) and always(length == x.size(-2)):
        return x
    if all(map(is_static, (shift, length, x.size(-2)))):
        return F.pad(x, (0, 0, shift, length - shift - x.size(-2)))
    return _Shifted.apply(x, shift, length)


def zeroed(x: Tensor, keep: Tensor) -> Tensor:
    """`where(keep, x, 0)` with the gradient of `x` itself, so that the backward pass reads no mask."""
    return _Zeroed.apply(x, keep)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, *transposed: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.transposed = transposed
        return _multiply(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        factors = zip(((grad, b.mT), (a.mT, grad)), ctx.transposed, ctx.needs_input_grad, strict=False)
        return *(_multiply(*pair, transposed) if needed else None for pair, transposed, needed in factors), None, None


def _multiply(a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return _with_all_digits(b.mT, a.mT).mT if transposed else _with_all_digits(a, b)


def _with_all_digits(a: Tensor, b: Tensor) -> Tensor:
    """TF32 would round a state. That grows with the length, and queries may cancel it, but not its rounding."""
    if not rounds_to_tf32(a.device):
        return a @ b
    lost_of_a, lost_of_b = (x - (x.view(torch.int32) & TF32_BITS).view(x.dtype) for x in (a.detach(), b.detach()))
    return (a - lost_of_a) @ (b - lost_of_b) + (lost_of_a @ b + a @ lost_of_b)


def rounds_to_tf32(device: torch.device) -> bool:
    return (
        device.type == "cuda" and uses_tf32() and not (torch.cuda.is_available() and Target.of(device).is_before_ampere)
    )


class _Shifted(torch.autograd.Function):
    """A gather in both passes. Unlike `pad`, it adds no guard on a dynamic length."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: Any, length: Any) -> Tensor:
        ctx.back = -shift, x.size(-2)
        rows = torch.arange(length, device=x.device) - shift
        inside = rows.clamp(0, x.size(-2) - 1)
        return torch.where((rows == inside)[:, None], x.index_select(-2, inside), 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return shifted(grad, *ctx.back), None, None


class _Zeroed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor) -> Tensor:
        return torch.where(keep, x, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
