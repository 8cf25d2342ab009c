"""Says whether a kernel gives a row of fills the very logits that the code as written does.

Blocks that are merged by their statistics need that, as the last bit of a fill can be a factor of 1e6 in a weight.
"""

from __future__ import annotations

import math

from ...spec import algebra as al
from ...spec import masks
from ...spec.expr import SCORE, Expr, walk
from .normalisers import only_masks

SELECTIONS = frozenset(["where", "maximum", "minimum", "clamp_min", "clamp", "abs", "no_grad", "round"])
NEVER_HUGE = frozenset(["tanh", "sigmoid", "exp", "log", "sqrt"])  # of a fill


def may_round_fills_anew(logit: Expr, adds_in_half: bool) -> bool:
    """False only if each step that a fill can pass through is known to round it as eager does."""
    return not _exactness_of_fills(logit, adds_in_half).get(logit, True)


def may_be_a_fill(logit: Expr) -> bool:
    return logit in _exactness_of_fills(logit, adds_in_half=False)


def _exactness_of_fills(logit: Expr, adds_in_half: bool) -> dict[Expr, bool]:
    """For each part that may be a fill."""
    is_exact: dict[Expr, bool] = {}
    for x in walk(logit):
        if x.kind != "float" or x.op in NEVER_HUGE:
            continue
        filled = [y for y in x.args if y in is_exact]
        if x.op == "load" or _is_huge(x):
            is_exact[x] = True
        elif filled and not _scales_plain_scores(x, filled):
            is_exact[x] = _rounds_alike(x, adds_in_half) and all(is_exact[y] for y in filled)
    return is_exact


def scales_exactly(factor: float) -> bool:
    return abs(math.frexp(factor)[0]) == 0.5


def _is_huge(x: Expr) -> bool:
    return x.is_const and -masks.HIGHEST_FILL <= abs(x.value) < math.inf


def _scales_plain_scores(x: Expr, filled: list[Expr]) -> bool:
    """They differ from key to key, so no factor makes them tie."""
    return x.op in ("mul", "div") and x.uses(SCORE) and not any(y.uses(SCORE) for y in filled)


def _selects_a_fill(scores: Expr) -> bool:
    """Such a row ties in any precision. One whose fill is added ties only where eager loses the scores."""
    return any(x.op in SELECTIONS and x.uses(SCORE) and any(map(_is_huge, x.args)) for x in walk(scores))


def _rounds_alike(x: Expr, adds_in_half: bool) -> bool:
    """A constant factor may stand for several, or for a divisor."""
    if x.op == "add":
        scores, term = sorted(x.args, key=lambda y: not y.uses(SCORE))
        return not term.uses(SCORE) and not (adds_in_half and _selects_a_fill(scores) and not only_masks(term))
    if x.op == "mul" and (factor := x.args[1]).is_const:
        makes_a_fill = _is_huge(factor) and not x.uses(SCORE) and al.round_to(factor, "float32") is factor
        return makes_a_fill or scales_exactly(factor.value)
    return x.op in SELECTIONS or (x.op == "mul" and not x.uses(SCORE))
