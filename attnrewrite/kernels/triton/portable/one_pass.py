"""The backward pass of five products: the kernel for the keys adds up the gradient of the queries too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ....runtime.numbers import least
from ....runtime.plans import Buffer
from ....spec import masks
from ....spec.algebra import ONE
from ....spec.products import holds_products
from ..arguments import Strides
from ..device import cdiv, multiprocessors
from ..launch import MAX_REGISTERS, Launch
from ..layout import ALIGNMENT, Unspecialised, has_aligned_rows, strides_with
from ..problem import Problem
from ..scheme import Blocks, blocks, common_arguments, kernels_of
from ..shapes import CELL, Kernels, Tile
from .schemes import PLAIN_KERNELS, Portable

KERNELS: Kernels = {"all_grads": PLAIN_KERNELS["key_grad"]}
TILE = Tile(2 * CELL, CELL // 2, 8, 2, registers=MAX_REGISTERS)
MIN_KEYS = 1024  # for a query. With fewer, clearing and rounding the sums costs more than is saved


def with_sums(problem: Problem, tile: Tile, counter: Buffer | None, add: Callable[[Buffer], Launch]) -> Launch:
    """Clears the sums before `add` launches its kernel, and rounds them after it. The result needs aligned rows.

    Only Hopper's kernel has a `counter`, and it lays the sums out in its own order.
    """
    draft, (batch, heads, _, _) = problem.draft, problem.extents
    count = batch * heads * cdiv(problem.places(0), 2 * CELL) * 2
    sums = draft.new_scratch([count, CELL, problem.widths[0]], torch.float32)
    arguments = common_arguments(problem, tile, None) | {"Sums": sums, "Counters": counter, "SHUFFLED": bool(counter)}
    for name in ("Out", "DOut", "DQ"):
        strides: Any = map(Unspecialised, strides_with(x := problem.matrices[name], ALIGNMENT))
        arguments |= {name: x, f"{name.lower()}_strides": Strides(*strides)}
    around = kernels_of(problem.variant, "portable.skeleton.around_sums")
    draft.launch(around, "begin_sums_kernel", count, arguments, True, num_warps=4)
    launch = add(sums)
    draft.launch(around, "end_sums_kernel", count, arguments, True, num_warps=4)
    return launch


class PlainOnePass(Portable):
    """The gradient of the queries is added up atomically, so its rounding may differ from call to call.

    It wins where shared memory holds only one program of a two-pass kernel, as with 99 KB and heads of 128.
    """

    name = "plain_one_pass"
    kernels = KERNELS

    def tile(self, problem: Problem) -> Tile | None:
        spec = problem.spec
        if problem.which not in KERNELS or spec.jagged or problem.only_if or problem.sums or not problem.half:
            return None
        if problem.tiling.mapped or holds_products(spec.score) or masks.matrix_loads(*spec.formulas):
            return None
        if problem.widths != (128, 128) or not has_aligned_rows(problem.matrices["DQ"]) or not _pays(problem):
            return None
        return None if problem.draft.depends_on(torch.are_deterministic_algorithms_enabled) else TILE

    def other_tiles(self, problem: Problem, tile: Tile) -> list[Tile]:
        return [tile._replace(own=CELL, warps=4, by_rows=True)]

    def grid(self, problem: Problem, tile: Tile) -> Blocks:
        return blocks(problem, tile, problem.variant)

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        own = {"OnlyIf": None, "READS_MARKS": False}
        return with_sums(problem, tile, None, lambda sums: self.launch_with(problem, tile, own | {"Sums": sums}))


def _pays(problem: Problem) -> bool:
    """Rows must be long, and the blocks of keys fill the GPU. Where lengths vary, one kernel serves them all."""
    if problem.lengths_vary or problem.spec.dropout or problem.spec.gate is not ONE:
        return False
    (batch, heads, _, keys), (low, high) = problem.extents, problem.band
    key_blocks = batch * (heads // problem.group) * cdiv(keys, TILE.own)
    return bool(least(keys, high - low + 1) >= MIN_KEYS and key_blocks >= 2 * multiprocessors(problem.draft.device))
