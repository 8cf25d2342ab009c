"""Reads structure off the formulas: what is masked, what is as good as masked, and where the band lies."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from . import algebra, expr, linear
from .algebra import ONE, ZERO, add, and_, apply, choices, div, eq, lt, mul, neg, operands, or_, round_to, sub, where
from .attention import AttentionSpec
from .expr import BATCH, FALSE, HEAD, KEY, MAX_NODES, MINUS_INF, QUERY, SCORE, TRUE, Expr, const, find, walk
from .products import holds_products

MAX_REGROUPED_GAIN = 2.0**7  # of a score. Its product with a larger one would swallow the other terms' digits
HIGHEST_FILL = -5e3  # a fill this low is worth skipping; the customary -1e4 is, in every dtype
VOID = -1e30  # a fill this low is out of any score's reach
UNDERFLOW = 110.0  # exp(-UNDERFLOW) is zero in float32


def normalise(spec: AttentionSpec) -> AttentionSpec:
    """Moves to `spec.mask` every condition under which a weight is exactly zero."""
    keep, score = _split_infinite(spec.score) if spec.softmax else _split_zero(mul(spec.score, spec.gate))
    spec = replace(spec, score=score, mask=and_(spec.mask, keep), gate=spec.gate if spec.softmax else ONE)
    return _harden(spec if fills(spec).ceiling.uses(SCORE) else replace(spec, fill_dtype=None))


@lru_cache(maxsize=MAX_NODES)
def _split_infinite(x: Expr) -> tuple[Expr, Expr]:
    """`(keep, rest)` such that `x` is `where(keep, rest, -inf)`."""
    if x is MINUS_INF:
        return FALSE, ZERO
    if x.op == "where" and not x.args[0].uses(SCORE):
        (keep_a, a), (keep_b, b) = map(_split_infinite, x.args[1:])
        return where(x.args[0], keep_a, keep_b), a if keep_b is FALSE else where(x.args[0], a, b)
    if x.op == "add":
        (keep_a, a), (keep_b, b) = map(_split_infinite, x.args)
        return and_(keep_a, keep_b), add(a, b)
    if (parts := factor(x))[1] is not x:
        keep, rest = _split_infinite(parts[1])
        return keep, _scaled(rest, const(parts[0]))
    return TRUE, x


def _scaled(x: Expr, gain: Expr) -> Expr:
    """Keeps a fill outermost when the scale comes after the mask."""
    if x.op == "where" and is_fill(x.args[2]):
        return where(x.args[0], _scaled(x.args[1], gain), mul(x.args[2], gain))
    return mul(x, gain)


@lru_cache(maxsize=MAX_NODES)
def _split_zero(x: Expr) -> tuple[Expr, Expr]:
    """`(keep, rest)` such that `x` is `where(keep, rest, 0)`."""
    if x.op == "where" and x.args[2] is ZERO and not x.args[0].uses(SCORE):
        keep, rest = _split_zero(x.args[1])
        return and_(x.args[0], keep), rest
    if x.op == "mul":
        (keep_a, a), (keep_b, b) = map(_split_zero, x.args)
        return and_(keep_a, keep_b), mul(a, b)
    if x.op == "div" and not x.args[1].uses(SCORE):
        keep, rest = _split_zero(x.args[0])
        return keep, div(rest, x.args[1])
    if x.op in ("sigmoid", "exp"):
        keep, rest = _split_infinite(x.args[0])
        return keep, apply(x.op, rest)
    if x.op == "round":
        keep, rest = _split_zero(x.args[0])
        return keep, round_to(rest, x.value)
    return TRUE, x


def factor(x: Expr) -> tuple[float, Expr]:
    """`(gain, rest)` such that `x` is `rest * gain`, with a positive gain."""
    if x.op == "mul" and x.args[1].is_const and 0 < x.args[1].value < math.inf:
        return x.args[1].value, x.args[0]
    return 1.0, x


@lru_cache(maxsize=MAX_NODES)
def split_bias(x: Expr) -> tuple[Expr, Expr]:
    """`(core, bias)` such that `x` is their sum and the bias is free of the score.

    Terms stay with a magnified score, which they may cancel exactly, as in the mask `(one_hot @ one_hot.T - 1) * 1e9`.
    """
    if not x.uses(SCORE):
        return ZERO, x
    if x.op == "add":
        (core_a, a), (core_b, b) = map(split_bias, x.args)
        regroups = any(core is not ZERO and bias is not ZERO for core, bias in ((core_a, a), (core_b, b)))
        return (x, ZERO) if regroups and _is_magnified(add(core_a, core_b)) else (add(core_a, core_b), add(a, b))
    gain, rest = factor(x)
    if rest.op == "add":
        core, bias = split_bias(rest)
        if not _is_magnified(core := mul(core, const(gain))):
            return core, mul(bias, const(gain))
    return x, ZERO


def _is_magnified(x: Expr) -> bool:
    return x.op == "mul" and x.args[1].is_const and abs(x.args[1].value) > MAX_REGROUPED_GAIN


@dataclass(frozen=True)
class Fills:
    """Finite stand-ins for -inf, as in `masked_fill(m, -1e9)`. They get weight only in a row that has no other key.

    For `s + bias[j]`, `plain_score` is `s`, `unfilled` is `bias[j] > HIGHEST_FILL`, and `untouched` is `bias[j] == 0`.
    """

    unfilled: Expr = TRUE  # false where a fill applies
    untouched: Expr = TRUE  # true where the score is simply `plain_score`
    plain_score: Expr = SCORE  # the score without the fills, and without the terms that may hold one
    ceiling: Expr = MINUS_INF  # no logit outside `unfilled` exceeds it; here SCORE stands for a bound on |q . k|


@lru_cache(maxsize=1024)
def fills(spec: AttentionSpec) -> Fills:
    found = _fills(spec.score) if spec.softmax else Fills(plain_score=spec.score)
    if spec.fill_dtype and found.ceiling.uses(SCORE):
        return replace(found, ceiling=_higher(found.ceiling, round_to(found.ceiling, spec.fill_dtype)))
    return found


@lru_cache(maxsize=1024)
def plainest_fills(spec: AttentionSpec) -> Fills:
    """Of the fills in added data, only those that are out of reach. They show without a look at any bias or score."""
    return _fills(spec.score, only_voids=True) if spec.softmax else fills(spec)


def live(spec: AttentionSpec) -> Expr:
    """The pairs that are neither masked nor filled."""
    return and_(spec.mask, fills(spec).unfilled)


def full(spec: AttentionSpec) -> Expr:
    """The pairs whose score is simply `Fills.plain_score`."""
    return and_(spec.mask, fills(spec).untouched)


def mask_formulas(spec: AttentionSpec) -> tuple[Expr, ...]:
    """All that decides where a pair is masked or filled."""
    return spec.mask, fills(spec).unfilled, fills(spec).untouched


@lru_cache(maxsize=1024)
def is_fixed(spec: AttentionSpec) -> bool:
    """Whether the mask is the same in every call."""
    formulas = mask_formulas(spec)
    return bool(
        spec.hints.lengths and not find("size", *formulas) and (spec.hints.frozen or not find("load", *formulas))
    )


def matrix_loads(*formulas: Expr) -> list[Expr]:
    """The loads that depend on both the query and the key, such as `bias[h, i, j]` or `table[i - j]`.

    The factors of further products are not among them.
    """
    return [x for x in find("load", *formulas) if expr.is_pairwise(x) and not x.uses(expr.FEATURE)]


def plain_scale(spec: AttentionSpec) -> float | None:
    """The scale, if the weights are the softmax of the scaled product and nothing more."""
    scale, rest = factor(spec.score)
    return scale if rest is SCORE and spec.softmax and spec.gate is ONE else None


@lru_cache(maxsize=MAX_NODES)
def positional(mask: Expr, sizes: bool = False) -> Expr:
    """A formula of `i` and `j` alone, and perhaps of sizes, that holds wherever the mask does."""
    if mask.op in ("and", "or"):
        return algebra.BUILDERS[mask.op](*(positional(x, sizes) for x in operands(mask.op, mask)))
    unknown = {"load"} if sizes else {"load", "size"}
    return TRUE if mask.uses(BATCH, HEAD) or unknown & mask.operators else mask


@lru_cache(maxsize=1024)
def logit(spec: AttentionSpec) -> Expr:
    """The score as kernels compute it. A sum with a fill is rounded as in eager, so an all-filled row is an average."""
    if spec.fill_dtype is None:
        return spec.score
    overcame_the_fill = lt(const(HIGHEST_FILL), spec.score)
    exact = or_(fills(spec).unfilled, fills(spec).untouched, overcame_the_fill)
    return where(exact, spec.score, round_to(spec.score, spec.fill_dtype))


def is_fill(x: Expr) -> bool:
    return x.is_const and x.value <= HIGHEST_FILL


def _fills(x: Expr, only_voids: bool = False) -> Fills:
    if x.op == "where" and is_fill(x.args[2]) and not x.args[0].uses(SCORE):
        cond, inner = x.args[0], _fills(x.args[1], only_voids)
        ceiling = _higher(inner.ceiling, x.args[2])
        return Fills(and_(cond, inner.unfilled), and_(cond, inner.untouched), inner.plain_score, ceiling)
    if x.op in ("maximum", "clamp_min") and is_fill(x.args[1]):
        inner = _fills(x.args[0], only_voids)
        idle = is_void(x.args[1]) and not find("load", inner.plain_score)
        plain_score = inner.plain_score if idle else apply(x.op, inner.plain_score, x.args[1])
        return replace(inner, plain_score=plain_score, ceiling=_higher(inner.ceiling, x.args[1]))
    core, bias = split_bias(x)
    inner = Fills(plain_score=core) if bias is ZERO else _fills(core, only_voids)
    if not is_scale_or_cap(inner.plain_score) or not is_void(inner.ceiling):
        return Fills(plain_score=x)
    terms = operands("add", bias)
    voids = [term for term in terms if is_void(_level(term))]
    masks = voids or [term for term in terms if _may_mask(term)]
    if not masks:
        return replace(inner, plain_score=add(inner.plain_score, bias))
    if voids:  # out of reach whatever else is added, so the other terms need no look
        unfilled = and_(*(lt(_level(term), term) for term in voids))
        ceiling = reduce(_higher, map(_level, voids))
    elif only_voids:
        unfilled, ceiling = and_(*(lt(const(VOID), term) for term in masks)), const(VOID)
    else:
        unfilled, ceiling = lt(_level(bias), bias), add(inner.plain_score, _level(bias))
    untouched = and_(*(eq(term, ZERO) for term in masks))
    plain_score = add(inner.plain_score, algebra.substitute(bias, dict.fromkeys(masks, ZERO)))  # in the code's order
    unfilled, untouched = and_(inner.unfilled, unfilled), and_(inner.untouched, untouched)
    return Fills(unfilled, untouched, plain_score, _higher(inner.ceiling, ceiling))


def is_void(x: Expr) -> bool:
    return x.is_const and x.value <= VOID


def _level(bias: Expr) -> Expr:
    """The highest fill that a bias can hold."""
    return const(max((value for value in choices(bias) or [] if value <= HIGHEST_FILL), default=HIGHEST_FILL))


def _higher(a: Expr, b: Expr) -> Expr:
    return b if a is MINUS_INF else apply("maximum", a, b)


def _may_mask(term: Expr) -> bool:
    """Whether an added term is worth a search for fills: it holds one, or it is data that all heads share.

    One head's slope times the distance is not, as neither a load nor a condition follows the key. Nor is a table
    such as `table[j - i]`.
    """
    deciders = (
        x for x in walk(term) if x.kind == "bool" or (x.op == "load" and not any(map(expr.is_pairwise, x.args)))
    )
    follows_key = any(x.uses(KEY) for x in deciders)
    shared_data = follows_key and bool(find("load", term)) and not term.uses(HEAD)
    return term.uses(KEY) and not holds_products(term) and (shared_data or any(map(is_fill, walk(term))))


def is_scale_or_cap(x: Expr) -> bool:
    """Whether a formula only scales and soft-caps the score, as `30 * tanh(s / 30)` does. It then holds no fill."""
    rest = factor(x)[1]
    return rest is SCORE or (rest.op == "tanh" and is_scale_or_cap(rest.args[0]))


def keeps_a_plain_score(spec: AttentionSpec) -> bool:
    """Whether every row provably has a key that is neither masked nor filled, and has no bias.

    A causal mask leaves the first key so, and a window the diagonal.
    """
    masked = where(spec.mask, spec.score, MINUS_INF)
    has_diagonal = spec.hints.lengths is not None and spec.hints.lengths[0] <= spec.hints.lengths[1]
    keys = (const(0), QUERY) if has_diagonal else (const(0),)
    return any(is_scale_or_cap(algebra.substitute(masked, {KEY: key})) for key in keys)


def _harden(spec: AttentionSpec) -> AttentionSpec:
    """Makes a true mask of a fill that no score can reach, if every row has an unfilled key, as under a causal mask."""
    found = fills(spec)
    band, rest = split_band(live(spec))
    sees_first_key = rest is TRUE and band.low is None and band.high is not None and linear.nonnegative(band.high)
    plain = found.untouched is found.unfilled and is_scale_or_cap(found.plain_score)
    if is_void(found.ceiling) and sees_first_key and plain:
        return replace(spec, score=found.plain_score, mask=live(spec))
    return spec


@dataclass(frozen=True)
class Band:
    """The pairs with `low <= j - i <= high`. The limits are formulas of sizes; None is no limit."""

    low: Expr | None = None
    high: Expr | None = None


@lru_cache(maxsize=1024)
def split_band(mask: Expr) -> tuple[Band, Expr]:
    """A band, and the rest of the mask: their intersection is the mask."""
    lows, highs, rest = [], [], []
    for part in operands("and", mask):
        if _limits_a_plain_sum(part):
            excess, distance = part.args[0], sub(KEY, QUERY)
            if not (high := neg(sub(excess, distance))).variables:
                highs.append(high)
                continue
            if not (low := add(excess, distance)).variables:
                lows.append(low)
                continue
        rest.append(part)
    return Band(_tightest("maximum", lows), _tightest("minimum", highs)), and_(*rest)


def _limits_a_plain_sum(part: Expr) -> bool:
    """Whether it is `sum <= 0` in whole numbers, with no data."""
    if part.op != "le" or part.args[1] is not const(0) or "load" in part.operators:
        return False
    return not linear.may_overflow(part) and max(map(abs, linear.magnitudes(part.args[0]))) < 4 * linear.MODEST


def _tightest(op: str, limits: list[Expr]) -> Expr | None:
    return reduce(lambda a, b: apply(op, a, b), limits) if limits else None
