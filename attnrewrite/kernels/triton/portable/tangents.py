"""The scheme for tangents. Its passes have the names of the ordinary ones, whose tangents they compute.

The tiles for Hopper are timed on an H100. The others follow the compiler's reports of registers and shared memory.
"""

from __future__ import annotations

from ..problem import Problem
from ..shapes import Kernels, Table
from .schemes import Plain
from .tiles import by_rows, full

MAX_DIM = 128  # of a head. Each block of rows comes with its tangent, and wider ones would not fit
KERNELS: Kernels = {
    "forward": ("portable.skeleton.tangents", "tangent_kernel"),
    "query_grad": ("portable.skeleton.gradient_tangents", "query_tangent_kernel"),
    "key_grad": ("portable.skeleton.gradient_tangents", "key_tangent_kernel"),
}
SINGLE: Table = {which: {64: full(64, 16, 4, 1), 128: full(16, 16, 4, 1)} for which in KERNELS}
ELSEWHERE: Table = {
    "forward": {64: full(64, 32, 4, 2), 128: by_rows(64, 32, 4, 2)},
    "query_grad": {64: full(64, 32, 4, 2), 128: by_rows(64, 16, 4, 2)},
    "key_grad": {64: full(64, 16, 4, 2), 128: by_rows(64, 16, 4, 2)},
}
ON_HOPPER: Table = {
    "forward": {64: full(64, 64, 4, 3), 128: full(64, 32, 4, 2)},
    "query_grad": {64: full(64, 64, 4, 2), 128: full(64, 32, 4, 2)},
    "key_grad": {64: full(64, 32, 4, 3), 128: full(64, 32, 4, 2)},
}
OF_TWO_CELLS_ON_HOPPER: Table = {  # without a tile map
    "forward": {128: full(128, 64, 8, 2)},
    "query_grad": {128: full(128, 64, 8, 2)},
}


def tangent_tiles(problem: Problem) -> Table:
    return ELSEWHERE


def tangent_tiles_on_hopper(problem: Problem) -> Table:
    large = {} if problem.tiling.mapped else OF_TWO_CELLS_ON_HOPPER
    return {which: row | large.get(which, {}) for which, row in ON_HOPPER.items()}


class Tangents(Plain):
    name = "tangents"
    kernels = KERNELS
    single_tiles = SINGLE
