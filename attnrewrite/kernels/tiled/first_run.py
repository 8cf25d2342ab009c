"""Checks another kernel's derivative against those of `tiled`, on the first sample and the first head of its keys."""

from __future__ import annotations

import math
from typing import Any

from ...runtime.derivatives.request import FIRST_CAPTURED, Derived, K, Q, Request, V
from ...runtime.first_run.verdicts import compare, judge, largest
from . import derivatives

FLOOR = 0.1  # a derivative is a difference of rounded sums. A miscompiled kernel is off by far more
TANGENT = "tangent"


def check_derivative(request: Request, found: Derived) -> bool:
    """See `trials.Check`. Another kernel's dropout cannot be repeated here."""
    if request.spec.dropout:
        return False
    group = request.variables[Q].size(1) // request.variables[K].size(1)

    def head(number: int, x: Any) -> Any:
        return x if x is None or number >= FIRST_CAPTURED else x[:1, : 1 if number in (K, V) else group]

    wanted = [n for n in request.wanted if n < FIRST_CAPTURED]
    sample = request.holding(map(head, request.numbers, request.differentiable))._replace(wanted=wanted)
    derivatives.derive(sample, exact := Derived.empty(sample))
    pairs = {"output": (head(Q, found.value[0]), exact.value[0]), TANGENT: (head(Q, found.pushed[0]), exact.pushed[0])}
    pairs |= {f"second derivative for {'qkvs'[n]}": (head(n, found.pulled[n]), exact.pulled[n]) for n in wanted}
    comparisons = [compare(name, got, x.float(), x.float(), 0.0, FLOOR) for name, (got, x) in pairs.items()]
    given = (x for x in sample.differentiable if x is not None and x.is_floating_point())
    return judge(comparisons, [TANGENT], lambda: not math.isfinite(math.prod(map(largest, given))))
