"""The schemes in plain Triton. Thresholds are measured on an H100; `python -m benchmarks.tiles` times the tiles."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ....compat.symbols import always, is_static, sometimes
from ....runtime.numbers import Size, greatest, least
from ....spec.products import holds_products
from .. import scheme
from ..arguments import Strides
from ..device import cdiv, multiprocessors, never_zero, next_power_of_two
from ..launch import Launch
from ..layout import ALIGNMENT, Descriptor, has_aligned_rows, is_describable, strides_with
from ..problem import AS_WIDE_AS_VALUES, OVER_KEYS, Problem, is_one_tile
from ..scheme import Blocks, Scheme, blocks, common_arguments, kernels_of
from ..shapes import CELL, Kernels, Table, Tile
from . import products

MIN_PROGRAMS_FOR_EARLY_LAUNCH = 1536  # fewer would pile up on the multiprocessors that are free first
MIN_ROWS = 16  # of a product
MIN_CHUNK = 4  # tiles, unless multiprocessors would idle
MAX_CHUNKS = 64
MAX_FLOATS_TO_MERGE = 2**17  # for a block, as one program reads them all
MERGED_FLOATS_FOR_A_WARP = 512  # of each part. With more, a warp waits for the memory several times in a step

# For float32, measured on Hopper.
SINGLE: Table = {
    "forward": {64: Tile(64, 32, 4, 2), 128: Tile(64, 32, 4, 2), 256: Tile(16, 16, 4, 1)},
    "query_grad": {64: Tile(64, 32, 4, 2), 128: Tile(32, 32, 4, 2), 256: Tile(16, 16, 4, 1)},
    "key_grad": {64: Tile(64, 32, 4, 2), 128: Tile(32, 32, 4, 2), 256: Tile(16, 16, 4, 1)},
}
CANDIDATES = [Tile(64, 64, 4, 2), Tile(64, 32, 4, 3, 3), Tile(128, 64, 8, 3)]

PLAIN_KERNELS: Kernels = {
    "forward": ("portable.skeleton.forward", "forward_kernel"),
    "query_grad": ("portable.skeleton.backward", "query_grad_kernel"),
    "key_grad": ("portable.skeleton.backward", "key_grad_kernel"),
}
SPLIT_KERNELS: Kernels = {"forward": ("portable.skeleton.split", "split_forward_kernel")}
POOLED_KERNELS: Kernels = {
    "forward": ("portable.skeleton.pooled", "pooled_forward_kernel"),
    "backward": ("portable.skeleton.pooled", "pooled_backward_kernel"),
}


class Portable(Scheme):
    kernels: Kernels

    def __init__(self, has_tma: bool = False) -> None:
        self.has_tma = has_tma

    @abstractmethod
    def grid(self, problem: Problem, tile: Tile) -> Blocks:
        """A program for each item."""

    def other_tiles(self, problem: Problem, tile: Tile) -> list[Tile]:
        return [tile._replace(stages=stages, wave=wave) for stages in (2, 3) for wave in (4, 16)]

    def smaller(self, tile: Tile) -> Tile | None:
        return tile.with_fewer_stages()

    def uses_tma(self, problem: Problem) -> bool:
        if not (self.has_tma and problem.half) or problem.tiling.walks or problem.only_if or problem.spec.pages:
            return False
        weight = 8 if problem.which == "backward" else 1  # its pointers would take too many registers
        return problem.lengths_vary or problem.scores * weight >= scheme.MIN_SCORES_FOR_TMA

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        return self.launch_with(problem, tile, {})

    def launch_with(self, problem: Problem, tile: Tile, more: Mapping[str, Any]) -> Launch:
        programs, own = self.grid(problem, tile)
        listings = problem.tile_map.cells if problem.tile_map else None
        arguments = {**common_arguments(problem, tile, listings), **self._matrices(problem, tile), **own, **more}
        arguments["PARTIAL_STAGES"] = tile.masked_stages if tile.masked_stages < tile.stages else None
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers or None}
        module, name = self.kernels[problem.which]
        confined, by_rows = bool(problem.only_if and problem.spec.confines_nan), tile.own >= MIN_ROWS * tile.warps
        kernels = kernels_of(replace(problem.variant, confined=confined, by_rows=tile.by_rows and by_rows), module)
        early = problem.draft.launches_early and programs >= MIN_PROGRAMS_FOR_EARLY_LAUNCH
        return problem.draft.launch(kernels, name, programs, arguments, early, **options)

    def _matrices(self, problem: Problem, tile: Tile) -> dict[str, Any]:
        """Each as a descriptor, or as a pointer and strides. For jagged sequences, a start takes the place of `b`."""
        arguments, jagged = dict[str, Any](Spare=None, DVRemainder=None), bool(problem.spec.jagged)
        for name, x in problem.matrices.items():
            if self.uses_tma(problem) and has_aligned_rows(x) and is_describable(x):
                rows = tile.other if (name in OVER_KEYS) != problem.side else tile.own
                described = Descriptor.of(x, rows, problem.widths[name in AS_WIDE_AS_VALUES], False, jagged)
                arguments |= {name: described, f"{name.lower()}_strides": None}
            else:
                _, head, row, column = strides = strides_with(x, ALIGNMENT) if jagged else x.strides
                arguments |= {
                    name: x,
                    f"{name.lower()}_strides": Strides(row if jagged else strides[0], head, row, column),
                }
        return arguments


class Plain(Portable):
    """A program owns one block of queries or of keys, and steps through the others. It takes any problem."""

    name = "plain"
    kernels = PLAIN_KERNELS
    single_tiles = SINGLE

    def __init__(self, half_tiles: Callable[[Problem], Table], has_tma: bool = False) -> None:
        super().__init__(has_tma)
        self.half_tiles = half_tiles

    def tile(self, problem: Problem) -> Tile | None:
        if problem.which not in PLAIN_KERNELS:
            return None
        width = max(*problem.widths, 64)
        tile = (self.half_tiles(problem) if problem.half else self.single_tiles)[problem.which][width]
        rows = greatest(problem.own_length, MIN_ROWS) if problem.fits_its_lengths else tile.own
        while always(rows <= tile.own // 2):
            tile = tile._replace(own=tile.own // 2, warps=4 if width <= 128 else tile.warps)
        return products.fitted(problem, tile, shared_operands=self.has_tma)

    def other_tiles(self, problem: Problem, tile: Tile) -> list[Tile]:
        if holds_products(problem.spec.score):
            return [tile._replace(stages=stages) for stages in (1, 2, 3)]
        limit = CELL if problem.tiling.mapped else math.inf
        others = (x._replace(by_rows=tile.by_rows, reads_marks=tile.reads_marks) for x in CANDIDATES)
        return [x for x in others if problem.half and max(x.own, x.other) <= limit and max(problem.widths) <= 128]

    def smaller(self, tile: Tile) -> Tile | None:
        if tile.stages > 2 or max(tile.own, tile.other) == MIN_ROWS:
            return super().smaller(tile)
        return tile._replace(own=tile.own // 2) if tile.own > tile.other else tile._replace(other=tile.other // 2)

    def grid(self, problem: Problem, tile: Tile) -> Blocks:
        products.check(problem, tile)
        items, arguments = blocks(problem, tile, problem.variant)
        return Blocks(items, arguments | {"OnlyIf": problem.only_if, "READS_MARKS": tile.reads_marks, "Sums": None})


class Split(Portable):
    """For few queries, as in decoding: heads that share their keys fill one block, and programs split the keys."""

    name = "split"
    kernels = SPLIT_KERNELS

    def tile(self, problem: Problem) -> Tile | None:
        queries = problem.extents[2]
        if problem.which != "forward" or problem.spec.jagged or problem.spec.dropout or problem.only_if:
            return None
        if products.has_tables(problem.spec) or not is_static(queries):
            return None
        if queries > self._most_rows(problem) or not (problem.fits_its_lengths or queries == 1):
            return None
        rows = max(MIN_ROWS, next_power_of_two(queries * self._heads_in_a_block(problem)))
        if self._has_few_even_blocks(problem):  # fewer and longer programs leave less to merge
            return Tile(rows, 64, 4, 3, 3, wave=2)
        stages = 3 if problem.spec.pages else 2  # a page's number must arrive ahead of its keys
        return Tile(rows, 64 if problem.half else 32, 4, stages, stages, wave=8)

    def _has_few_even_blocks(self, problem: Problem) -> bool:
        if problem.lengths_vary or problem.tiling.mapped or problem.tiling.key_limit:
            return False
        blocks = problem.extents[0] * (problem.extents[1] // self._heads_in_a_block(problem))
        narrow = problem.half and max(problem.widths) <= 128
        return narrow and always(4 * blocks <= multiprocessors(problem.draft.device))

    def _most_rows(self, problem: Problem) -> int:
        """The most rows of a block whose accumulator fits in the registers."""
        return min(CELL, 2**14 // (max(problem.widths) * problem.operands.q.itemsize))

    def _heads_in_a_block(self, problem: Problem) -> int:
        """They must share their keys, their tile map and the keys' factors of further products."""
        group = 1 if problem.tile_map and problem.tile_map.cells.by_query.size(1) > 1 else problem.group
        group = products.heads_that_share(problem.spec, group)
        divisors = (n for n in range(group, 0, -1) if group % n == 0)
        return next(n for n in divisors if n * problem.extents[2] <= self._most_rows(problem))

    def grid(self, problem: Problem, tile: Tile) -> Blocks:
        """It aims at `tile.wave` programs for each multiprocessor."""
        (batch, heads, queries, keys), (low, high) = problem.extents, problem.band
        draft, pack, inputs = problem.draft, self._heads_in_a_block(problem), problem.inputs
        reach = keys if problem.tiling.mapped else least(keys, greatest(high - low, 0) + queries + CELL)
        count, tiles = batch * (heads // pack), cdiv(never_zero(reach), CELL) * (CELL // tile.other)
        rows = next_power_of_two(queries * pack) if queries == 1 or not problem.lengths_vary else tile.own
        most = least(MAX_CHUNKS, MAX_FLOATS_TO_MERGE // (rows * problem.widths[1]))
        wanted = least(cdiv(tile.wave * multiprocessors(draft.device), never_zero(count)), most)
        is_long = sometimes(tiles > MIN_CHUNK)
        to_fill_the_gpu = cdiv(count * tiles, multiprocessors(draft.device)) if is_long else MIN_CHUNK
        chunk = greatest(cdiv(tiles, wanted), least(to_fill_the_gpu, MIN_CHUNK))
        chunks = cdiv(tiles, chunk)
        part = rows * problem.widths[1] + max(2 * rows, 4)  # floats: the sums, peaks and totals, kept aligned
        arguments = {
            "ROWS": rows,
            "pack": pack,
            "chunk": chunk,
            "chunks": chunks,
            "PART": part,
            "Parts": draft.new_scratch([count * chunks * part if sometimes(chunks > 1) else 1], torch.float32),
        }
        if queries == 1:  # which is worth building in
            arguments["inputs"] = inputs._replace(lengths=inputs.lengths._replace(queries=1))
        return Blocks(count * chunks, arguments | {"MERGES": False})

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        launch = super().launch(problem, tile)
        chunks, kernels = launch.arguments["chunks"], kernels_of(problem.variant, self.kernels["forward"][0])
        programs = launch.programs // chunks if problem.lengths_vary or sometimes(chunks > 1) else 0
        given = launch.arguments | {"MERGES": True}
        warps = max(4, given["ROWS"] * problem.widths[1] // MERGED_FLOATS_FOR_A_WARP)
        problem.draft.launch(kernels, self.kernels["forward"][1], programs, given, True, num_stages=1, num_warps=warps)
        return launch


class Pooled(Portable):
    """For a site that is one tile, such as a window of an image. A program steps through the batch of one head."""

    name = "pooled"
    kernels = POOLED_KERNELS

    def tile(self, problem: Problem) -> Tile | None:
        wave = {"forward": 8, "backward": 2}.get(problem.which)
        if not wave or problem.only_if or not is_one_tile(problem.spec, problem.operands):
            return None
        if not all(map(is_static, problem.extents[2:])):
            return None
        rows, columns = (max(MIN_ROWS, next_power_of_two(n)) for n in problem.extents[2:])
        return Tile(rows, columns, 4, 3, wave=wave)

    def grid(self, problem: Problem, tile: Tile) -> Blocks:
        """It aims at `tile.wave` programs with a whole cell for each multiprocessor."""
        batch, heads = problem.extents[0], int(problem.extents[1])
        pools = tile.wave * (CELL // max(tile.own, tile.other)) * multiprocessors(problem.draft.device) // heads
        programs: Size = heads * least(batch, max(1, pools))
        return Blocks(programs, {"batch": batch})
