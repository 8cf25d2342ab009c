"""Our own kernel, generated from the spec. Triton is imported when a kernel is first built."""

from .provider import TRITON

__all__ = ["TRITON"]
