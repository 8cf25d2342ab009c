"""Zeroes the counters of the kernel that follows it."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def clear_kernel(Counters: tl.tensor, count: tl.tensor, STEP: tl.constexpr, EARLY: tl.constexpr) -> None:
    """With `EARLY`, the next kernel sets itself up meanwhile; see `early.py`."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()  # the kernel before may still use this memory
    places = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(Counters + places, 0, places < count)
