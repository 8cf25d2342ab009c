"""Integer expressions as weighted sums, the normal form that index arithmetic is kept in."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache, reduce

from .expr import KEY, QUERY, Expr, const, walk

ONE = const(1)
Terms = dict[Expr, int]  # the constant is the weight of ONE
MAX_EXTENT = 2**24  # of any axis; lets generated code prove that index arithmetic fits in 32 bits


def terms(x: Expr) -> Terms:
    if x.is_const:
        return {ONE: x.value} if x.value else {}
    if x.op == "add":
        return merge(terms(x.args[0]), terms(x.args[1]))
    if x.op == "mul" and x.args[1].is_const:
        return scale(terms(x.args[0]), x.args[1].value)
    return {x: 1}


def merge(left: Terms, right: Terms) -> Terms:
    return {x: weight for x in left | right if (weight := left.get(x, 0) + right.get(x, 0))}


def scale(parts: Terms, factor: int) -> Terms:
    return {x: weight * factor for x, weight in parts.items() if factor}


def total(parts: Terms) -> Expr:
    parts = _join_digits(parts)
    ordered = sorted(parts, key=lambda x: (x is ONE, parts[x] < 0, x.rank))
    addends = [_weighted(x, parts[x]) for x in ordered]
    return reduce(lambda a, b: Expr("add", "int", (a, b)), addends) if addends else const(0)


def product(left: Expr, right: Expr) -> Expr:
    if left.is_const:
        left, right = right, left
    if right.is_const:
        return total(scale(terms(left), right.value))
    return Expr("mul", "int", tuple(sorted((left, right), key=lambda x: x.rank)))


def _weighted(x: Expr, weight: int) -> Expr:
    if x is ONE:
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


def bounds(x: Expr, extents: Mapping[Expr, float] | None = None) -> tuple[float, float]:
    """The least and greatest value of an integer expression. `extents` caps variables and sizes, exclusively."""
    return _bounds(x, tuple((extents or {}).items()))


@lru_cache(maxsize=4096)
def _bounds(x: Expr, extents: tuple[tuple[Expr, float], ...]) -> tuple[float, float]:
    if x.is_const:
        return x.value, x.value
    if x.op in ("var", "size"):
        return 0, dict(extents).get(x, math.inf) - 1
    if x.op == "digit":
        return 0, x.value[1] - 1
    if x.op in ("load", "to_int"):
        return -math.inf, math.inf
    spans = [_bounds(arg, extents) for arg in x.args if arg.kind == "int"]
    (a, b), (c, d) = spans[0], spans[-1]
    match x.op:
        case "add":
            return a + c, b + d
        case "mul":
            corners = [p * q if p and q else 0 for p in (a, b) for q in (c, d)]
            return min(corners), max(corners)
        case "floordiv" if c == d > 0:
            return a // c if math.isfinite(a) else a, b // c if math.isfinite(b) else b
        case "floordiv" if a >= 0 and c >= 0:
            return 0, b
        case "mod" if c >= 0:
            return 0, d - 1
        case "abs":
            return max(a, -b, 0), max(-a, b)
        case "maximum":
            return max(a, c), max(b, d)
        case "minimum":
            return min(a, c), min(b, d)
        case "where":
            return min(a, c), max(b, d)
    return -math.inf, math.inf


def nonnegative(x: Expr) -> bool:
    return bounds(x)[0] >= 0


def magnitudes(x: Expr) -> tuple[float, float]:
    """Bounds that hold for any shapes that a kernel accepts."""
    return bounds(x, {leaf: MAX_EXTENT + 1 for leaf in walk(x) if leaf.op in ("var", "size")})


def by_side(x: Expr, largest: int = 2**60) -> tuple[Expr, Expr] | None:
    """Two addends of at most this size: the first free of the query, the second free of the key."""
    if x.kind != "int" or not (x.uses(QUERY) and x.uses(KEY)):
        return None
    by_key = {term: weight for term, weight in terms(x).items() if term.uses(KEY)}
    halves = total(by_key), total(merge(terms(x), scale(by_key, -1)))
    exact = all(abs(limit) <= largest for half in halves for limit in magnitudes(half))
    return halves if exact and not halves[0].uses(QUERY) else None
