"""Where `csr` pays on attention over edges. `python -m benchmarks.edges` measures these limits.

Inductor fuses the gathers too. It loses by its scatters, which are atomic on several threads, and on a GPU only once
the rows no longer fit its cache. Ours must first sort the edges.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..kernels import Target

# Gathered numbers in all, and for each edge
LEAST_ON_THREADS, LEAST_ON_ONE_THREAD = (2**17, 4), (2**19, 64)
LEAST_ON_HOPPER, LEAST_TO_TRAIN_DOTS_ON_HOPPER = (2**28, 256), (2**26, 64)
FUSED_ALREADY = "Inductor reads gathered neighbours as fast"


class EdgeWork(NamedTuple):
    edges: int | None  # None if their number depends on data
    width: int  # the features of all heads
    scatters: bool  # as an edge list does, and gathered neighbours do not
    has_dots: bool  # whether its scores are products of gathered rows
    trains: bool


def doubt(work: EdgeWork, target: Target) -> str | None:
    """Why no gain is expected."""
    if target.device == "cpu":
        has_threads = torch.get_num_threads() > 1
        if not work.scatters and not (work.trains and has_threads):
            return f"without atomic sums of gradients, {FUSED_ALREADY}"
        least_floats, least_width = LEAST_ON_THREADS if has_threads else LEAST_ON_ONE_THREAD
    elif not work.scatters:
        return FUSED_ALREADY
    elif not target.is_hopper or work.edges is None:
        return "on a GPU, `csr` is measured on edges only on Hopper, and their number must be known"
    else:
        least_floats, least_width = LEAST_TO_TRAIN_DOTS_ON_HOPPER if work.has_dots and work.trains else LEAST_ON_HOPPER
    if work.width < least_width or (math.inf if work.edges is None else work.edges * work.width) < least_floats:
        return "gathering so few numbers takes less time than sorting the edges and calling a kernel"
    return None
