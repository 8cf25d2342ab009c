"""For each kind of GPU, the schemes in the order in which they are asked. Nothing else here tells GPUs apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...runtime.gpus import gpu_of
from ...spec import AttentionSpec, Operands
from .launch import KernelDraft
from .portable.schemes import Plain, Pooled, Split
from .portable.teams import Teams
from .portable.wide import Chunks, Slabs
from .problem import has_wide_heads
from .scheme import Scheme
from .sm90 import audit
from .sm90.one_pass import OnePass
from .sm90.relay import Relay
from .sm90.scheme import WarpSpecialised
from .sm90.tiles import plain_tiles
from .sm90.wide import Wide


class Architecture(NamedTuple):
    schemes: tuple[Scheme, ...]
    launches_early: bool = False  # whether it has programmatic dependent launch
    check: Callable[[Any], object] = bool  # raises `Rejected` for a compiled kernel that must not run
    rivals_cudnn: bool = False  # whether one of its schemes ever `beats_cudnn`
    wide_schemes: tuple[Scheme, ...] = (Slabs(), Chunks())
    carried_schemes: tuple[Scheme, ...] = (Pooled(), Split(), Plain())  # for a package: no descriptors, no Gluon

    def schemes_for(self, operands: Operands) -> tuple[Scheme, ...]:
        return self.wide_schemes if has_wide_heads(operands) else self.schemes

    def wants_double_cells(self, spec: AttentionSpec, operands: Operands, training: bool) -> bool:
        return any(x.wants_double_cells(spec, operands, training) for x in self.schemes_for(operands))


PORTABLE = Architecture((Pooled(), Split(), Plain()))
# Triton 3.6 cannot compile the sum that looks for a mark if the accumulator lies in tensor memory.
WITH_TENSOR_MEMORY = Architecture((Pooled(), Split(), Plain(reads_marks=False)))
HOPPER = Architecture(
    (
        Pooled(has_tma=True),
        Split(),
        Teams(),
        OnePass(),
        WarpSpecialised(),
        Relay(),
        Plain(has_tma=True, half_tiles=plain_tiles),
    ),
    launches_early=True,
    check=audit.check,
    rivals_cudnn=True,
    wide_schemes=(Wide(), Slabs(), Chunks()),
    carried_schemes=(Pooled(), Split(), Plain(half_tiles=plain_tiles)),
)
BY_MAJOR_VERSION = {9: HOPPER, 10: WITH_TENSOR_MEMORY, 11: WITH_TENSOR_MEMORY}


def architecture_with(capability: tuple[int, int] | None) -> Architecture:
    return BY_MAJOR_VERSION.get(capability[0], PORTABLE) if capability else PORTABLE


def architecture_of(device: torch.device) -> Architecture:
    return architecture_with((gpu := gpu_of(device)) and gpu.capability)


def new_draft(arguments: Sequence[Any], device: torch.device, exact: bool) -> KernelDraft:
    architecture = architecture_of(device)
    return KernelDraft(arguments, device, exact, architecture.launches_early, architecture.check)
