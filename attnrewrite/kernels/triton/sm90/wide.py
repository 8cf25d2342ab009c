"""Hopper's forward pass for heads that are wider than a tile; see `skeleton/wide.py`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ....runtime.numbers import Size, greatest, least
from ....runtime.plans import Buffer
from ..device import cdiv, multiprocessors
from ..launch import Launch
from ..layout import Descriptor, is_describable
from ..portable.wide import redo_marked_blocks
from ..problem import Problem
from ..scheme import Scheme, blocks, common_arguments, kernels_of, with_strides
from ..shapes import CELL, MAX_SUMMED_FEATURES, PART_WIDTH, Tile
from .scheme import REGISTERS, has_gluon
from .tiles import SHARED_MEMORY, STRIP, staged_load

MAX_KEY_FEATURES = 576
ADDERS = 2
MIN_STEPS_IN_A_PART = 2
MERGED_ROWS, MERGED_PARTS = 2, 4  # that a program of the merging kernel loads at once
SMALL_BUFFERS = 2560  # bytes for barriers, vectors and the driver


class Wide(Scheme):
    name = "wide"
    is_experimental = True  # as Gluon is

    def tile(self, problem: Problem) -> Tile | None:
        if problem.which != "forward" or not takes_heads(*problem.dims) or not (problem.half and has_gluon()):
            return None
        return Tile(CELL, CELL, 4, 1) if all(map(is_describable, problem.matrices.values())) else None

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        draft, staged = problem.draft, staged_load(problem)
        variant = replace(problem.variant, gluon=True, staged=staged)
        items, waves = blocks(problem, tile, variant)
        if not problem.tiling.has_band:  # all blocks take as long, and those of one head should share its keys
            waves["last_wave"] = 0
        whole, parts = _split(problem, items)
        split, listings = items - whole, problem.tile_map.cells if problem.tile_map else None
        arguments: dict[str, Any] = {"Spare": None, **common_arguments(problem, tile, listings), **waves}
        arguments |= {"items": items, "whole": whole, "parts": parts}
        arguments["Parts"] = draft.new_scratch([greatest(split * parts, 1), CELL, PART_WIDTH], torch.float32)
        described = {name: Descriptor.of(x, CELL, STRIP, True) for name, x in problem.matrices.items()}
        matrix: Any = staged and problem.operands.tensors[staged.value]
        own = {"Staged": Descriptor.of(matrix, CELL, CELL, True) if staged else 0, **_slots(problem, matrix)}
        kernels, options = kernels_of(variant, "sm90.skeleton.wide"), {"num_warps": 4, "maxnreg": REGISTERS // 512}
        given = arguments | described | own
        launch = draft.launch(kernels, "wide_forward_kernel", whole + split * parts, given, True, **options)
        given = arguments | with_strides(problem.matrices) | {"ROWS": MERGED_ROWS, "AT_ONCE": MERGED_PARTS}
        kernels = kernels_of(problem.variant, "sm90.skeleton.parts")
        draft.launch(kernels, "merge_kernel", split * (CELL // MERGED_ROWS), given, True, num_warps=4)
        redo_marked_blocks(problem)
        return launch


def takes_heads(dim: int, value_dim: int) -> bool:
    return STRIP < value_dim <= min(dim, MAX_SUMMED_FEATURES) and dim <= MAX_KEY_FEATURES


def _split(problem: Problem, items: Size) -> tuple[Size, Size]:
    """How many blocks run whole, and in how many parts the others do, which would leave multiprocessors idle."""
    programs, (low, high) = multiprocessors(problem.draft.device), problem.band
    whole, steps = (items - 1) // programs * programs, cdiv(least(problem.extents[3], high - low + CELL), CELL)
    parts = greatest(least(programs // (items - whole), steps // MIN_STEPS_IN_A_PART), 1)
    return (whole, parts) if problem.lengths_vary or parts > 1 else (items, 1)


def _slots(problem: Problem, staged: Buffer | None) -> dict[str, int]:
    """The strips that shared memory has room for, beside the queries, the handover and a tile of a mask or bias."""
    keys, values = (cdiv(n, STRIP) for n in problem.dims)
    room = (SHARED_MEMORY - SMALL_BUFFERS - (CELL**2 * staged.itemsize if staged else 0)) // (2 * CELL * STRIP)
    shared = _keys_hold_the_values(problem)
    return {"KEY_SLOTS": room - keys - 1 - (0 if shared else values), "KEYS_HOLD_VALUES": shared}


def _keys_hold_the_values(problem: Problem) -> bool:
    k, v = problem.matrices["K"], problem.matrices["V"]
    given = k is problem.operands.k and v is problem.operands.v
    return (
        given
        and k.address == v.address
        and all(n == 1 or a == b for n, a, b in zip(k.shape, k.strides, v.strides, strict=True))
    )
