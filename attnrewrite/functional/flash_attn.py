"""The calls of FlashAttention 2, on any device: `from attnrewrite.functional.flash_attn import flash_attn_func`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .aux_arguments import SeqlenInfo
from .common import check_floats, check_offsets
from .general import attention

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]
Result = Tensor | tuple[Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Tensors are `[batch, length, heads, dim]`. The causal mask, the window and ALiBi align to the bottom right.

    `return_attn_probs` gives the output, the logsumexp as `[batch, heads, queries]`, and an empty tensor. A query
    without keys has an output of zeros and a logsumexp of +inf.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, {}, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """As `flash_attn_func`, for packed `[tokens, heads, dim]`. The logsumexp is `[heads, tokens]`.

    With a `block_table`, keys and values are `[pages, page size, heads, dim]`.
    """
    if not isinstance(cu_seqlens_q, Tensor) or not isinstance(cu_seqlens_k, Tensor):
        raise TypeError("cu_seqlens_q and cu_seqlens_k must be int32 or int64 tensors")
    layout = {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    if block_table is None:
        layout["cu_seqlens_k"] = cu_seqlens_k
    else:
        check_offsets("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.device)
        layout["page_table"], layout["seqused_k"] = block_table, cu_seqlens_k.diff()
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, layout, *options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """`flash_attn_func` for `[batch, length, 3, heads, dim]`."""
    q, k, v = _unstacked("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """`flash_attn_func` for keys and values in `[batch, length, 2, heads, dim]`."""
    k, v = _unstacked("kv", kv, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | Tensor, *args: Any, **kwargs: Any
) -> Result:
    """`flash_attn_varlen_func` for `[tokens, 3, heads, dim]`."""
    q, k, v = _unstacked("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """`flash_attn_varlen_func` for keys and values in `[tokens, 2, heads, dim]`."""
    k, v = _unstacked("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _unstacked(name: str, x: Tensor, count: int) -> tuple[Tensor, ...]:
    if not isinstance(x, Tensor) or x.ndim < 4 or x.size(-3) != count:
        found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be [..., {count}, heads, dim], not {found}")
    return x.unbind(-3)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: dict[str, Any],
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    deterministic: bool,
    with_lse: bool,
) -> Result:
    if with_lse and dropout_p:
        raise NotImplementedError("return_attn_probs with dropout asks for the dropped weights, which no kernel keeps")
    if deterministic:
        _check_deterministic([x for x in (q, k, v, slopes) if isinstance(x, Tensor)])
    alibi: dict[str, Any] = {}
    if slopes is not None and isinstance(q, Tensor) and q.ndim > 2:  # `attention` names what else is wrong
        _check_slopes(slopes, layout["cu_seqlens_q"].numel() - 1 if layout else q.size(0), q)
        alibi = {"score_mod": _alibi, "aux_tensors": [slopes]}
    results = attention(
        q,
        k,
        v,
        causal=bool(causal),
        window=window,
        align="bottom_right",
        scale=scale,
        softcap=softcap,
        dropout_p=dropout_p,
        return_lse=bool(with_lse),
        **layout,
        **alibi,
    )
    if isinstance(results, Tensor):
        return results
    out, lse = results
    return out, lse.masked_fill(lse == -math.inf, math.inf).mT.contiguous(), out.new_empty(0)


def _check_deterministic(inputs: list[Tensor]) -> None:
    """Every forward pass repeats bit for bit, and so does every backward pass on the CPU."""
    may_vary = [x for x in inputs if x.requires_grad and x.device.type != "cpu"]
    if may_vary and torch.is_grad_enabled() and not torch.are_deterministic_algorithms_enabled():
        raise NotImplementedError(
            "deterministic=True needs torch.use_deterministic_algorithms(True), which is what the kernels follow"
        )


def _check_slopes(slopes: Tensor, batch: int, q: Tensor) -> None:
    check_floats("alibi_slopes", slopes, q.device)
    if slopes.shape not in ((q.size(-2),), (batch, q.size(-2))):
        raise ValueError(f"alibi_slopes must be ({q.size(-2)},) or ({batch}, {q.size(-2)}), not {tuple(slopes.shape)}")


def _alibi(
    score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor, info: SeqlenInfo, aux: Sequence[Tensor]
) -> Tensor:
    """The distance is a difference of floats, as converting it for each pair makes the Hopper kernels spill."""
    slope = aux[0][h] if aux[0].ndim == 1 else aux[0][b, h]
    return score - slope * ((i + (info.seqlen_k - info.seqlen_q)).float() - j.float()).abs()
