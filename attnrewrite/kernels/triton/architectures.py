"""For each kind of GPU, the schemes in the order in which they are asked. Nothing else here tells GPUs apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...runtime.gpus import SHARED_MEMORY, gpu_of
from ...spec import AttentionSpec, Operands
from .launch import KernelDraft
from .portable import tiles
from .portable.eight_bits import PlainEightBits
from .portable.one_pass import PlainOnePass
from .portable.schemes import Plain, Pooled, Split
from .portable.tangents import Tangents, tangent_tiles, tangent_tiles_on_hopper
from .portable.teams import Teams
from .portable.wide import Chunks, Slabs
from .problem import Problem, has_wide_heads
from .scheme import Scheme
from .sm90 import audit
from .sm90.eight_bits import EightBits
from .sm90.one_pass import OnePass
from .sm90.relay import Relay
from .sm90.scheme import WarpSpecialised
from .sm90.tiles import plain_tiles
from .sm90.wide import Wide


class Architecture(NamedTuple):
    schemes: tuple[Scheme, ...]
    carried_schemes: tuple[Scheme, ...]  # for a package: no descriptors, no Gluon
    launches_early: bool = False  # whether it has programmatic dependent launch
    wide_atomics: bool = False  # see `Variant`
    check: Callable[[Any], object] = bool  # raises `Rejected` for a compiled kernel that must not run
    rivals_cudnn: bool = False  # whether one of its schemes ever `beats_cudnn`
    wide_schemes: tuple[Scheme, ...] = (Slabs(), Chunks())
    scan: tuple[int, int] = (2**12, 2)  # the floats of the state that a program of the scan keeps, and its stages
    tangents: Scheme = Tangents(tangent_tiles)
    eight_bit_schemes: tuple[Scheme, ...] = (PlainEightBits(),)

    def schemes_of(self, problem: Problem) -> tuple[Scheme, ...]:
        if problem.tangent_slots is not None:
            return (self.tangents,)
        if problem.draft.is_traced:
            return self.carried_schemes
        return self.eight_bit_schemes if problem.eight_bits else self.schemes_for(problem.operands)

    def schemes_for(self, operands: Operands) -> tuple[Scheme, ...]:
        return self.wide_schemes if has_wide_heads(operands) else self.schemes

    def wants_double_cells(self, spec: AttentionSpec, operands: Operands, training: bool) -> bool:
        return any(x.wants_double_cells(spec, operands, training) for x in self.schemes_for(operands))


def _portable(plain: Plain, *better: Scheme) -> Architecture:
    return Architecture((Pooled(), Split(), *better, plain), (Pooled(), Split(), plain))


AMPERE = _portable(Plain(tiles.AMPERE), Teams())
ADA = _portable(Plain(tiles.ADA), Teams(), PlainOnePass())
BLACKWELL = _portable(Plain(tiles.BLACKWELL))
AMD = _portable(Plain(tiles.AMD))
HOPPER = Architecture(
    (Pooled(has_tma=True), Split(), Teams(), OnePass(), WarpSpecialised(), Relay(), Plain(plain_tiles, has_tma=True)),
    carried_schemes=(Pooled(), Split(), Plain(plain_tiles)),
    launches_early=True,
    wide_atomics=True,
    check=audit.check,
    rivals_cudnn=True,
    wide_schemes=(Wide(), Slabs(), Chunks()),
    scan=(2**13, 3),
    tangents=Tangents(tangent_tiles_on_hopper, has_tma=True),
    eight_bit_schemes=(EightBits(), PlainEightBits()),
)
BY_MAJOR_VERSION = {9: HOPPER, 10: BLACKWELL, 11: BLACKWELL}  # Blackwell for desktops, of version 12, is like Ada


def architecture_of(device: torch.device) -> Architecture:
    """The interpreter takes Ampere's schemes."""
    if (gpu := gpu_of(device)) is None:
        return AMPERE
    if gpu.capability is None:
        return AMD
    return BY_MAJOR_VERSION.get(gpu.capability[0], AMPERE if gpu.shared_bytes >= SHARED_MEMORY["sm_80"] else ADA)


def new_draft(arguments: Sequence[Any], device: torch.device, exact: bool) -> KernelDraft:
    architecture = architecture_of(device)
    return KernelDraft(arguments, device, exact, architecture.launches_early, architecture.check)
