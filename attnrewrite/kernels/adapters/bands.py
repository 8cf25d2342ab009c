"""Restates a band `low <= j - i <= high` as FlashAttention's sliding window, which is aligned to the bottom right."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.evaluate import band_limits, evaluate_size
from ...spec.expr import KEY, TRUE, Expr, const


class Window(NamedTuple):
    """Query `i` sees the keys from `left` before `i + keys - queries` to `right` after it. None is no limit."""

    left: int | None = None
    right: int | None = None

    @property
    def is_causal(self) -> bool:
        return self == (None, 0)


def is_band(mask: Expr) -> bool:
    return masks.split_band(mask)[1] is TRUE


def is_top_left_causal(mask: Expr) -> bool:
    return masks.split_band(mask) == (masks.Band(high=const(0)), TRUE)


def trim_to_window(mask: Expr, sizes: Sequence[int], queries: int, keys: int) -> tuple[slice, slice, Window] | None:
    """The slices of queries and keys on which the band is a `Window`, and that window. None if no query has a key.

    For example, `j <= i` with 4 queries and 6 keys is the causal window once the last 2 keys are cut off.
    """
    low, high = band_limits(mask, sizes, queries, keys)
    first, last, end = max(0, -high), min(queries, keys - low), min(keys, queries + high)
    if low > high or first >= last or end <= 0:
        return None
    return slice(first, last), slice(0, end), _window(end - last - low, high - end + last, last - first, end)


def _window(left: int, right: int, queries: int, keys: int) -> Window:
    return Window(left if left < keys - 1 else None, right if right < queries - 1 else None)


def packed_window(spec: AttentionSpec, sizes: Sequence[int], queries: int, keys: int) -> Window | None:
    """The window that the mask is in every sequence of up to these lengths, if there is one."""
    if (band := _band_from_the_end(spec)) is None:
        return None
    left = -evaluate_size(band.low, sizes) if band.low else keys
    right = evaluate_size(band.high, sizes) if band.high else queries
    return _window(left, right, queries, keys) if min(left, right) >= 0 else None


@lru_cache(maxsize=1024)
def _band_from_the_end(spec: AttentionSpec) -> masks.Band | None:
    """The mask as a band, when positions count from the end of each sequence."""
    assert spec.jagged
    shifted, parts = al.add(KEY, spec.jagged.surplus), []
    for part in al.operands("and", spec.mask):
        excess = al.excess_of(part)
        parts.append(part if excess is None else al.le(al.substitute(excess, {KEY: shifted}), const(0)))
    band, rest = masks.split_band(al.and_(*parts))
    return band if rest is TRUE else None
