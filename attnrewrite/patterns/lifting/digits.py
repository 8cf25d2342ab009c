"""Positions in a tensor, in a form that survives reshapes.

The index along one dimension is a tuple of digits, most significant first: folding batch and heads into one
dimension puts two digits side by side, and unfolding takes them apart again. A dimension of size 1 has none.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from torch import fx

from ...compat.dynamo import is_compiling_a_frame, is_near_recompile_limit
from ...compat.symbols import guard, hint, is_static, must_stay_dynamic
from ...compat.unbacked import NeedsData
from ..mismatch import Mismatch, Unproven

WIDEST_USUAL_HEAD = 256
FEW_KEYS = 4  # features for each key


class Digit(Protocol):
    @property
    def size(self) -> Any: ...

    def leaves(self) -> tuple[Self, ...]: ...

    def split(self, inner: Any) -> tuple[Self, Self]: ...


D = TypeVar("D", bound=Digit)
Index = tuple[tuple[D, ...], ...]


@dataclass(eq=False)
class Axis:
    """A digit whose role is still open. Splitting it refines it for everyone who holds it."""

    size: Any
    parts: tuple[Axis, ...] = ()

    def leaves(self) -> tuple[Axis, ...]:
        return leaves(self.parts) if self.parts else (self,)

    def split(self, inner: Any) -> tuple[Axis, Axis]:
        self.parts = parts = Axis(self.size // inner), Axis(inner)
        return parts


def leaves(digits: Iterable[D]) -> tuple[D, ...]:
    return tuple(leaf for digit in digits for leaf in digit.leaves())


def flat(index: Index[D]) -> tuple[D, ...]:
    return leaves(digit for digits in index for digit in digits)


def extent(digits: Iterable[Digit]) -> Any:
    return math.prod(digit.size for digit in digits)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal. Dynamic ones get a guard; where none can be added, they count as different."""
    known = hint(a), hint(b)
    try:
        return known[0] is not None and known[0] == known[1] and bool(a == b)
    except (Unproven, NeedsData):
        return False


def head_size(size: Any, site: fx.Node) -> Any:
    """Makes a dynamic head size static, as kernels are built for one. An exported program's may stay dynamic."""
    _check_stays(size, site)
    try:
        return int(size)
    except Unproven:
        return size


def check_head_sizes(sizes: Iterable[Any], keys: Any, site: fx.Node) -> None:
    """Raises ahead of any guard if one of them is to stay dynamic, as the pixels are in attention between channels."""
    for size in sizes:
        _check_stays(size, site)
        if is_static(size) or not is_compiling_a_frame() or hint(size) <= max(WIDEST_USUAL_HEAD, FEW_KEYS * hint(keys)):
            continue
        if guard(size > FEW_KEYS * keys):  # a call with more keys is compiled again
            raise Mismatch(site, "sums over a dynamic size far above the number of keys, so the scores are small")


def _check_stays(size: Any, site: fx.Node) -> None:
    if is_static(size) or not is_compiling_a_frame():
        return
    if must_stay_dynamic(size) or is_near_recompile_limit():
        raise Mismatch(site, "has a head size that must stay dynamic, and kernels are built for one")


def is_one(size: Any) -> bool:
    return same(size, 1)


def regroup(digits: Sequence[D], shape: Sequence[Any]) -> Index[D] | None:
    """The index in a tensor of `shape` with the same flat position; None if no splitting of digits gives one."""
    pending, index = list(leaves(digits)), []
    if not all(map(hint, shape)):
        return None
    for size in shape:
        taken: list[D] = []
        while not same(covered := extent(taken), size):
            wanted, have = hint(size) // hint(covered), hint(pending[0].size)
            if have > wanted:
                outer = size // covered
                if not same(pending[0].size % outer, 0):
                    return None
                pending[:1] = pending[0].split(pending[0].size // outer)
            elif wanted % have:
                return None
            taken.append(pending.pop(0))
        index.append(tuple(taken))
    return tuple(index)


def broadcast(index: Index[D], shape: Sequence[Any]) -> Index[D]:
    """The index in an operand of `shape` that was broadcast to the indexed tensor."""
    trailing = index[len(index) - len(shape) :]
    return tuple(() if is_one(size) else digits for digits, size in zip(trailing, shape, strict=True))


def put(index: Index[D], dim: int, digits: tuple[D, ...]) -> Index[D]:
    dim %= len(index)
    return (*index[:dim], digits, *index[dim + 1 :])
