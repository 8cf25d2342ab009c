"""Launches the CSR kernels of `skeleton/csr.py`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...runtime.calls import Call, Gradients
from ...spec import masks
from ...spec.pairs import Pairs
from .codegen.build import build
from .codegen.source import dropout_constants, module
from .launch import Launch
from .layout import ALIGNMENT, Layout, layout_of, needs_wide_offsets, readable
from .shapes import CSR_BYTES, Pass


def forward(call: Call, by_query: Pairs, out: Tensor, stats: Tensor) -> None:
    _run("forward", call, by_query, [*map(readable, call.operands[:3]), out], [stats])


def backward(
    call: Call, by_query: Pairs, by_key: Pairs, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients
) -> None:
    q, k, v, out, grad = map(readable, (*call.operands[:3], out, grad))
    vectors = [stats.contiguous(), stats.new_empty(q.shape[:3])]
    _run("query_grad", call, by_query, [q, k, v, out, grad, into.q], vectors)
    _run("key_grad", call, by_key, [q, k, v, grad, into.k, into.v], vectors)


def _run(which: Pass, call: Call, pairs: Pairs, matrices: Sequence[Tensor], vectors: Sequence[Tensor]) -> None:
    q, _, v = call.operands[:3]
    rest = (*vectors, *pairs, call.seed)
    layouts = tuple(None if x is None else layout_of(x) for x in (*matrices, *rest))
    launch, fixed = _prepare(which, (q.size(3), v.size(3)), call.spec.dropout, q.device, layouts)
    strides = [x.stride() for x in matrices]
    launch(*matrices, *rest, *strides, masks.plain_scale(call.spec), *fixed)


@lru_cache(maxsize=1024)
def _prepare(
    which: Pass, dims: tuple[int, int], dropout: float, device: torch.device, layouts: tuple[Layout | None, ...]
) -> tuple[Launch, tuple[Any, ...]]:
    q, k, offsets = layouts[0], layouts[1], layouts[-3]
    assert q and k and offsets
    blocks = [max(ALIGNMENT, 1 << (n - 1).bit_length()) for n in dims]
    constants = dict(zip(("DIM", "VALUE_DIM", "DIM_BLOCK", "VALUE_BLOCK"), (*dims, *blocks), strict=True))
    constants |= {"ALIGNMENT": ALIGNMENT, "WIDE": needs_wide_offsets(filter(None, layouts))}
    kernels = build(module(constants | dropout_constants(dropout), None, []), "rows", "dropout", "csr")
    own = k if which == "key_grad" else q
    launch = Launch(
        getattr(kernels, f"{which}_kernel"), device, own.shape[0] * own.shape[1] * own.shape[2], num_warps=1
    )
    step = max(2, min(32, CSR_BYTES[which] // (max(blocks) * q.dtype.itemsize)))
    extents = q.shape[1], q.shape[1] // k.shape[1], q.shape[2], k.shape[2]
    return launch, (tuple(offsets.strides_with(0)), *extents, step, kernels.DIGEST)
