"""The tiles of the plain kernels in half precision, for each kind of GPU but Hopper."""

from __future__ import annotations

from typing import NamedTuple

from ..liveness import sharing_pays
from ..problem import Problem
from ..shapes import Table, Tile


class Tiles(NamedTuple):
    small: Table  # with blocks of a tile map's cell at most
    large: Table  # with blocks of twice that, where they are faster

    def __call__(self, problem: Problem) -> Table:
        which, width = problem.which, max(*problem.widths, 64)
        return self.large if width in self.large.get(which, ()) and takes_large_blocks(problem) else self.small


def takes_large_blocks(problem: Problem) -> bool:
    """A package cannot count the live tiles of its first call."""
    if problem.draft.is_traced:
        return not problem.tiling.mapped
    return problem.takes_double_cells and sharing_pays(problem)


AMPERE = Tiles(
    small={
        "forward": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 3), 256: Tile(64, 32, 4, 2)},
        "query_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 32, 4, 3), 256: Tile(64, 32, 4, 2)},
        "key_grad": {64: Tile(64, 32, 4, 3), 128: Tile(64, 32, 4, 3), 256: Tile(32, 32, 8, 2)},
    },
    large={"forward": {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3)}},
)
ADA = AMPERE
BLACKWELL = AMPERE
AMD = AMPERE
