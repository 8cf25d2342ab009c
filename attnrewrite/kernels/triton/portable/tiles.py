"""The tiles of the plain kernels in half precision, for each kind of GPU but Hopper.

Those for Ampere and Ada are timed on an H100 that stands in for them, by `python -m benchmarks.portable_tiles`.
Those for Blackwell and AMD follow the compiler's reports of registers and shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ....spec import masks
from ....spec.algebra import ONE
from ....spec.products import holds_products
from ..device import cdiv, multiprocessors
from ..launch import MAX_REGISTERS
from ..problem import Problem
from ..shapes import CELL, Table, Tile
from ..skipping.tiling import has_only_full_tiles

MIN_KEY_BLOCKS_FOR_TWO_WARPS = 4  # for each multiprocessor, which holds so many such programs at once
full = partial(Tile, registers=MAX_REGISTERS)
by_rows = partial(full, by_rows=True)
unmarked = partial(full, reads_marks=False)


@dataclass(frozen=True)
class Tiles:
    """Two warps with 32 rows each read half as much shared memory as four with 16, but have no registers to spare."""

    usual: Table
    of_two_warps: Table
    of_two_cells: Table  # without a tile map. A package cannot cap their registers

    def __call__(self, problem: Problem) -> Table:
        lean = self.of_two_warps if _suits_two_warps(problem) else {}
        large = {} if problem.tiling.mapped or problem.draft.is_traced else self.of_two_cells
        return {which: row | lean.get(which, {}) | large.get(which, {}) for which, row in self.usual.items()}


def _suits_two_warps(problem: Problem) -> bool:
    """In the gradient of the keys, a block that all queries see would end alone, and later with fewer warps."""
    spec, (batch, heads, _, keys) = problem.spec, problem.extents
    if spec.dropout or spec.gate is not ONE or holds_products(spec.score) or problem.only_if or problem.draft.is_traced:
        return False
    if problem.sums:
        return False
    if biases := masks.matrix_loads(masks.fills(spec).plain_score):
        is_light = sum(problem.operands.tensors[x.value].itemsize for x in biases) <= 2
        return is_light and problem.which == "forward" and has_only_full_tiles(spec)
    if not problem.side:
        return True
    if problem.tiling.mapped or masks.matrix_loads(*spec.formulas):
        return bool(problem.tiling.walks)
    least = MIN_KEY_BLOCKS_FOR_TWO_WARPS * multiprocessors(problem.draft.device)
    return problem.lengths_vary or bool(batch * (heads // problem.group) * cdiv(keys, CELL) >= least)


AMPERE = Tiles(
    usual={
        "forward": {64: Tile(64, 64, 4, 3), 128: by_rows(64, 64, 4, 3), 256: by_rows(64, 32, 4, 2)},
        "query_grad": {64: Tile(64, 32, 4, 3), 128: by_rows(64, 64, 4, 2), 256: by_rows(64, 32, 4, 2)},
        "key_grad": {64: Tile(64, 32, 4, 3), 128: unmarked(64, 64, 4, 2), 256: unmarked(64, 64, 8, 2)},
    },
    of_two_warps={
        "forward": {64: full(64, 64, 2, 2)},
        "query_grad": {64: full(64, 32, 2, 3)},
        "key_grad": {64: unmarked(64, 32, 2, 3)},
    },
    of_two_cells={"forward": {256: by_rows(128, 64, 8, 2)}},
)
ADA = Tiles(  # and all others with 99 KB, where fewer stages let a second program run
    usual={
        "forward": AMPERE.usual["forward"] | {128: by_rows(64, 64, 4, 2)},
        "query_grad": AMPERE.usual["query_grad"],
        "key_grad": AMPERE.usual["key_grad"] | {256: unmarked(32, 32, 4, 2)},
    },
    of_two_warps={which: AMPERE.of_two_warps[which] for which in ("forward", "query_grad")},
    of_two_cells={"forward": {256: by_rows(128, 32, 8, 2)}, "query_grad": {128: full(128, 64, 8, 2)}},
)
# Triton 3.6 cannot compile the sum that looks for a mark if the accumulator lies in tensor memory.
BLACKWELL = Tiles(
    usual={
        "forward": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 3), 256: Tile(64, 32, 4, 2)},
        "query_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 32, 4, 3), 256: Tile(64, 32, 4, 2)},
        "key_grad": {64: unmarked(64, 32, 4, 3), 128: unmarked(64, 32, 4, 3), 256: unmarked(32, 32, 8, 2)},
    },
    of_two_warps={},
    of_two_cells={"forward": {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3)}},
)
AMD = Tiles(  # a warp has up to 64 threads, and a program 64 KB
    usual={
        "forward": {64: Tile(64, 64, 4, 2), 128: Tile(64, 64, 4, 2), 256: Tile(64, 32, 4, 1)},
        "query_grad": {64: Tile(64, 64, 4, 2), 128: Tile(64, 32, 4, 2), 256: Tile(64, 16, 4, 1)},
        "key_grad": {64: unmarked(64, 32, 4, 2), 128: unmarked(64, 32, 4, 1), 256: unmarked(32, 16, 4, 1)},
    },
    of_two_warps={},
    of_two_cells={"forward": {64: Tile(128, 64, 4, 2), 128: Tile(128, 32, 4, 2)}},
)
