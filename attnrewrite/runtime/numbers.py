"""The integers of a launch plan, such as lengths and strides, which differ from call to call.

Arithmetic on them adds a line to the plan. A comparison answers for the call at hand, and adds the condition that later
calls give the same answer. After `blocks = (queries + 63) // 64` and `if blocks > 1:`, the plan reads

    n7 = n2 + 63
    n8 = n7 // 64
    if not (n8 > 1): return None
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

Size = Any  # an int or a `Number`
NEUTRAL = {"+": 0, "-": 0, "|": 0, "*": 1, "//": 1}


class PlanSource:
    """The lines of a Python function that is being written, and the objects that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self._numbers: dict[str, Number] = {}
        self._counter = itertools.count()

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def name_of(self, value: object) -> str:
        self.objects[name := self.new_name("c")] = value
        return name

    def number(self, expression: str, example: int) -> Number:
        if expression not in self._numbers:
            self._numbers[expression] = Number(self, self.new_name("n"), example)
            self.lines.append(f"{self._numbers[expression]} = {expression}")
        return self._numbers[expression]

    def require(self, condition: str) -> None:
        if (line := f"if not ({condition}): return None") not in self.lines:
            self.lines.append(line)


def example_of(x: Size) -> int:
    """Its value in the call at hand. This adds no condition, so it must not decide what is right, only what is fast."""
    return x.example if isinstance(x, Number) else x


def simplest(x: Size) -> Size:
    """An int, if the plan has a condition that fixes the number."""
    return x.example if isinstance(x, Number) and not x.name.isidentifier() else x


def least(a: Size, b: Size) -> Size:
    """Unlike `min`, it adds no condition."""
    return _pick("<", torch.sym_min, simplest(a), simplest(b))


def greatest(a: Size, b: Size) -> Size:
    return _pick(">", torch.sym_max, simplest(a), simplest(b))


def _pick(symbol: str, choose: Callable[[int, int], int], a: Size, b: Size) -> Size:
    source, example = next((x.source for x in (a, b) if isinstance(x, Number)), None), choose(*map(example_of, (a, b)))
    return source.number(f"{a} if {a} {symbol} {b} else {b}", example) if source else example


def make_conditions(*answers: object) -> None:
    """Marks questions that are asked only so that the plan serves no call with another answer."""


def _arithmetic(symbol: str, compute: Callable[[int, int], int], reflected: bool = False) -> Callable[..., Size]:
    def method(self: Number, other: Size) -> Size:
        a, b = map(simplest, (other, self) if reflected else (self, other))
        if isinstance(a, int) and (isinstance(b, int) or (symbol == "*" and a == 0)):
            return compute(a, example_of(b))
        if isinstance(a, int) and symbol in ("+", "|", "*"):
            a, b = b, a
        if isinstance(b, int) and NEUTRAL.get(symbol) == b:
            return a
        return self.source.number(f"{a} {symbol} {b}", compute(example_of(a), example_of(b)))

    return method


def _comparison(symbol: str, opposite: str, compare: Callable[[int, int], bool]) -> Callable[..., bool]:
    def method(self: Number, other: Size) -> bool:
        if not isinstance(other, int | Number):
            return NotImplemented
        holds, (a, b) = compare(self.example, example_of(other)), map(simplest, (self, other))
        if str(a) != str(b) and (isinstance(a, Number) or isinstance(b, Number)):
            self.source.require(f"{a} {(found := symbol if holds else opposite)} {b}")
            if found == "==":  # from here on they are one, and so is what is computed from them
                later, earlier = (b, a) if isinstance(b, Number) else (a, b)
                later.name = str(earlier)
        return holds

    return method


class Number:
    def __init__(self, source: PlanSource, name: str, example: int) -> None:
        self.source, self.name, self.example = source, name, example

    __add__ = __radd__ = _arithmetic("+", operator.add)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul)
    __or__ = __ror__ = _arithmetic("|", operator.or_)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv), _arithmetic("//", operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __eq__, __ne__ = _comparison("==", "!=", operator.eq), _comparison("!=", "==", operator.ne)
    __lt__, __ge__ = _comparison("<", ">=", operator.lt), _comparison(">=", "<", operator.ge)
    __gt__, __le__ = _comparison(">", "<=", operator.gt), _comparison("<=", ">", operator.le)

    def __neg__(self) -> Size:
        return 0 - self

    def __abs__(self) -> Size:
        return greatest(self, -self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """`int(x)` makes the plan serve only this value."""
        self.__eq__(self.example)
        return self.example

    def __repr__(self) -> str:
        return self.name
