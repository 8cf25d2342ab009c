"""Prepares one pass of the kernel for tensors of given layouts, so that a repeated call costs the host little."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...spec import AttentionSpec, masks
from ...spec.evaluate import band_limits
from ...spec.expr import KEY, QUERY, find
from ...spec.linear import MAX_EXTENT
from .build import build, is_interpreted
from .codegen import Variant, attention_source
from .device import Launch, cdiv, is_hopper
from .layout import Layout, describer, needs_wide_offsets, widths
from .printer import Slots
from .shapes import CELL, Pass, Tile, first_tile, smaller
from .tiling import tiling_of
from .work_list import WorkList

WAVE_BYTES = 2**24  # what the heads that run together may stream: a third of an H100's L2 cache
MIN_SCORES_FOR_DESCRIPTORS = 2**27  # below this, describing the tensors costs the host more than it saves the GPU
MIN_PROGRAMS_FOR_EARLY_LAUNCH = 1536  # fewer would pile up on the multiprocessors that are free first
# The matrices that each kernel takes first, and those among them that it streams in tiles.
MATRICES: dict[Pass, tuple[str, ...]] = {
    "forward": ("q", "k", "v", "out"),
    "query_grad": ("q", "k", "v", "out", "dout", "dq"),
    "key_grad": ("q", "k", "v", "dout", "dk", "dv"),
}
STREAMED: dict[Pass, tuple[str, ...]] = {"forward": ("k", "v"), "query_grad": ("k", "v"), "key_grad": ("q", "dout")}
OVER_KEYS = ("k", "v", "dk", "dv")
AS_WIDE_AS_VALUES = ("v", "out", "dout", "dv")


class Signature(NamedTuple):
    """Two calls with the same signature differ only in what their tensors hold."""

    which: Pass
    spec: AttentionSpec
    dims: tuple[int, int]  # of keys and of values, before any padding
    sizes: tuple[int, ...]
    learned: tuple[int, ...]
    tf32: bool
    device: torch.device
    matrices: tuple[Layout, ...]
    captured: tuple[Layout, ...]
    listings: Layout | None
    remaining: tuple[Layout | None, ...]  # every other tensor that the kernel takes


@lru_cache(maxsize=256)
def _kernels(variant: Variant) -> SimpleNamespace:
    skeleton = "scalars", "early", "rows", "tiles", "dropout", "forward", "backward", "listing", "work_list"
    return build(attention_source(variant), *skeleton)


def _is_lean(spec: AttentionSpec) -> bool:
    matrices = [x for x in find("load", spec.mask) if x.uses(QUERY) and x.uses(KEY)]
    return bool(masks.plain_scale(spec)) and not spec.dropout and all(x.kind == "bool" for x in matrices)


def uses_copy_engine(hopper: bool, extents: Sequence[int]) -> bool:
    return hopper and math.prod(extents) >= MIN_SCORES_FOR_DESCRIPTORS


class Prepared:
    """A pass with its kernel, tile, grid and fixed arguments. A tile that does not fit gives way to a smaller one."""

    def __init__(self, signature: Signature, tile: Tile | None = None) -> None:
        self.signature, (q, k) = signature, signature.matrices[:2]
        self.extents = (*q.shape[:3], k.shape[2])
        if signature.spec.lengths not in (None, self.extents[2:]):
            raise ValueError(f"the spec is for the lengths {signature.spec.lengths}, not {self.extents[2:]}")
        if max(*self.extents, *signature.sizes) > MAX_EXTENT:
            raise ValueError(f"attnrewrite's Triton kernel takes axes of up to {MAX_EXTENT:,}, not {self.extents}")
        self.half, self.hopper = q.dtype != torch.float32, is_hopper(signature.device)
        self.widths, self.group = widths(*signature.dims), q.shape[1] // k.shape[1]
        variant = Variant(
            signature.spec,
            Slots.of(signature.captured),
            *signature.dims,
            half=self.half,
            tf32=signature.tf32,
            wide=needs_wide_offsets(filter(None, (*signature.matrices, *signature.captured, *signature.remaining))),
            interpreted=is_interpreted(),
            learned=signature.learned,
            early=self.hopper and not is_interpreted(),
        )
        self.kernels = _kernels(variant)
        self.tiling, self.side = tiling_of(signature.spec), int(signature.which == "key_grad")
        walks = self.tiling.walks
        self.own_length = walks[self.side].cells * CELL if walks else self.extents[2 + self.side]
        width, lean = max(self.widths), _is_lean(signature.spec)
        self._use(
            tile
            or first_tile(signature.which, width, self.half, self.hopper, self.tiling.mapped, lean, self.own_length)
        )

    def _use(self, tile: Tile) -> None:
        signature, (batch, heads, queries, keys) = self.signature, self.extents
        row_bytes = sum(self.widths) * signature.matrices[0].dtype.itemsize
        if signature.which == "key_grad":
            pairs, streamed_bytes = batch * heads // self.group, queries * self.group * row_bytes
        else:
            pairs, streamed_bytes = batch * heads, keys * row_bytes // self.group
        programs = pairs * cdiv(self.own_length, tile.own)
        waves = max(1 + pairs * streamed_bytes // WAVE_BYTES, cdiv(programs, tile.wave or programs))
        wave = cdiv(pairs, min(pairs, waves))
        band = band_limits(self.tiling.live, list(signature.sizes), queries, keys)
        masked_stages = tile.masked_stages if tile.masked_stages < tile.stages else None
        copy_engine = self.half and not self.tiling.walks and uses_copy_engine(self.hopper, self.extents)
        describers, jagged = [], bool(signature.spec.jagged)
        for name, layout in zip(MATRICES[signature.which], signature.matrices, strict=True):
            rows = tile.other if name in STREAMED[signature.which] else tile.own
            width = self.widths[1 if name in AS_WIDE_AS_VALUES else 0]
            describers.append(describer(layout, rows, width, jagged) if copy_engine else None)
        work = WorkList(self.kernels, self.extents, self.side, tile.own, signature.device) if jagged else None
        listing_strides = tuple(signature.listings.strides_with(0)) if signature.listings else work and (work.room,)
        fixed = (
            *(None if describe else x.strides for x, describe in zip(signature.matrices, describers, strict=True)),
            listing_strides,
            *(heads, self.group, *band, wave, tile.own, tile.other, masked_stages, self.kernels.DIGEST),
        )
        kernel = getattr(self.kernels, f"{signature.which}_kernel")
        early = self.hopper and programs >= MIN_PROGRAMS_FOR_EARLY_LAUNCH
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": early}
        if tile.registers:
            options["maxnreg"] = tile.registers
        launch = Launch(kernel, signature.device, programs, **options)
        self._ready = tile, launch, describers, work, fixed  # one assignment, as another thread may be calling

    @property
    def tile(self) -> Tile:
        return self._ready[0]

    def __call__(self, matrices: Sequence[Tensor], captured: Sequence[Tensor], listings: Any, *arguments: Any) -> None:
        """`arguments` are the kernel's own, between its matrices and its listings."""
        from triton.runtime.errors import OutOfResources

        env = (*self.extents[2:], *Slots.pack(captured), *self.signature.sizes)
        while True:
            tile, launch, describers, work, fixed = self._ready
            sources = [describe(x) if describe else x for x, describe in zip(matrices, describers, strict=True)]
            try:
                if work is None:
                    return launch(*sources, *arguments, listings, env, *fixed)
                table, longer_env = work(matrices[0], matrices[1], env)
                programs = len(table) * matrices[self.side].size(1)
                return launch(*sources, *arguments, table, longer_env, *fixed, programs=programs)
            except OutOfResources as error:
                if (instead := smaller(tile)) is None:
                    raise RuntimeError(
                        "no tile of attnrewrite's Triton kernel fits this GPU; pass options={'exclude': 'triton'}"
                    ) from error
                self._use(instead)


prepare = lru_cache(maxsize=1024)(Prepared)
