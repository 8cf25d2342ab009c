"""What it takes to run another library's forward and backward kernels inside our operators."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.fused import FusedProvider
from ...runtime.provider import Target
from ...spec import AttentionSpec, Operands
from .score_form import cleaned

Part = slice | Tensor  # of the tokens
STATE = 8  # floats at the head of the statistics, which hold the state of dropout as integers
ALIGNMENT = 8  # elements


class ForeignProvider(FusedProvider):
    """Its statistics are one vector, so that the library's own can be kept whatever their layout."""

    def new_statistics(self, q: Tensor) -> Tensor:
        return q.new_empty(STATE + self.statistics * q.size(0) * q.size(1) * q.size(2), dtype=torch.float32)

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        return cleaned(spec, super().call(spec, operands, target, heads_last))


def keep(stats: Tensor, *vectors: Tensor) -> None:
    for target, vector in zip(kept(stats, vectors[0].shape, len(vectors)), vectors, strict=True):
        target.copy_(vector)


def kept(stats: Tensor, shape: Sequence[int], count: int) -> Tensor:
    return stats[STATE : STATE + count * torch.Size(shape).numel()].view(count, *shape)


def state_of(stats: Tensor) -> Tensor:
    return stats[:STATE].view(torch.int64)


def take(x: Tensor, part: Part, dim: int) -> Tensor:
    """These tokens of `[batch, heads, tokens, features]`, as aligned rows of `dim` features."""
    x = x.detach()[:, :, part]
    x = F.pad(x, (0, dim - x.size(3))) if x.size(3) < dim else x
    steps = x.storage_offset(), *x.stride()[:3]
    aligned = x.stride(3) == 1 and all(x.stride()) and not any(n % ALIGNMENT for n in steps)
    return x if aligned else x.clone(memory_format=torch.contiguous_format)


def put(into: Tensor, part: Part, result: Tensor) -> None:
    """The inverse of `take`. Other tokens get zeros."""
    if result.size(2) < into.size(2):
        into.zero_()
    into[:, :, part] = result[..., : into.size(3)]
