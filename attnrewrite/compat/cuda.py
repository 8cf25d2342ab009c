"""Quick ways to PyTorch's GPU state and allocator. The public ones take longer than a launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)  # only a CUDA build has these two
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Takes a shape, strides and a dtype, and allocates on the CPU or the current GPU without the dispatcher."""
    return _C._dynamo.guards._empty_strided_cuda if device.type == "cuda" else _C._dynamo.guards._empty_strided_cpu


def sleep(cycles: int) -> None:
    """Keeps the current stream busy."""
    torch.cuda._sleep(cycles)
