"""Hopper's forward pass for heads that are wider than a tile; see `skeleton/wide.py`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from ....compat.symbols import hint
from ....runtime.numbers import Size, greatest, least
from ....spec import AttentionSpec, Operands
from ....spec.products import factor_slots, further_products
from ..device import cdiv, multiprocessors, next_power_of_two
from ..launch import REGISTERS, Launch
from ..layout import Descriptor, has_aligned_rows, is_describable
from ..portable.wide import redo_marked_blocks
from ..problem import Problem
from ..scheme import Scheme, blocks, common_arguments, kernels_of, with_strides
from ..shapes import CELL, MAX_SUMMED_FEATURES, PART_WIDTH, Tile
from .scheme import has_gluon
from .tiles import SHARED_MEMORY, STRIP, staged_load

MAX_KEY_STRIPS = 9
MIN_SCORES_OVER_SDPA = 2**20
ADDERS = 2
THREADS = (ADDERS + 2) * 128  # with the scorer, and a warpgroup for the two loaders
MIN_STEPS_IN_A_PART = 2
MERGED_ROWS = 16  # of all parts together, that a program of the merging kernel loads at once
SMALL_BUFFERS = 2560  # bytes for barriers, vectors and the driver


class Wide(Scheme):
    name = "wide"
    is_experimental = True  # as Gluon is

    def tile(self, problem: Problem) -> Tile | None:
        if problem.which != "forward" or not (suits(problem.spec, problem.operands) and has_gluon()):
            return None
        factors: list[Any] = [problem.operands.tensors[n] for n in factor_slots(problem.spec.score)]
        described = all(is_describable(x) for x in (*problem.matrices.values(), *factors))
        return Tile(CELL, CELL, 4, 1) if described and all(map(has_aligned_rows, factors)) else None

    def beats_cudnn(self, spec: AttentionSpec, operands: Operands) -> bool:
        """cuDNN takes no such heads, and SDPA's kernel that does is several times slower."""
        return suits(spec, operands) and has_gluon() and math.prod(map(hint, operands.extents)) >= MIN_SCORES_OVER_SDPA

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        draft, variant = problem.draft, replace(problem.variant, gluon=True, staged=staged_load(problem))
        items, waves = blocks(problem, tile, variant)
        if not problem.tiling.has_band:  # all blocks take as long, and those of one head should share its keys
            waves["last_wave"] = 0
        whole, parts = _split(problem, items)
        split, listings = items - whole, problem.tile_map.cells if problem.tile_map else None
        arguments: dict[str, Any] = {"Spare": None, **common_arguments(problem, tile, listings), **waves}
        arguments |= {"items": items, "whole": whole, "parts": parts}
        arguments["Parts"] = draft.new_scratch([greatest(split * parts, 1), CELL, PART_WIDTH], torch.float32)
        kernels, options = kernels_of(variant, "sm90.skeleton.wide"), {"num_warps": 4, "maxnreg": REGISTERS // THREADS}
        given = arguments | _descriptors(problem) | _slots(problem)
        launch = draft.launch(kernels, "wide_forward_kernel", whole + split * parts, given, True, **options)

        at_once = MERGED_ROWS // 2 if problem.lengths_vary else min(next_power_of_two(parts), MERGED_ROWS)
        rows, kernels = MERGED_ROWS // at_once, kernels_of(problem.variant, "sm90.skeleton.parts")
        given = arguments | with_strides(problem.matrices) | {"ROWS": rows, "AT_ONCE": at_once}
        draft.launch(kernels, "merge_kernel", split * (CELL // rows), given, True, num_warps=4)
        redo_marked_blocks(problem)
        return launch


def suits(spec: AttentionSpec, operands: Operands) -> bool:
    """The operands may be fake tensors. It takes one further product, if that is aligned."""
    products = further_products(spec.score)
    if operands.q.itemsize != 2 or len(products) > 1 or any(x.by_distance for x in products):
        return False
    keys, values, further = _strips(spec, operands)
    return ADDERS <= values <= min(keys, MAX_SUMMED_FEATURES // STRIP) and keys + further <= MAX_KEY_STRIPS


def _strips(spec: AttentionSpec, operands: Operands) -> tuple[int, int, int]:
    """Of the keys, the values and the further products."""
    keys, values = (cdiv(int(hint(x.size(3))), STRIP) for x in (operands.q, operands.v))
    return keys, values, sum(cdiv(x.features(operands.tensors), STRIP) for x in further_products(spec.score))


def _split(problem: Problem, items: Size) -> tuple[Size, Size]:
    """How many blocks run whole, and in how many parts the others do, which would leave multiprocessors idle."""
    programs, (low, high) = multiprocessors(problem.draft.device), problem.band
    whole, steps = (items - 1) // programs * programs, cdiv(least(problem.extents[3], high - low + CELL), CELL)
    parts = greatest(least(programs // (items - whole), steps // MIN_STEPS_IN_A_PART), 1)
    return (whole, parts) if problem.lengths_vary or parts > 1 else (items, 1)


def _descriptors(problem: Problem) -> dict[str, Descriptor | int]:
    """Zero stands for a tensor that the site lacks."""
    tensors: dict[str, Any] = dict(problem.matrices)
    for product in further_products(problem.spec.score):
        tensors["QueryFactor"], tensors["KeyFactor"] = (problem.factors[x.slot] for x in product.factors)
    if staged := staged_load(problem):
        tensors["Staged"] = problem.operands.tensors[staged.value]
    described = {name: Descriptor.of(x, CELL, STRIP, True) for name, x in tensors.items()}
    return {"QueryFactor": 0, "KeyFactor": 0, "Staged": 0, **described}


def _slots(problem: Problem) -> dict[str, int]:
    """The strips that shared memory has room for, beside the queries, the handover and a tile of a mask or bias."""
    (keys, values, further), staged = _strips(problem.spec, problem.operands), staged_load(problem)
    staged_bytes = CELL**2 * problem.operands.tensors[staged.value].itemsize if staged else 0
    room, shared = (SHARED_MEMORY - SMALL_BUFFERS - staged_bytes) // (2 * CELL * STRIP), _keys_hold_the_values(problem)
    return {"KEY_SLOTS": room - keys - further - 1 - (0 if shared else values), "KEYS_HOLD_VALUES": shared}


def _keys_hold_the_values(problem: Problem) -> bool:
    k, v = problem.matrices["K"], problem.matrices["V"]
    if k.first_address is None or v.first_address is None or k.address != v.address:  # the first two are copies
        return False
    steps_agree = all(n == 1 or a == b for n, a, b in zip(k.shape, k.strides, v.strides, strict=True))
    return steps_agree and v.size(3) <= k.size(3)
