"""On Hopper a kernel may be launched while the one before it still runs, which hides the launch."""

import triton
import triton.language as tl

from .constants import EARLY


@triton.jit
def await_inputs() -> None:
    """A kernel that is launched with `launch_pdl` calls this before it touches memory."""
    if EARLY:
        tl.extra.cuda.gdc_wait()


@triton.jit
def admit_next_kernel() -> None:
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
