"""Follows the shift that turns a matrix by query and distance into one by query and key.

The code pads each row, reads the same memory with rows of another length, and cuts the rest off. Element `(i, j)` then
comes from column `j - i` of row `i`, plus a constant. Some shifts hold only for the pairs that a causal mask keeps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ...compat.symbols import hint
from ...spec import algebra as al
from ...spec import linear
from ...spec.evaluate import evaluate_size
from ...spec.expr import KEY, QUERY, Expr, const
from ...spec.masks import Band
from .coords import Coord, Sizes, join
from .digits import Index, extent, flat, is_one, regroup, same

Polynomial = dict[tuple[Expr, ...], int]


class _Affine(NamedTuple):
    """`by_query * i + by_key * j + constant`, in numbers that may be dynamic."""

    by_query: Any
    by_key: Any
    constant: Any


class Shifts:
    """Reasons about positions for the pairs in a band. With dynamic sizes it adds guards."""

    def __init__(self, sizes: Sizes, value_of: Callable[[Any], Any], lengths: tuple[Any, Any], band: Band) -> None:
        """`value_of` gives the number for one of the symbols of `sizes`."""
        self.sizes, self.value_of, self.lengths, self.band = sizes, value_of, lengths, band

    def is_within(self, position: Expr, size: Any) -> bool:
        if not (form := self._affine(position)):
            return False
        if same(form.by_query, -form.by_key):
            spans = [[form.by_key * distance for distance in self._distances()]]
        else:
            spans = [[0, weight * (n - 1)] for weight, n in zip(form, self.lengths, strict=False)]
        least, most = (form.constant + sum(pick(span) for span in spans) for pick in (min, max))
        return bool(least >= 0 and most < size)

    def before_reshape(self, index: Index[Coord], shape: Sequence[Any]) -> Index[Coord] | None:
        """The index in the input of a reshape that joins the dimensions of `i` and `j`, or deals them out anew."""
        dims = [n for n, digits in enumerate(index) if any(x.position.uses(QUERY, KEY) for x in digits)]
        if not dims or dims[-1] - dims[0] > 1:
            return None
        both = flat(index[dims[0] : dims[-1] + 1])
        joined = Coord(_expanded(join(both)), extent(both), self.sizes)
        digits = (*flat(index[: dims[0]]), joined, *flat(index[dims[-1] + 1 :]))
        for dim, count in ((start, n) for n in (1, 2) for start in range(len(shape) - n + 1)):
            if hint(size := math.prod(shape[dim : dim + count])) != hint(joined.size):
                continue
            inner = regroup(digits, (*shape[:dim], size, *shape[dim + count :]))
            if inner and inner[dim] == (joined,):
                parts = ((joined,),) if count == 1 else self._rows_and_columns(joined.position, *shape[dim : dim + 2])
                return (*inner[:dim], *parts, *inner[dim + 1 :])
        return None

    def _rows_and_columns(self, position: Expr, rows: Any, columns: Any) -> Index[Coord]:
        width, digits = self.sizes(columns), self.sizes.digits
        form = None if is_one(rows) else self._affine(position)
        for row, other, weights in ((QUERY, KEY, form[:2]), (KEY, QUERY, form[1::-1])) if form else ():
            if same(weights[1], 1) and same(weights[0], columns - 1):
                column = al.add(al.sub(other, row), _at(position, 0, 0))
                if self.is_within(row, rows) and self.is_within(column, columns):
                    return digits(row, rows), digits(column, columns)
        return digits(al.floordiv(position, width), rows), digits(al.mod(position, width), columns)

    def _distances(self) -> tuple[Any, Any]:
        """The least and greatest `j - i`."""
        low, high = 1 - self.lengths[0], self.lengths[1] - 1
        if self.band.low:
            low = max(low, self._number(self.band.low))
        return low, min(high, self._number(self.band.high)) if self.band.high else high

    def _affine(self, position: Expr) -> _Affine | None:
        for atoms in _polynomial(position):
            varying = [x for x in atoms if x.variables or "load" in x.operators]
            if varying not in ([], [QUERY], [KEY]):
                return None
        constant = _at(position, 0, 0)
        weights = (al.sub(_at(position, *pair), constant) for pair in ((1, 0), (0, 1)))
        return _Affine(*map(self._number, (*weights, constant)))

    def _number(self, x: Expr) -> Any:
        return evaluate_size(x, list(map(self.value_of, self.sizes.symbols)))


def _at(position: Expr, i: int, j: int) -> Expr:
    return _expanded(al.substitute(position, {QUERY: const(i), KEY: const(j)}))


def _expanded(x: Expr) -> Expr:
    """Multiplied out, so that `(x // n + 1) * n + x % n` becomes `x + n` even if `n` is dynamic."""
    addends = (reduce(al.mul, atoms, const(weight)) for atoms, weight in _polynomial(x).items())
    return reduce(al.add, addends, const(0))


def _polynomial(x: Expr) -> Polynomial:
    total: Polynomial = {}
    for term, weight in linear.terms(x).items():
        parts: list[tuple[tuple[Expr, ...], int]] = [(() if term.is_const else (term,), 1)]
        if term.op == "mod":
            parts = list(_polynomial(al.sub(term.args[0], al.mul(al.floordiv(*term.args), term.args[1]))).items())
        elif term.op == "mul":
            left, right = (_polynomial(side).items() for side in term.args)
            parts = [(tuple(sorted(a + b, key=lambda atom: atom.rank)), m * n) for a, m in left for b, n in right]
        for atoms, n in parts:
            total[atoms] = total.get(atoms, 0) + n * weight
    return {atoms: n for atoms, n in total.items() if n}
