"""The private method with which some layers of transformers compute their eager scores in float32."""

from __future__ import annotations

from torch import Tensor, nn


def upcasts_scores(layer: nn.Module) -> bool:
    """The layer itself takes that path only if its implementation is named "eager"."""
    return bool(getattr(layer, "reorder_and_upcast_attn", False)) and hasattr(layer, "_upcast_and_reordered_attn")


def upcast_attention(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return layer._upcast_and_reordered_attn(q, k, v, mask)  # type: ignore[operator]
