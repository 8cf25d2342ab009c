"""Decides whether the kernel computes the further products of a score, or the graph stores them as a bias."""

from __future__ import annotations

import math

from ..compat.symbols import hint
from ..kernels import TILED
from ..runtime.provider import TOO_MANY_SCORES
from ..spec import AttentionSpec, Operands
from . import costs
from .options import Options
from .planner import Plan


def computes_products(
    computed: Plan[object], stored: Plan[object], spec: AttentionSpec, operands: Operands, options: Options
) -> bool:
    """Given the plans for both forms, and the spec and operands of the first. Without estimates, only memory counts."""
    if computed.provider is None or (computed.provider is TILED and stored.provider is not TILED):
        return False
    if options.insists or math.prod(map(hint, operands.extents)) >= TOO_MANY_SCORES:
        return True
    if not computed.seconds or operands.q.itemsize > 2:  # the rates are fitted to half precision
        return False
    if stored.provider is None:  # so the first is expected to beat the code as written, and the second is not
        return True
    storing = costs.storing_products(costs.Work.of(spec, operands, "matrix"))
    return stored.seconds is not None and computed.seconds < stored.seconds + storing
