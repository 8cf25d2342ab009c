"""Proves that a weight is the score times factors that a scan can carry from token to token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from ...runtime.provider import Refusal
from ...spec import AttentionSpec, linear, masks
from ...spec import algebra as al
from ...spec.expr import KEY, QUERY, SCORE, TRUE, Expr, const, find, is_pairwise
from ...spec.wholes import as_integer

MAX_FACTORS = 32
NOT_LINEAR = Refusal("its weights must be the scores times factors, with no softmax, activation, bias or dropout")
OTHER_MASK = Refusal("it takes only a causal mask that is a formula, and masks of the queries or the keys alone")
OTHER_FACTOR = Refusal("a factor of both the query and the key must be one exponential decay under a causal mask")
MASKED_LEVELS = Refusal("it would pass a decay's sums through tokens that are masked, and may hold anything")


@dataclass(frozen=True)
class Side:
    """What depends on the query alone, or on the key alone."""

    factor: Expr = al.ONE
    mask: Expr = TRUE


@dataclass(frozen=True)
class DecayForm:
    """From key `j` to a later place `t`, a weight changes by `exp(rate * (level[t] - level[j]))`."""

    rate: Expr
    level: Expr | None = None  # a formula of the key; without one, the place itself


@dataclass(frozen=True)
class LinearForm:
    scale: Expr  # the same for all tokens
    query: Side
    key: Side
    shift: Expr | None = None  # under a causal mask, query `i` stands at place `i + shift` among the keys
    strict: bool = False  # whether it sees only the keys before that place
    decay: DecayForm | None = None


@lru_cache(maxsize=1024)
def read_linear_form(spec: AttentionSpec) -> LinearForm | Refusal:
    if spec.softmax or spec.dropout:
        return NOT_LINEAR
    spec = masks.normalise(spec)
    band, rest = masks.split_band(spec.mask)
    factors = _factors(_under(band.high, spec.score) if band.high else spec.score)
    if [x for x in factors if x.uses(SCORE)] != [SCORE]:
        return NOT_LINEAR
    if band.low or any(map(is_pairwise, conditions := al.operands("and", rest))):
        return OTHER_MASK
    factors = [y for x in factors if x is not SCORE for y in _split_sign(x)]
    sides = {False: Side(), True: Side()}
    scales = [x for x in factors if x.is_const or (rest is TRUE and not x.uses(QUERY, KEY))]  # a mask may hide NaN
    factors = [x for x in factors if x not in scales]
    for x in (x for x in (*factors, *conditions) if not is_pairwise(x)):
        factor, mask = (al.ONE, x) if x.kind == "bool" else (x, TRUE)
        side = sides[x.uses(KEY)]
        sides[x.uses(KEY)] = Side(al.mul(side.factor, factor), al.and_(side.mask, mask))
    form = LinearForm(reduce(al.mul, scales, al.ONE), sides[False], sides[True], band.high)
    if not (pairwise := list(filter(is_pairwise, factors))):
        return form
    if len(pairwise) > 1 or pairwise[0].op != "exp" or not band.high:
        return OTHER_FACTOR
    for strict in (False, True):
        shift = al.add(band.high, const(int(strict)))
        if decay := _read_decay(pairwise[0].args[0], shift):
            masked = decay.level and rest is not TRUE
            return MASKED_LEVELS if masked else replace(form, shift=shift, strict=strict, decay=decay)
    return OTHER_FACTOR


def _under(high: Expr, root: Expr) -> Expr:
    """The formula where `j - i <= high`. There, `abs(i - j)` and `(i - j).clamp(min=0)` may be plain distances."""
    slack = al.sub(al.add(QUERY, high), KEY)

    def is_natural(x: Expr) -> bool:
        return x.kind == "int" and not linear.may_overflow(x) and linear.nonnegative(al.sub(x, slack))

    def simplify(x: Expr) -> Expr:
        if not is_pairwise(x):
            return x
        if x.kind == "float" and x.op != "to_float" and (whole := as_integer(x)):
            return al.to_kind(simplify(whole), "float")
        if x.op == "le" and x.args[1] is const(0):
            holds, fails = is_natural(al.neg(x.args[0])), is_natural(al.sub(x.args[0], const(1)))
            return const(holds) if holds or fails else x
        if x.op == "abs" and x.kind == "int":
            return next(filter(is_natural, (x.args[0], al.neg(x.args[0]))), x)
        if x.op in ("maximum", "minimum") and x.kind == "int" and x.args[1] is const(0):
            return x.args[0] if is_natural(x.args[0] if x.op == "maximum" else al.neg(x.args[0])) else x
        return x

    return al.transform(root, simplify)


def _factors(product: Expr) -> list[Expr]:
    """The rounding of a whole matrix to half precision is dropped, as that of the scores is."""
    found, pending = list[Expr](), [product]
    while pending and len(found) + len(pending) < MAX_FACTORS:
        x = pending.pop()
        opens = x.uses(SCORE) or is_pairwise(x)
        if opens and x.op in ("mul", "round"):
            pending += x.args
        elif opens and x.op == "div" and x.args[0] is not al.ONE:
            pending += x.args[0], al.div(al.ONE, x.args[1])
        else:
            found.append(x)
    return found + pending


def _split_sign(x: Expr) -> Iterator[Expr]:
    """A sign that alternates with the distance, as in the powers of a negative number, is one for each side."""
    parities = [y for y in find("mod", x) if y.args[1] is const(2)]
    if len(parities) == 1 and (halves := linear.by_side(parities[0].args[0])):
        even, odd = (al.substitute(x, {parities[0]: const(n)}) for n in (0, 1))
        if even is al.ONE and not odd.uses(QUERY, KEY) and set(al.choices(odd) or [0]) <= {1.0, -1.0}:
            yield from (al.substitute(x, {parities[0]: al.mod(half, const(2))}) for half in halves)
            return
    yield x


def _read_decay(exponent: Expr, shift: Expr) -> DecayForm | None:
    rate, varying = al.ONE, []
    for x in _factors(exponent):
        if x.uses(QUERY, KEY):
            varying.append(x)
        else:
            rate = al.mul(rate, x)
    if len(varying) != 1:
        return None
    (gap,) = varying
    if distance := gap.args[0] if gap.op == "to_float" else as_integer(gap):
        step = const(linear.terms(distance).get(QUERY, 0))
        fits = distance is al.mul(al.sub(al.add(QUERY, shift), KEY), step) and not linear.may_overflow(distance)
        return DecayForm(al.mul(rate, al.to_kind(step, "float"))) if fits else None
    if gap.op != "add" or shift is not const(0):
        return None
    of_query, of_key = sorted(gap.args, key=lambda x: x.uses(KEY))
    level = al.substitute(of_query, {QUERY: KEY})
    cancels = al.neg(level) is of_key or al.neg(of_key) is level
    return DecayForm(rate, level) if cancels and not of_query.uses(KEY) else None
