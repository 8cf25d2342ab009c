"""How a tensor changes when a variable does, and how views, reductions and joins move that change.

For a variable `m` with one number for each row, `s - m` changes by `-dm`, and `exp(s - m)` by itself times `-dm`.
Each term also says which element of the variable goes with each element of the tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
from torch import fx

from ...capture import calls
from ...capture.calls import example
from ...compat.symbols import symbolic
from ..lifting import views
from ..lifting.digits import Axis, is_one, leaves

LAST_BIT = 2.0**-24  # eager holds a constant in float32 at best, so factors that are this close are the same


class Unknown(Exception):
    """The change of a tensor has neither of the two forms."""


class Along(NamedTuple):
    """How a term varies along one axis. It is zero outside `part`, and counts its steps from the start of that."""

    axis: Hashable  # a dimension from the end, so that broadcasting changes nothing; or a label of a product
    stride: Any  # in the elements of the variable
    part: tuple[Any, Any] | None = None  # the start and the length


Layout = frozenset[Along]  # without the axes along which the term is constant


@dataclass(frozen=True)
class Change:
    """`sum(factor * dm[layout])`, times the tensor's own value if it is `relative`."""

    terms: Mapping[Layout, float] = field(default_factory=dict)
    relative: bool = False

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __mul__(self, factor: float) -> Change:
        if not math.isfinite(factor):
            raise Unknown
        return replace(self, terms={layout: n * factor for layout, n in self.terms.items() if n * factor})

    def __add__(self, other: Change) -> Change:
        if self and other and self.relative != other.relative:
            raise Unknown
        terms = dict(self.terms)
        for layout, n in other.terms.items():
            if abs(total := terms.pop(layout, 0.0) + n) > LAST_BIT * abs(n):
                terms[layout] = total
        return Change(terms, (self or other).relative)

    def __sub__(self, other: Change) -> Change:
        return self + other * -1

    def must_be(self, relative: bool) -> Change:
        if self and self.relative != relative:
            raise Unknown
        return self

    def moved(self, move: Callable[[Layout], Iterable[Along] | None]) -> Change:
        """`move` gives None for a term that is cut off."""
        pairs = ((move(layout), n) for layout, n in self.terms.items())
        return sum((Change({frozenset(x): n}, self.relative) for x, n in pairs if x is not None), NONE)

    def renamed(self, old: Sequence[Hashable], new: Sequence[Hashable]) -> Change:
        """It must be constant along the axes that are not among the `old`."""
        names = dict(zip(old, new, strict=True))
        if any(x.axis not in names for layout in self.terms for x in layout):
            raise Unknown
        return self.moved(lambda layout: (x._replace(axis=names[x.axis]) for x in layout))


NONE = Change()


def dims_of(node: fx.Node) -> range:
    return range(-example(node).ndim, 0)


def of_itself(variable: fx.Node) -> Change:
    shape = example(variable).shape
    strides = {dim: math.prod(map(_size, shape[dim:][1:])) for dim in dims_of(variable) if not is_one(shape[dim])}
    return Change({frozenset(Along(dim, sympy.sympify(n)) for dim, n in strides.items()): 1.0})


def viewed(change: Change, view: fx.Node) -> Change:
    own = tuple(() if is_one(n) else (Axis(n),) for n in example(view).shape)
    if (index := views.source_index(view, own)) is None:
        raise Unknown

    def move(layout: Layout) -> Iterable[Along]:
        strides: dict[Axis, Any] = {}
        parts: dict[tuple[Axis, ...], Any] = {}
        for along in layout:
            assert isinstance(along.axis, int)
            strides |= _strides(digits := leaves(index[along.axis]), along.stride)
            parts |= {digits: along.part} if along.part else {}
        for dim, digits in zip(dims_of(view), map(leaves, own), strict=True):
            stride, part = strides.get(digits[-1], 0) if digits else 0, parts.pop(digits, None)
            if any(strides.get(x, 0) != n for x, n in _strides(digits, stride).items()):
                raise Unknown
            if stride or part:
                yield Along(dim, stride, part)
        if parts:
            raise Unknown

    return change.moved(move)


def reduced(change: Change, source: fx.Node, dims: Iterable[int], keeps_dims: bool) -> Change:
    """It must be constant along those dimensions."""
    gone = {dims_of(source)[dim] for dim in dims}
    kept = [dim for dim in dims_of(source) if dim not in gone]
    return change.renamed(kept, kept if keeps_dims else range(-len(kept), 0))


def selected(change: Change, select: fx.Node) -> Change:
    """One position of an axis along which tensors were joined."""
    named = calls.arguments(select)
    source, dim = named["input"], dims_of(named["input"])[named["dim"]]
    length = example(source).size(dim)
    if not isinstance(named["index"], int) or not isinstance(length, int):
        raise Unknown

    def move(layout: Layout) -> Iterable[Along] | None:
        along = next((x for x in layout if x.axis == dim), None)
        if not along or along.stride or not along.part:
            return layout
        start, size = along.part
        return layout - {along} if start <= named["index"] % length < start + size else None

    return reduced(change.moved(move), source, [dim], keeps_dims=False)


def joined(changes: Sequence[Change], parts: Sequence[fx.Node], result: fx.Node, dim: int) -> Change:
    """By `cat` or, if the result has one more dimension, by `stack`."""
    dim, stacks = dims_of(result)[dim], all(example(x).ndim < example(result).ndim for x in parts)
    if not stacks and any(example(x).ndim != example(result).ndim for x in parts):
        raise Unknown
    total, start = NONE, sympy.S.Zero
    for change, part in zip(changes, parts, strict=True):
        length = sympy.S.One if stacks else _size(example(part).size(dim))
        change = change.renamed(dims_of(part), [x for x in dims_of(result) if x != dim]) if stacks else change
        total += _confined(change, dim, start, length) if len(parts) > 1 else change
        start += length
    return total


def _confined(change: Change, dim: int, start: Any, length: Any) -> Change:
    def move(layout: Layout) -> Iterable[Along]:
        along = next((x for x in layout if x.axis == dim), Along(dim, 0))
        offset, size = along.part or (0, length)
        return layout - {along} | {along._replace(part=(start + offset, size))}

    return change.moved(move)


def _size(n: Any) -> Any:
    return sympy.Integer(n) if isinstance(n, int) else symbolic(n)


def _strides(digits: Sequence[Axis], last: Any) -> dict[Axis, Any]:
    return {x: last * math.prod(_size(y.size) for y in digits[n + 1 :]) for n, x in enumerate(digits)}
