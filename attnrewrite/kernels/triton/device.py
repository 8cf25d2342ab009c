"""The one place where kernels are launched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class Launch:
    """One kernel on one grid.

    Only the first call goes through Triton's dispatch, which costs more than a short kernel runs. Later calls must
    therefore pass the same numbers, and tensors of the same dtype and alignment.
    """

    def __init__(self, kernel: Any, device: torch.device, programs: int, **options: int) -> None:
        self._kernel, self._grid, self._options = kernel, (programs, 1, 1), options
        self._gpu = device.index if device.type == "cuda" else -1
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        with torch.cuda.device(self._gpu):  # Triton launches on the current GPU
            if self._gpu >= 0:
                torch.cuda.set_device(self._gpu)  # gives a new thread the context that encoding a descriptor needs
            if self._compiled is not None:
                self._compiled(*arguments)
            elif (compiled := self._kernel[self._grid](*arguments, **self._options)) is not None:
                self._compiled = compiled[self._grid]


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b
