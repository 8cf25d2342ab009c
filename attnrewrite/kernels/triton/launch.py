"""Gathers the arguments of the forward and backward kernels, and runs them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...spec import AttentionSpec
from ...spec.expr import KEY, QUERY, find
from ...spec.linear import MAX_EXTENT
from ..evaluate import band_limits
from ..fused import Call, Gradients
from .build import build, is_interpreted
from .codegen import Variant, attention_source, padded
from .device import cdiv, needs_wide_offsets, on_device_of, run
from .printer import Slots
from .shapes import Pass, Tile, tiles_for
from .tile_map import visiting_order
from .tiling import tiling_of


@lru_cache(maxsize=256)
def _kernels(variant: Variant) -> tuple[SimpleNamespace, set[tuple[Any, ...]]]:
    """Also the tiles that turned out too large for a device."""
    return build(attention_source(variant), "scalars", "tiles", "forward", "backward"), set()


@lru_cache(maxsize=256)
def _is_busy(spec: AttentionSpec) -> bool:
    return bool(spec.dropout) or any(x.uses(QUERY) and x.uses(KEY) for x in find("load", *spec.formulas))


class _Launcher:
    def __init__(self, call: Call, written: Sequence[Tensor], learned: tuple[int, ...] = ()) -> None:
        q, k, v, _, tensors, sizes = call.operands
        self.call, self.extents = call, call.operands.extents
        if max(*self.extents, *sizes) > MAX_EXTENT:
            raise ValueError(f"attnrewrite's Triton kernel takes axes of up to {MAX_EXTENT:,}, not {self.extents}")
        self.cells = next((x for x in call.summaries if x.dtype == torch.int8), None)
        self.key_norm = next((x for x in call.summaries if x.dtype == torch.float32), None)
        self.variant = Variant(
            call.spec,
            Slots(tuple(x.ndim for x in tensors)),
            q.size(3),
            v.size(3),
            half=q.dtype != torch.float32,
            tf32=q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
            wide=needs_wide_offsets((q, k, v, *tensors, *written)),
            mapped=self.cells is not None,
            interpreted=is_interpreted(),
            learned=learned,
        )
        self.kernels, self.too_large = _kernels(self.variant)
        self.busy = _is_busy(call.spec)
        self.env = (*self.extents[2:], *Slots.pack(tensors), *sizes)
        self.layout = (
            q.size(1),
            q.size(1) // k.size(1),
            *band_limits(tiling_of(call.spec).live, sizes, *self.extents[2:]),
        )

    def __call__(self, which: Pass, strided: Sequence[Tensor], dense: Sequence[Tensor | None], *extra: Any) -> None:
        """Every kernel takes its strided tensors, its dense ones, seed, order, the strides, `env`, and the layout."""
        from triton.runtime.errors import OutOfResources

        batch, heads, queries, keys = self.extents
        by_keys = which == "key_grad"
        lengths = (keys, queries) if by_keys else (queries, keys)
        pairs = batch * (self.call.operands.k.size(1) if by_keys else heads)
        width, device = padded(max(self.variant.dim, self.variant.value_dim)), strided[0].device
        for tile in tiles_for(which, width, self.variant.half, self.busy, lengths[0]):
            if (which, tile, device) in self.too_large:
                continue
            try:
                with on_device_of(strided[0]):
                    order = self._order(by_keys, lengths, tile)
                    strides = [x.stride() for x in strided] + [None if order is None else order.stride()]
                    return run(
                        getattr(self.kernels, f"{which}_kernel"),
                        pairs * cdiv(lengths[0], tile.own),
                        *(*strided, *dense, self.call.seed, order, *strides, self.env, *extra, *self.layout),
                        *(tile.own, tile.other, self.kernels.DIGEST),
                        num_warps=tile.warps,
                        num_stages=tile.stages,
                    )
            except OutOfResources:
                self.too_large.add((which, tile, device))
        raise RuntimeError("no tile of attnrewrite's Triton kernel fits this GPU; pass options={'exclude': 'triton'}")

    def _order(self, by_keys: bool, lengths: tuple[int, int], tile: Tile) -> Tensor | None:
        if self.cells is None:
            return None
        order = visiting_order(self.cells.mT if by_keys else self.cells, lengths, tile.own, tile.other)
        return order.expand(*self.extents[:2], -1, -1)


def forward(call: Call, out: Tensor, stats: Tensor) -> None:
    launch, sink = _Launcher(call, [out]), call.operands.sink
    dense = [None if x is None else x.contiguous() for x in (sink, launch.key_norm)]
    launch("forward", (*call.operands[:3], out), (stats, *dense))


def backward(call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
    sums = list(into.tensors.values())
    launch = _Launcher(call, [out, grad, *into[:3], *sums], tuple(into.tensors))
    rows, stats = launch.kernels, stats.contiguous()
    delta = stats.new_empty(out.shape[:3])
    revisits = tiling_of(call.spec).revisits(launch.variant.mapped)
    dense = (stats, delta, stats[:, :, rows.ROW_REVISITED.value].amax(-1) if revisits else None)
    launch("query_grad", (*call.operands[:3], out, grad, into.q), dense, Slots.pack(sums) or None)
    launch("key_grad", (*call.operands[:3], grad, into.k, into.v), dense)
    if into.sink is not None and call.operands.sink is not None:
        peak, bits = stats[:, :, rows.ROW_MAX.value], stats[:, :, rows.ROW_LOG2_SUM.value]
        torch.mul(torch.exp(call.operands.sink - peak - bits * math.log(2)), -delta, out=into.sink)
