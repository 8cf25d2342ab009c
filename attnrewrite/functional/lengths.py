"""How many queries and keys each sequence of a call has: in a batch, packed, or in pages."""

from __future__ import annotations

import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat.fakes import is_traced
from ..compat.wrappers import is_wrapped, of_all_samples
from ..runtime.constant_cache import is_capturing
from .common import check_count, check_integers, check_offsets, require

Limit = int | Tensor | None
# No offsets, those of both sides or those of each; then the batch, the heads and the lengths that none exceeds
Layout = tuple[list[Tensor], tuple[int, ...]]


def as_number(name: str, limit: Any) -> Any:
    """Reads a length from a tensor. It stays one where that would break a compiled graph or a CUDA graph."""
    if not isinstance(limit, Tensor):
        return int(limit) if isinstance(limit, numbers.Integral) and not isinstance(limit, int) else limit
    if limit.numel() != 1 or limit.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an integer or a tensor of one, not {limit.dtype} of {tuple(limit.shape)}")
    return limit if is_traced(limit) or is_capturing(limit.device) else _read(limit)


def _read(limit: Tensor) -> int:
    """Under `vmap`, the longest of all samples."""
    return int(of_all_samples(limit).max() if is_wrapped(limit) else limit)


def layout_of(
    query: Tensor, key: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, max_q: Limit, max_k: Limit
) -> Layout:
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
    queries = _longest("max_seqlen_q", max_q, cu_q, query.size(0))
    return offsets, (
        cu_q.size(0) - 1,
        query.size(1),
        queries,
        _longest("max_seqlen_k", max_k, offsets[-1], key.size(0)),
    )


def paged_layout_of(
    query: Tensor, key: Tensor, table: Tensor, used: Tensor | None, cu_q: Tensor | None, max_q: Limit, max_k: Limit
) -> Layout:
    """The offsets are those that the queries and the keys would have if both were packed."""
    if not isinstance(table, Tensor) or table.dtype not in (torch.int32, torch.int64):
        found = table.dtype if isinstance(table, Tensor) else type(table).__name__
        raise TypeError(f"page_table must be an int32 or int64 tensor, not {found}")
    if cu_q is None:
        if max_q is not None:
            raise ValueError("max_seqlen_q needs cu_seqlens_q")
        queries = query.size(1)
        cu_q = torch.arange(query.size(0) + 1, device=query.device) * queries
    else:
        check_offsets("cu_seqlens_q", cu_q, query.device)
        queries = _longest("max_seqlen_q", max_q, cu_q, query.size(0))
    batch = cu_q.size(0) - 1
    if table.ndim != 2 or table.size(0) != batch or table.size(1) == 0 or table.device != query.device:
        wanted = f"[{batch} sequences, pages] on {query.device}"
        raise ValueError(f"page_table must be {wanted}, not {tuple(table.shape)} on {table.device}")
    room = table.size(1) * key.size(1)
    if used is None:
        used = table.new_full((batch,), room)
    check_integers("seqused_k", used, query.device)
    if used.size(0) != batch:
        raise ValueError(f"seqused_k has {used.size(0)} entries for {batch} sequences")
    cu_k = F.pad(used.cumsum(0), (1, 0))
    return [cu_q, cu_k], (batch, query.size(-2), queries, _longest("max_seqlen_k", max_k, cu_k, room))


def _longest(name: str, limit: Limit, offsets: Tensor, tokens: int) -> int:
    if isinstance(limit, Tensor):
        require(offsets.diff().max() <= limit.reshape(()), f"a sequence is longer than {name}")
        return max(1, tokens)
    check_count(name, 0 if limit is None else limit, 0)
    return max(1, tokens if limit is None else min(limit, tokens))
