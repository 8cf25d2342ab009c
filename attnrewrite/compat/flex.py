"""The arguments of FlexAttention's higher-order operator."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, fx

BlockList = tuple[Tensor, Tensor]  # how many blocks of keys each block of queries has, and which
ONE_BLOCK = 2**30  # the block size of a call without a `BlockMask`


class FlexCall(NamedTuple):
    qkv: tuple[Tensor, Tensor, Tensor]
    scale: float
    score_mod: fx.GraphModule
    score_tensors: tuple[Any, ...]  # what it has captured
    mask_mod: fx.GraphModule
    mask_tensors: tuple[Any, ...]
    partial_blocks: BlockList | None
    full_blocks: BlockList | None
    block_size: tuple[int, int]
    names_a_backend: bool


def flex_call(*arguments: Any) -> FlexCall:
    q, k, v, score_mod, block_mask, scale, options, score_tensors, mask_tensors = arguments
    _, _, counts, indices, full_counts, full_indices, *_, height, width, mask_mod = block_mask
    partial = None if height == width == ONE_BLOCK else (counts, indices)
    full = None if full_counts is None else (full_counts, full_indices)
    chosen = options.get("BACKEND", "AUTO") != "AUTO"
    return FlexCall(
        (q, k, v), scale, score_mod, score_tensors, mask_mod, mask_tensors, partial, full, (height, width), chosen
    )
