"""Reads an `AttentionSpec` off the formula for one weight."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from ..spec import AttentionSpec, masks
from ..spec import algebra as al
from ..spec.expr import SCORE, Expr, const, walk
from .mismatch import Mismatch

LEFT_OVER = {
    "no_grad": "takes weights with a step that stops the gradient",
    "dropout": "takes weights whose dropout comes before a step that is not linear",
    "nan_to_zero": "takes weights with `nan_to_num` elsewhere than right after the softmax",
}
ROW_OPERATORS = ("softmax", "log_softmax", "row_max", "row_sum", "row_logsumexp")


def read_spec(weight: Expr, sum_dtype: str | None, site: fx.Node) -> tuple[AttentionSpec, Expr | None]:
    """The spec, and the formula of its sink if it has one."""
    spec = _peel(AttentionSpec(al.transform(weight, _recognise_softmax), fill_dtype=sum_dtype))
    core, sink = spec.score, None
    if core.op == "nan_to_zero" and core.args[0].op == "softmax":
        spec, core = replace(spec, zero_nan_rows=True), core.args[0]
    if core.op == "softmax":
        spec, sink = replace(spec, score=core.args[0]), core.args[1] if core.args[1:] else None
    else:
        spec = replace(spec, softmax=False, zero_nan_rows=False)
    operators = {x.op for x in walk(*spec.formulas)}
    for op, problem in LEFT_OVER.items():
        if op in operators:
            raise Mismatch(site, problem)
    if operators.intersection(ROW_OPERATORS):
        raise Mismatch(site, "takes weights that are not one softmax times a gate", "keep later steps linear")
    if not spec.score.uses(SCORE):
        raise Mismatch(site, "takes weights that do not depend on the scores")
    return masks.normalise(spec), sink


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
    if x.op == "div" and inner.op == "exp" and x.args[1] is Expr("row_sum", "float", (inner,)):
        return _softmax(inner.args[0])
    if x.op == "exp" and inner.op == "log_softmax":
        return _softmax(inner.args[0])
    if x.op == "exp" and inner.op == "add" and inner.args[1] is al.neg(Expr("row_logsumexp", "float", inner.args[:1])):
        return _softmax(inner.args[0])
    return _softmax(inner) if x.op == "softmax" and len(x.args) == 1 else x


def _softmax(logit: Expr) -> Expr:
    return Expr("softmax", "float", (_drop_row_shift(logit),))


def _drop_row_shift(x: Expr) -> Expr:
    """Only a row's own statistics go. Any other shift stays, since a huge one swallows the scores in eager too."""
    if x.op == "add":
        kept = [term for term in x.args if not _is_row_statistic(term)]
        return al.add(*map(_drop_row_shift, kept)) if len(kept) == 2 else _drop_row_shift(kept[0]) if kept else x
    gain, rest = masks.factor(x)
    return al.mul(_drop_row_shift(rest), const(gain)) if rest is not x else x


def _is_row_statistic(x: Expr) -> bool:
    if x.op == "no_grad" or (x.op == "mul" and x.args[1].is_const):
        return _is_row_statistic(x.args[0])
    return x.op in ("row_max", "row_logsumexp")
