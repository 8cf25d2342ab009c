"""Formulas that depend on the query and the key only through their distance, as `table[h, j - i]` does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from . import algebra as al
from .evaluate import Block
from .expr import KEY, QUERY, Expr, const

NEXT_PAIR = {axis: al.add(axis, const(1)) for axis in (QUERY, KEY)}


@lru_cache(maxsize=1024)
def follows_distance(x: Expr) -> bool:
    """Whether it is provably the same all along each diagonal."""
    return al.substitute(x, NEXT_PAIR) is x


def all_distances(extents: Sequence[Any], tensors: Sequence[Any], sizes: Sequence[Any], device: torch.device) -> Block:
    """The last query with as many keys as there are distances. Key `n` stands for `j - i == n - (queries - 1)`.

    Learned tensors are widened, so that their gradients are summed in float32.
    """
    batch, heads, queries, keys = extents
    spans = (0, batch), (0, heads), (queries - 1, 1), (0, queries + keys - 1)
    return Block(spans, list(map(widened, tensors)), sizes, device)


def widened(x: Any) -> Any:
    return x.float() if isinstance(x, torch.Tensor) and x.requires_grad and x.itemsize < 4 else x
