"""Gathers the tensors of the forward and backward kernels, and runs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.calls import Call, Gradients
from ...spec.evaluate import padded_extents
from . import choice
from .codegen.build import build
from .codegen.printer import Slots
from .launch import Launch
from .layout import Statistic, layout_of, readable
from .passes import NoTile, prepare
from .problem import MATRICES, OVER_KEYS, Problem
from .shapes import Pass
from .skipping.tile_map import check_tile_map, kept_tile_map
from .skipping.tiling import tiling_of

Vector = Tensor | tuple[Any, ...] | None  # a tuple is a tensor and its strides


def forward(call: Call, out: Tensor, stats: Tensor) -> None:
    check_tile_map(call.spec)
    key_norm = call.summaries[-1].contiguous() if tiling_of(call.spec).needs_key_norm else None
    _run("forward", call, [*map(readable, call.operands[:3]), out], [call.spare, stats, _sink(call), key_norm])


def backward(call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
    q, k, v, grad = map(readable, (*call.operands[:3], grad))
    stats, sink = stats.contiguous(), [_sink(call), into.sink]
    dlse = None if call.lse_grad is None else F.pad(call.lse_grad, (0, stats.size(3) - q.size(2))).contiguous()
    if one_tile := choice.is_one_tile(call.spec, call.operands):
        with suppress(NoTile):
            return _run("backward", call, [q, k, v, grad, *into[:3]], [stats, dlse, *sink], into.tensors)
        forward(call, out := grad.new_empty(grad.shape), torch.empty_like(stats))  # one tile does not keep its output
    delta = stats.new_empty((*stats.shape[:2], stats.size(3)))
    revisited = None
    if tiling_of(call.spec).revisits:  # the pooled forward pass skips nothing
        revisited = stats.new_ones(stats.shape[:2]) if one_tile else _revisited_heads(stats, q.size(2))
    matrices, vectors = [q, k, v, readable(out), grad, into.q], [stats, delta, dlse, revisited, *sink]
    _run("query_grad", call, matrices, vectors, into.tensors)
    _run("key_grad", call, [q, k, v, grad, into.k, into.v], [stats, delta, revisited])


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@cache
def _revisits(device: torch.device) -> Launch:
    return Launch(build("", "revisits").revisits_kernel, device, 0)


def _revisited_heads(stats: Tensor, queries: int) -> Tensor:
    """By a launch, because PyTorch's reduction could not be replayed."""
    found, rows = stats.new_empty(stats.shape[:2]), (Statistic.REVISITED.value, len(Statistic))
    _revisits(stats.device)(stats, found, queries, stats.size(3), *rows, programs=found.numel())
    return found


def _sink(call: Call) -> Vector:
    return None if call.operands.sink is None else Slots.pack([call.operands.sink])


def _listings(call: Call) -> list[Tensor]:
    tiling = tiling_of(call.spec)
    if not tiling.mapped or call.spec.jagged:
        return []
    if tiling.kept:
        return kept_tile_map(call.spec, call.operands, choice.wants_coarse_map(call.spec, call.operands))
    return call.summaries[: len(call.summaries) - tiling.needs_key_norm]


def _run(
    which: Pass,
    call: Call,
    matrices: Sequence[Tensor],
    vectors: Sequence[Vector],
    sums: Mapping[int, Tensor] | None = None,
) -> None:
    q, _, v, _, captured, sizes = call.operands
    listings, layouts = _listings(call), list(map(layout_of, matrices))
    tensors = [x[0] if isinstance(x, tuple) else x for x in (*vectors, *(sums or {}).values(), call.seed)]
    remaining = [None if x is None else layout_of(x) for x in tensors]
    if call.spec.jagged:  # the problem leaves out the number of tokens
        batch, _, *limits = padded_extents(call.spec, call.operands)
        layouts = [x.padded(batch, limits[name in OVER_KEYS]) for name, x in zip(MATRICES[which], layouts, strict=True)]
        remaining[: len(vectors)] = [x and x._replace(shape=(), strides=()) for x in remaining[: len(vectors)]]
    problem = Problem(
        which,
        call.spec,
        (q.size(3), v.size(3)),
        tuple(sizes),
        tuple(sums or ()),
        q.dtype == torch.float32 and uses_tf32(),
        q.device,
        tuple(layouts),
        tuple(map(layout_of, captured)),
        tuple(map(layout_of, listings)),
        tuple(remaining),
        choice.is_one_tile(call.spec, call.operands),
    )
    learned = [] if sums is None else [Slots.pack(list(sums.values())) or None]
    arguments = matrices, captured, listings, *vectors, *learned, call.seed
    prepare(problem, call.route)(arguments, list(sums.values()) if sums else [])
