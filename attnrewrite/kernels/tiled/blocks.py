"""Cuts a call into blocks of whole rows. All passes cut it alike, so that they draw the same dropout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from ...runtime.calls import Call
from ...spec.evaluate import Span
from ...spec.expr import TRUE
from ..common.reach import key_ranges

BLOCK_ELEMENTS = {"cpu": 2**19}  # scores per block: what stays in cache
BLOCK_ELEMENTS_ELSEWHERE = 2**25
MIN_ROWS, BAND_ROWS = 32, 128
Index = tuple[slice, slice, slice]


def _spans(length: int, step: int) -> list[Span]:
    return [(start, min(step, length - start)) for start in range(0, length, step)]


def block_spans(call: Call) -> Iterator[list[Span]]:
    """The batches, heads, queries and keys of each block, sized to hold about `BLOCK_ELEMENTS` scores."""
    q, k = call.operands[:2]
    batch, heads, queries, _ = call.operands.extents
    group = heads // k.size(1)
    budget = BLOCK_ELEMENTS.get(q.device.type, BLOCK_ELEMENTS_ELSEWHERE)
    rows = min(queries, BAND_ROWS) if q.is_cpu and call.spec.mask is not TRUE else queries
    ranges = key_ranges(call.spec.mask, call.operands.extents, rows, *call.operands[4:], q.device)
    if (fitting := max(MIN_ROWS, budget // (group * max(length for _, length in ranges)))) < rows:
        rows, ranges = fitting, key_ranges(call.spec.mask, call.operands.extents, fitting, *call.operands[4:], q.device)
    kv_heads = max(1, budget // (group * rows * max(length for _, length in ranges)))
    blocks = zip(_spans(queries, rows), ranges, strict=True)
    for (i, j), b, h in product(blocks, _spans(batch, max(1, kv_heads // k.size(1))), _spans(heads, kv_heads * group)):
        yield [b, h, i, j]


def indices(spans: Sequence[Span], group: int) -> tuple[Index, Index]:
    """A block's rows in q, and those in k and v."""
    b, h, i, j = (slice(start, start + length) for start, length in spans)
    return (b, h, i), (b, slice(h.start // group, h.stop // group), j)


class Draws:
    def __init__(self, call: Call) -> None:
        self._device, self._kept = call.operands.q.device, 1 - call.spec.dropout
        self._generator = None if call.seed is None else torch.Generator(self._device).manual_seed(int(call.seed))

    def factors(self, shape: Sequence[int]) -> Tensor | None:
        """Those of the next block, or None without dropout."""
        if self._generator is None:
            return None
        kept = torch.empty(tuple(shape), dtype=torch.float32, device=self._device)
        return kept.bernoulli_(self._kept, generator=self._generator).div_(self._kept)
