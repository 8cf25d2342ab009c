"""Integer expressions as weighted sums, the normal form of index arithmetic, and the bounds of their values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache, reduce
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from .expr import KEY, MAX_NODES, QUERY, Expr, const, is_pairwise, walk

INT_ONE = const(1)
Terms = dict[Expr, int]  # the constant is the weight of INT_ONE
MAX_EXTENT = 2**24  # of any axis; lets generated code prove that index arithmetic fits in 32 bits
INT64 = -(2**63), 2**63 - 1
MODEST = 2**60  # a few integers below this can be added without overflow
MAX_PRODUCT_OF_SIZES = MAX_EXTENT**2  # such as frames * height * width, which is a length itself
BOUNDED = {"add", "mul", "floordiv", "abs", "maximum", "minimum", "where"}  # by `IntervalRules`
Interval = tuple[float, float]
T = TypeVar("T")


def wrapped(n: int) -> int:
    """What int64 keeps of a number. Sums and products may be regrouped freely, as they wrap around alike."""
    return (n - INT64[0]) % 2**64 + INT64[0]


def terms(x: Expr) -> Terms:
    return dict(_terms(x))


@lru_cache(maxsize=MAX_NODES)
def _terms(x: Expr) -> Terms:
    if x.is_const:
        return {INT_ONE: x.value} if x.value else {}
    if x.op == "add":
        return merge(_terms(x.args[0]), _terms(x.args[1]))
    if x.op == "mul" and x.args[1].is_const:
        return scale(_terms(x.args[0]), x.args[1].value)
    return {x: 1}


def merge(left: Terms, right: Terms) -> Terms:
    return {x: weight for x in left | right if (weight := wrapped(left.get(x, 0) + right.get(x, 0)))}


def scale(parts: Terms, factor: int) -> Terms:
    return {x: scaled for x, weight in parts.items() if (scaled := wrapped(weight * factor))}


def total(parts: Terms) -> Expr:
    parts = _join_digits(parts)
    ordered = sorted(parts, key=lambda x: (x is INT_ONE, parts[x] < 0, x.rank))
    addends = [_weighted(x, parts[x]) for x in ordered]
    return reduce(lambda a, b: Expr("add", "int", (a, b)), addends) if addends else const(0)


def product(left: Expr, right: Expr) -> Expr:
    if left.is_const:
        left, right = right, left
    if right.is_const:
        return total(scale(terms(left), right.value))
    return Expr("mul", "int", tuple(sorted((left, right), key=lambda x: x.rank)))


def _weighted(x: Expr, weight: int) -> Expr:
    if x is INT_ONE:
        return const(weight)
    return x if weight == 1 else Expr("mul", "int", (x, const(weight)))


def _join_digits(parts: Terms) -> Terms:
    """Rewrites `x // n * n + x % n` as `x`."""
    for low, weight in parts.items():
        if low.op == "mod":
            whole, base = low.args
            high = terms(product(Expr("floordiv", "int", low.args), base))
            pair = merge({low: weight}, scale(high, weight))
            if all(parts.get(x) == w for x, w in pair.items()):
                return _join_digits(merge(merge(parts, scale(pair, -1)), scale(terms(whole), weight)))
    return parts


class IntervalRules(NamedTuple, Generic[T]):
    """Interval arithmetic over any type of endpoints: numbers here, and formulas in `intervals.py`."""

    zero: T
    add: Callable[[T, T], T]
    mul: Callable[[T, T], T]
    neg: Callable[[T], T]
    floordiv: Callable[[T, T], T]
    least: Callable[..., T]
    greatest: Callable[..., T]

    def apply(self, op: str, left: tuple[T, T], right: tuple[T, T]) -> tuple[T, T]:
        """The interval of a result. A divisor must be one positive number, and `where` is given its two branches."""
        (a, b), (c, d) = left, right
        match op:
            case "abs":
                return self.greatest(a, self.neg(b), self.zero), self.greatest(self.neg(a), b)
            case "mul":
                corners = [self.mul(p, q) for p in left for q in right]
                return self.least(*corners), self.greatest(*corners)
            case "where":
                return self.least(a, c), self.greatest(b, d)
        rising = {"add": self.add, "floordiv": self.floordiv, "maximum": self.greatest, "minimum": self.least}[op]
        return rising(a, c), rising(b, d)


def _times(a: float, b: float) -> float:
    return a * b if a and b else 0  # even if the other is infinite


def _floordiv(a: float, b: float) -> float:
    return a // b if math.isfinite(a) else a


_ON_NUMBERS = IntervalRules[float](0, operator.add, _times, operator.neg, _floordiv, min, max)


class _Range(NamedTuple):
    bounds: Interval  # for axes of any length
    magnitudes: Interval  # for axes of up to MAX_EXTENT
    overflows: bool  # whether any step may wrap around


_ranges: MutableMapping[Expr, _Range] = WeakKeyDictionary()


def bounds(x: Expr, extents: Mapping[Expr, float] | None = None) -> Interval:
    """The least and greatest value of an integer expression. `extents` caps variables and sizes, exclusively."""
    return _range(x, extents or {}).bounds


def magnitudes(x: Expr) -> Interval:
    """Bounds that hold for any shapes that a kernel accepts."""
    return _range(x, {}).magnitudes


def may_overflow(x: Expr) -> bool:
    """Whether an integer anywhere in the formula may wrap around, so that reasoning on whole numbers fails."""
    return _range(x, {}).overflows


def is_modest(x: Expr) -> bool:
    """Whether a few such integers can be added or compared by their difference without overflow."""
    return max(map(abs, magnitudes(x))) < MODEST


def _range(root: Expr, extents: Mapping[Expr, float]) -> _Range:
    known = {} if extents else _ranges
    for x in walk(root, known=known):
        overflows = any(known[arg].overflows for arg in x.args)
        if x.kind != "int":
            known[x] = _Range(INT64, INT64, overflows)
            continue
        operands = [known[arg] for arg in x.args if arg.kind == "int"]
        loose = _step(x, [y.bounds for y in operands], extents.get(x, math.inf))
        low, high = _step(x, [y.magnitudes for y in operands], extents.get(x, MAX_EXTENT + 1))
        if _is_product_of_sizes(x, operands):
            low, high = min(low, MAX_PRODUCT_OF_SIZES), min(high, MAX_PRODUCT_OF_SIZES)
            loose = min(loose[0], MAX_PRODUCT_OF_SIZES), math.inf
        fits = INT64[0] <= low and high <= INT64[1]
        known[x] = _Range(loose, (low, high), overflows) if fits else _Range(INT64, INT64, True)
    return known[root]


def _is_product_of_sizes(x: Expr, operands: list[_Range]) -> bool:
    if x.op != "mul" or x.variables or "load" in x.operators or x.args[1].is_const:
        return False
    small = all(y.magnitudes[1] <= MAX_PRODUCT_OF_SIZES for y in operands)
    return small and all(y.magnitudes[0] >= 0 and y.bounds[1] == math.inf for y in operands)


def _step(x: Expr, spans: list[Interval], extent: float) -> Interval:
    """The bounds in whole numbers, given those of the integer operands."""
    if x.is_const:
        return x.value, x.value
    if x.op in ("var", "size"):
        return 0, extent - 1
    if x.op == "digit":
        return 0, x.value[1] - 1 if math.isfinite(x.value[1]) else spans[0][1]
    if x.op == "to_int" and x.args[0].op == "size":
        return -spans[0][1], spans[0][1]
    if x.op in ("load", "to_int"):
        return INT64
    (a, b), (c, d) = spans[0], spans[-1]
    if x.op == "mod":
        return min(c + 1, 0), max(d - 1, 0)
    if x.op == "floordiv" and not c == d > 0:  # by a size; one such as `n - 1` may be negative
        return (min(a, 0), max(b, 0)) if c >= 0 else (min(a, -b), max(-a, b))
    return _ON_NUMBERS.apply(x.op, (a, b), (c, d)) if x.op in BOUNDED else INT64


def nonnegative(x: Expr) -> bool:
    return bounds(x)[0] >= 0


def by_side(x: Expr, largest: int = MODEST) -> tuple[Expr, Expr] | None:
    """Splits `j - 2 * i` into `j` and `-2 * i`. None if a term uses both, or a half may exceed `largest`."""
    if x.kind != "int" or not is_pairwise(x):
        return None
    by_key = {term: weight for term, weight in terms(x).items() if term.uses(KEY)}
    halves = total(by_key), total(merge(terms(x), scale(by_key, -1)))
    exact = all(abs(limit) <= largest for half in halves for limit in magnitudes(half))
    return halves if exact and not halves[0].uses(QUERY) else None
