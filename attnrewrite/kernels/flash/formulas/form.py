"""Restates a spec as the formulas that FlashAttention 4 calls.

It computes a weight as `exp2(logit * log2(e) - peak * log2(e))` in one fused step, which overflows or vanishes if the
peak of a row's first tile is a fill such as -1e9. So fills become a mask where they show in the formula, and logits are
clamped where data could hold one. Both are exact unless the row's logsumexp is huge, and `redo.py` repeats such a call.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from ....spec import AttentionSpec, masks
from ....spec import algebra as al
from ....spec.derivative import LOGIT_GRAD, pull_back
from ....spec.expr import SCORE, TRUE, Expr, const, var, walk

SCALED = var("scaled", "float")  # the score times `Form.scale`
MAX_LOGIT = 2.0**17


@dataclass(frozen=True)
class Form:
    scale: float
    logit: Expr  # of SCALED and the position
    gradient: Expr  # by SCALED, of those and LOGIT_GRAD
    keep: Expr
    is_clamped: bool
    masks_fills: bool  # whether `keep` drops filled pairs, so that a row without keys may be an average


@lru_cache(maxsize=1024)
def form_of(spec: AttentionSpec) -> Form:
    fills = masks.plainest_fills(spec)
    if not fills.ceiling.is_const:
        fills = masks.Fills(plain_score=spec.score)
    score = fills.plain_score if fills.untouched is fills.unfilled else spec.score
    users = [x for x in walk(score) if SCORE in x.args]
    scale, rest = masks.factor(users[0]) if len(users) == 1 else (1.0, score)
    scale, scaled = (scale, users[0]) if rest is SCORE and users else (1.0, SCORE)
    logit = al.substitute(score, {scaled: SCALED})
    gradient = pull_back([(logit, LOGIT_GRAD)], [SCALED])[SCALED]
    if gradient is not LOGIT_GRAD:  # it is also called for masked pairs, whose derivative may be NaN
        gradient = al.where(al.eq(LOGIT_GRAD, al.ZERO), al.ZERO, gradient)
    if is_clamped := not masks.is_scale_or_cap(score):
        logit = al.apply("clamp", logit, const(-MAX_LOGIT), const(MAX_LOGIT))
    keep = al.and_(spec.mask, *map(_true_for_nan, al.operands("and", fills.unfilled)))
    return Form(scale, logit, gradient, keep, is_clamped, fills.unfilled is not TRUE)


def _true_for_nan(x: Expr) -> Expr:
    """A NaN in an added mask is no fill, and must reach the output."""
    is_above_a_fill = x.op == "lt" and x.args[0].kind == "float" and masks.is_void(x.args[0])
    return al.not_(al.le(x.args[1], x.args[0])) if is_above_a_fill else x


def may_fail_at_zero(score: Expr) -> bool:
    """Whether a product of zero could give NaN. The backward pass computes that for the rows that pad a tile."""
    risky = (x.args[-1] for x in walk(score) if x.op in ("div", "log", "sqrt") and x.args[-1].uses(SCORE))
    at_zero = (al.substitute(x, {SCORE: al.ZERO}) for x in risky)
    return not all(x.is_const and 0 < x.value < math.inf for x in at_zero)
