"""Tells a kernel's fault from a lack of memory, and warns of it."""

from __future__ import annotations

import re
import warnings
from functools import cache

import torch

SHORTAGE = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED", re.IGNORECASE
)


class Rejected(RuntimeError):
    """A kernel was built, but does not fit the GPU or was miscompiled. Another tile may do."""


def is_out_of_memory(error: Exception) -> bool:
    """That may pass, and is no fault of the kernel. The CPU's allocator and CUDA's libraries say so only in words."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(SHORTAGE.search(str(error)))


def cause_of(error: Exception) -> str:
    """The last line of the message, which is where a compiler names the cause."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


@cache
def warn(failed: str, instead: str, cause: str) -> None:
    """Once, however many sites it concerns."""
    warnings.warn(f"attnrewrite: {failed} fails, so {instead} runs in its place ({cause})", stacklevel=1)
