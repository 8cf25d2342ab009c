"""Reads an `AttentionSpec` off the formula for one weight."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from torch import fx

from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.expr import SCORE, TRUE, Expr, walk
from ..advice import Advice
from ..mismatch import Mismatch
from . import normalisers

NOT_LINEAR = "makes the weights more than one softmax times a gate", None
# operator that may not remain -> problem and advice
LEFT_OVER: dict[str, tuple[str, Advice | None]] = {
    "shift_by_other_maximum": (
        "can be 0/0 in a row, as the maximum that is subtracted is not that of the masked scores",
        Advice.USE_SOFTMAX,
    ),
    "cleaned_overflow": (
        "gives zeros, after `nan_to_num`, in rows where `exp` or its sum overflows or vanishes",
        Advice.USE_SOFTMAX,
    ),
    "logsumexp_of_fills": (
        "is no softmax in a row that a finite fill may cover, where the logsumexp rounds to the fill",
        None,
    ),
    "no_grad": ("stops the gradient inside the attention", None),
    "dropout": ("is not linear and follows the dropout", Advice.DROPOUT_LAST),
    "nan_to_zero": ("cleans up NaN elsewhere than right after the softmax", Advice.CLEAN_AFTER_SOFTMAX),
    **dict.fromkeys(("softmax", "log_softmax", "exp_over_sum", "exp_minus_logsumexp"), NOT_LINEAR),
    **dict.fromkeys(("row_max", "row_sum", "row_logsumexp"), NOT_LINEAR),
}


def read_spec(
    weight: Expr, steps: list[tuple[fx.Node, Expr]], sum_dtype: str | None
) -> tuple[AttentionSpec, Expr | None]:
    """The spec, and the formula of its sink if it has one. `steps` serve to name the node at fault."""
    spec, sink = _split(weight)
    if problem := _problem(spec):
        at_fault = takewhile(lambda step: _problem(_split(step[1])[0]) == problem, reversed(steps))
        raise Mismatch([steps[-1], *at_fault][-1][0], *problem)
    return masks.normalise(replace(spec, fill_dtype=sum_dtype)), sink


def _split(weight: Expr) -> tuple[AttentionSpec, Expr | None]:
    core, gate, nonzero, dropout = peel_factors(al.transform(weight, normalisers.recognise))
    cleaned = core.op == "nan_to_zero"
    normaliser = normalisers.as_softmax(core.args[0] if cleaned else core, cleaned)
    if normaliser.op == "softmax":
        logit, *sink = normaliser.args
        spec = AttentionSpec(logit, gate=al.where(nonzero, gate, al.ZERO), dropout=dropout)
        return replace(spec, zero_nan_rows=cleaned or nonzero is not TRUE), sink[0] if sink else None
    score = normaliser if normaliser.op in LEFT_OVER else core
    return AttentionSpec(score, nonzero, gate, softmax=False, dropout=dropout), None


def _problem(spec: AttentionSpec) -> tuple[str, Advice | None] | None:
    if not spec.score.uses(SCORE):
        return "leaves nothing of the scores", None
    operators = {x.op for x in walk(*spec.formulas)}
    return next((problem for op, problem in LEFT_OVER.items() if op in operators), None)


class Factors(NamedTuple):
    """A weight is `dropout(core * gate)` where `nonzero` holds, and else zero, even if the gate is not finite."""

    core: Expr
    gate: Expr = al.ONE
    nonzero: Expr = TRUE
    dropout: float = 0.0


def peel_factors(weight: Expr) -> Factors:
    """Takes off the outer steps that are free of the score."""
    found = Factors(weight)
    while True:
        x = found.core
        varying = [arg.uses(SCORE) for arg in x.args]
        if x.op == "dropout" and not found.dropout:
            found = found._replace(core=x.args[0], dropout=x.value)
        elif x.op == "mul" and sum(varying) == 1:
            rest, factor = x.args if varying[0] else x.args[::-1]
            found = found._replace(core=rest, gate=al.mul(found.gate, factor))
        elif x.op == "div" and varying == [True, False]:
            found = found._replace(core=x.args[0], gate=al.div(found.gate, x.args[1]))
        elif x.op == "where" and varying == [False, True, False] and x.args[2] is al.ZERO:
            found = found._replace(core=x.args[1], nonzero=al.and_(found.nonzero, x.args[0]))
        else:
            return found
