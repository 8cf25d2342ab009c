"""What kernels need to know of a device, and keep on it."""

from __future__ import annotations

import threading
from functools import cache

import torch

from ..kept import is_capturing, kept

COUNTERS = 4096


def counters(device: torch.device) -> torch.Tensor:
    """Zeros for the next kernel on this stream, which leaves them at zero."""
    if is_capturing(device):  # a graph may be replayed on any stream
        return torch.zeros(COUNTERS, dtype=torch.int32, device=device)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else threading.get_ident()
    return kept(("counters", stream), device, lambda: torch.zeros(COUNTERS, dtype=torch.int32, device=device))


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b
