"""Bounds a mask over a whole block of pairs, without a look at any pair.

A mask is split into *terms* that depend on the query alone or the key alone. Their least and greatest values in a
block of tokens take linear time to find, and interval arithmetic does the rest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache, reduce

from . import algebra as al
from . import linear
from .cells import is_constant_in_cells
from .expr import FALSE, HEAD, KEY, QUERY, TRUE, Expr, const, is_pairwise, load, var

Interval = tuple[Expr, Expr]
INT_ZERO, INT_ONE = const(0), const(1)
LIMITS = 2**56, 2**44, 2**29, 2**18
MAX_DEPTH = 64  # a deeper integer, or a deeper nest of conditions, is not bounded
CORNERS = {axis: (var(f"first_{axis.value}"), var(f"last_{axis.value}")) for axis in (QUERY, KEY)}


@dataclass(frozen=True)
class Bounds:
    terms: tuple[Expr, ...]  # integers; those free of the key count as the query's
    somewhere: Expr  # false only if `live` is false in the whole block
    everywhere: Expr  # true only if `full` is true in the whole block
    decides: bool  # whether no condition had to be given up on, as one that loads from a matrix must


def extreme(term: int, greatest: bool) -> Expr:
    """The leaf that stands for a term's least or greatest value in `somewhere` and `everywhere`."""
    return load(2 * term + greatest, "int", ())


@lru_cache(maxsize=1024)
def bounds_of(live: Expr, full: Expr) -> Bounds:
    analysis = _Analysis()
    somewhere, everywhere = analysis.condition(live)[1], analysis.condition(full)[0]
    return Bounds(tuple(analysis.terms), somewhere, everywhere, analysis.decides)


@lru_cache(maxsize=1024)
def bounds_by_corners(live: Expr, full: Expr) -> tuple[Expr, Expr]:
    """`somewhere` and `everywhere` as formulas of `b` and of `CORNERS`. They hold in every head, and read no token."""
    analysis = _CornerAnalysis()
    return analysis.condition(live)[1], analysis.condition(full)[0]


@lru_cache(maxsize=1024)
def bounds_by_cell(live: Expr, full: Expr, side: int) -> tuple[Expr, Expr] | None:
    """The same for one head and one square cell, where loads from a mask of blocks are exact. None if undecided."""
    analysis = _CellAnalysis(side)
    somewhere, everywhere = analysis.condition(live)[1], analysis.condition(full)[0]
    return (somewhere, everywhere) if analysis.decides else None


class _Unbounded(Exception):
    pass


def _least(*values: Expr) -> Expr:
    return reduce(lambda a, b: al.apply("minimum", a, b), values)


def _greatest(*values: Expr) -> Expr:
    return reduce(lambda a, b: al.apply("maximum", a, b), values)


_ON_FORMULAS = linear.IntervalRules(INT_ZERO, al.add, al.mul, al.neg, al.floordiv, _least, _greatest)


