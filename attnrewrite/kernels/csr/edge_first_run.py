"""Checks the Triton kernels for edge lists on their first run, against `edge_chunks.py`, which also stands in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...runtime import faults
from ...runtime.first_run import trials
from ...runtime.first_run.checks import OUT, unobserved
from ...runtime.first_run.verdicts import FLOORS, WrongResult, compare, judge, largest, norm
from . import edge_chunks

SAMPLE = 1024  # rows of the result, at each of its ends


def run(name: str, kernel: Callable[..., None], *arguments: Any) -> None:
    """`name` is that of a product, and the arguments are those of its kernel."""
    try:
        _tried(name, kernel, arguments[1].device, arguments[1].shape[1:])(*arguments)
    except WrongResult as error:
        getattr(edge_chunks, name)(*arguments)
        faults.warn("the Triton kernel for edges", "PyTorch's code", faults.cause_of(error))


@cache
def _tried(name: str, kernel: Callable[..., None], device: torch.device, row: torch.Size) -> Callable[..., Any]:
    def plan(*arguments: Any) -> Tensor:
        kernel(*arguments)
        return arguments[-1]

    return trials.on_trial(plan, [(kernel, row)], device, lambda _, arguments, __: _check(name, arguments))


def _check(name: str, arguments: Sequence[Any]) -> bool:
    x, far, near_list, far_rows, out = arguments
    found = []
    with unobserved():
        for first in {0, max(0, len(out) - SAMPLE)}:
            got = out[first : first + SAMPLE]
            exact, squares = (_dots if name == "dots" else _sums)(x, far, near_list, far_rows, first, len(got))
            found.append(compare(OUT, got, exact, exact, norm(squares.sqrt()), FLOORS[out.dtype]))
        return judge(found, [OUT], lambda: not math.isfinite(largest(x) * largest(far)))


def _dots(near: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor, first: int, count: int) -> list[Tensor]:
    terms = near[near_list[0].narrow(0, first, count)] * far[far_rows.narrow(0, first, count)]
    return [terms.sum(2), terms.square().sum(2)]


def _sums(weights: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor, first: int, count: int) -> Any:
    near_rows, order, offsets = near_list
    sums = far.new_zeros((2, count, *far.shape[1:]))
    for edges in order[offsets[first] : offsets[first + count]].split(SAMPLE * 8):
        terms = weights[edges, :, None] * far[far_rows[edges]]
        sums.index_add_(1, near_rows[edges] - first, torch.stack([terms, terms.square()]))
    return sums
