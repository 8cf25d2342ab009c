"""Softmax attention with any mask and any change of the scores, on a batch, on packed sequences or on pages."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ..compat.dynamo import eager_unless_inlined
from ..compat.fakes import is_traced
from ..kernels import TRITON, Target
from ..planning import dispatch
from ..planning.options import check_precision
from ..report import is_recording, note_direct_call
from ..runtime.numbers import make_conditions
from ..runtime.plans import LaunchPlans
from ..spec import AttentionSpec, Operands
from ..spec.linear import MAX_EXTENT
from . import aux_arguments, changing, lengths, shortcuts
from .common import check_count, check_dropout, check_finite, check_floats, check_heads, checked, shapes
from .recording import MaskMod, ScoreMod
from .restating import Settings, restate, tokens_first
from .running import attend_with

Alignment = Literal["top_left", "bottom_right"]
NPU_DEFAULT, NPU_ALIGNMENTS = "NPU_FA2_SPARSE_MODE", {"2": "top_left", "3": "bottom_right"}


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: Alignment | None = None,
    mask_mod: MaskMod | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    return_lse: bool = False,
    precision: Literal["8bit"] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Tensors are `[batch, length, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.

    A query sees the keys that `causal`, `window` and `mask_mod(b, h, i, j)` all allow. The first two count from a
    diagonal, which `align` runs through the bottom right corner (the default) or the top left one. The window is
    `(left, right)`, inclusive, with None or -1 for no limit. A query without keys gives zeros.

    A score is scaled, capped to `softcap * tanh(score / softcap)`, gets its `bias`, and then passes through
    `score_mod(score, b, h, i, j)`. With `aux_tensors`, both functions also get `seqlen_info` and that list. `sinks`
    holds one more logit for each head, which has no value.

    With a `page_table`, keys and values are `[pages, page size, heads, dim]`, and `seqused_k` counts the keys of each
    sequence.

    The logsumexp is float32, has the output's shape without `dim`, and is -inf for a query without keys or a sink.

    With `precision="8bit"`, inference multiplies in 8 bits where that measures as faster and within a bound of error.
    """
    if max_seqlen_q is not None and type(max_seqlen_q) is not int:
        max_seqlen_q = lengths.as_number("max_seqlen_q", max_seqlen_q)
    if max_seqlen_k is not None and type(max_seqlen_k) is not int:
        max_seqlen_k = lengths.as_number("max_seqlen_k", max_seqlen_k)
    shares_offsets, plans = cu_seqlens_k is cu_seqlens_q, None
    given = query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    is_plain = mask_mod is None and score_mod is None and aux_tensors is None and precision is None
    if is_plain and bias is None and sinks is None and page_table is None and seqused_k is None:
        kinds = shares_offsets, type(max_seqlen_q), type(max_seqlen_k)
        plans = shortcuts.plans_for(given[:5], window, causal, align, scale, softcap, dropout_p, return_lse, *kinds)
    if plans and (results := plans(*given)):
        if is_recording():
            note_direct_call(TRITON.name)
        return (results[0], results[1]) if return_lse else results[0]
    packed, paged = cu_seqlens_q is not None, page_table is not None
    query, key, value, scale = checked(query, key, value, scale, packed, paged)
    if query.ndim != (3 if packed else 4) or not (packed or paged or query.size(0) == key.size(0)):
        wanted = "[tokens, heads, dim] with" if packed else "[batch, length, heads, dim] of one batch size without"
        raise ValueError(f"{shapes(query, key, value)} must be {wanted} cu_seqlens_q")
    check_heads(query.size(-2), key.size(-2))
    check_dropout("dropout_p", dropout_p)
    check_precision("precision", precision)
    if page_table is not None:
        if cu_seqlens_k is not None:
            raise ValueError("with page_table, seqused_k counts the keys, in place of cu_seqlens_k")
        offsets, extents = lengths.paged_layout_of(query, key, page_table, seqused_k, cu_seqlens_q, *given[5:])
    elif seqused_k is not None:
        raise ValueError("seqused_k needs page_table")
    else:
        offsets, extents = lengths.layout_of(query, key, *given[3:])
    band = *_reach(causal, window), _alignment(align, query.device) == "bottom_right"
    settings = Settings(*band, scale, _cap(softcap), dropout_p, is_traced(query), bool(return_lse), precision)
    if plans and query is given[0] and query.numel() and key.numel() and Tensor not in kinds:
        results = _attend_and_learn(plans, given, shares_offsets, offsets, extents, settings)
        return (results[0], results[1]) if return_lse else results[0]
    if bias is not None:
        bias, extents = _checked_bias(bias, extents, (packed, packed or paged), query.device)
    if sinks is not None:
        _check_sinks(sinks, query)
    if aux_tensors is not None:
        aux_arguments.check_aux_tensors(aux_tensors, mask_mod is not None or score_mod is not None)
    further = aux_tensors, offsets, extents, (packed, packed and not paged)
    mask_mod = None if mask_mod is None else aux_arguments.without_them("mask_mod", mask_mod, *further)
    score_mod = None if score_mod is None else aux_arguments.without_them("score_mod", score_mod, *further)
    results = attend_with(mask_mod, score_mod, (query, key, value, bias, sinks, page_table), offsets, extents, settings)
    return (results[0], results[1]) if return_lse else results[0]


