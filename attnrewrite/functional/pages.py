"""Keys and values in pools `[pages, page size, heads, dim]`, of which a table lists the pages of each sequence."""

from __future__ import annotations

import torch
from torch import Tensor

from ..compat.autograd import is_transformed
from ..kernels import TRITON, Offer, Target
from ..planning.options import pinned_kernels
from ..runtime.provider import has_backward
from ..spec import AttentionSpec, Operands
from ..spec import algebra as al
from ..spec.attention import Pages
from ..spec.expr import BATCH, KEY, Expr, const, load
from .common import require

MAX_QUERIES = 64  # of a sequence. With more, copying its keys is a small part of the work


def checked_table(table: Tensor, lengths: Tensor, pool: Tensor, limit: int) -> Tensor:
    """Entries past a sequence's last page may hold anything. In the result, they too name a page."""
    complaint = "a sequence's count of keys is negative, or exceeds max_seqlen_k, the bias or its row of page_table"
    require(((lengths >= 0) & (lengths <= limit)).all(), complaint)
    clamped = table.clamp(0, pool.size(0) - 1)
    unused = torch.arange(0, table.size(1) * pool.size(1), pool.size(1), device=table.device) >= lengths[:, None]
    require(((clamped == table) | unused).all(), "page_table names a page that the keys and values do not have")
    return clamped


def formulas(slot: int, page_size: int, limit: Expr) -> tuple[Pages, Expr]:
    """Also a sequence's count of keys. The table is in `slot`, and the counts follow it.

    A place past the end stands for the last token, so a NaN in the unused part of a page is never read.
    """
    length = al.clamp(load(slot + 1, "int", (BATCH,)), const(0), limit)
    token = al.clamp(al.clamp(KEY, max=al.sub(length, const(1))), const(0))
    page = load(slot, "int", (BATCH, al.floordiv(token, const(page_size))))
    return Pages(page, al.mod(token, const(page_size)), limit), length


def may_read_in_place(q: Tensor) -> bool:
    """Only our Triton kernel does, for a batch of a few queries each."""
    pinned = pinned_kernels()
    return (pinned[0] == TRITON.name if pinned else q.is_cuda) and q.ndim == 4 and bool(q.size(1) <= MAX_QUERIES)


def reads_in_place(spec: AttentionSpec, operands: Operands) -> bool:
    if spec.dropout or has_backward(operands) or is_transformed([*operands[:4], *operands.tensors]):
        return False
    return isinstance(TRITON.assess(spec, operands, Target.of(operands.q.device)), Offer)


def packed(k: Tensor, v: Tensor, table: Tensor, offsets: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Copies `[tokens, heads, dim]`. Only the device knows the count, so tokens of no sequence fill up the rest."""
    tokens = torch.arange(table.size(0) * limit, device=table.device)
    b = torch.searchsorted(offsets[1:-1].contiguous(), tokens, right=True) if table.size(0) > 1 else tokens * 0
    j = (tokens - offsets[b]).clamp(0, limit - 1)
    page, place = table[b, j // k.size(1)], j % k.size(1)
    return k[page, place], v[page, place]
