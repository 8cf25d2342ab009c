"""Prepares one pass of the kernel for a problem, so that a repeated call costs the host little."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...runtime import faults, timings
from ...runtime.calls import Route
from ...runtime.constant_cache import is_capturing
from . import choice
from .codegen.attention import Variant, attention_source
from .codegen.build import build, is_interpreted
from .codegen.printer import Slots
from .counters import Counters
from .device import multiprocessors
from .grids import GRIDS
from .launch import Launch
from .layout import describer, is_describable, needs_wide_offsets
from .problem import AS_WIDE_AS_VALUES, MATRICES, OVER_KEYS, Problem
from .shapes import CELL, Tile
from .skipping.work_list import WorkList
from .sm90.audit import Miscompiled

log = logging.getLogger("attnrewrite")
MIN_PROGRAMS_FOR_EARLY_LAUNCH = 1536  # fewer would pile up on the multiprocessors that are free first
COMMON = "scalars", "early", "rows", "tiles", "dropout", "softmax", "forward", "backward", "listing", "work_list"


class NoTile(RuntimeError):
    pass


@lru_cache(maxsize=256)
def _kernels(variant: Variant, skeleton: tuple[str, ...]) -> SimpleNamespace:
    return build(attention_source(variant), *skeleton)


def _variant(problem: Problem, tile: Tile) -> Variant:
    return Variant(
        problem.spec,
        Slots.of(problem.captured),
        *problem.dims,
        half=problem.half,
        tf32=problem.tf32,
        wide=needs_wide_offsets(filter(None, (*problem.matrices, *problem.captured, *problem.remaining))),
        interpreted=is_interpreted(),
        learned=problem.learned,
        early=problem.hopper and not is_interpreted(),
        gluon=tile.scheme == "hopper",
        cell=tile.own if tile.scheme == "hopper" else CELL,
        staged=problem.staged if tile.scheme == "hopper" else None,
    )


class Launcher:
    """A pass with one tile: its kernel, grid and fixed arguments."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        self.problem, self.tile, hopper = problem, tile, tile.scheme == "hopper"
        own = ("rings", "loader", f"hopper_{problem.which}") if hopper else ("split", "pooled")
        kernels = _kernels(_variant(problem, tile), (*COMMON, *own))
        self.grid = GRIDS[tile.scheme](problem, tile)
        self.counters = Counters(self.grid.counters, problem.device, problem.hopper and not is_interpreted())
        self.describers = [
            self._describer(*pair) for pair in zip(MATRICES[problem.which], problem.matrices, strict=True)
        ]
        self.listing = 2 * (hopper and tile.own > CELL) + problem.side
        self.work = None
        listing_strides: tuple[int, ...] | None = None
        if problem.spec.jagged:
            portable = _kernels(_variant(problem, tile), COMMON)  # `rings.py` redefines `truth` for Gluon
            self.work = WorkList(portable, problem.extents, problem.side, tile.own, problem.device)
            listing_strides = (self.work.room,)
        elif problem.listings:
            listing = problem.listings[self.listing]
            listing_strides = (*listing.strides_with(0)[:2], listing.strides[2])
        numbers = listing_strides, problem.extents[1], problem.group, *problem.band, *self.grid.numbers
        options: dict[str, Any] = {"num_warps": tile.warps}
        if hopper:
            self.fixed = (*numbers, tile.own, tile.other, tile.stages, tile.masked_stages, kernels.DIGEST)
            options |= {"launch_pdl": True, "maxnreg": 2**16 // (tile.residents * (2 * tile.own + 128)) // 8 * 8}
            self.resident = multiprocessors(problem.device) * tile.residents
            if problem.staged:
                queries, keys = (tile.other, CELL) if problem.side else (CELL, tile.other)
                self.stager = describer(problem.captured[problem.staged.value], queries, keys, False, True)
        else:
            strides = [None if d else x.strides for x, d in zip(problem.matrices, self.describers, strict=True)]
            masked_stages = tile.masked_stages if tile.masked_stages < tile.stages else None
            self.fixed = (*strides, *numbers, tile.own, tile.other, masked_stages, kernels.DIGEST)
            early = problem.hopper and self.grid.programs >= MIN_PROGRAMS_FOR_EARLY_LAUNCH
            options |= {"num_stages": tile.stages, "launch_pdl": early}
            if tile.registers:
                options["maxnreg"] = tile.registers
        kernel = getattr(kernels, f"{tile.scheme}_{problem.which}_kernel".removeprefix("plain_"))
        self.launch = Launch(kernel, problem.device, self.grid.programs, **options)

    def _describer(self, name: str, layout: Any) -> Any:
        problem, tile = self.problem, self.tile
        if not (choice.uses_copy_engine(problem, tile) and layout.is_aligned and is_describable(layout)):
            return None
        hopper = tile.scheme == "hopper"
        rows = tile.other if (name in OVER_KEYS) != problem.side else CELL if hopper else tile.own
        width = problem.widths[name in AS_WIDE_AS_VALUES]
        return describer(layout, rows, width, bool(problem.spec.jagged), hopper)

    def __call__(
        self, matrices: Sequence[Tensor], captured: Sequence[Tensor], listings: Sequence[Tensor], *arguments: Any
    ) -> None:
        """`arguments` are the kernel's own, between its matrices and its listings."""
        problem, programs = self.problem, self.grid.programs
        env = (*problem.extents[2:], *Slots.pack(captured), *problem.sizes)
        sources = [describe(x) if describe else x for x, describe in zip(matrices, self.describers, strict=True)]
        if problem.which == "forward" and arguments[0] is not None and (describe := self.describers[-1]):
            arguments = describe(arguments[0]), *arguments[1:]  # the spare output lies as the output does
        listing = listings[self.listing] if listings else None
        scratch: tuple[Any, ...] = ()
        if self.work:
            listing, env = self.work(matrices[0], matrices[1], env)
            programs = listing.size(0) * matrices[problem.side].size(1)
        if self.tile.scheme == "hopper":
            matrix = self.stager(captured[problem.staged.value]) if problem.staged else 0
            scratch, programs = (matrix, self.counters(matrices[0]), programs), min(programs, self.resident)
        elif self.tile.scheme == "split":
            scratch = self.counters(matrices[0]), matrices[0].new_empty(self.grid.scratch, dtype=torch.float32)
        self.launch(*sources, *arguments, listing, env, *scratch, *self.fixed, programs=programs)


class Prepared:
    """A pass that settles on its tile at the first call."""

    def __init__(self, problem: Problem, route: Route) -> None:
        problem.check()
        self.problem, self.route = problem, route
        self.launcher: Launcher | None = None

    def __call__(self, arguments: Sequence[Any], sums: Sequence[Tensor]) -> None:
        """Takes the arguments of a `Launcher`, and those tensors among them that the kernel adds to."""
        if self.launcher:
            self.launcher(*arguments)
            return
        tile = choice.first_tile(self.problem, arguments[2])
        if self.route.tunes and not is_capturing(self.problem.device):
            tile = self._fastest(tile, arguments)
            for total in sums:
                total.zero_()
        self.launcher = self._launch_first(tile, arguments)

    def _fastest(self, first: Tile, arguments: Sequence[Any]) -> Tile:
        def ready(tile: Tile) -> Callable[[], None]:
            return partial(self._launch_first(tile, arguments), *arguments)

        tiles = {str(x): x for x in choice.candidates(self.problem, first)}
        steps = {name: partial(ready, x) for name, x in tiles.items()}
        return tiles[timings.fastest(self.problem.question, steps, self.problem.device)]

    def _launch_first(self, tile: Tile, arguments: Sequence[Any]) -> Launcher:
        from triton.runtime.errors import OutOfResources

        try:
            launcher = Launcher(self.problem, tile)
            launcher(*arguments)
            return launcher
        except (OutOfResources, Miscompiled) as error:
            log.info("the tile %s gives way: %s", tile, error)
            if (instead := choice.fallback(self.problem, tile)) is None:
                raise NoTile(f"no tile of attnrewrite's Triton kernel fits this GPU: {error}") from error
        except Exception as error:  # Gluon is experimental
            if tile.scheme != "hopper" or faults.is_out_of_memory(error) or not self.route.fallbacks:
                raise
            launcher = self._launch_first(choice.plain_tile(self.problem), arguments)
            faults.warn("the Hopper kernel", "the portable one", faults.cause_of(error))
            return launcher
        return self._launch_first(instead, arguments)


prepare = lru_cache(maxsize=1024)(Prepared)
