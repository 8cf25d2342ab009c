"""What kernels need to know of a device."""

from __future__ import annotations

from functools import cache

import torch

from ...compat.symbols import is_static
from ...runtime.numbers import Size, example_of, make_conditions


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def is_rocm() -> bool:
    """Whether this build of PyTorch is for AMD's GPUs."""
    return bool(torch.version.hip)


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def cdiv(a: Size, b: Size) -> Size:
    return (a + (b - 1)) // b


def never_zero(n: Size) -> Size:
    """For a bound or a guess that something is divided by. A package may be called with empty tensors.

    Torch takes a dynamic size to be positive, and would drop a maximum.
    """
    return n if is_static(n) else n + 1


def next_power_of_two(n: Size) -> int:
    """The least that is at least `n`. A launch plan then serves only the values of `n` that give this power."""
    power = 1 << (example_of(n) - 1).bit_length()
    make_conditions(power // 2 < n <= power)
    return power
