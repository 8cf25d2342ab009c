"""The scheme for 8 bits in plain Triton, and the launch that quantises keys and values for any scheme."""

from __future__ import annotations

from typing import Any

import torch

from ..device import cdiv
from ..launch import MAX_REGISTERS, Launch
from ..problem import Problem
from ..scheme import Blocks, blocks, kernels_of, with_strides
from ..shapes import CELL, Kernels, Tile
from .schemes import Portable

KERNELS: Kernels = {"forward": ("portable.skeleton.eight_bits", "eight_bit_kernel")}
QUANTISED_BY_A_WARP = 2048  # numbers of a tile


def add_quantiser(problem: Problem, keys: int) -> dict[str, Any]:
    """For tiles of so many keys. Gives the arguments by which an attention kernel reads the result."""
    draft, (width, value_width) = problem.draft, problem.widths
    heads, count = problem.operands.k.shape[:2], cdiv(problem.places(1), keys)
    written = {
        "Keys": draft.new_scratch((*heads, count * keys, width), torch.int8),
        "Values": draft.new_scratch((*heads, count * value_width, keys), torch.float8_e4m3fn),
        "TileScales": draft.new_scratch((*heads, count, 2), torch.float32),
        "Centres": draft.new_scratch((*heads, width), torch.float32),
        "tile_count": count,
    }
    given = with_strides({name: problem.matrices[name] for name in "KV"})
    given |= {"inputs": problem.inputs, "key_heads": heads[1], "OTHER": keys}
    kernels, programs = kernels_of(problem.variant, "portable.skeleton.quantise"), 2 * heads[0] * heads[1] * count
    warps = keys * max(problem.widths) // QUANTISED_BY_A_WARP
    draft.launch(kernels, "quantise_kernel", programs, written | given, True, num_warps=warps)
    return written


class PlainEightBits(Portable):
    """Its tiles follow the compiler's reports of registers and shared memory."""

    name = "eight bits"
    kernels = KERNELS

    def tile(self, problem: Problem) -> Tile | None:
        keys = CELL if problem.tiling.mapped else 2 * CELL
        return Tile(CELL, keys, 4, 2, registers=MAX_REGISTERS, by_rows=True)

    def grid(self, problem: Problem, tile: Tile) -> Blocks:
        return blocks(problem, tile, problem.variant)

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        return self.launch_with(problem, tile, add_quantiser(problem, tile.other))
