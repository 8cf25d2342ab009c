"""Numbers the axes of some indices, so that code which is traced once for equal layers can rearrange tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...compat.symbols import is_static
from ...spec.layout import Grouping, Rearrangement
from .digits import Axis, Index, flat, leaves

FixedSizes = tuple[int | None, ...]  # None for a dynamic one, which the traced code gets as an input


def grouping(axes: Sequence[Axis], index: Index[Axis]) -> Grouping:
    return tuple(tuple(map(axes.index, leaves(digits))) for digits in index)


class Numbering:
    def __init__(self, *indices: Index[Axis]) -> None:
        self.axes = list(dict.fromkeys(axis for index in indices for axis in flat(index)))
        self.fixed: FixedSizes = tuple(int(x.size) if is_static(x.size) else None for x in self.axes)
        self.dynamic = [x.size for x in self.axes if not is_static(x.size)]

    def __call__(self, index: Index[Axis]) -> Grouping:
        return grouping(self.axes, index)

    def between(self, source: Index[Axis], target: Index[Axis]) -> Rearrangement:
        return Rearrangement(self(source), self(target))


def all_sizes(fixed: FixedSizes, dynamic: Sequence[Any]) -> list[Any]:
    given = iter(dynamic)
    return [next(given) if n is None else n for n in fixed]
