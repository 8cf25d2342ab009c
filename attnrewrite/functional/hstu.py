"""HSTU's SiLU attention over jagged user histories."""

from __future__ import annotations

import numbers
from functools import lru_cache

import torch
from torch import Tensor

from ..compat.unbacked import exceeds
from ..spec import AttentionSpec, Operands
from ..spec import algebra as al
from ..spec.expr import BATCH, KEY, QUERY, SCORE, TRUE, Expr, const, load, size
from ..spec.jagged import MAX_TOKENS, Jagged, Sequences
from .changing import attend
from .common import (
    check_count,
    check_dropout,
    check_finite,
    check_heads,
    check_integers,
    check_offsets,
    checked,
    shapes,
    without_tokens,
)

OFFSETS, TARGETS = load(0, "int", (BATCH,)), load(1, "int", (BATCH,))
LIMIT, NEW, WINDOW, CONTEXT, RECENT = map(size, range(5))
MEAN = al.div(al.ONE, al.to_kind(LIMIT, "float"))


def hstu_attention(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | float | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
) -> Tensor:
    """Weights are `silu(alpha * q . k) / max_seq_len`, or times `attn_scale`. Tensors are `[tokens, heads, dim]`.

    Sequence `b` is `seq_offsets[b]:seq_offsets[b + 1]`, cut off after `max_seq_len` tokens. The longest sequences run
    first whatever `sort_by_length` says.
    """
    settings = _checked_settings(max_seq_len, 0, max_attn_len, contextual_seq_len, min_full_attn_seq_len)
    q, k, v = _checked_tensors("q", q, k, v, alpha, seq_offsets, num_targets)
    if q.size(0) != k.size(0):
        raise ValueError(f"{shapes(q, k, v)} differ in their number of tokens")
    check_dropout("dropout_pr", dropout_pr)
    gain = None if attn_scale is None else _checked_gain(attn_scale, q)
    dropout = dropout_pr if training else 0.0
    return _attend(q, k, v, seq_offsets, num_targets, gain, alpha, bool(causal), dropout, settings)


