"""Tells a tensor that a kernel can read from one that stands for something else."""

from __future__ import annotations

import torch
from torch.autograd import forward_ad

from .fakes import PLAIN_TENSORS


def is_ordinary(x: torch.Tensor) -> bool:
    """Whether it is dense, has memory, and is no subclass, no wrapper of `torch.func` and no dual number."""
    return (
        type(x) in PLAIN_TENSORS
        and x.layout == torch.strided
        and not (x.is_meta or x.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(x))
        and forward_ad.unpack_dual(x).tangent is None
    )
