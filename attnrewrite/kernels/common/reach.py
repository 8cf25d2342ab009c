"""The keys that each block of queries can reach, for a kernel that takes them as one range."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.constant_cache import is_capturing
from ...spec.evaluate import Block, band_limits
from ...spec.expr import KEY, TRUE, Expr
from ...spec.intervals import bounds_of, extreme
from ...spec.isolation import isolated
from ...spec.masks import positional, split_band

KEY_BLOCK = 32  # keys that are ruled out together


def key_ranges(
    mask: Expr, extents: Sequence[int], rows: int, tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device
) -> list[tuple[int, int]]:
    """The start and length for each block of `rows` queries, in any batch and head. No range is empty."""
    queries, keys = extents[2:]
    low, high = band_limits(mask, sizes, queries, keys)
    ranges = [(i + low, min(i + rows, queries) + high) for i in range(0, queries, rows)]
    if split_band(mask)[1] is not TRUE and not is_capturing(device):  # a graph cannot wait for the host
        hulls = _hulls(mask, Block.whole(extents, tensors, sizes, device), rows)
        ranges = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(ranges, hulls, strict=True)]
    starts = [min(max(start, 0), keys - 1) for start, _ in ranges]
    return [(start, max(1, min(end, keys) - start)) for start, (_, end) in zip(starts, ranges, strict=True)]


def _hulls(mask: Expr, whole: Block, rows: int) -> list[list[int]]:
    """The first and last key that each block of queries may see, by interval arithmetic on the mask."""
    given: dict[Expr, Tensor] = {}
    bounds, (queries, keys) = bounds_of(mask, mask), (length for _, length in whole.spans[2:])
    for n, term in enumerate(bounds.terms):
        length, step, shape = (keys, KEY_BLOCK, (1, -1)) if term.uses(KEY) else (queries, rows, (-1, 1))
        values = whole(term).flatten(2).flatten(0, 1).expand(-1, length)
        values = torch.cat([values, values[:, -1:].expand(-1, -length % step)], 1).unflatten(1, (-1, step))
        given |= {extreme(n, False): values.amin((0, 2)).view(shape), extreme(n, True): values.amax((0, 2)).view(shape)}
    live = Block((), (), (), whole.device)(bounds.somewhere, given).expand(
        1, 1, -(-queries // rows), -(-keys // KEY_BLOCK)
    )
    live = F.pad(live[0, 0].to(torch.uint8), (1, 1))
    first, last = live.argmax(1) - 1, live.size(1) - 1 - live.flip(1).argmax(1)
    return (torch.stack([first, last], 1) * KEY_BLOCK * live.amax(1, keepdim=True)).tolist()


@lru_cache(maxsize=256)
@isolated
def reached_share(mask: Expr, queries: int, keys: int, rows: int, sizes: tuple[int, ...]) -> float:
    """At most this share of the keys is visited by an average block of rows. It reads none of the mask's tensors."""
    ranges = key_ranges(positional(mask, sizes=True), (1, 1, queries, keys), rows, (), sizes, torch.device("cpu"))
    return sum(length for _, length in ranges) / (len(ranges) * keys)
