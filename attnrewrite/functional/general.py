"""Softmax attention with a causal mask, a window or any other, on a batch or on packed sequences."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..compat.dynamo import eager_unless_inlined, may_break_graph
from ..compat.fakes import is_traced
from ..compat.symbols import is_static
from ..kernels import Target
from ..planning import dispatch
from ..runtime.numbers import make_conditions
from ..runtime.plans import LaunchPlans
from ..spec import AttentionSpec, Operands
from ..spec import algebra as al
from ..spec.expr import BATCH, KEY, QUERY, SCORE, TRUE, Expr, const, load, size
from ..spec.jagged import Jagged, Sequences
from ..spec.linear import MAX_EXTENT
from . import changing, mask_mods, shortcuts
from .common import check_count, check_dropout, check_heads, check_offsets, checked, shapes, without_tokens
from .recording import MaskMod, Recorder, Recording

Alignment = Literal["top_left", "bottom_right"]
NPU_DEFAULT, NPU_ALIGNMENTS = "NPU_FA2_SPARSE_MODE", {"2": "top_left", "3": "bottom_right"}


class _Settings(NamedTuple):
    """The options of a call, after they were checked."""

    left: int | None  # how far the window reaches
    right: int | None
    from_the_end: bool  # the diagonal runs through the bottom right corner
    scale: float
    dropout: float
    compiled: bool
    with_lse: bool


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
    dropout_p: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Tensors are `[batch, length, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.

    A query sees the keys that `causal`, `window` and `mask_mod(b, h, i, j)` all allow. The first two count from a
    diagonal, which `align` runs through the bottom right corner (the default) or the top left one. The window is
    `(left, right)`, inclusive, with None or -1 for no limit. A query without keys gives zeros.

    The logsumexp is float32, has the output's shape without `dim`, and is -inf for a query without keys.
    """
    shares_offsets, plans = cu_seqlens_k is cu_seqlens_q, None
    given = query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    if mask_mod is None:
        kinds = shares_offsets, type(max_seqlen_q), type(max_seqlen_k)
        plans = shortcuts.plans_for(given[:5], window, causal, align, scale, dropout_p, return_lse, *kinds)
    if plans and (results := plans(*given)):
        return (results[0], results[1]) if return_lse else results[0]
    packed = cu_seqlens_q is not None
    query, key, value, scale = checked(query, key, value, scale, may_lack_tokens=packed)
    if query.ndim != (3 if packed else 4) or (not packed and query.size(0) != key.size(0)):
        wanted = "[tokens, heads, dim] with" if packed else "[batch, length, heads, dim] of one batch size without"
        raise ValueError(f"{shapes(query, key, value)} must be {wanted} cu_seqlens_q")
    check_heads(query.size(-2), key.size(-2))
    check_dropout("dropout_p", dropout_p)
    offsets, extents = _packing(query, key, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    band = *_reach(causal, window), _alignment(align, query.device) == "bottom_right"
    settings = _Settings(*band, scale, dropout_p, is_traced(query), bool(return_lse))
    if plans and query is given[0] and query.numel() and key.numel():
        results = _attend_and_learn(plans, given, shares_offsets, offsets, extents, settings)
    else:
        results = _attend_with(mask_mod, query, key, value, offsets, extents, settings)
    return (results[0], results[1]) if return_lse else results[0]


@eager_unless_inlined
def _attend_and_learn(
    plans: LaunchPlans,
    given: Sequence[Any],
    shares_offsets: bool,
    offsets: list[Tensor],
    extents: Any,
    settings: _Settings,
) -> list[Tensor]:
    def restate_buffers(q: Any, k: Any, v: Any, cu_q: Any, cu_k: Any, *limits: Any) -> tuple[AttentionSpec, Operands]:
        make_conditions(all(n > 0 for x in (q, k, v) for n in x.shape))  # beside those of `_packing`
        return _restate(q, k, v, *_packing(q, k, cu_q, cu_q if shares_offsets else cu_k, *limits), settings)

    with_lse, finish = settings.with_lse, partial(_tokens_first, bool(offsets))
    spec, operands = _restate(given[0], given[1], given[2], offsets, extents, settings)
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


def _packing(
    query: Tensor, key: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, max_q: int | None, max_k: int | None
) -> tuple[list[Tensor], tuple[int, ...]]:
    """No offsets, those of both sides or those of each; then the batch, the heads and the lengths that none exceeds."""
    if cu_q is None:
        if cu_k is not None or max_q is not None or max_k is not None:
            raise ValueError("cu_seqlens_k, max_seqlen_q and max_seqlen_k need cu_seqlens_q")
        return [], (query.size(0), query.size(2), query.size(1), key.size(1))
    check_offsets("cu_seqlens_q", cu_q, query.device)
    offsets = [cu_q] if cu_k is None or cu_k is cu_q else [cu_q, cu_k]
    if len(offsets) == 1:
        max_q, max_k = max_k if max_q is None else max_q, max_q if max_k is None else max_k
        if cu_k is None and query.size(0) != key.size(0):
            raise ValueError(f"there are {query.size(0)} queries and {key.size(0)} keys, so cu_seqlens_k is needed")
    else:
        check_offsets("cu_seqlens_k", offsets[1], query.device)
        if cu_q.shape != offsets[1].shape:
            raise ValueError(f"cu_seqlens_q has {cu_q.size(0)} entries, and cu_seqlens_k {offsets[1].size(0)}")
    limits = []
    for name, limit, x in (("max_seqlen_q", max_q, query), ("max_seqlen_k", max_k, key)):
        check_count(name, 0 if limit is None else limit, 0)
        limits.append(max(1, x.size(0) if limit is None else min(limit, x.size(0))))
    return offsets, (cu_q.size(0) - 1, query.size(1), *limits)


@eager_unless_inlined
def _attend_with(
    mask_mod: MaskMod | None, q: Tensor, k: Tensor, v: Tensor, offsets: list[Tensor], extents: Any, settings: _Settings
) -> list[Tensor]:
    """Dynamo passes `_attend` only plain tuples."""
    arguments = q, k, v, offsets, extents, tuple(settings)
    if mask_mod is None:
        return _attend(*arguments, None, None)
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function of (b, h, i, j), not {type(mask_mod).__name__}")
    recorder = Recorder(q.device, mask_mods.NAMES)
    recording = recorder.record(mask_mod)
    if recorder.missed and torch.compiler.is_dynamo_compiling() and may_break_graph():
        return _attend_uncompiled(mask_mod, q, k, v, offsets, extents, settings)
    if recording is not None and mask_mods.has_formula(recording):
        return _attend(*arguments, tuple(recording), None)
    return _attend(*arguments, None, mask_mods.stored(mask_mod, extents, offsets, q.device))


_attend_uncompiled = torch.compiler.disable(_attend_with)


@lru_cache(maxsize=256)
def _spec(
    mask: Expr, slots: tuple[int, int], offsets: int, band: tuple[Any, ...], scale: float, dropout: float
) -> tuple[AttentionSpec, list[int], list[int]]:
    """Also the tensors and sizes that it uses. The offsets and lengths follow those of the mask, from `slots` on."""
    (left, right, shifted), limits, jagged = band, (size(slots[1]), size(slots[1] + 1)), None
    if offsets:
        queries, keys = (
            Sequences(load(slots[0] + n % offsets, "int", (BATCH,)), limits[n], uncut=True) for n in (0, 1)
        )
        jagged = Jagged(queries, keys)
    diagonal = al.add(QUERY, jagged.surplus if jagged else al.sub(limits[1], limits[0])) if shifted else QUERY
    after = TRUE if left is None else al.le(al.sub(diagonal, left), KEY)
    before = TRUE if right is None else al.le(KEY, al.add(diagonal, right))
    spec = AttentionSpec(al.mul(SCORE, const(scale)), al.and_(after, before, mask), dropout=dropout, jagged=jagged)
    formulas, tensors, sizes = al.compact(*spec.all_formulas)
    return spec.with_formulas(*formulas), tensors, sizes


def _side(reach: int | None, as_size: Expr, place: Hashable, compiled: bool) -> Expr | None:
    """One side of the window. It becomes a size once it changes, which Dynamo sees to in compiled code."""
    if reach is None:
        return None
    if isinstance(reach, torch.SymInt):
        return as_size
    return const(reach) if compiled or reach == 0 or changing.are_first(place, (reach,)) else as_size


@torch.compiler.allow_in_graph
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: list[Tensor],
    extents: Sequence[int],
    options: tuple[Any, ...],
    recorded: tuple[Any, ...] | None,
    stored: Tensor | None,
) -> list[Tensor]:
    settings = _Settings(*options)
    if offsets and (q.size(0) == 0 or k.size(0) == 0):
        out = without_tokens(q, k, v)
        return [out, out[..., 0].float() - torch.inf]
    mask, tensors, sizes = TRUE, list[Tensor](), list[int]()
    if recorded:
        mask, tensors, sizes = mask_mods.mask_of(Recording(*recorded), extents, offsets, q.device, settings.compiled)
    elif stored is not None:
        mask, tensors = mask_mods.load_of(stored), [stored]
    spec, operands = _restate(q, k, v, offsets, extents, settings, mask, tensors, sizes)
    exclude = dispatch.STORES_THE_MASK if settings.compiled and mask_mods.would_stall_inductor(mask) else ()
    results = changing.attend(spec, operands, True, settings.with_lse, exclude)
    return [_tokens_first(bool(offsets), x) for x in results]


