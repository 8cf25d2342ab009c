"""What a tensor holds beside its values: its storage, its count of edits, and the tensors that it wraps."""

from __future__ import annotations

import sys
from typing import Any

import torch

assert_async = torch._assert_async  # checks a condition on the device, so the host does not wait for it


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def was_written(tensor: torch.Tensor) -> bool:
    """Whether an in-place operator may have touched the tensor or a view of it."""
    return tensor.is_inference() or tensor._version > 0


def edit_count(tensor: torch.Tensor) -> int:
    """How many edits PyTorch has counted, which for an inference tensor is none."""
    return 0 if tensor.is_inference() else tensor._version


def coo_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse COO tensor. The public getters refuse one that is not coalesced."""
    return tensor._indices(), tensor._values()


def is_dtensor(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def held(value: Any) -> Any:
    """The tensor inside a DTensor, or inside the pending result of a collective."""
    value = value._local_tensor if is_dtensor(value) else value
    return value.elem if type(value).__name__ == "AsyncCollectiveTensor" else value


def strided_shard(dim: int, runs: int) -> Any:
    """The DTensor placement that cuts a dimension into equal runs, and divides each run among the ranks."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=runs)
