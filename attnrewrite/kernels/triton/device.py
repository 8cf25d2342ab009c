"""The one place where kernels are launched."""

from __future__ import annotations

from typing import Any

import torch


class Launch:
    """One kernel, on one grid unless a call says otherwise.

    Only the first call goes through Triton's dispatch, which costs more than a short kernel runs. Later calls must
    therefore pass the same numbers, and tensors of the same dtype and alignment.
    """

    def __init__(self, kernel: Any, device: torch.device, programs: int, **options: int) -> None:
        self._kernel, self._programs, self._options = kernel, programs, options
        self._gpu = device.index if device.type == "cuda" else -1
        self._compiled: Any = None

    def __call__(self, *arguments: Any, programs: int = 0) -> None:
        grid = programs or self._programs, 1, 1
        with torch.cuda.device(self._gpu):  # Triton launches on the current GPU
            if self._gpu >= 0:
                torch.cuda.set_device(self._gpu)  # gives a new thread the context that encoding a descriptor needs
            if self._compiled is not None:
                self._compiled[grid](*arguments)
            else:
                self._compiled = self._kernel[grid](*arguments, **self._options)


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b
