"""The core of `xformers.components.attention`, which takes sparse masks, on any device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .common import shapes
from .general import attention
from .sparse import sparse_attention

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    q: Tensor, k: Tensor, v: Tensor, att_mask: Tensor | None, dropout: nn.Dropout | None = None
) -> Tensor:
    """Tensors are `[batch * heads, length, dim]`. A query without keys gives zeros.

    A boolean mask keeps the pairs that are True, and a floating-point one is added to the scores. If it is sparse,
    as COO or CSR, the call computes in float32 and returns that.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.ndim != 3:
            found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"{name} must be [batch * heads, length, dim], not {found}")
    if not q.size(0) == k.size(0) == v.size(0):
        raise ValueError(f"{shapes(q, k, v)} differ in their first dimension")
    if dropout is not None and not isinstance(dropout, nn.Dropout):
        raise TypeError(f"dropout must be a torch.nn.Dropout or None, not {type(dropout).__name__}")
    rate = dropout.p if dropout is not None and dropout.training else 0.0
    if att_mask is not None and not isinstance(att_mask, Tensor):
        raise TypeError(
            f"att_mask must be a tensor or None, not {type(att_mask).__name__}; "
            "for an AttentionMask pass `mask.values`, and for a SparseCS `mask.to_dense()[0].bool().to_sparse_csr()`"
        )
    if att_mask is None or att_mask.layout == torch.strided:
        return _with_a_dense_mask(q, k, v, att_mask, rate)
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = q.float(), k.float(), v.float()
        if att_mask.dtype == torch.bool:
            return sparse_attention(q, k, v, att_mask, dropout_p=rate)
        return _with_a_dense_mask(q, k, v, att_mask.to_dense(), rate)


def _with_a_dense_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """A stack of masks repeats along the first dimension, so each of them serves what then counts as one head."""
    heads = 1
    options: dict[str, Any] = {}
    if mask is not None:
        scores, masks = (q.size(0), q.size(1), k.size(1)), mask[None] if mask.ndim == 2 else mask
        fits = masks.ndim == 3 and masks.size(1) in (1, scores[1]) and masks.size(2) in (1, scores[2])
        if not fits or masks.size(0) == 0 or scores[0] % masks.size(0):
            raise ValueError(f"att_mask of shape {tuple(mask.shape)} does not fit scores of shape {scores}")
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"att_mask must be boolean or floating-point, not {mask.dtype}")
        heads = masks.size(0)
        options = {"mask_mod": _kept, "aux_tensors": [masks]} if mask.dtype == torch.bool else {"bias": masks}
    q, k, v = (x.unflatten(0, (-1, heads)).transpose(1, 2) for x in (q, k, v))
    out = attention(q, k, v, dropout_p=rate, **options)
    assert isinstance(out, Tensor)
    return out.transpose(1, 2).flatten(0, 1)


def _kept(b: Tensor, h: Tensor, i: Tensor, j: Tensor, info: Any, aux: list[Tensor]) -> Tensor:
    """The last index is a tensor in any case, so that the result is one."""
    (masks,) = aux
    return masks[h if masks.size(0) > 1 else 0, i if masks.size(1) > 1 else 0, j if masks.size(2) > 1 else h * 0]
