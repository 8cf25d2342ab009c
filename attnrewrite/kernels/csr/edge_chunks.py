"""The products over an edge list on any device, from PyTorch's operators on a few edges at a time."""

from __future__ import annotations

import torch
from torch import Tensor

CHUNK_FLOATS = 2**21


def sort(rows: Tensor, count: int) -> list[Tensor]:
    in_order, order = rows.sort(stable=True)
    return [order, torch.searchsorted(in_order, torch.arange(count + 1, device=rows.device))]


def dots(near: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor, out: Tensor) -> None:
    for edges in _chunks(far, far_rows):
        out[edges] = near.index_select(0, near_list[0][edges]).mul_(far.index_select(0, far_rows[edges])).sum(2)


def sums(weights: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor, out: Tensor) -> None:
    out.zero_()
    for edges in _chunks(far, far_rows):
        out.index_add_(0, near_list[0][edges], far.index_select(0, far_rows[edges]).mul_(weights[edges, :, None]))


def _chunks(far: Tensor, far_rows: Tensor) -> list[slice]:
    step = max(1, CHUNK_FLOATS // (far.size(1) * far.size(2)))
    return [slice(start, start + step) for start in range(0, len(far_rows), step)]
