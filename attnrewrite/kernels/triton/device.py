"""The one place where kernels are launched."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch


def run(kernel: Any, device: torch.device, programs: int, *arguments: Any, **options: int) -> None:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):  # Triton launches on the current GPU
        kernel[(programs,)](*arguments, **options)


@lru_cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b
