"""Providers that call another library's forward and backward kernels directly, as for FlashAttention and the NPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.fused import FusedProvider
from ...runtime.provider import Target
from ...spec import AttentionSpec, Operands
from .score_form import with_nan_zeroed

TokenIndex = slice | Tensor  # picks tokens along the sequence
ALL_TOKENS = slice(None)
DROPOUT_STATE = 8  # floats at the head of the statistics, which hold the library's random state as int64
ALIGNMENT = 8  # elements


class KernelPairProvider(FusedProvider):
    """The backward kernel needs the forward one's statistics, such as the logsumexp, in the library's own layout.

    So our tensor of statistics is flat: first the state of dropout, then the library's tensors one after another.
    """

    def new_statistics(self, q: Tensor) -> Tensor:
        return q.new_empty(DROPOUT_STATE + self.statistics * q.size(0) * q.size(1) * q.size(2), dtype=torch.float32)

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        return with_nan_zeroed(spec, super().call(spec, operands, target, heads_last))


def save_statistics(stats: Tensor, *vectors: Tensor) -> None:
    for target, vector in zip(saved_statistics(stats, vectors[0].shape, len(vectors)), vectors, strict=True):
        target.copy_(vector)


def saved_statistics(stats: Tensor, shape: Sequence[int], count: int) -> Tensor:
    return stats[DROPOUT_STATE : DROPOUT_STATE + count * torch.Size(shape).numel()].view(count, *shape)


def dropout_state(stats: Tensor) -> Tensor:
    return stats[:DROPOUT_STATE].view(torch.int64)


def read_tokens(x: Tensor, part: TokenIndex, dim: int) -> Tensor:
    """These tokens of `[batch, heads, tokens, features]`, padded to `dim` features, and copied if not aligned."""
    x = x.detach()[:, :, part]
    x = F.pad(x, (0, dim - x.size(3))) if x.size(3) < dim else x
    steps = x.storage_offset(), *x.stride()[:3]
    aligned = x.stride(3) == 1 and all(x.stride()) and not any(n % ALIGNMENT for n in steps)
    return x if aligned else x.clone(memory_format=torch.contiguous_format)


def write_tokens(into: Tensor, part: TokenIndex, result: Tensor) -> None:
    """The inverse of `read_tokens`. Other tokens get zeros."""
    if result.size(2) < into.size(2):
        into.zero_()
    into[:, :, part] = result[..., : into.size(3)]
