"""Whether a package can carry the kernel of an attention, and the launches that then stand for it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....compat.symbols import always, is_static, refusing_guards
from ....runtime.calls import Inputs, Route
from ....runtime.plans import LaunchPlan
from ....runtime.provider import Refusal, Target
from ....spec import AttentionSpec, Operands
from ..architectures import architecture_of
from ..choosing import PlanMaker
from ..launch import KernelDraft
from ..problem import has_wide_heads
from ..provider import TRITON, longest_key, missing_support
from ..skipping.tiling import tiling_of
from .draft import CarriedDraft


class DependsOnASize(RuntimeError):
    def __init__(self, condition: object) -> None:
        super().__init__(f"its kernel would depend on the example's value of `{condition}`")


class _Maker(PlanMaker):
    def new_draft(self, arguments: Sequence[Any], exact: bool) -> KernelDraft:
        return CarriedDraft(arguments, arguments[0].device, architecture_of(arguments[0].device).check)


def refusal(spec: AttentionSpec, operands: Operands, target: Target) -> Refusal | None:
    """The operands may be fake tensors."""
    if found := missing_support(spec, operands, target):
        return found
    if spec.dropout or has_wide_heads(operands):
        return Refusal("a package carries no kernel with dropout, or for head sizes over 256")
    try:
        _plan(spec, operands, [operands.q[:, :, 0, 0].float()] * tiling_of(spec).needs_key_norm, False)
    except DependsOnASize as error:
        return Refusal(str(error))
    return None


def attend(spec: AttentionSpec, operands: Operands, heads_last: bool) -> Tensor:
    """Without gradients."""
    q, k, v, *tensors = map(_starting_aligned, (*operands[:3], *operands.tensors))
    norms = [longest_key(k).contiguous()] if tiling_of(spec).needs_key_norm else []
    out: Tensor = _plan(spec, operands._replace(q=q, k=k, v=v, tensors=tensors), norms, heads_last)()[0]
    return out


def _starting_aligned(x: Tensor) -> Tensor:
    """Wide loads need 16 bytes. If Inductor drops the copy, it tells Triton, which then loads in narrow pieces."""
    return x if always(x.storage_offset() * x.itemsize % 16 == 0) else x.clone()


def _plan(spec: AttentionSpec, operands: Operands, summaries: list[Tensor], heads_last: bool) -> LaunchPlan:
    route = Route(spec, TRITON.key, heads_last=heads_last)
    maker = _Maker(route, TRITON.forward_maker(route).describe)
    sizes = (*(n for x in (*operands[:3], *operands.tensors) for n in (*x.shape, *x.stride())), *operands.sizes)
    dynamic = next((n for n in sizes if not is_static(n)), None)
    with contextlib.nullcontext() if dynamic is None else refusing_guards(dynamic, DependsOnASize):
        return maker.plan(Inputs(*operands, summaries, None), {})[0]
