"""Attention over the entries of a sparse tensor."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..compat.dynamo import outside_graphs
from ..compat.wrappers import outside_transforms
from ..kernels import CSR
from ..planning.dispatch import choose, editable
from ..report import note_direct_call
from ..runtime.constant_cache import hold
from ..runtime.provider import trains
from ..spec import AttentionSpec, Hints, Operands
from ..spec import algebra as al
from ..spec.expr import POSITION, SCORE, const, load
from .changing import attend
from .common import check_dropout, check_heads, checked, shapes
from .sparse_masks import SparseMask

MAX_DENSE = 2**31  # bytes of the dense mask that tiles need


@outside_graphs
def sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float | None = None, dropout_p: float = 0.0
) -> Tensor:
    """A softmax over the stored entries of a COO or CSR `mask`. Values do not count, except that False is masked.

    Tensors are `[batch, heads, length, dim]`, or lack the leading dimensions. The mask is `[..., queries, keys]`, and
    its leading dimensions broadcast from the right. A row with no entry gives zeros.
    """
    query, key, value, scale = checked(query, key, value, scale)
    if query.ndim > 4 or query.shape[:-3] != key.shape[:-3]:
        raise ValueError(f"{shapes(query, key, value)} must be [batch, heads, length, dim] with the same batch")
    check_dropout("dropout_p", dropout_p)
    scores = *query.shape[:-1], key.size(-2)
    with outside_transforms():  # which cannot wrap a CSR tensor
        _check_mask(mask, scores, query.device)
        reading, holds = SparseMask.of(mask)
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in (query, key, value))
    check_heads(q.size(1), k.size(1))
    spec = AttentionSpec(al.mul(SCORE, const(scale)), dropout=float(dropout_p))
    operands = Operands(q, k, v, None, [], [])
    out = _attend(spec, operands, reading)
    with outside_transforms():
        changed = None if holds() else SparseMask.of(mask, anew=True)[0]
    out = _attend(spec, operands, changed) if changed else out
    return out.view(*query.shape[:-1], -1)


def _check_mask(mask: Tensor, scores: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(mask, Tensor) or mask.layout not in (torch.sparse_coo, torch.sparse_csr) or mask.dense_dim():
        found = f"{mask.layout} with {mask.dense_dim()} dense dimensions" if isinstance(mask, Tensor) else type(mask)
        raise TypeError(f"mask must be a COO or CSR tensor, as `mask.to_sparse()` gives, not {found}")
    leading = zip(reversed(mask.shape[:-2]), reversed(scores[:-2]), strict=False)
    if mask.shape[-2:] != scores[-2:] or mask.ndim > len(scores) or any(n not in (1, whole) for n, whole in leading):
        raise ValueError(f"a mask of shape {tuple(mask.shape)} does not fit scores of shape {scores}")
    if mask.device != device:
        raise ValueError(f"the mask is on {mask.device}, and the query on {device}")


def _attend(plain: AttentionSpec, operands: Operands, mask: SparseMask) -> Tensor:
    index = tuple(axis if n > 1 else const(0) for axis, n in zip(POSITION, mask.shape, strict=True))
    size = math.prod(mask.shape)
    hints = Hints((mask.shape[2], mask.shape[3]), mask.name, mask.occupancy if size <= MAX_DENSE else 0.0)
    spec = replace(plain, mask=load(0, "bool", index), hints=hints)
    provider, target = choose(spec, operands)
    if provider is CSR:  # nothing else could stand in, as only the pairs hold the mask
        pairs = [*mask.by_query, *(mask.by_key if trains(operands) else ())]
        hold(pairs)
        out = CSR.run(plain, operands, replace(target, fallbacks=()), False, summaries=pairs).out
        note_direct_call(CSR.name)
        return editable(out, CSR, plain, operands)
    with outside_transforms():  # as it is kept for later calls
        hold([mask.dense])
    return attend(spec, operands._replace(tensors=[mask.dense]), False)[0]
