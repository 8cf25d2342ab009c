"""Copies a matrix-sized mask or bias whose rows of keys cannot be loaded in wide pieces: that takes twice as long."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ....compat.symbols import hint, is_static
from ....spec import AttentionSpec, Operands, masks
from ....spec.expr import KEY, QUERY, Expr, find

MAX_COPY_BYTES = 2**30  # a larger mask or bias is read where it lies


def with_aligned_matrices(spec: AttentionSpec, operands: Operands) -> tuple[AttentionSpec, Operands]:
    tensors = list(operands.tensors)
    for load, is_only_load in _stored_matrices(spec):
        keys = operands.k.size(2) if is_only_load and not spec.jagged else None
        tensors[load.value] = _with_aligned_rows(tensors[load.value], load.args.index(KEY), keys)
    return spec, operands._replace(tensors=tensors)


@lru_cache(maxsize=1024)
def _stored_matrices(spec: AttentionSpec) -> list[tuple[Expr, bool]]:
    """Those with an axis for the queries and one for the keys, and whether no other load reads their tensor."""
    slots = [x.value for x in find("load", *spec.all_formulas)]
    matrices = (x for x in masks.matrix_loads(*spec.formulas) if QUERY in x.args and KEY in x.args)
    return [(x, slots.count(x.value) == 1) for x in matrices]


def _with_aligned_rows(tensor: Tensor, dim: int, keys: Any) -> Tensor:
    """The keys run along `dim`. If their number is given, the copy leaves out what lies beyond them."""
    strides = {n: tensor.stride(n) for n in range(tensor.ndim) if hint(tensor.size(n)) > 1}
    if any(hint(stride) == 0 for stride in strides.values()) or dim not in strides:
        return tensor
    if hint(strides.pop(dim)) == 1 and all(is_static(n) and n % 16 == 0 for n in strides.values()):
        return tensor
    length = tensor.size(dim) if keys is None or not is_static(keys) else keys
    if hint(tensor.numel() // tensor.size(dim) * length) * tensor.itemsize > MAX_COPY_BYTES:
        return tensor
    rows = (tensor if length is not keys else tensor.narrow(dim, 0, length)).movedim(dim, -1)
    return F.pad(rows, (0, 16 - length % 16)).contiguous().movedim(-1, dim)
