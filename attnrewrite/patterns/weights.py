"""Reads an `AttentionSpec` off the formula for one weight."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from torch import fx

from ..spec import AttentionSpec, masks
from ..spec import algebra as al
from ..spec.expr import MINUS_INF, SCORE, Expr, const, walk
from .mismatch import Mismatch

NOT_LINEAR = "makes the weights more than one softmax times a gate", "keep later steps linear"
# operator that may not remain -> problem and advice
LEFT_OVER = {
    "no_grad": ("stops the gradient inside the attention", "detach the queries and keys instead"),
    "dropout": ("is not linear and follows the dropout", "apply dropout last"),
    "nan_to_zero": ("cleans up NaN elsewhere than right after the softmax", "move it there"),
    **dict.fromkeys(("softmax", "log_softmax", "row_max", "row_sum", "row_logsumexp"), NOT_LINEAR),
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
    spec = _peel(AttentionSpec(al.transform(weight, _recognise_softmax)))
    core = spec.score
    if core.op == "nan_to_zero" and core.args[0].op == "softmax":
        spec, core = replace(spec, zero_nan_rows=True), core.args[0]
    if core.op == "softmax":
        return replace(spec, score=core.args[0]), core.args[1] if core.args[1:] else None
    return replace(spec, softmax=False, zero_nan_rows=False), None


def _problem(spec: AttentionSpec) -> tuple[str, str] | None:
    if not spec.score.uses(SCORE):
        return "leaves nothing of the scores", ""
    operators = {x.op for x in walk(*spec.formulas)}
    return next((problem for op, problem in LEFT_OVER.items() if op in operators), None)


def _peel(spec: AttentionSpec) -> AttentionSpec:
    """Moves the outer factors that are free of the score into the gate."""
    x = spec.score
    varying = [arg.uses(SCORE) for arg in x.args]
    if x.op == "dropout" and not spec.dropout:
        return _peel(replace(spec, score=x.args[0], dropout=x.value))
    if x.op == "mul" and sum(varying) == 1:
        rest, factor = x.args if varying[0] else x.args[::-1]
        return _peel(replace(spec, score=rest, gate=al.mul(spec.gate, factor)))
    if x.op == "div" and varying == [True, False]:
        return _peel(replace(spec, score=x.args[0], gate=al.div(spec.gate, x.args[1])))
    if x.op == "where" and varying == [False, True, False] and x.args[2] is al.ZERO:
        return _peel(replace(spec, score=x.args[1], gate=al.where(x.args[0], spec.gate, al.ZERO), zero_nan_rows=True))
    return spec


def _recognise_softmax(x: Expr) -> Expr:
    """Folds the spellings of a softmax, and drops shifts that are the same for a whole row."""
    inner = x.args[0] if x.args else x
    if x.op == "div" and x.args[1] is Expr("row_sum", "float", (inner,)) and (logit := _logarithm(inner)):
        return _softmax(logit)
    if x.op == "exp" and inner.op == "log_softmax":
        return _softmax(inner.args[0])
    if x.op == "exp" and inner.op == "add" and inner.args[1] is al.neg(Expr("row_logsumexp", "float", inner.args[:1])):
        return _softmax(inner.args[0])
    return _softmax(inner) if x.op == "softmax" and len(x.args) == 1 else x


def _logarithm(x: Expr) -> Expr | None:
    """Of an exponential that may have been masked to zero."""
    if x.op == "exp":
        return x.args[0]
    if x.op == "where" and x.args[2] is al.ZERO:
        kept = al.ZERO if x.args[1] is al.ONE else _logarithm(x.args[1])
        return kept and al.where(x.args[0], kept, MINUS_INF)
    if x.op == "mul" and (a := _logarithm(x.args[0])) and (b := _logarithm(x.args[1])):
        return al.add(a, b)
    return None


def _softmax(logit: Expr) -> Expr:
    return Expr("softmax", "float", (_drop_row_shift(logit),))


def _drop_row_shift(x: Expr, last: bool = True) -> Expr:
    """Only a row's own statistics go. Any other shift stays, since a huge one swallows the scores in eager too.

    A shift lifts a row of fills back to zero, which matters unless it is the `last` step that adds anything.
    """
    if x.op == "add":
        a, b = sorted(x.args, key=_is_row_statistic)
        if _is_row_statistic(b):
            return _drop_row_shift(a, last) if last or not _may_hold_fills(a) else x
        return al.add(_drop_row_shift(a, last and _only_masks(b)), _drop_row_shift(b, last and _only_masks(a)))
    if x.op == "where" and masks.is_void(x.args[2]):  # no shift brings the scores near such a fill
        return al.where(x.args[0], _drop_row_shift(x.args[1], last and x.args[2] is MINUS_INF), x.args[2])
    gain, rest = masks.factor(x)
    return al.mul(_drop_row_shift(rest, last), const(gain)) if rest is not x else x


def _only_masks(term: Expr) -> bool:
    return set(al.choices(term) or [None]) <= {0.0, MINUS_INF.value}


def _may_hold_fills(x: Expr) -> bool:
    return any(masks.is_fill(y) or (y.op == "load" and y.kind == "float") for y in walk(x))


def _is_row_statistic(x: Expr) -> bool:
    if x.op == "no_grad" or (x.op == "mul" and x.args[1].is_const):
        return _is_row_statistic(x.args[0])
    return x.op in ("row_max", "row_logsumexp")
