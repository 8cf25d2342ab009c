"""The scheme of `skeleton/teams.py`. It is measured on an H100, where wider heads or larger teams gain nothing."""

from __future__ import annotations

from ....spec.derivative import feels_delta
from ....spec.expr import BATCH
from ....spec.masks import matrix_loads
from ....spec.products import holds_products
from ..codegen.attention import learned_shares
from ..device import cdiv, multiprocessors
from ..problem import Problem
from ..scheme import Blocks
from ..shapes import CELL, Kernels, Tile
from .schemes import Portable

TEAM, MAX_WIDTH = 2, 32
TILE = Tile(CELL, CELL // 2, 4, 2, registers=168)
MIN_PROGRAMS = 3  # for each multiprocessor, which holds so many at once
KERNELS: Kernels = {"query_grad": ("portable.skeleton.teams", "team_query_grad_kernel")}


class Teams(Portable):
    name = "teams"
    kernels = KERNELS

    def tile(self, problem: Problem) -> Tile | None:
        spec = problem.spec
        if problem.which not in KERNELS or not problem.half or max(problem.widths) > MAX_WIDTH or problem.only_if:
            return None
        if (
            spec.jagged
            or problem.tiling.key_limit
            or holds_products(spec.score)
            or feels_delta(spec.score, tuple(problem.sums))
        ):
            return None
        learned = list(learned_shares(problem.variant))
        if len(learned) != 1 or learned[0] not in matrix_loads(spec.score) or learned[0].uses(BATCH):
            return None
        least = 0 if problem.lengths_vary else MIN_PROGRAMS * multiprocessors(problem.draft.device)
        return TILE if problem.extents[0] >= TEAM and self.grid(problem, TILE).items >= least else None

    def grid(self, problem: Problem, tile: Tile) -> Blocks:
        batch, heads = problem.extents[:2]
        items = cdiv(batch, TEAM) * heads * cdiv(problem.own_length, tile.own)
        return Blocks(items, {"batch": batch, "TEAM": TEAM, "wave": 1, "last_wave": 0})
