"""The scheme for 8 bits on Hopper; see `skeleton/eight_bits.py`."""

from __future__ import annotations

from ..launch import Launch
from ..layout import Descriptor
from ..portable.eight_bits import add_quantiser
from ..problem import Problem
from ..scheme import Scheme, new_counter
from ..shapes import CELL, Tile
from .liveness import sharing_pays
from .scheme import can_run, launch_programs
from .tiles import fitting, with_fewer_stages

KERNEL = "sm90.skeleton.eight_bits", "hopper_eight_bit_kernel"
TWO_WARPGROUPS, ONE_WARPGROUP = Tile(128, 128, 4, 4, 2), Tile(64, 64, 4, 4, 2, residents=2)


class EightBits(Scheme):
    name = "hopper in eight bits"
    is_experimental = True  # as Gluon is

    def tile(self, problem: Problem) -> Tile | None:
        if not can_run(problem):
            return None
        large = [TWO_WARPGROUPS] if problem.takes_double_cells and sharing_pays(problem) else []
        return fitting(problem, (x for tile in (*large, ONE_WARPGROUP) for x in with_fewer_stages(tile)), _bytes)

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        own = add_quantiser(problem, tile.other) | {"Counters": new_counter(problem.draft)}
        own["Keys"] = Descriptor.of(own["Keys"], tile.other, problem.widths[0], True)
        own["Values"] = Descriptor.of(own["Values"], problem.widths[1], tile.other, True)
        return launch_programs(problem, tile, KERNEL, own, tile.own // CELL)


def _bytes(problem: Problem, tile: Tile) -> int:
    """The queries in both precisions, the output, and the stages."""
    width, value_width = problem.widths
    return tile.own * (3 * width + 2 * value_width) + tile.stages * tile.other * (width + value_width)
