"""The scheme of the kernels in `skeleton/`. All is measured on an H100 or H200."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....compat.symbols import hint
from ....runtime import packages
from ....runtime.numbers import Size, example_of, least
from ....runtime.provider import TYPICAL_LENGTH, trains
from ....spec import AttentionSpec, Operands, masks
from ....spec.algebra import ONE
from ....spec.expr import KEY, QUERY, SCORE, TRUE, find, is_pairwise
from ....spec.masks import matrix_loads
from ....spec.products import holds_products
from .. import scheme
from ..codegen.build import is_interpreted
from ..device import cdiv, multiprocessors
from ..launch import REGISTERS, Launch
from ..layout import Descriptor, can_fold_heads, has_aligned_rows, is_describable, widths
from ..loads import scalar_loads
from ..problem import OVER_KEYS, Problem, fits_its_lengths, lengths_vary
from ..scheme import Scheme, blocks, common_arguments, kernels_of, new_counter
from ..shapes import CELL, Kernels, Tile
from ..skipping.tiling import tiling_of
from .audit import disassembler
from .liveness import sharing_pays
from .tiles import (
    LONG_STEPS,
    NARROW,
    ONE_WARPGROUP,
    STRIP,
    TWO_WARPGROUPS,
    fitted,
    least_output_width,
    output_width,
    parts_in,
    query_stages,
    staged_load,
    strip_of,
)

GLUON_RELEASES = (3, 6), (3, 7), (3, 8)
MIN_WIDTH = 32
MIN_KEYS_FOR_LONG_STEPS = 1024
LONG_SEQUENCE_QUERIES, LONG_SEQUENCE_KEYS = 384, 1536
MIN_GROUPED_KEYS = 2**14  # over all samples and key heads: about a block of 128 for each multiprocessor
# Sizes of keys and of values
RACED = (64, 64), (64, 128), (72, 72), (80, 80), (96, 96), (128, 128), (128, 256), (192, 128), (256, 256)
KERNELS: Kernels = {
    "forward": ("sm90.skeleton.forward", "hopper_forward_kernel"),
    "query_grad": ("sm90.skeleton.query_grad", "hopper_query_grad_kernel"),
    "key_grad": ("sm90.skeleton.key_grad", "hopper_key_grad_kernel"),
}


def has_gluon() -> bool:
    """Its rules for barriers may change with any release, so only those that ran on a GPU count."""
    return packages.version("triton")[:2] in GLUON_RELEASES and not is_interpreted() and bool(disassembler())


class WarpSpecialised(Scheme):
    """Programs stay on their multiprocessor. One warp feeds one or two warpgroups through TMA."""

    name = "hopper"
    is_experimental = True  # as Gluon is

    def tile(self, problem: Problem) -> Tile | None:
        padded = problem.which == "forward" and max(problem.widths) < strip_of(problem)
        if padded and not _adds_a_matrix(problem):
            return None  # the plain scheme is 4% faster
        large, small = self._tiles(problem)
        if problem.side and not has_registers_for_two(problem):
            return small
        return large if large and not (small and _small_is_faster(problem)) and sharing_pays(problem) else small

    def other_tiles(self, problem: Problem, tile: Tile) -> list[Tile]:
        return list(filter(None, self._tiles(problem)))

    def _tiles(self, problem: Problem) -> tuple[Tile | None, Tile | None]:
        """One with a side of two cells and one of a single cell, each if it can run."""
        if problem.which not in TWO_WARPGROUPS or not can_run(problem):
            return None, None
        if problem.which == "query_grad" and max(problem.widths) > 128 and staged_load(problem):  # it would spill
            return None, None
        if narrow := fitted(problem, NARROW):
            return None, narrow._replace(residents=3) if _needs_many_registers(problem.spec) else narrow
        long_steps = None if problem.tiling.mapped or problem.lengths_vary else fitted(problem, LONG_STEPS)
        large = (fitted(problem, TWO_WARPGROUPS) or long_steps) if problem.takes_double_cells else None
        return large, fitted(problem, ONE_WARPGROUP)

    def wants_double_cells(self, spec: AttentionSpec, operands: Operands, training: bool) -> bool:
        return max(int(hint(x.size(3))) for x in (operands.q, operands.v)) > 64 and may_run(spec, operands)

    def beats_cudnn(self, spec: AttentionSpec, operands: Operands) -> bool:
        """The benchmarks `lengths` and `sdpa_calls` show it. Where lengths vary, cuDNN builds a plan for each."""
        q, k, v = operands[:3]
        if lengths_vary(spec):
            narrow = max(hint(x.size(3)) for x in (q, v)) <= 128
            return q.itemsize == 2 and not spec.dropout and narrow and has_gluon()
        if not was_raced(spec, operands):
            return False
        (batch, key_heads, keys, dim), (_, heads, queries, _) = map(hint, k.shape), map(hint, q.shape)
        if queries != keys:
            is_long = min(queries, keys) >= (512 if trains(operands) else 1024)
            return is_long and spec.mask is TRUE and key_heads == heads
        if not trains(operands):
            return keys >= 1024 or (dim == 64 and 2 * CELL < keys <= 4 * CELL)
        if key_heads < heads:  # a block of keys then serves its whole group, so few blocks leave the GPU idle
            is_spread = batch * key_heads * keys >= MIN_GROUPED_KEYS and (heads <= 4 * key_heads or dim <= 80)
            return is_spread and keys >= 512
        return keys <= (1024 if spec.mask is TRUE else 4096) if dim in (64, 128) else keys >= 512

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        own: dict[str, Any] = {"Counters": new_counter(problem.draft), "Sums": None}
        if problem.which == "forward":
            own |= {"QUERY_STAGES": query_stages(problem, tile), "OUT_WIDTH": output_width(problem, tile)}
        elif problem.which == "query_grad":
            own["OUT_WIDTH"] = least_output_width(problem)
        return launch_programs(problem, tile, KERNELS[problem.which], own, tile.own // CELL)


def _small_is_faster(problem: Problem) -> bool:
    """Narrow heads gain by larger tiles only in the forward pass over many keys in a row, and backward with a bias.

    Wide heads have a small tile only in the forward pass.
    """
    if max(problem.widths) > 64:
        return not _has_long_sequences(problem) if problem.spec.jagged else _has_few_large_blocks(problem)
    if problem.which == "forward":
        return bool(problem.extents[3] < MIN_KEYS_FOR_LONG_STEPS)
    return not _adds_a_matrix(problem)


def _has_long_sequences(problem: Problem) -> bool:
    """On average, and enough of them to fill the GPU. The first call decides, so that no later one builds a kernel."""
    batch, heads = map(example_of, problem.extents[:2])
    queries, keys = (example_of(x.size(2)) for x in problem.operands[:2])
    long = queries >= batch * LONG_SEQUENCE_QUERIES and keys >= batch * LONG_SEQUENCE_KEYS
    fills_the_gpu = heads * cdiv(queries, 2 * CELL) > 2 * multiprocessors(problem.draft.device)
    return problem.verdicts.setdefault("long sequences", long and fills_the_gpu)


def _has_few_large_blocks(problem: Problem) -> bool:
    """Each would have a multiprocessor to itself, and the longest would end alone."""
    batch, heads, queries, _ = problem.extents
    has_band, programs = problem.tiling.has_band, multiprocessors(problem.draft.device)
    return has_band and not problem.lengths_vary and bool(batch * heads * cdiv(queries, 2 * CELL) <= programs)


def _needs_many_registers(spec: AttentionSpec) -> bool:
    """With four programs on a multiprocessor, it would spill."""
    compares_tokens = any(x.uses(QUERY) for x in find("load", spec.mask) if not is_pairwise(x))
    return bool(spec.dropout or spec.gate is not ONE or compares_tokens)


def _adds_a_matrix(problem: Problem) -> bool:
    return bool(matrix_loads(masks.fills(problem.spec).plain_score))


def launch_programs(
    problem: Problem, tile: Tile, kernel: tuple[str, str], own: Mapping[str, Any], warpgroups: int
) -> Launch:
    """`kernel` is a module of the skeleton and a function in it, and `own` has the arguments that only it takes."""
    draft, staged = problem.draft, staged_load(problem)
    variant = replace(problem.variant, gluon=True, across=QUERY if problem.side else KEY)
    variant = replace(variant, cell=tile.own, parts=parts_in(problem), staged=staged)
    items, arguments = blocks(problem, tile, variant)
    listings = problem.tile_map.with_side(tile.own) if problem.tile_map else None
    arguments = {**common_arguments(problem, tile, listings), **arguments, **own}
    arguments |= {"Spare": None, "DVRemainder": None, "Staged": 0, "items": items}
    arguments |= {name: _described(problem, tile, name) for name in problem.matrices}
    if staged:
        queries, keys = (tile.other, CELL) if problem.side else (CELL, tile.other)
        matrix: Any = problem.operands.tensors[staged.value]
        arguments["Staged"] = Descriptor.of(matrix, queries, keys, True)
    arguments |= {"STAGES": tile.stages, "MASKED_STAGES": tile.masked_stages}
    programs = least(items, multiprocessors(draft.device) * tile.residents)
    threads = tile.residents * (warpgroups + 1) * 128  # the loader's warp counts as a warpgroup
    options = {"num_warps": tile.warps, "maxnreg": REGISTERS // threads // 8 * 8}
    return draft.launch(kernels_of(variant, kernel[0]), kernel[1], programs, arguments, True, **options)


def _described(problem: Problem, tile: Tile, name: str) -> Descriptor:
    x, side = problem.matrices[name], int(name in OVER_KEYS)
    if walks := problem.tiling.walks:
        return Descriptor.in_boxes(x, walks[side].grid.shape, walks[side].box, STRIP)
    rows = CELL if side == problem.side else tile.other
    return Descriptor.of(x, rows, strip_of(problem), True, bool(problem.spec.jagged))


def was_raced(spec: AttentionSpec, operands: Operands) -> bool:
    """Whether it is a large attention of the kind that was timed beside cuDNN."""
    batch, heads, queries, keys = map(hint, operands.extents)
    dims = hint(operands.q.size(3)), hint(operands.v.size(3))
    usual = operands.q.itemsize == 2 and dims in RACED and not spec.dropout
    return usual and has_gluon() and batch * heads * queries * keys >= scheme.MIN_SCORES_FOR_TMA


def can_run(problem: Problem) -> bool:
    if problem.sums or problem.only_if or problem.spec.pages or not (problem.half and has_gluon()):
        return False
    if not _suits(problem.spec, problem.extents, problem.widths):
        return False
    described = all(has_aligned_rows(x) and is_describable(x) for x in problem.matrices.values())
    if described and problem.tiling.walks and not all(map(can_fold_heads, problem.matrices.values())):
        return False
    by_block = scalar_loads(problem.spec)
    return described and len(matrix_loads(*problem.spec.formulas)) <= len(by_block) + bool(staged_load(problem))


def may_run(spec: AttentionSpec, operands: Operands) -> bool:
    """A guess at `can_run`, from operands that may be fake tensors."""
    q, _, v = operands[:3]
    extents = [example_of(hint(n)) for n in operands.extents]
    extents[2:] = [TYPICAL_LENGTH] * 2 if lengths_vary(spec) and extents[2] > 1 else extents[2:]
    return q.itemsize == 2 and _suits(spec, extents, widths(int(hint(q.size(3))), int(hint(v.size(3)))))


def _suits(spec: AttentionSpec, extents: Sequence[Size], tile_widths: tuple[int, int]) -> bool:
    if holds_products(spec.score):
        return False
    if min(tile_widths) < MIN_WIDTH or not all(x.is_describable for x in tiling_of(spec).walks or ()):
        return False
    enough = scheme.MIN_SCORES_FOR_TMA // 4  # as programs that stay set TMA up only once
    return not fits_its_lengths(spec, extents) or (extents[2] > CELL and math.prod(extents) >= enough)


def has_registers_for_two(problem: Problem) -> bool:
    """In the gradient of the keys. With wide heads, only one number for each pair may outlast the weights."""
    spec, core = problem.spec, masks.split_bias(plain_score := masks.fills(problem.spec).plain_score)[0]
    keeps_one = masks.factor(core)[1] is SCORE or masks.is_scale_or_cap(plain_score) or not spec.softmax
    plain = spec.gate is ONE and not spec.dropout and not matrix_loads(plain_score)
    return max(problem.widths) <= 64 or (plain and keeps_one)
