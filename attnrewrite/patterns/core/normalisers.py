"""Finds the spellings of a softmax in a formula, and says where they differ from one.

`exp(x) / exp(x).sum()` is 0/0 in a row of fills, and `exp(x - x.logsumexp())` gives such a row weights of one each.
A softmax gives it the average.
"""

from __future__ import annotations

import math
from functools import lru_cache, reduce

from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.expr import KEY, MINUS_INF, SCORE, Expr, const, find, walk
from ...spec.masks import keeps_a_plain_score

EXP_IS_ZERO = -104.0  # below this, in float32 and in half precision
NEGLIGIBLE = 2e-6  # of a sum; kernels round that much in adding up a row
LAST_BIT = 2**-23  # of a sum of one in float32
STATISTICS = ("row_max", "row_logsumexp")


def recognise(x: Expr) -> Expr:
    """Folds a spelling into `softmax`, `exp_over_sum` or `exp_minus_logsumexp` of its logit."""
    inner = x.args[0] if x.args else x
    if x.op == "div" and x.args[1] is Expr("row_sum", "float", (inner,)) and (logit := logarithm(inner)):
        return Expr("exp_over_sum", "float", (logit,))
    if x.op == "div" and (logit := logarithm(inner)) and (folded := _over_more_than_its_sum(x, logit)):
        return folded
    if x.op == "mul" and x.args[1].op == "div" and x.args[1].args[0] is al.ONE and "row_sum" in x.args[1].operators:
        return recognise(al.div(inner, x.args[1].args[1]))
    if x.op == "exp" and inner.op == "log_softmax":
        return _softmax(inner.args[0])
    if x.op == "exp" and inner.op == "add" and inner.args[1] is al.neg(Expr("row_logsumexp", "float", inner.args[:1])):
        return Expr("exp_minus_logsumexp", "float", inner.args[:1])
    return _softmax(inner) if x.op == "softmax" and len(x.args) == 1 else x


def _over_more_than_its_sum(quotient: Expr, logit: Expr) -> Expr | None:
    """A further term in the denominator is a sink, unless it is too small to show beside a sum of at least one."""
    exponentials, divisor = quotient.args
    total = Expr("row_sum", "float", (exponentials,))
    if divisor.op not in ("add", "clamp_min", "maximum") or total not in divisor.args:
        return None
    more = divisor.args[divisor.args[0] is total]
    is_small = more.is_const and 0 <= more.value <= (NEGLIGIBLE if divisor.op == "add" else 0.5)
    by_maximum = exponentials.op == "exp" and "row_logsumexp" not in logit.operators
    if is_small and by_maximum and _peaks_at_zero(_split(logit)):
        return Expr("exp_over_sum", "float", (logit,))
    gain, rest = masks.factor(more)
    sink = al.apply("log", more) if more.is_const else rest.op == "exp" and al.add(rest.args[0], const(math.log(gain)))
    if divisor.op != "add" or not sink or (more.is_const and not 0 < more.value < math.inf):
        return None
    if not logit.operators.intersection(STATISTICS):
        return None if sink.uses(SCORE, KEY) else Expr("exp_over_sum", "float", (logit, sink))
    if logit.op == "add" and _is_the_same_in_a_row(shift := logit.args[1]) and shift in al.operands("add", sink):
        terms = al.operands("add", sink)
        terms.remove(shift)
        if not (sink := reduce(al.add, terms, al.ZERO)).uses(SCORE, KEY):
            return Expr("softmax", "float", (logit.args[0], sink))
    return None


def epsilon_reaches_gradients(weight: Expr) -> bool:
    """In float32. Beside a detached maximum, even a small epsilon adds a part of the scores to a scale's gradient."""
    pairs = (x.args for x in find("add", weight) if x.args[0].op == "row_sum" and x.args[1].is_const)
    return any(LAST_BIT < more.value <= NEGLIGIBLE and "no_grad" in total.operators for total, more in pairs)


def may_add_fills_to_a_whole_row(spec: AttentionSpec) -> bool:
    terms = (term for x in find("add", spec.score) for term in x.args if not term.uses(SCORE))
    return any(map(_may_hold_fills, terms)) and not keeps_a_plain_score(spec)


def _is_the_same_in_a_row(x: Expr) -> bool:
    if x.op in STATISTICS or not x.uses(SCORE, KEY):
        return True
    return x.op in ("add", "mul", "maximum", "clamp_min", "no_grad") and all(map(_is_the_same_in_a_row, x.args))


def as_softmax(x: Expr, cleaned: bool) -> Expr:
    """A `softmax` that equals a folded spelling, or an operator that names the obstacle. Anything else stays.

    `cleaned` says that `nan_to_num` follows, which makes zeros of the rows where `exp` leaves its range.
    """
    if x.op == "exp_over_sum" and len(x.args) == 2:  # with a sink
        return Expr("cleaned_overflow" if cleaned else "softmax", "float", x.args)
    if x.op == "exp_over_sum":
        return _quotient_as_softmax(_without_vanishing_fills(x.args[0]), cleaned)
    if x.op == "exp_minus_logsumexp":
        softmax = _softmax(x.args[0])
        spec = _split(softmax.args[0])
        if _may_hold_fills(spec.score) and not keeps_a_plain_score(spec):
            return Expr("logsumexp_of_fills", "float", x.args)
        return softmax
    return x


