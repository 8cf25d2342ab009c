"""Hopper's backward pass for wide heads, in which two warpgroups share each step; see `skeleton/relay.py`."""

from __future__ import annotations

import torch

from ....spec import AttentionSpec, masks
from ....spec.algebra import ONE
from ..launch import Launch
from ..problem import Problem
from ..scheme import Scheme, new_counter
from ..shapes import Kernels, Tile
from . import scheme as sm90
from .tiles import RELAY, fitting, relay_bytes, with_fewer_stages

MIN_WIDTH = 128
KERNELS: Kernels = {
    "query_grad": ("sm90.skeleton.relay", "relay_query_grad_kernel"),
    "key_grad": ("sm90.skeleton.relay", "relay_key_grad_kernel"),
}


class Relay(Scheme):
    """It takes what `WarpSpecialised` has no registers for, and masks that would waste that scheme's larger tiles."""

    name = "relay"
    is_experimental = True  # as Gluon is

    def tile(self, problem: Problem) -> Tile | None:
        if problem.which not in RELAY or max(problem.widths) < MIN_WIDTH or problem.spec.gate is not ONE:
            return None
        if problem.operands.q.dtype == torch.float16 and not _slopes_are_weights(problem.spec):
            return None
        return fitting(problem, with_fewer_stages(RELAY[problem.which]), relay_bytes) if sm90.can_run(problem) else None

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        own = {"Counters": new_counter(problem.draft)}
        return sm90.launch_programs(problem, tile, KERNELS[problem.which], own, warpgroups=2)


def _slopes_are_weights(spec: AttentionSpec) -> bool:
    """Or about as large. Any other slope holds the scale, and may be too small to hand over as a float16."""
    return spec.softmax and masks.is_scale_or_cap(masks.split_bias(masks.fills(spec).plain_score)[0])