class _Analysis:
    def __init__(self) -> None:
        self.terms: list[Expr] = []
        self.decides = True
        self._conditions: dict[Expr, Interval] = {}
        self._integers: dict[Expr, Interval] = {}
        self._sizes: dict[tuple[Expr, float], float] = {}
        self._used: dict[Expr, dict[Expr, None]] = {}  # the terms in the interval of each integer
        self._open: list[dict[Expr, None]] = [{}]  # the same, for those that are being bounded

    def is_term(self, x: Expr) -> bool:
        return not is_pairwise(x)

    def term(self, x: Expr) -> Interval:
        if x.is_const:
            return x, x
        self._open[-1][x] = None
        return self.extremes(x)

    def extremes(self, x: Expr) -> Interval:
        if x not in self.terms:
            self.terms.append(x)
        return extreme(self.terms.index(x), False), extreme(self.terms.index(x), True)

    def _size(self, x: Expr, limit: float) -> float:
        """The largest magnitude of any intermediate result, if no term exceeds the limit."""
        if x.is_const:
            return max(1, abs(x.value))
        if self.is_term(x):
            return max(1, min(limit, max(map(abs, linear.magnitudes(x)))))
        if (x, limit) not in self._sizes:
            sizes = [self._size(arg, limit) for arg in x.args if arg.kind == "int"]
            whole = math.prod(sizes) if x.op == "mul" else max(sizes) if x.op == "where" else sum(sizes)
            self._sizes[x, limit] = min(whole, 2**63)
        return self._sizes[x, limit]

    def condition(self, x: Expr) -> Interval:
        """Whether it must hold everywhere, and whether it may hold somewhere."""
        if x not in self._conditions:
            self._open.append({})
            try:
                self._conditions[x] = self._condition(x)
            except _Unbounded:
                self._conditions[x], self.decides = (FALSE, TRUE), False
            self._open.pop()
        return self._conditions[x]

    def _condition(self, x: Expr) -> Interval:
        if self.is_term(x):
            low, high = self.term(al.to_kind(x, "int"))
            return al.le(INT_ONE, low), al.le(INT_ONE, high)
        if len(self._open) > MAX_DEPTH:
            raise _Unbounded
        if x.op in ("and", "or"):
            lows, highs = zip(*map(self.condition, self._parts(x)), strict=True)
            return al.BUILDERS[x.op](*lows), al.BUILDERS[x.op](*highs)
        if x.op == "not":
            low, high = self.condition(x.args[0])
            return al.not_(high), al.not_(low)
        if x.op not in ("le", "lt", "eq") or x.args[0].kind != "int":
            raise _Unbounded
        (a, b, safe), (c, d, also_safe) = map(self._side, x.args)
        if x.op == "eq":
            always, sometimes = al.and_(al.le(b, c), al.le(d, a)), al.and_(al.le(a, d), al.le(c, b))
        else:
            always, sometimes = al.BUILDERS[x.op](b, c), al.BUILDERS[x.op](a, d)
        return al.and_(always, safe, also_safe), al.or_(sometimes, al.not_(safe), al.not_(also_safe))

    def _parts(self, chain: Expr) -> list[Expr]:
        """Like `al.operands`, but leading conditions that together use only the query or the key stay joined."""
        op, parts = chain.op, []
        while chain.op == op and not self.is_term(chain):
            chain, last = chain.args
            parts.append(last)
        return [chain, *reversed(parts)]

    def _side(self, x: Expr) -> tuple[Expr, Expr, Expr]:
        """The interval, and the condition under which its terms are too small for any step to overflow."""
        if self.is_term(x):
            return *self.term(x), TRUE
        if x.depth > MAX_DEPTH:
            raise _Unbounded
        limit = next((limit for limit in LIMITS if self._size(x, limit) < 2**62), None)
        if limit is None:
            raise _Unbounded
        low, high = self.integer(x)
        large = [self.term(term) for term in self._used[x] if self._size(term, math.inf) > limit]
        return low, high, al.and_(*(al.and_(al.le(const(-limit), a), al.le(b, const(limit))) for a, b in large))

    def integer(self, x: Expr) -> Interval:
        if x not in self._integers:
            self._open.append({})
            try:
                self._integers[x] = self._integer(x)
            finally:
                self._used[x] = self._open.pop()
        self._open[-1] |= self._used[x]
        return self._integers[x]

    def _integer(self, x: Expr) -> Interval:
        if self.is_term(x):
            return self.term(x)
        if (parts := linear.terms(x)) != {x: 1}:
            return self._sum(parts)
        if x.op == "where":
            (always, sometimes), (a, b), (c, d) = self.condition(x.args[0]), *map(self.integer, x.args[1:])
            low, high = _ON_FORMULAS.apply("where", (a, b), (c, d))
            return al.where(always, a, al.where(sometimes, low, c)), al.where(always, b, al.where(sometimes, high, d))
        if x.op in ("floordiv", "mod"):
            return self._division(x)
        if x.op not in linear.BOUNDED:
            raise _Unbounded
        left, right = self.integer(x.args[0]), self.integer(x.args[-1])
        if x.op == "mul" and x.args[0] is x.args[1]:  # a square is never negative
            low, high = _ON_FORMULAS.apply("abs", left, right)
            return al.mul(low, low), al.mul(high, high)
        return _ON_FORMULAS.apply(x.op, left, right)

    def _sum(self, parts: linear.Terms) -> Interval:
        total = (constant := const(parts.pop(linear.INT_ONE, 0))), constant
        for x, weight in self.addends(parts):
            low, high = (al.mul(end, const(weight)) for end in self.integer(x))
            total = _ON_FORMULAS.apply("add", total, (low, high) if weight > 0 else (high, low))
        return total

    def addends(self, parts: linear.Terms) -> list[tuple[Expr, int]]:
        """Joins the query's addends into one term and the key's into another, which is tighter than bounding each."""
        sides = [{x: w for x, w in parts.items() if not is_pairwise(x) and x.uses(KEY) == key} for key in (False, True)]
        mixed = [(x, weight) for x, weight in parts.items() if is_pairwise(x)]
        for side in filter(None, sides):  # with one sign, so that both edges of a window share a term
            sign = 1 if side[min(side, key=lambda x: x.rank)] > 0 else -1
            mixed.append((linear.total(linear.scale(side, sign)), sign))
        return mixed

    def _division(self, x: Expr) -> Interval:
        """A divisor is positive and the same everywhere."""
        (low, high), divisor = self.integer(x.args[0]), _greatest(self.term(x.args[1])[0], INT_ONE)
        quotients = _ON_FORMULAS.apply("floordiv", (low, high), (divisor, divisor))
        if x.op == "floordiv":
            return quotients
        unwrapped = al.eq(*quotients)
        least = al.where(unwrapped, al.mod(low, divisor), INT_ZERO)
        return least, al.where(unwrapped, al.mod(high, divisor), al.sub(divisor, INT_ONE))


class _CornerAnalysis(_Analysis):
    def is_term(self, x: Expr) -> bool:
        return x in CORNERS or not x.uses(HEAD, QUERY, KEY)

    def extremes(self, x: Expr) -> Interval:
        return CORNERS.get(x, (x, x))

    def addends(self, parts: linear.Terms) -> list[tuple[Expr, int]]:
        """A multiple of a term is a term of its own, so that it is checked for overflow."""
        whole = {x for x, weight in parts.items() if self.is_term(x) and x not in CORNERS and abs(weight) != 1}
        return [(linear.total({x: weight}), 1) if x in whole else (x, weight) for x, weight in parts.items()]


class _CellAnalysis(_CornerAnalysis):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def is_term(self, x: Expr) -> bool:
        return x in CORNERS or is_constant_in_cells(x, self.side)

    def extremes(self, x: Expr) -> Interval:
        at_first_pair = al.substitute(x, {axis: first for axis, (first, _) in CORNERS.items()})
        return CORNERS.get(x, (at_first_pair, at_first_pair))
