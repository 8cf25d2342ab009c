"""When the generated kernel applies, and what it wants computed ahead of it."""

from __future__ import annotations

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import private
from ...spec import AttentionSpec, Operands
from ...spec.expr import KEY, QUERY, Expr, find
from ...spec.linear import MAX_EXTENT
from ..fused import Call, FusedProvider, Gradients
from ..provider import Offer, Rank, Refusal, Target, learned_slots
from . import run
from .build import is_interpreted
from .layout import PITCH, Statistic
from .tile_map import tile_map
from .tiling import tiling_of

MAX_DIM = 256
MAX_FAST_SINGLE_DIM = 128
MAX_COPY_BYTES = 2**30  # a larger mask or bias is read where it lies
MIN_MAPPED_KEYS = 129  # with fewer, a row has at most two tiles, and the map costs more launches than it saves


class Triton(FusedProvider):
    name = "triton"
    statistics = len(Statistic)
    row_multiple = PITCH

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if target.device not in ("cpu", "cuda") or (target.device == "cuda" and (target.capability or (0, 0)) < (8, 0)):
            return Refusal("it needs an NVIDIA GPU of compute capability 8.0 or more")
        if target.device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            return Refusal("it needs a GPU")
        try:
            interpreted = is_interpreted()
        except (ImportError, AttributeError) as error:
            return Refusal(f"it needs Triton 3.6 or later ({error})")
        if interpreted and operands.q.dtype == torch.bfloat16:
            return Refusal("Triton's interpreter multiplies bfloat16 wrongly")
        dim = max(operands.q.size(3), operands.v.size(3))
        if dim > MAX_DIM:
            return Refusal(f"it takes head sizes of up to {MAX_DIM}")
        if max(private.hint(n) for n in (*operands.extents, *operands.sizes)) > MAX_EXTENT:
            return Refusal(f"it takes axes of up to {MAX_EXTENT:,}")
        if target.deterministic and learned_slots(operands):
            return Refusal("it adds up the gradient of a bias atomically, which is not deterministic")
        if interpreted:
            return Offer(Rank.NO_GAIN, "Triton's interpreter is for debugging")
        if dim > MAX_FAST_SINGLE_DIM and operands.q.dtype == torch.float32 and not run.uses_tf32():
            return Offer(Rank.NO_GAIN, f"it is slower than eager on float32 heads wider than {MAX_FAST_SINGLE_DIM}")
        tiling = tiling_of(spec)
        skips = "a tile map" if _wants_map(spec, operands) else "the band" if tiling.has_band else None
        return Offer(Rank.TAILORED, "generated for these formulas" + (f"; skips tiles by {skips}" if skips else ""))

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        tensors = list(operands.tensors)
        for load in find("load", *spec.formulas):
            tensors[load.value] = _with_aligned_rows(tensors[load.value], load)
        return super().call(spec, operands._replace(tensors=tensors), target, heads_last)

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        """The two listings of the tile map, then the longest key's norm, each only where it is needed."""
        tiling, mapped = tiling_of(spec), _wants_map(spec, operands)
        summaries = tile_map(tiling, operands) if mapped else []
        if tiling.needs_key_norm(mapped):
            summaries.append(torch.linalg.vector_norm(operands.k, dim=-1, dtype=torch.float32).amax(-1))
        return summaries

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        run.forward(call, out, stats)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        run.backward(call, out, stats, grad, into)


def _with_aligned_rows(tensor: Tensor, load: Expr) -> Tensor:
    """Copies a matrix-sized tensor whose rows of keys cannot be loaded in wide pieces: that takes twice as long.

    The copy is part of the graph, where layers share it and Inductor fuses it with what computes the tensor.
    """
    if QUERY not in load.args or KEY not in load.args:
        return tensor
    dim = load.args.index(KEY)
    strides = {n: tensor.stride(n) for n in range(tensor.ndim) if private.hint(tensor.size(n)) > 1}
    broadcast = any(private.hint(stride) == 0 for stride in strides.values())
    if broadcast or private.hint(tensor.numel()) * tensor.itemsize > MAX_COPY_BYTES or dim not in strides:
        return tensor
    if private.hint(strides.pop(dim)) == 1 and all(private.is_static(n) and n % 16 == 0 for n in strides.values()):
        return tensor
    rows = tensor.movedim(dim, -1)
    return F.pad(rows, (0, 16 - rows.size(-1) % 16)).contiguous().movedim(-1, dim)


def _wants_map(spec: AttentionSpec, operands: Operands) -> bool:
    keys = operands.k.size(2)
    return not tiling_of(spec).banded and (not private.is_static(keys) or keys >= MIN_MAPPED_KEYS)
