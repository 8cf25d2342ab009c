"""A scheme is one way to deal a pass out to programs. It owns its conditions, tiles, grid, scratch and arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ...runtime.numbers import Size, greatest, least
from ...runtime.plans import Buffer
from ...spec import AttentionSpec, Operands
from .arguments import ListingStrides, Strided, Strides
from .codegen.attention import Variant, attention_source
from .codegen.build import Source, build
from .device import cdiv, multiprocessors, never_zero
from .launch import KernelDraft, Launch
from .layout import strides_with
from .problem import Problem
from .shapes import Tile
from .skipping.listings import Listings
from .skipping.work_list import add_work_list

MIN_SCORES_FOR_TMA = 2**26  # a site with fewer is over before TMA has paid for setting it up
WAVE_BYTES = 2**24  # what the heads that run together may stream: a third of an H100's L2 cache
# For each multiprocessor. With fewer, the longest blocks would end alone; with more, the L2 cache would miss more.
LAST_WAVE_ROWS = {"forward": 256, "query_grad": 256, "key_grad": 640, "all_grads": 256}
LAST_WAVE_BYTES_WITH_SUMS = 2**26  # an atomic sum that misses the cache costs far more than a load


class Scheme(ABC):
    name: str
    is_experimental = False  # if so, any error while it is built passes the problem on to the next scheme

    @abstractmethod
    def tile(self, problem: Problem) -> Tile | None:
        """None if the problem is not for this scheme."""

    def other_tiles(self, problem: Problem, tile: Tile) -> list[Tile]:
        """What `max-autotune` times beside its own choice."""
        return []

    def smaller(self, tile: Tile) -> Tile | None:
        """The tile to try next if this one does not fit the GPU."""
        return None

    def wants_double_cells(self, spec: AttentionSpec, operands: Operands, training: bool) -> bool:
        """Whether the tile map should also list cells of twice the side. The operands may be fake tensors."""
        return False

    def beats_cudnn(self, spec: AttentionSpec, operands: Operands) -> bool:
        """Whether it was measured to be faster than cuDNN on such a site."""
        return False

    @abstractmethod
    def launch(self, problem: Problem, tile: Tile) -> Launch:
        """Adds the pass to the problem's draft."""


class Choice(NamedTuple):
    scheme: Scheme
    tile: Tile

    def __str__(self) -> str:
        """Its name in stored timings."""
        return f"scheme={self.scheme.name} {self.tile}"


class Blocks(NamedTuple):
    """One item for each block of the rows that programs own."""

    items: Size
    arguments: dict[str, Any]


@lru_cache(maxsize=256)
def kernels_of(variant: Variant, module: str) -> ModuleType:
    return build(attention_source(variant), module)


def common_arguments(problem: Problem, tile: Tile, listings: Listings | None) -> dict[str, Any]:
    """What all attention kernels take, apart from the matrices."""
    (low, high), listing = problem.band, listings[problem.side] if listings else None
    return {
        **problem.vectors,
        "sums": tuple(Strided(x, x.strides) for x in problem.sums.values()) or None,
        "Listings": listing,
        "listing_strides": listing and _listing_strides(listing),
        "inputs": problem.inputs,
        "heads": problem.extents[1],
        "group": problem.group,
        "low": low,
        "high": high,
        "OWN": tile.own,
        "OTHER": tile.other,
    }


def with_strides(matrices: Mapping[str, Buffer]) -> dict[str, Any]:
    """For a kernel that takes them all as pointers."""
    return {**matrices, **{f"{name.lower()}_strides": Strides(*x.strides) for name, x in matrices.items()}}


def _listing_strides(listing: Buffer) -> ListingStrides:
    batch, head, _, _ = strides_with(listing, 0)
    return ListingStrides(batch, head, listing.strides[2])


def blocks(problem: Problem, tile: Tile, variant: Variant) -> Blocks:
    """Heads run in waves that fit the L2 cache, and have at most `tile.wave` blocks. Jagged ones follow a work list."""
    batch, heads, queries, keys = problem.extents
    owners = heads // problem.group if problem.side else heads
    if problem.spec.jagged:
        table = add_work_list(problem, variant, tile.own)
        listed = {"Listings": table, "listing_strides": ListingStrides(0, 0, table.size(1)), "wave": 0}
        return Blocks(table.size(0) * owners, listed | {"last_wave": 0})
    row_bytes, pairs = sum(problem.widths) * problem.operands.q.itemsize, batch * owners
    streamed_bytes = queries * (problem.group * row_bytes) if problem.side else keys * row_bytes // problem.group
    items, waves = pairs * cdiv(problem.own_length, tile.own), 1 + pairs * streamed_bytes // WAVE_BYTES
    if tile.wave:
        waves = greatest(waves, cdiv(items, tile.wave))
    return Blocks(items, {"wave": cdiv(pairs, waves), "last_wave": least(pairs, _last_wave(problem, streamed_bytes))})


def _last_wave(problem: Problem, streamed_bytes: Size) -> Size:
    """The heads that run together at the end. Boxes of queries gain nothing by that, and nor do learned gradients."""
    if problem.sums or (problem.tiling.walks and not problem.side):
        return 0
    heads = cdiv(LAST_WAVE_ROWS[problem.which] * multiprocessors(problem.draft.device), never_zero(problem.own_length))
    return least(heads, LAST_WAVE_BYTES_WITH_SUMS // streamed_bytes) if problem.which == "all_grads" else heads


def new_counter(draft: KernelDraft) -> Buffer:
    """A zero, through which programs share out work. Unlike PyTorch's kernel for that, ours overlaps with others."""
    counter, module = draft.new_scratch([1], torch.int32), build(Source(), "skeleton.counters")
    draft.launch(module, "clear_kernel", 1, {"Counter": counter, "EARLY": draft.launches_early}, True, num_warps=1)
    return counter
