"""The formulas that the kernels for tangents add to those of a spec."""

from __future__ import annotations

from collections.abc import Sequence

from ....spec import AttentionSpec
from ....spec.derivative import GATE_GRAD, LOGIT_GRAD, push_forward
from ....spec.expr import SCORE, Expr, find, load, var

TangentSlots = Sequence[tuple[int, int]]  # the slot of each captured tensor that moves, and that of its tangent


def tangent_loads(spec: AttentionSpec, slots: TangentSlots) -> dict[Expr, Expr]:
    moving = dict(slots)
    return {x: load(moving[x.value], x.kind, x.args) for x in find("load", spec.score, spec.gate) if x.value in moving}


def tangent_of(formula: Expr, spec: AttentionSpec, slots: TangentSlots) -> Expr:
    """The tangent of a variable such as `score` is named `tscore`."""
    variables = {x: var(f"t{x.value}", "float") for x in (SCORE, LOGIT_GRAD, GATE_GRAD)}
    return push_forward(formula, variables | tangent_loads(spec, slots))
