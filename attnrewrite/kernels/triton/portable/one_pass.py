"""The backward pass of five products: the kernel for the keys adds up the gradient of the queries too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ....runtime.plans import Buffer
from ....spec.products import holds_products
from ..arguments import Strides
from ..device import cdiv
from ..launch import Launch
from ..layout import ALIGNMENT, Unspecialised, strides_with
from ..problem import Problem
from ..scheme import Blocks, blocks, common_arguments, kernels_of
from ..shapes import CELL, Kernels, Tile
from .schemes import PLAIN_KERNELS, Portable, variant_for

KERNELS: Kernels = {"all_grads": PLAIN_KERNELS["key_grad"]}


def with_sums(problem: Problem, tile: Tile, counter: Buffer | None, add: Callable[[Buffer], Launch]) -> Launch:
    """Clears the sums before `add` launches its kernel, and rounds them after it. Hopper's kernel has a `counter`."""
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
    """The gradient of the queries is added up atomically, so its rounding may differ from call to call."""

    name = "plain_one_pass"
    kernels = KERNELS

    def tile(self, problem: Problem) -> Tile | None:
        if problem.which not in KERNELS or problem.spec.jagged or problem.only_if or problem.sums or not problem.half:
            return None
        if holds_products(problem.spec.score) or problem.widths[0] < CELL:
            return None
        return Tile(64, 32, 4 + 4 * (max(problem.widths) > 128), 2, registers=255) if _pays(problem) else None

    def grid(self, problem: Problem, tile: Tile) -> Blocks:
        return blocks(problem, tile, variant_for(problem, tile))

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        own = {"OnlyIf": None, "READS_MARKS": False, "skew": 0}
        return with_sums(problem, tile, None, lambda sums: self.launch_with(problem, tile, own | {"Sums": sums}))


def _pays(problem: Problem) -> bool:
    return False
