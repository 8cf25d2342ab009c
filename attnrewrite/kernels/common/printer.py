"""What the printers of Triton and of C++ share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

from ...spec import linear
from ...spec.expr import SHALLOW, Expr, walk

ARITHMETIC = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "floordiv": "floor_div({0}, {1})",
    "mod": "floor_mod({0}, {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
}


class Statements(ABC):
    """Collects the statements of one function body, in which each subexpression is computed once."""

    def __init__(self, given: Mapping[Expr, str]) -> None:
        """`given` names the values that the function receives."""
        self.lines: list[str] = []
        self._names: dict[Expr, str] = dict(given)

    def __call__(self, x: Expr) -> str:
        """A name or a literal for the value."""
        if x.op in ("const", "var"):
            return self._literal(x) if x.is_const else x.value
        for deep in walk(x, known=self._names, deeper_than=SHALLOW):  # operands first, which keeps the stack short
            self._define(deep)
        if x not in self._names:
            self._define(x)
        return self._names[x]

    def _define(self, x: Expr) -> None:
        text = self._compute(x)
        self._names[x] = f"x{len(self._names)}"
        self._assign(x, self._names[x], text)

    @abstractmethod
    def _literal(self, x: Expr) -> str: ...

    @abstractmethod
    def _compute(self, x: Expr) -> str: ...

    @abstractmethod
    def _assign(self, x: Expr, name: str, text: str) -> None: ...


def needs_int64(x: Expr) -> bool:
    """Whether the result or an operand may exceed 32 bits. The margin covers tiles that reach past the last token."""
    spans = [linear.magnitudes(y) for y in (x, *x.args) if y.kind == "int"]
    return not all(low > -(2**31) + 2**26 and high < 2**31 - 2**26 for low, high in spans)