def cached_hstu_attention(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
) -> Tensor:
    """Causal `hstu_attention` for the last few tokens of each sequence, whose queries `delta_q` holds in order."""
    q, k, v = _checked_tensors("delta_q", delta_q, k, v, alpha, seq_offsets, num_targets)
    batch = seq_offsets.size(0) - 1
    if q.size(0) % batch:
        raise ValueError(f"delta_q has {q.size(0)} queries, which the batch of {batch} sequences does not divide")
    settings = _checked_settings(max_seq_len, q.size(0) // batch, max_attn_len, contextual_seq_len, 0)
    return _attend(q, k, v, seq_offsets, num_targets, None, alpha, True, 0.0, settings)


def _checked_settings(*settings: int) -> tuple[int, ...]:
    names = "max_seq_len", "the count of queries", "max_attn_len", "contextual_seq_len", "min_full_attn_seq_len"
    for name, value, least in zip(names, settings, (1, 0, 0, 0, 0), strict=True):
        check_count(name, value, least)
    limit, new, window, context, recent = settings
    if exceeds(limit, MAX_TOKENS):
        raise ValueError(f"max_seq_len must be at most {MAX_TOKENS}, not {limit}")
    return limit, new, min(window, limit), min(context, MAX_TOKENS), min(recent, MAX_TOKENS)  # so that no sum overflows


def _checked_gain(gain: Tensor | float, q: Tensor) -> Tensor:
    """A number becomes a tensor, so that a new one builds no new kernel."""
    if isinstance(gain, numbers.Real):
        return q.new_ones((), dtype=torch.float32) * gain
    if not isinstance(gain, Tensor):
        raise TypeError(f"attn_scale must be a number or a tensor, not {type(gain).__name__}")
    if gain.shape not in ((), q.shape[:1]) or gain.device != q.device:
        found = f"{tuple(gain.shape)} on {gain.device}"
        raise ValueError(f"attn_scale must be a scalar or have the shape ({q.size(0)},), on {q.device}, not {found}")
    return gain.float()


def _checked_tensors(
    name: str, q: Tensor, k: Tensor, v: Tensor, alpha: float, offsets: Tensor, targets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    for label, x in ((name, q), ("k", k), ("v", v)):
        if isinstance(x, Tensor) and x.ndim != 3:
            raise ValueError(f"{label} must be [tokens, heads, dim], not {tuple(x.shape)}")
    check_finite("alpha", alpha)
    q, k, v, _ = checked(q, k, v, None, may_lack_tokens=True)
    check_heads(q.size(1), k.size(1))
    check_offsets("seq_offsets", offsets, q.device)
    if targets is not None:
        check_integers("num_targets", targets, q.device)
        if targets.size(0) != offsets.size(0) - 1:
            raise ValueError(f"num_targets has {targets.size(0)} entries for {offsets.size(0) - 1} sequences")
    return q, k, v


def _mask(length: Expr, i: Expr, causal: bool, targets: bool, window: bool, context: bool, recent: bool) -> Expr:
    """Contextual tokens share the first id, and targets the last."""
    shift = al.sub(CONTEXT, const(1)) if context else const(0)
    end = al.sub(al.sub(length, shift), TARGETS if targets else const(0))
    ids = [al.apply("maximum", al.sub(x, shift), const(0)) if context else x for x in (i, KEY)]
    row, column = [al.apply("minimum", x, end) for x in ids] if targets else ids
    earlier, later = al.lt(column, row), al.lt(row, column)
    mask = al.or_(al.eq(i, KEY), earlier) if causal else al.or_(al.eq(i, KEY), earlier, later)
    if window:
        near = al.and_(al.le(row, al.add(column, WINDOW)), TRUE if causal else al.le(column, al.add(row, WINDOW)))
        mask = al.and_(mask, al.or_(near, al.le(al.sub(end, RECENT), row)) if recent else near)
    return al.or_(mask, al.and_(al.eq(row, const(0)), al.lt(column, end))) if context else mask


@lru_cache(maxsize=256)
def _spec(alpha: float, dropout: float, gain: Expr, bfloat16_scores: bool, cached: bool, *parts: bool) -> AttentionSpec:
    keys, x = Sequences(OFFSETS, LIMIT), al.mul(SCORE, const(alpha))
    length = keys.length
    position = al.add(al.sub(length, NEW), QUERY) if cached else QUERY
    exists = al.and_(al.le(const(0), position), al.lt(position, LIMIT)) if cached else TRUE
    score = al.mul(al.mul(x, al.apply("sigmoid", x)), gain)
    jagged = Jagged(Sequences.uniform(NEW) if cached else keys, keys)
    mask = al.and_(exists, _mask(length, position, *parts))
    return AttentionSpec(score, mask, softmax=False, dropout=dropout, bfloat16_scores=bfloat16_scores, jagged=jagged)


def _padded(x: Tensor, offsets: Tensor, limit: int) -> Tensor:
    return x[(offsets[:-1, None] + torch.arange(limit, device=x.device)).clamp(0, x.size(0) - 1)]


@torch.compiler.allow_in_graph
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    targets: Tensor | None,
    gain: Tensor | None,
    alpha: float,
    causal: bool,
    dropout: float,
    settings: tuple[int, ...],
) -> Tensor:
    if q.size(0) == 0 or k.size(0) == 0:
        return without_tokens(q, k, v)
    int(q.size(2)), int(v.size(2))  # kernels are built for one head size
    limit, *counts = settings
    cached, *parts = (bool(n > 0) for n in counts)
    tensors, factor = [offsets] if targets is None else [offsets, targets], MEAN
    if gain is not None:  # within the kernel, since a float16 result may not hold the unscaled sums
        factor = load(len(tensors), "float", (BATCH, QUERY) if gain.ndim else ())
        tensors.append(_padded(gain, offsets, limit) if gain.ndim else gain)
    bfloat16_scores = q.dtype == torch.bfloat16
    spec = _spec(float(alpha), float(dropout), factor, bfloat16_scores, cached, causal, targets is not None, *parts)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return attend(spec, Operands(q, k, v, None, tensors, list(settings)), True)[0].squeeze(0).transpose(0, 1)
