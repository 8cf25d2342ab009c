"""Tokens that lie on a grid: finds the grid in a formula's index arithmetic, and restates it in coordinates."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

from . import algebra as al
from . import linear
from .expr import Expr, const, digit, walk

MAX_AXES = 4
MAX_STEPS = 6


@dataclass(frozen=True)
class Grid:
    """Token `t` is at place `t + lead` in row-major order. The last slice of the first axis may be incomplete."""

    shape: tuple[int, ...]
    lead: int = 0

    @property
    def steps(self) -> list[int]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def digits(self, variable: Expr) -> list[Expr]:
        """The coordinates of a token as leaves of a formula."""
        return [digit(variable, axis, size) for axis, size in enumerate(self.shape)]

    def token(self, coordinates: Sequence[Expr]) -> Expr:
        token = const(-self.lead)
        for coordinate, step in zip(coordinates, self.steps, strict=True):
            token = al.add(token, al.mul(coordinate, const(step)))
        return token

    def coordinates(self, token: Expr) -> list[Expr]:
        first, *others = (al.floordiv(al.add(token, const(self.lead)), const(step)) for step in self.steps)
        return [first, *(al.mod(x, const(size)) for x, size in zip(others, self.shape[1:], strict=True))]


def cuts(formula: Expr, *variables: Expr) -> dict[int, int]:
    """The strides at which `//` and `%` split a variable, each with its shift: `{8: 3}` for `(i + 3) // 8`."""
    scales: dict[Expr, tuple[int, int]] = {}  # for a run of digits: the step of its lowest, and the shift
    found = {}
    for x in walk(formula):
        if x.kind != "int":
            continue
        parts = linear.terms(x)
        shift = parts.pop(linear.INT_ONE, 0)
        if any(parts == {variable: 1} for variable in variables):
            scales[x] = 1, shift
        elif x.op in ("floordiv", "mod") and x.args[0] in scales and x.args[1].is_const:
            step, shift = scales[x.args[0]]
            found[step * x.args[1].value] = shift
            scales[x] = step * x.args[1].value if x.op == "floordiv" else step, shift
    return found


def possible_grids(formula: Expr, length: int, *variables: Expr) -> list[Grid]:
    """The grids whose strides the formula divides these variables by, those of fewer axes first."""
    shifts = cuts(formula, *variables)
    steps = sorted((step for step in shifts if 1 < step < length), reverse=True)[:MAX_STEPS]
    grids = [Grid((length,))]
    for chain in (chain for count in range(1, MAX_AXES) for chain in combinations(steps, count)):
        if not any(outer % inner for outer, inner in pairwise(chain)):
            lead = shifts[chain[0]] % chain[0]
            inner_axes = (outer // inner for outer, inner in pairwise((*chain, 1)))
            grids.append(Grid((-(-(length + lead) // chain[0]), *inner_axes), lead))
    return grids


def restate(formula: Expr, changes: Mapping[Expr, Expr]) -> Expr:
    """Substitutes, then simplifies `//` and `%`: `(8 * row + column) // 8` is `row` if the column is below 8."""
    return al.transform(al.substitute(formula, changes), _divide)


def _divide(x: Expr) -> Expr:
    if x.op not in ("floordiv", "mod") or not x.args[1].is_const:
        return x
    base, parts = x.args[1].value, linear.terms(x.args[0])
    whole = {term: weight // base for term, weight in parts.items() if weight % base == 0}
    rest = linear.total({term: weight for term, weight in parts.items() if term not in whole})
    if not (linear.is_modest(x.args[0]) and linear.is_modest(rest)):
        return x
    low, high = linear.bounds(rest)
    if math.isfinite(high - low) and low // base == high // base:
        quotient = const(int(low // base))
        remainder = al.sub(rest, const(quotient.value * base))
    else:
        quotient, remainder = al.floordiv(rest, x.args[1]), al.mod(rest, x.args[1])
    return remainder if x.op == "mod" else al.add(linear.total(whole), quotient)
