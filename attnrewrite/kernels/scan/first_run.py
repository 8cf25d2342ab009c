"""Compares the Triton kernel of a scan with PyTorch's operators, on the first and the last head."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.first_run.checks import OUT, unobserved
from ...runtime.first_run.verdicts import FLOORS, compare, judge, largest, norm

LAST_ROWS = 64  # are compared on their own, as they would vanish among many
FLOAT16_SCORES = 2.0**-9, 2.0**9  # if a typical score lies outside, many underflow or some overflow


def check_scan(in_steps: Callable[..., Tensor], arguments: Sequence[Any]) -> bool:
    """Takes the arguments of a plan in `triton/scan.py`. `in_steps` takes the same, but for the output."""
    (q, k, v), out, *numbers, shift = arguments
    found = []
    with unobserved():
        for b, h in dict.fromkeys([(0, 0), (q.size(0) - 1, q.size(1) - 1)]):
            *qkv, got, scale, rate, level = (_head(x, b, h, q.size(1)) for x in (q, k, v, out, *numbers))
            if q.dtype == torch.float16 and not _fits_float16(qkv[0], qkv[1], scale):
                continue
            exact = in_steps(*qkv, scale, rate, level, shift)
            squares = (x.float().square() for x in (*qkv, scale))
            terms = in_steps(*squares, None if rate is None else 2 * rate, level, shift).abs().sqrt()
            for rows in (slice(None), slice(-LAST_ROWS, None)):
                ours, wanted, size = (x[:, :, rows] for x in (got, exact, terms))
                found.append(compare(OUT, ours, wanted, wanted.to(q.dtype), norm(size), 2 * FLOORS[q.dtype]))
        return judge(found, [OUT], lambda: not math.isfinite(math.prod(map(largest, (q, k, v)))))


def _head(x: Any, b: int, h: int, heads: int) -> Any:
    return None if x is None else x[b, h * x.size(1) // heads][None, None]


def _fits_float16(q: Tensor, k: Tensor, scale: Tensor) -> bool:
    typical = norm(q) * norm(k) / math.sqrt(q.numel() * k.size(2))
    return all(FLOAT16_SCORES[0] < x < FLOAT16_SCORES[1] for x in (typical, typical * largest(scale)))
