"""Attention that multiplies in half precision, but whose output and gradient of the values are float32.

It serves results that will cancel, as in a difference of softmaxes. The kernel writes each of the two as a pair: the
rounded number, and the *remainder* that rounding has dropped. Compilers see through this operator, and fuse their sum.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .calls import Inputs, Results, parse_route
from .library import LIBRARY
from .operators import BACKWARD, CAPTURABLE, INPUTS, recorded_for

GOLDEN = 40503  # 2^16 over the golden ratio: its multiples spread evenly over 16 bits


def _attend(route: str, *arguments: Any) -> Tensor:
    given = Inputs(*arguments)
    rounded = given._replace(v=given.v.detach().to(given.q.dtype))
    results = Results.from_list(parse_route(route), recorded_for(given.v, CAPTURABLE, BACKWARD, route, rounded))
    return _Joined.apply(results.out, results.spare)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, remainder: Tensor) -> Tensor:
        ctx.dtype = out.dtype
        return out.float() + remainder.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _dithered(grad, ctx.dtype), None


def _dithered(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds equal numbers up for some queries and down for others, so that the errors vanish in a sum over those."""
    last_bit = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    noise = torch.arange(grad.size(2), device=grad.device)[:, None] * GOLDEN % 2**16 // (2**16 // last_bit)
    rounded = ((grad.view(torch.int32) + noise.int()) & -last_bit).view(torch.float32)
    return torch.where(grad.abs() <= torch.finfo(dtype).max, rounded, grad).to(dtype)


LIBRARY.define(f"unrounded_attention({INPUTS}) -> Tensor")
LIBRARY.impl("unrounded_attention", _attend, "CompositeImplicitAutograd")
UNROUNDED = torch.ops.attnrewrite.unrounded_attention.default
