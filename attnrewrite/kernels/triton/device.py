"""The one place where kernels are launched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch


def run(kernel: Any, programs: int, *arguments: Any, **options: int) -> None:
    kernel[(programs,)](*arguments, **options)


def on_device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current GPU."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def needs_wide_offsets(tensors: Iterable[torch.Tensor]) -> bool:
    return any(x.untyped_storage().nbytes() >= 2**31 * x.element_size() for x in tensors)


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b
