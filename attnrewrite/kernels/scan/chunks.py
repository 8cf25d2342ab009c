"""Causal linear attention in chunks. Pairs within a chunk are weighed one by one, and earlier keys through their state,
the sum of `outer(k, v)`.

Every exponent spans a stretch from an earlier place to a later one, as eager's do. So none overflows where eager's
weights are finite, whatever the sign of the rate.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.symbols import hint, is_static
from .steps import product, shifted, zeroed

MIN_CHUNK, MAX_CHUNK = 32, 256  # tokens
MAX_CHUNKS_AT_ONCE = 128  # whose states meet in one product
GROUP = 16  # chunks, where there may be more
MAX_EXPONENT = 88.0  # of float32
HUGE = 2.0**100  # a decayed key that reaches this counts as infinite, as its state might overflow


def chunk_size(dim: int, value_dim: int) -> int:
    """A chunk's scores then take about as much memory as its state."""
    return min(max(2 ** round(math.log2(dim * value_dim) / 2), MIN_CHUNK), MAX_CHUNK)


class Decay(NamedTuple):
    """See `DecayForm`. Places are integers `[chunks, rows, columns]`, and results have batch and heads in front."""

    rate: Tensor  # [batch, heads, 1, 1, 1]
    level: Tensor | None  # [batch, heads, keys]

    def __call__(self, start: Tensor, later: Any, earlier: Any, wanted: Tensor | None = None) -> Tensor:
        """Between two places that count from `start`, and zero where it is not wanted."""
        if self.level is None:
            gap = later - earlier
        else:
            high, low = (self.level[:, :, (start + x).clamp(max=self.level.size(2) - 1)] for x in (later, earlier))
            gap = high - low
        exponent = (self.rate * gap).clamp(max=MAX_EXPONENT)
        return (exponent if wanted is None else torch.where(wanted, exponent, -math.inf)).exp()


def scan(q: Tensor, k: Tensor, v: Tensor, scale: Tensor, shift: Any, strict: bool, decay: Decay | None) -> Tensor:
    """In float32. All three have the same heads, and the scale has the axes of a decay's rate."""
    queries, places, chunk = q.size(2), q.size(2) + shift, chunk_size(hint(q.size(3)), hint(v.size(3)))
    q, k, v = (_in_chunks(x, by, places, chunk) for x, by in ((q, shift), (k, 0), (v, 0)))
    start, row, column = _places(q, chunk)
    sees = column < row if strict else column <= row
    weights = product(q, k.mT) * (scale * decay(start, row, column, sees) if decay else scale)
    out = product(torch.where(sees, weights, 0), v)
    if decay:
        k, spoilt = _confined(k * decay(start, chunk, row, start + chunk < places), HUGE)
        states = product(k.mT, v)
        before = _decayed_sums(states.flatten(3), decay, chunk, places, may_group=True).view_as(states)
        out = out + product(q, before) * (scale * decay(start, row, 0)) + spoilt
    else:
        states = product(k.mT, v)
        out = out + product(q, _earlier_sums(states.flatten(3)).view_as(states) * scale)
    return shifted(out.flatten(2, 3), -shift, queries)


def _in_chunks(x: Tensor, shift: Any, length: Any, chunk: int) -> Tensor:
    """A length that varies gets a spare chunk, since PyTorch would compile anew for a count of one."""
    count = (length + chunk - 1) // chunk + int(not is_static(length))
    return shifted(x, shift, count * chunk).contiguous().unflatten(2, (count, chunk))


def _places(chunks: Tensor, span: int) -> tuple[Tensor, Tensor, Tensor]:
    """The start of each chunk, which spans that many tokens, and from there the places of its rows, down and across."""
    count, rows = chunks.shape[2:4]
    within = torch.arange(rows, device=chunks.device) * (span // rows)
    return torch.arange(count, device=chunks.device)[:, None, None] * span, within[:, None], within


def _earlier_sums(x: Tensor) -> Tensor:
    return shifted(x, 1, x.size(2)).cumsum(2, dtype=torch.float32)


def _confined(chunks: Tensor, limit: float = math.inf) -> tuple[Tensor, Tensor]:
    """The chunks without NaN or infinity, and NaN for those that follow one with either.

    A product of the states would otherwise take these to earlier chunks, by way of a weight of zero.
    """
    fine = chunks.detach().abs() < limit
    follows = _earlier_sums((~fine).flatten(3).any(3, keepdim=True)) > 0
    return zeroed(chunks, fine), torch.where(follows, math.nan, 0.0)[..., None]


def _decayed_sums(states: Tensor, decay: Decay, span: int, places: Any, may_group: bool) -> Tensor:
    """Given what each span of tokens leaves at its end, what all earlier ones leave at its start."""
    count = states.size(2)
    grouped = count > MAX_CHUNKS_AT_ONCE if is_static(count) else may_group
    groups = _in_chunks(states, 0, count, GROUP) if grouped else states[:, :, None]
    whole = span * groups.size(3)
    start, row, column = _places(groups, whole)

    def weigh(weights: Tensor) -> Tensor:
        return product(weights.expand(*groups.shape[:3], -1, -1).contiguous(), groups)

    sums = weigh(decay(start, row, column + span, column < row))
    if not grouped:
        return sums.squeeze(2)
    totals, spoilt = _confined(weigh(decay(start, whole, column + span, start + whole < places)))
    before = _decayed_sums(totals.squeeze(3), decay, whole, places, may_group=False)[:, :, :, None]
    return shifted((sums + before * decay(start, row, 0) + spoilt).flatten(2, 3), 0, count)
