"""Zeroes the counter of the kernel that follows it."""

import triton
import triton.language as tl


@triton.jit
def clear_kernel(Counter: tl.tensor, EARLY: tl.constexpr) -> None:
    """With `EARLY`, the next kernel sets itself up meanwhile; see `early.py`."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()  # the kernel before may still use this memory
    tl.store(Counter, 0)
