"""A mask in the terms of `npu_fusion_attention`: a `sparse_mode`, and a tensor in which True means masked out."""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.constant_cache import made_once
from ...spec import AttentionSpec, Operands, masks
from ...spec import algebra as al
from ...spec.evaluate import Block, evaluate_size
from ...spec.expr import HEAD, KEY, QUERY, TRUE, Expr, const, find
from ..adapters.bands import Window, is_top_left_causal, packed_window, trim_to_window
from ..adapters.kernel_pair import ALL_TOKENS, TokenIndex

SIDE = 2048  # of the compressed mask, whatever the lengths
UNBOUNDED = 2**31 - 1
MAX_PREFIXES, MAX_SEQUENCES = 32, 1024


class Mode(IntEnum):
    NONE = 0
    FULL = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3
    BAND = 4
    PREFIX = 6


class Sparsity(NamedTuple):
    """The tokens that go to the kernel, among which every query has a key, and its arguments for the mask."""

    queries: TokenIndex
    keys: TokenIndex
    arguments: dict[str, Any]


def full(hidden: Tensor) -> Sparsity:
    return Sparsity(ALL_TOKENS, ALL_TOKENS, {"sparse_mode": int(Mode.FULL), "atten_mask": hidden})


def of_band(mask: Expr, operands: Operands) -> Sparsity | None:
    if (fit := trim_to_window(mask, operands.sizes, *operands.extents[2:])) is None:
        return None
    if is_top_left_causal(mask):
        return Sparsity(ALL_TOKENS, ALL_TOKENS, _compressed(Mode.TOP_LEFT, operands.q.device))
    return Sparsity(fit[0], fit[1], _of_window(fit[2], operands.q.device))


def _of_window(window: Window, device: torch.device) -> dict[str, Any]:
    if window == Window():
        return {"sparse_mode": int(Mode.NONE)}
    if window.is_causal:
        return _compressed(Mode.BOTTOM_RIGHT, device)
    before, after = (UNBOUNDED if n is None else n for n in window)
    return _compressed(Mode.BAND, device) | {"pre_tockens": before, "next_tockens": after}


def _compressed(mode: Mode, device: torch.device) -> dict[str, Any]:
    def make() -> Tensor:
        at = torch.arange(SIDE, device=device)
        triangle = at > at[:, None]
        return torch.cat([triangle, (at >= SIDE // 2).expand(SIDE // 2, -1)]) if mode is Mode.PREFIX else triangle

    return {"sparse_mode": int(mode), "atten_mask": made_once(("npu mask", mode is Mode.PREFIX), device, make)}


@lru_cache(maxsize=256)
def read_prefix(mask: Expr) -> tuple[Expr, Expr] | None:
    """`(offset, length)` such that the mask is `j <= i + offset | j < length`."""
    choices = al.operands("or", mask)
    for causal, block in (choices, choices[::-1]) if len(choices) == 2 else ():
        band, rest = masks.split_band(causal)
        if rest is not TRUE or band.low or not band.high:
            continue
        limits = {(part.uses(KEY), _limit(part)) for part in al.operands("and", block)}
        length = next((limit for of_keys, limit in limits if of_keys), None)
        # Past the prefix, a query sees it by causality, so it does not matter if the block leaves that query out.
        if length and limits <= ({(True, length), (False, length)} if band.high is const(0) else {(True, length)}):
            return band.high, length
    return None


def _limit(comparison: Expr) -> Expr | None:
    """The `n` of `j < n` or `i < n`."""
    if (excess := al.excess_of(comparison)) is None:
        return None
    limit = al.sub(al.add(KEY if comparison.uses(KEY) else QUERY, const(1)), excess)
    return None if limit.uses(HEAD, QUERY, KEY) else limit


def prefix_lengths(length: Expr, operands: Operands) -> Tensor:
    device = operands.q.device if find("load", length) else torch.device("cpu")
    lengths = Block.whole((operands.q.size(0), 1, 1, 1), operands.tensors, operands.sizes, device)(length)
    return lengths.flatten().cpu().expand(operands.q.size(0))


def of_prefix(offset: Expr, lengths: Tensor, operands: Operands) -> Sparsity | None:
    batch, _, queries, keys = operands.extents
    if batch > MAX_PREFIXES or queries > keys or evaluate_size(offset, operands.sizes) != keys - queries:
        return None
    prefix = lengths.clamp(keys - queries, keys).tolist()
    return Sparsity(ALL_TOKENS, ALL_TOKENS, _compressed(Mode.PREFIX, operands.q.device) | {"prefix": prefix})


def takes_packed(spec: AttentionSpec, sizes: list[int], queries: int, keys: int) -> bool:
    return is_top_left_causal(spec.mask) or packed_window(spec, sizes, queries, keys) is not None


def of_packed(spec: AttentionSpec, operands: Operands, queries: Tensor, keys: Tensor) -> Sparsity | None:
    """From valid offsets on the host."""
    device, (q_lengths, k_lengths) = operands.q.device, (queries.diff(), keys.diff())
    if is_top_left_causal(spec.mask):
        arguments = _compressed(Mode.TOP_LEFT, device)
    elif (window := packed_window(spec, operands.sizes, int(q_lengths.max()), int(k_lengths.max()))) is not None:
        arguments = _of_window(window, device)
        q_lengths = q_lengths if window.right is None else q_lengths.minimum(k_lengths + window.right)
    else:
        return None
    used = (q_lengths > 0) & (k_lengths > 0)
    if not 0 < used.sum() <= MAX_SEQUENCES:
        return None
    parts = []
    for name, ends, lengths in (("actual_seq_qlen", queries, q_lengths), ("actual_seq_kvlen", keys, k_lengths)):
        ends, lengths = ends[1:][used], lengths[used]
        arguments[name] = lengths.cumsum(0)
        gaps, count = ends - arguments[name], int(arguments[name][-1])
        together = slice(int(gaps[0]), int(gaps[0]) + count) if gaps[0] == gaps[-1] else None
        parts.append(together or (torch.arange(count) + gaps.repeat_interleave(lengths)).to(device))
    return Sparsity(parts[0], parts[1], arguments)
