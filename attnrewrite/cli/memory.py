"""Measures the memory of one step."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable

import torch


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most that the step holds at once, beyond what was allocated before it."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        step()
        return torch.accelerator.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its steps. It reads this at its first use
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted((x for x in profile.kineto_results.events() if x.name() == "[memory]"), key=lambda x: x.start_ns())
    return max(itertools.accumulate(x.nbytes() for x in events), default=0)