def _quotient_as_softmax(logit: Expr, cleaned: bool) -> Expr:
    spec = _split(logit)
    if _peaks_at_zero(spec):
        return _softmax(logit)
    if not any(x.op in STATISTICS for x in walk(logit)):
        if cleaned:
            return Expr("cleaned_overflow", "float", (logit,))
        if masks.is_scale_or_cap(spec.score) or keeps_a_plain_score(spec):
            return _softmax(logit)
        counted = al.where(al.lt(spec.score, const(EXP_IS_ZERO)), MINUS_INF, spec.score)
        return _softmax(al.where(spec.mask, counted, MINUS_INF))
    # The shift is not the row's own peak. The kernels do not know it, so they cannot tell which rows vanish.
    shifted, bias = masks.split_bias(spec.score)
    if cleaned or not _is_at_most_zero(shifted):
        if cleaned or _may_hold_fills(spec.score):
            return Expr("shift_by_other_maximum", "float", (logit,))
        return _softmax(logit)
    if keeps_a_plain_score(_split(_drop_row_shift(logit))):
        return _softmax(logit)
    return _softmax(al.where(al.lt(bias, const(EXP_IS_ZERO)), MINUS_INF, logit))


def _split(logit: Expr) -> AttentionSpec:
    return masks.normalise(AttentionSpec(logit))


@lru_cache(maxsize=1024)
def _without_vanishing_fills(x: Expr, level: float = EXP_IS_ZERO) -> Expr:
    """A fill whose exponential is zero is a true mask."""
    if x.is_const:
        return MINUS_INF if x.value <= level else x
    if x.op == "where" and not x.args[0].uses(SCORE):
        return al.where(x.args[0], *(_without_vanishing_fills(branch, level) for branch in x.args[1:]))
    gain, rest = masks.factor(x)
    return x if rest is x else al.mul(_without_vanishing_fills(rest, level / gain), const(gain))


def _subtraction(x: Expr) -> tuple[Expr, Expr] | None:
    """`(a, b)` such that `x` is a positive multiple of `a - b.max()` or of `a - b.logsumexp()`."""
    x = masks.factor(x)[1]
    if x.op != "add":
        return None
    minuend, shift = sorted(x.args, key=_is_row_statistic)
    if not _is_row_statistic(shift):
        return None
    gain = 1.0
    while shift.op not in STATISTICS:
        gain, shift = gain * (shift.args[1].value if shift.op == "mul" else 1.0), shift.args[0]
    return (minuend, al.mul(shift.args[0], const(-gain))) if gain < 0 else None


def _is_at_most_zero(x: Expr) -> bool:
    return (parts := _subtraction(x)) is not None and parts[0] is parts[1]


def _peaks_at_zero(spec: AttentionSpec) -> bool:
    """Whether the score has a maximum or logsumexp subtracted that runs over exactly the unmasked keys."""
    if (parts := _subtraction(spec.score)) is None:
        return False
    scores, in_peak = _split(al.where(spec.mask, parts[0], MINUS_INF)), _split(parts[1])
    same_keys = set(al.operands("and", masks.live(scores))) == set(al.operands("and", masks.live(in_peak)))
    if not same_keys or masks.fills(scores).plain_score is not masks.fills(in_peak).plain_score:
        return False
    return scores.score is in_peak.score or not masks.fills(in_peak).ceiling.uses(SCORE)


@lru_cache(maxsize=1024)
def logarithm(x: Expr) -> Expr | None:
    """`s` for `exp(s)`, and `where(m, s, -inf)` for `where(m, exp(s), 0)`."""
    if x.op == "exp":
        return x.args[0]
    if x.op == "where" and x.args[2] is al.ZERO:
        exponent = al.ZERO if x.args[1] is al.ONE else logarithm(x.args[1])
        return exponent and al.where(x.args[0], exponent, MINUS_INF)
    if x.op == "mul" and (a := logarithm(x.args[0])) and (b := logarithm(x.args[1])):
        return al.add(a, b)
    return None


def _softmax(logit: Expr) -> Expr:
    return Expr("softmax", "float", (_drop_row_shift(logit),))


@lru_cache(maxsize=1024)
def _drop_row_shift(x: Expr, last: bool = True) -> Expr:
    """Removes `- x.max()` and `- x.logsumexp()`. Any other shift stays, as a huge one rounds the scores in eager too.

    A shift lifts a row of fills back to zero, which matters unless it is the `last` step that adds anything.
    """
    if x.op == "add":
        a, b = sorted(x.args, key=_is_row_statistic)
        if _is_row_statistic(b):
            return _drop_row_shift(a, last) if last or not _may_hold_fills(a) else x
        return al.add(_drop_row_shift(a, last and only_masks(b)), _drop_row_shift(b, last and only_masks(a)))
    if x.op == "where" and masks.is_void(x.args[2]):  # no shift brings the scores near such a fill
        return al.where(x.args[0], _drop_row_shift(x.args[1], last and x.args[2] is MINUS_INF), x.args[2])
    gain, rest = masks.factor(x)
    return al.mul(_drop_row_shift(rest, last), const(gain)) if rest is not x else x


def only_masks(term: Expr) -> bool:
    return set(al.choices(term) or [None]) <= {0.0, MINUS_INF.value}


def _may_hold_fills(x: Expr) -> bool:
    return any(masks.is_fill(y) or (y.op == "load" and y.kind == "float") for y in walk(x))


def _is_row_statistic(x: Expr) -> bool:
    if x.op == "no_grad" or (x.op == "mul" and x.args[1].is_const):
        return _is_row_statistic(x.args[0])
    return x.op in STATISTICS