def _restate(
    q: Any,
    k: Any,
    v: Any,
    offsets: list[Tensor],
    extents: Sequence[int],
    settings: _Settings,
    mask: Expr = TRUE,
    tensors: Sequence[Tensor] = (),
    sizes: Sequence[int] = (),
) -> tuple[AttentionSpec, Operands]:
    """For tensors, or for the buffers of a draft."""
    left, right, from_the_end, scale, dropout, compiled, _ = settings
    int(q.size(-1)), int(v.size(-1))  # kernels are built for one head size
    queries, keys = extents[2:]
    if from_the_end and not offsets and queries == 1:  # its diagonal is the last key
        right = None
    reach = [
        _side(x, size(len(sizes) + 2 + n), (mask, bool(offsets), n), compiled) for n, x in enumerate((left, right))
    ]
    band = *reach, from_the_end and bool(offsets or queries != keys)
    slots = len(tensors), len(sizes)
    spec, tensor_slots, size_slots = _spec(mask, slots, len(offsets), band, float(scale), float(dropout))
    tensors, sizes = [*tensors, *offsets], [*sizes, queries, keys, left, right]  # type: ignore[list-item]
    if compiled and not offsets and is_static(queries) and is_static(keys):
        spec = spec.with_hints(lengths=(int(queries), int(keys)))
    q, k, v = (_heads_first(bool(offsets), x) for x in (q, k, v))
    return spec, Operands(q, k, v, None, [tensors[n] for n in tensor_slots], [sizes[n] for n in size_slots])


def _heads_first(packed: bool, x: Any) -> Any:
    return (x.unsqueeze(0) if packed else x).transpose(1, 2)


def _tokens_first(packed: bool, x: Any) -> Any:
    x = x.transpose(1, 2)
    return (x.squeeze(0) if packed else x).contiguous()
