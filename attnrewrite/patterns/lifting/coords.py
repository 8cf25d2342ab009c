"""Digits whose value is a formula of the position, and the table of dynamic sizes that such formulas use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ...capture.sizes import fold_size
from ...compat.symbols import is_natural, symbolic
from ...spec import algebra as al
from ...spec import expr
from ...spec.expr import Expr, const
from .digits import is_one

BUILDERS: dict[Callable[..., Any], Callable[[Expr, Expr], Expr]] = {
    operator.add: al.add,
    operator.mul: al.mul,
    operator.floordiv: al.floordiv,
    operator.mod: al.mod,
    torch.sym_max: lambda a, b: al.apply("maximum", a, b),
    torch.sym_min: lambda a, b: al.apply("minimum", a, b),
}


class Sizes:
    """Gives each symbol of the dynamic shapes a slot."""

    def __init__(self) -> None:
        self.symbols: list[Any] = []

    def __call__(self, size: Any) -> Expr:
        if isinstance(size, int):
            return const(size)
        return fold_size(symbolic(size), partial(self._leaf, size), lambda fn, a, b: BUILDERS[fn](a, b))

    def _leaf(self, whole: Any, symbol: Any) -> Expr:
        if isinstance(symbol, int):
            return const(symbol)
        if symbol not in self.symbols:
            self.symbols.append(symbol)
        return expr.size(self.symbols.index(symbol), signed=not is_natural(whole, symbol))

    def digits(self, position: Expr, size: Any) -> tuple[Coord, ...]:
        """The index along a dimension of `size`."""
        return () if is_one(size) else (Coord(position, size, self),)


@dataclass(frozen=True)
class Coord:
    position: Expr
    size: Any = field(compare=False)
    sizes: Sizes = field(compare=False)

    def leaves(self) -> tuple[Coord, ...]:
        return (self,)

    def split(self, inner: Any) -> tuple[Coord, Coord]:
        high, low = al.floordiv(self.position, self.sizes(inner)), al.mod(self.position, self.sizes(inner))
        return Coord(high, self.size // inner, self.sizes), Coord(low, inner, self.sizes)


def join(digits: Sequence[Coord]) -> Expr:
    """The position along a dimension as one formula."""
    position = const(0)
    for digit in digits:
        position = al.add(al.mul(position, digit.sizes(digit.size)), digit.position)
    return position
