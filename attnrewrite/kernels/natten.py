"""NATTEN's kernels, for masks that are proven to be its neighbourhoods."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from ..runtime import packages
from ..runtime.calls import Call
from ..runtime.provider import Offer, Rank, Refusal, Target, trains
from ..spec import AttentionSpec, Operands, masks
from ..spec.neighborhood import recognise
from .adapters.autograd_function import AutogradFunctionProvider

OLDEST = (0, 21, 7)
SETTINGS = {"kernel_size": "size", "stride": "stride", "dilation": "dilation", "is_causal": "causal"}  # of a `Window`


def _package() -> ModuleType | Refusal:
    if isinstance(natten := packages.load("natten", "natten"), Refusal):
        return natten
    version = getattr(natten, "__version__", "of unknown version")
    if packages.release(version) < OLDEST:
        return Refusal(f"it needs natten {'.'.join(map(str, OLDEST))} or later, not {version}")
    return natten


class Natten(AutogradFunctionProvider):
    name = "natten"

    def runs_on(self, device: str) -> bool:
        return device in ("cpu", "cuda")

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if masks.plain_scale(spec) is None or operands.sink is not None or spec.zero_nan_rows or spec.dropout:
            return Refusal("it takes a scaled softmax with a true mask, and no finite fill, bias, sink or dropout")
        windows = recognise(spec.mask, spec.hints.lengths)
        if windows is None or any(x.size < 2 for x in windows):
            return Refusal("the mask is no neighbourhood of fixed lengths that shifts inwards at the borders")
        if len(windows) == 1 and windows[0].size == windows[0].length:
            return Refusal("the window holds every key")
        if isinstance(natten := _package(), Refusal):
            return natten
        dim, value_dim = int(operands.q.size(3)), int(operands.v.size(3))
        if natten.HAS_LIBNATTEN and target.capability:
            if dim % 8 or value_dim % 8:
                return Refusal("its CUDA kernels take head sizes that are multiples of 8")
            if target.is_before_ampere and operands.q.dtype == torch.bfloat16:
                return Refusal("its CUDA kernels take bfloat16 from compute capability 8.0 on")
            rank = Rank.TAILORED if target.is_before_ampere else Rank.GENERAL  # no other kernel skips pairs there
            return Offer(rank, "NATTEN's CUDA kernels take this neighbourhood", skips=True)
        if dim != value_dim or dim & (dim - 1) or not 32 <= dim <= 512:
            return Refusal("without its CUDA library it takes one head size, a power of two from 32 to 512")
        if target.device == "cpu" and trains(operands):
            return Refusal("it has no backward pass on the CPU")
        return Offer(Rank.NO_GAIN, "without its CUDA library, NATTEN computes the whole score matrix")

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        return False

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        natten, windows = packages.require(_package(), self.name), recognise(call.spec.mask, call.spec.hints.lengths)
        if windows is None:
            raise ValueError("the spec's mask is no neighbourhood that NATTEN can run")
        shape, *settings = ([getattr(x, name) for x in windows] for name in ("length", *SETTINGS.values()))
        on_grid = (x.transpose(1, 2).unflatten(1, shape).contiguous() for x in (q, k, v))
        options = {name: tuple(values) for name, values in zip(SETTINGS, settings, strict=True)}
        out = getattr(natten, f"na{len(windows)}d")(*on_grid, **options, scale=masks.plain_scale(call.spec))
        return out.flatten(1, -3).transpose(1, 2)