@eager_unless_inlined
def _attend_and_learn(
    plans: LaunchPlans,
    given: Sequence[Any],
    shares_offsets: bool,
    offsets: list[Tensor],
    extents: Any,
    settings: Settings,
) -> list[Tensor]:
    def restate_buffers(q: Any, k: Any, v: Any, cu_q: Any, cu_k: Any, *limits: Any) -> tuple[AttentionSpec, Operands]:
        make_conditions(all(n > 0 for x in (q, k, v) for n in x.shape))  # beside those of `layout_of`
        return restate(q, k, v, *lengths.layout_of(q, k, cu_q, cu_q if shares_offsets else cu_k, *limits), settings)

    with_lse, finish = settings.with_lse, partial(tokens_first, bool(offsets))
    spec, operands = restate(given[0], given[1], given[2], offsets, extents, settings)
    results = dispatch.attend(*(settled := changing.with_its_scale(spec, operands, with_lse)), True, with_lse)
    if settled[0] is spec:
        shortcuts.learn(plans, given, restate_buffers, finish, spec, operands, with_lse)
    return list(map(finish, results))


def _reach(causal: bool, window: Any) -> tuple[int | None, int | None]:
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, not {causal!r}; `align` chooses its corner")
    if window is not None and (not isinstance(window, tuple | list) or len(window) != 2):
        raise TypeError(f"window must be a pair (left, right), not {window!r}")
    limits = [-1 if n is None else n for n in window or (None, None)]
    for limit in limits:
        check_count("each side of window", limit, -1)
    left, right = [None if n < 0 or n >= MAX_EXTENT else n for n in limits]
    return left, 0 if causal else right


def _alignment(align: str | None, device: torch.device) -> str:
    if align is None:
        return _default_alignment(device)
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"align must be 'top_left' or 'bottom_right', not {align!r}")
    return align


@torch.compiler.assume_constant_result
def _default_alignment(device: torch.device) -> str:
    mode = os.environ.get(NPU_DEFAULT, "3") if Target.of(device).device == "npu" else "3"
    if mode.strip() not in NPU_ALIGNMENTS:
        raise ValueError(f"{NPU_DEFAULT} must be 2 (top left) or 3 (bottom right), not {mode!r}")
    return NPU_ALIGNMENTS[mode.strip()]


def _cap(softcap: float | None) -> float:
    if softcap is None:
        return 0.0
    check_finite("softcap", softcap)
    if softcap < 0:
        raise ValueError(f"softcap must be positive, or 0 or None for no cap, not {softcap}")
    return float(softcap)


def _checked_bias(
    bias: Tensor, extents: Sequence[int], varying: tuple[bool, bool], device: torch.device
) -> tuple[Tensor, tuple[int, ...]]:
    """The bias with four axes, and the extents. Where the lengths of a side vary, none may exceed the bias's."""
    check_floats("bias", bias, device)
    shape = (*[1] * (4 - bias.ndim), *bias.shape)
    axes = list(zip(shape, extents, (False, False, *varying), strict=False))
    if bias.ndim > 4 or [n for n, whole, varies in axes if n == 0 or not (varies or n == 1 or n == whole)]:
        raise ValueError(f"a bias of shape {tuple(bias.shape)} does not broadcast to the scores' {tuple(extents)}")
    extents = tuple([min(n, whole) if varies and n != 1 else whole for n, whole, varies in axes])
    return bias.view(shape)[:, :, : extents[2], : extents[3]], extents


def _check_sinks(sinks: Tensor, query: Tensor) -> None:
    check_floats("sinks", sinks, query.device)
    if sinks.shape != (query.size(-2),):
        raise ValueError(f"sinks must hold one logit for each of the {query.size(-2)} heads, not {tuple(sinks.shape)}")
