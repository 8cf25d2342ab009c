"""Gathers the arguments of the forward and backward kernels, and runs them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...spec.linear import MAX_EXTENT
from ..evaluate import band_limits
from ..fused import Call, Gradients
from .build import build, is_interpreted
from .codegen import Variant, attention_source
from .device import cdiv, is_hopper, run
from .layout import descriptor, needs_wide_offsets, readable, widths
from .printer import Slots
from .shapes import Pass, Tile, first_tile, shrinking
from .tiling import tiling_of

WAVE_BYTES = 2**24  # what the heads that run together may stream: a third of an H100's L2 cache
MIN_SCORES_FOR_DESCRIPTORS = 2**27  # below this, describing the tensors costs the host more than it saves the GPU
# For each tensor that a kernel takes by rows: whether it is streamed in tiles, and whether it has the width of values.
ROLES: dict[Pass, tuple[tuple[bool, bool], ...]] = {
    "forward": ((False, False), (True, False), (True, True), (False, True)),
    "query_grad": ((False, False), (True, False), (True, True), (False, True), (False, True), (False, False)),
    "key_grad": ((True, False), (False, False), (False, True), (True, True), (False, False), (False, True)),
}


@lru_cache(maxsize=256)
def _kernels(variant: Variant) -> tuple[SimpleNamespace, set[tuple[Any, ...]]]:
    """Also the tiles that turned out too large for a device."""
    return build(attention_source(variant), "scalars", "rows", "tiles", "forward", "backward"), set()


class _Launcher:
    def __init__(self, call: Call, others: Sequence[Tensor], learned: tuple[int, ...] = ()) -> None:
        q, k, v, _, tensors, sizes = call.operands
        self.seed, self.device, self.extents = call.seed, q.device, call.operands.extents
        if max(*self.extents, *sizes) > MAX_EXTENT:
            raise ValueError(f"attnrewrite's Triton kernel takes axes of up to {MAX_EXTENT:,}, not {self.extents}")
        self.qkv = readable(q), readable(k), readable(v)
        self.listings = call.summaries[:2] if len(call.summaries) > 1 else []
        self.variant = Variant(
            call.spec,
            Slots(tuple(x.ndim for x in tensors)),
            q.size(3),
            v.size(3),
            half=q.dtype != torch.float32,
            tf32=q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
            wide=needs_wide_offsets((*self.qkv, *tensors, *others)),
            mapped=bool(self.listings),
            interpreted=is_interpreted(),
            learned=learned,
        )
        self.kernels, self.too_large = _kernels(self.variant)
        self.tiling, self.widths = tiling_of(call.spec), widths(q.size(3), v.size(3))
        self.env = (*self.extents[2:], *Slots.pack(tensors), *sizes)
        self.group, self.band = q.size(1) // k.size(1), band_limits(self.tiling.live, sizes, *self.extents[2:])

    def __call__(self, which: Pass, matrices: Sequence[Tensor], *others: Any) -> None:
        """Runs a kernel on q, k, v and `matrices`, with the first tile that fits."""
        from triton.runtime.errors import OutOfResources

        own_length, variant = self.extents[3 if which == "key_grad" else 2], self.variant
        first = first_tile(which, max(self.widths), variant.half, is_hopper(self.device), variant.mapped, own_length)
        for tile in shrinking(first):
            if (which, tile, self.device) not in self.too_large:
                try:
                    return self.launch(which, tile, (*self.qkv, *matrices), others)
                except OutOfResources:
                    self.too_large.add((which, tile, self.device))
        raise RuntimeError("no tile of attnrewrite's Triton kernel fits this GPU; pass options={'exclude': 'triton'}")

    def launch(self, which: Pass, tile: Tile, matrices: Sequence[Tensor], others: Sequence[Any]) -> None:
        batch, heads, queries, keys = self.extents
        row_bytes = sum(self.widths) * matrices[0].element_size()
        if which == "key_grad":
            pairs, own_length, streamed = batch * heads // self.group, keys, queries * self.group * row_bytes
        else:
            pairs, own_length, streamed = batch * heads, queries, keys * row_bytes // self.group
        wave = cdiv(pairs, min(pairs, cdiv(pairs * streamed + 1, WAVE_BYTES)))
        listings = self.listings[which == "key_grad"].expand(batch, heads, -1, -1) if self.listings else None
        run(
            getattr(self.kernels, f"{which}_kernel"),
            self.device,
            pairs * cdiv(own_length, tile.own),
            *self._by_rows(which, tile, matrices),
            *others,
            *(self.seed, listings, None if listings is None else listings.stride(), self.env),
            *(heads, self.group, *self.band, wave, tile.own, tile.other, tile.masked_stages or None, self.kernels.DIGEST),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _by_rows(self, which: Pass, tile: Tile, matrices: Sequence[Tensor]) -> list[Any]:
        """The matrices, then their strides. A descriptor stands in for a matrix where the copy engine pays."""
        sources: list[Any] = list(matrices)
        if self.variant.half and is_hopper(self.device) and math.prod(self.extents) >= MIN_SCORES_FOR_DESCRIPTORS:
            for n, (streamed, of_values) in enumerate(ROLES[which]):
                if described := descriptor(matrices[n], tile.other if streamed else tile.own, self.widths[of_values]):
                    sources[n] = described
        return sources + [x.stride() if isinstance(x, Tensor) else None for x in sources]


def forward(call: Call, out: Tensor, stats: Tensor) -> None:
    launch, sink = _Launcher(call, [out]), call.operands.sink
    key_norm = call.summaries[-1].contiguous() if launch.tiling.needs_key_norm(launch.variant.mapped) else None
    launch("forward", [out], stats, None if sink is None else sink.contiguous(), key_norm)


def backward(call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
    out, grad, sums = readable(out), readable(grad), list(into.tensors.values())
    launch = _Launcher(call, [out, grad, *into[:3], *sums], tuple(into.tensors))
    rows, stats = launch.kernels, stats.contiguous()
    delta = stats.new_empty(out.shape[:3])
    revisited = stats[:, :, rows.ROW_REVISITED.value].amax(-1) if rows.REVISIT.value else None
    launch("query_grad", [out, grad, into.q], stats, delta, revisited, Slots.pack(sums) or None)
    launch("key_grad", [grad, into.k, into.v], stats, delta, revisited)
    if into.sink is not None and call.operands.sink is not None:
        peak, bits = stats[:, :, rows.ROW_MAX.value], stats[:, :, rows.ROW_LOG2_SUM.value]
        torch.mul(torch.exp(call.operands.sink - peak - bits * math.log(2)), -delta, out=into.sink)
