"""The schemes in plain Triton for heads that are wider than a tile."""

from __future__ import annotations

from typing import Any

import torch

from ....runtime.numbers import least
from ..device import cdiv
from ..launch import Launch
from ..layout import PITCH
from ..problem import Problem
from ..scheme import Scheme, blocks, common_arguments, kernels_of, with_strides
from ..shapes import CELL, Tile

FORWARD_SLAB = {True: 256, False: 64}  # features, by whether they are in half precision
BACKWARD_SLAB = {True: 128, False: 64}
CHUNK = 2048  # keys. Their stored tiles then take about as much memory as q, k, v, the output and their gradients


class Slabs(Scheme):
    """The forward pass; see `skeleton/slabs.py`."""

    name = "slabs"

    def tile(self, problem: Problem) -> Tile | None:
        return Tile(CELL, CELL, 4, 3) if problem.which == "forward" else None

    def smaller(self, tile: Tile) -> Tile | None:
        return tile.with_fewer_stages()

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        launch = _launch_slabs(problem, tile, again=False)
        redo_marked_blocks(problem)
        return launch


def redo_marked_blocks(problem: Problem) -> None:
    """Follows a forward pass that has only marked the rows which need the skipped tiles."""
    if problem.tiling.revisits:
        _launch_slabs(problem, Tile(CELL, CELL, 4, 2), again=True)


def _launch_slabs(problem: Problem, tile: Tile, again: bool) -> Launch:
    items, waves = blocks(problem, tile, problem.variant)
    slab, listings = FORWARD_SLAB[problem.half], problem.tile_map.cells if problem.tile_map else None
    arguments = {"Spare": None, **common_arguments(problem, tile, listings), **with_strides(problem.matrices), **waves}
    arguments |= {"SLAB": slab, "AGAIN": again}
    kernels, programs = kernels_of(problem.variant, "portable.skeleton.slabs"), items * cdiv(problem.dims[1], slab)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return problem.draft.launch(kernels, "slab_forward_kernel", programs, arguments, again, **options)


class Chunks(Scheme):
    """The backward pass; see `skeleton/chunks.py`."""

    name = "chunks"

    def tile(self, problem: Problem) -> Tile | None:
        if problem.which != "all_grads":
            return None
        return Tile(2 * CELL, CELL, 8, 3) if problem.half else Tile(CELL, CELL // 2, 4, 2)

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        (batch, heads, queries, keys), draft, slab = problem.extents, problem.draft, BACKWARD_SLAB[problem.half]
        kernels = kernels_of(problem.variant, "portable.skeleton.chunks")
        key_slabs, value_slabs = (cdiv(n, slab) for n in problem.dims)
        lines, across = batch * heads * cdiv(queries, tile.own), cdiv(keys, tile.own)
        chunks = int(cdiv(keys, CHUNK))
        step = cdiv(across, chunks)
        arguments: dict[str, Any] = common_arguments(problem, tile, None) | with_strides(problem.matrices)
        for name in ("Weights", "DScores"):
            arguments[name] = draft.new_scratch([lines, step, tile.own**2], problem.operands.q.dtype)
        sums = draft.new_scratch([lines * key_slabs * tile.own * slab if chunks > 1 else 1], torch.float32)
        arguments |= {"Sums": sums, "SLAB": slab, "ROWS": PITCH}
        deltas = batch * heads * cdiv(queries, PITCH) * problem.spec.softmax
        draft.launch(kernels, "delta_kernel", deltas, arguments, num_warps=4)
        options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages}
        for chunk in range(chunks):
            tiles = least(step, across - chunk * step)
            given = arguments | {"first_tile": chunk * step, "tiles": tiles}
            launch = draft.launch(kernels, "chunk_tiles_kernel", lines * tiles, given, **options)
            key_blocks = batch * (heads // problem.group) * tiles
            draft.launch(kernels, "chunk_key_grad_kernel", key_blocks * (key_slabs + value_slabs), given, **options)
            draft.launch(kernels, "chunk_query_grad_kernel", lines * key_slabs, given, **options)
        return launch
