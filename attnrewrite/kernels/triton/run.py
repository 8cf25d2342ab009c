"""Gathers the tensors of the forward and backward kernels, and runs them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.evaluate import padded_extents
from ..fused import Call, Gradients
from .layout import Statistic, layout_of, readable
from .passes import MATRICES, OVER_KEYS, Signature, prepare
from .printer import Slots
from .shapes import Pass
from .tile_map import kept_tile_map
from .tiling import tiling_of


def forward(call: Call, out: Tensor, stats: Tensor) -> None:
    sink = None if call.operands.sink is None else call.operands.sink.contiguous()
    key_norm = call.summaries[-1].contiguous() if tiling_of(call.spec).needs_key_norm else None
    _run("forward", call, [*map(readable, call.operands[:3]), out], [stats, sink, key_norm], {})


def backward(call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
    q, k, v, out, grad = map(readable, (*call.operands[:3], out, grad))
    stats, delta = stats.contiguous(), stats.new_empty((*stats.shape[:2], stats.size(3)))
    revisited = stats[:, :, Statistic.REVISITED, : q.size(2)].amax(-1) if tiling_of(call.spec).revisits else None
    dlse = None if call.lse_grad is None else F.pad(call.lse_grad, (0, stats.size(3) - q.size(2))).contiguous()
    _run("query_grad", call, [q, k, v, out, grad, into.q], [stats, delta, dlse, revisited], into.tensors)
    _run("key_grad", call, [q, k, v, grad, into.k, into.v], [stats, delta, revisited], {})
    if into.sink is not None and call.operands.sink is not None:
        stats, delta = stats[..., : q.size(2)], delta[..., : q.size(2)]
        logarithm = call.operands.sink - stats[:, :, Statistic.MAX] - stats[:, :, Statistic.LOG2_SUM] * math.log(2)
        torch.mul(logarithm.exp(), -delta, out=into.sink)


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _listings(which: Pass, call: Call) -> Tensor | None:
    tiling = tiling_of(call.spec)
    if not tiling.mapped or call.spec.jagged:
        return None
    return (kept_tile_map(call.spec, call.operands) if tiling.kept else call.summaries)[which == "key_grad"]


def _run(
    which: Pass, call: Call, matrices: Sequence[Tensor], vectors: Sequence[Tensor | None], sums: Mapping[int, Tensor]
) -> None:
    q, _, v, _, captured, sizes = call.operands
    listings, layouts = _listings(which, call), list(map(layout_of, matrices))
    remaining = [None if x is None else layout_of(x) for x in (*vectors, *sums.values(), call.seed)]
    if call.spec.jagged:  # the signature leaves out the number of tokens
        batch, _, *limits = padded_extents(call.spec, call.operands)
        layouts = [x.padded(batch, limits[name in OVER_KEYS]) for name, x in zip(MATRICES[which], layouts, strict=True)]
        remaining[: len(vectors)] = [x and x._replace(shape=(), strides=()) for x in remaining[: len(vectors)]]
    signature = Signature(
        which,
        call.spec,
        (q.size(3), v.size(3)),
        tuple(sizes),
        tuple(sums),
        q.dtype == torch.float32 and uses_tf32(),
        q.device,
        tuple(layouts),
        tuple(map(layout_of, captured)),
        None if listings is None else layout_of(listings),
        tuple(remaining),
    )
    learned = [Slots.pack(list(sums.values())) or None] if which == "query_grad" else []
    prepare(signature)(matrices, captured, listings, *vectors, *learned, call.seed)
