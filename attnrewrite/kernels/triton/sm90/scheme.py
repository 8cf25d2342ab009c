"""The scheme of the kernels in `skeleton/`, and the tiles of the plain scheme on Hopper. All is measured on an H100."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....compat.symbols import hint
from ....runtime import packages
from ....runtime.numbers import Size, example_of, least
from ....runtime.provider import trains
from ....spec import AttentionSpec, Operands, masks
from ....spec.algebra import ONE
from ....spec.expr import KEY, QUERY, SCORE, TRUE, Expr
from ....spec.masks import matrix_loads
from .. import scheme
from ..codegen.build import is_interpreted
from ..device import cdiv, multiprocessors
from ..launch import Launch
from ..layout import Descriptor, has_aligned_rows, is_describable, widths
from ..problem import AS_WIDE_AS_VALUES, OVER_KEYS, Problem, fits_its_lengths, lengths_vary
from ..scheme import Scheme, blocks, common_arguments, kernels_of, new_counters
from ..shapes import CELL, Table, Tile
from ..skipping.tiling import tiling_of
from .audit import disassembler
from .liveness import TYPICAL_LENGTH, of_cells, sharing_pays

GLUON_RELEASES = (3, 6), (3, 7), (3, 8)
SHARED_MEMORY, REGISTERS = 228 * 1024, 2**16  # of a multiprocessor

# Two warpgroups share each tile of the stream if that wastes little, and else one has its own.
TWO_WARPGROUPS: Table = {
    "forward": {128: Tile(128, 128, 4, 2, 1), 256: Tile(128, 128, 4, 2, 1)},
    "query_grad": {128: Tile(128, 64, 4, 3, 1)},
    "key_grad": {64: Tile(128, 64, 4, 4, 2), 128: Tile(128, 64, 4, 3, 1)},
}
ONE_WARPGROUP: Table = {
    "forward": {64: Tile(64, 64, 4, 3, 2, residents=3), 128: Tile(64, 64, 4, 2, 1, residents=2)},
    "query_grad": {64: Tile(64, 64, 4, 4, 2, residents=2)},
    "key_grad": {64: Tile(64, 64, 4, 4, 2, residents=2)},
}
# Small plain programs win, because several share a multiprocessor and one's softmax hides another's products.
PLAIN: Table = {
    "forward": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 3), 256: Tile(64, 64, 4, 3)},
    "query_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(64, 32, 4, 3)},
    "key_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(64, 64, 8, 2)},
}
PLAIN_MAPPED: Table = PLAIN | {"key_grad": PLAIN["key_grad"] | {128: Tile(64, 32, 4, 3, 3)}}  # fewer registers
# With a tile map, a plain softmax and no matrix of floats to load, a fourth program fits on a multiprocessor.
PLAIN_LEAN: Table = PLAIN_MAPPED | {
    "forward": PLAIN["forward"] | {64: Tile(64, 64, 4, 2, registers=128, wave=660)},
    "query_grad": PLAIN["query_grad"] | {64: Tile(64, 64, 4, 2, registers=128)},
}


def has_gluon() -> bool:
    """Its rules for barriers may change with any release, so only those that ran on a GPU count."""
    return packages.version("triton")[:2] in GLUON_RELEASES and not is_interpreted() and bool(disassembler())


def plain_tiles(problem: Problem) -> Table:
    spec = problem.spec
    lean = masks.plain_scale(spec) and not spec.dropout and all(x.kind == "bool" for x in matrix_loads(spec.mask))
    return (PLAIN_LEAN if lean else PLAIN_MAPPED) if problem.tiling.mapped else PLAIN


class WarpSpecialised(Scheme):
    """Programs stay on their multiprocessor. One warp feeds one or two warpgroups through TMA."""

    name = "hopper"
    is_experimental = True  # as Gluon is

    def tile(self, problem: Problem) -> Tile | None:
        two, one = self._tiles(problem)
        if problem.side and not has_registers_for_two(problem):
            return one
        one_is_faster = problem.spec.jagged or (problem.listings and max(problem.widths) <= 64)
        return two if two and not (one and one_is_faster) and sharing_pays(problem) else one

    def other_tiles(self, problem: Problem, tile: Tile) -> list[Tile]:
        return list(filter(None, self._tiles(problem)))

    def _tiles(self, problem: Problem) -> tuple[Tile | None, Tile | None]:
        """With two warpgroups in a program and with one, each if it can run."""
        if problem.which not in TWO_WARPGROUPS or not can_run(problem):
            return None, None
        two, one = (table[problem.which].get(max(problem.widths)) for table in (TWO_WARPGROUPS, ONE_WARPGROUP))
        return None if len(problem.listings) == 2 else fitted(problem, two), fitted(problem, one)

    def wants_double_cells(self, spec: AttentionSpec, operands: Operands, training: bool) -> bool:
        return max(int(hint(x.size(3))) for x in (operands.q, operands.v)) > 64 and may_run(spec, operands)

    def beats_cudnn(self, spec: AttentionSpec, operands: Operands) -> bool:
        """`python -m benchmarks.lengths` shows it. Where lengths vary, cuDNN builds a plan for each."""
        q, k, v = operands[:3]
        if lengths_vary(spec):
            narrow = max(hint(x.size(3)) for x in (q, v)) <= 128
            return q.itemsize == 2 and not spec.dropout and narrow and has_gluon()
        if not was_raced(spec, operands):
            return False
        keys, causal = hint(k.size(2)), spec.mask is not TRUE
        if trains(operands):
            return hint(k.size(1)) == hint(q.size(1)) and keys <= (4096 if causal else 1024)
        return causal and keys >= 2048

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        return launch_programs(problem, tile, problem.which, {"Counters": new_counters(problem.draft, 1), "Sums": None})


def launch_programs(problem: Problem, tile: Tile, kernel: str, scratch: Mapping[str, Any]) -> Launch:
    draft, staged, jagged = problem.draft, _staged(problem), bool(problem.spec.jagged)
    variant = replace(problem.variant, gluon=True, cell=tile.own, staged=staged)
    items, arguments = blocks(problem, tile, variant)
    arguments = {**common_arguments(problem, tile, of_cells(problem.listings, tile.own)), **arguments, **scratch}
    arguments |= {"Spare": None, "Staged": 0, "items": items}
    for name, x in problem.matrices.items():
        rows = tile.other if (name in OVER_KEYS) != problem.side else CELL
        arguments[name] = Descriptor.of(x, rows, _strip(problem, tile, name), True, jagged)
    if staged:
        queries, keys = (tile.other, CELL) if problem.side else (CELL, tile.other)
        matrix: Any = problem.operands.tensors[staged.value]
        arguments["Staged"] = Descriptor.of(matrix, queries, keys, True)
    arguments |= {"STAGES": tile.stages, "MASKED_STAGES": tile.masked_stages}
    programs = least(items, multiprocessors(draft.device) * tile.residents)
    threads = tile.residents * (2 * tile.own + 128)  # the loader's warp counts as a warpgroup
    options = {"num_warps": tile.warps, "maxnreg": REGISTERS // threads // 8 * 8}
    module = kernels_of(variant, f"sm90.skeleton.{kernel}")
    return draft.launch(module, f"hopper_{kernel}_kernel", programs, arguments, True, **options)


def was_raced(spec: AttentionSpec, operands: Operands) -> bool:
    """Whether it is a large self-attention of the kind that was timed beside cuDNN."""
    batch, heads, queries, keys = map(hint, operands.extents)
    dims = {hint(x.size(3)) for x in (operands.q, operands.v)}
    usual = operands.q.itemsize == 2 and dims in ({64}, {128}) and queries == keys and not spec.dropout
    return usual and has_gluon() and batch * heads * queries * keys >= scheme.MIN_SCORES_FOR_TMA


def can_run(problem: Problem) -> bool:
    if problem.sums or problem.only_if or not (problem.half and has_gluon()):
        return False
    if not _suits(problem.spec, problem.extents, problem.widths):
        return False
    described = all(has_aligned_rows(x) and is_describable(x) for x in problem.matrices.values())
    return described and len(matrix_loads(*problem.spec.formulas)) <= bool(_staged(problem))


def may_run(spec: AttentionSpec, operands: Operands) -> bool:
    """A guess at `can_run`, from operands that may be fake tensors."""
    q, _, v = operands[:3]
    extents = [example_of(hint(n)) for n in operands.extents]
    extents[2:] = [TYPICAL_LENGTH] * 2 if lengths_vary(spec) and extents[2] > 1 else extents[2:]
    return q.itemsize == 2 and _suits(spec, extents, widths(int(hint(q.size(3))), int(hint(v.size(3)))))


def _suits(spec: AttentionSpec, extents: Sequence[Size], tile_widths: tuple[int, int]) -> bool:
    if not set(tile_widths) <= {64, 128, 256} or tiling_of(spec).walks:
        return False
    return not fits_its_lengths(spec, extents) or (
        extents[2] > CELL and math.prod(extents) >= scheme.MIN_SCORES_FOR_TMA
    )


def _staged(problem: Problem) -> Expr | None:
    """A mask or bias whose tiles TMA can bring."""
    for load in matrix_loads(*problem.spec.formulas):
        tensor: Any = problem.operands.tensors[load.value]
        outer = load.args[:-2]
        plain = load.args[-2:] == (QUERY, KEY) and len(outer) <= 3 and not any(x.uses(QUERY, KEY) for x in outer)
        if plain and tensor.itemsize <= 4 and is_describable(tensor):
            return load
    return None


def fitted(problem: Problem, tile: Tile | None) -> Tile | None:
    if tile is None:
        return None
    trials = [tile, *(tile._replace(masked_stages=1, stages=n) for n in range(tile.stages, 1, -1))]
    if max(problem.widths) > 128:  # wide values leave no registers for the scores of more keys
        trials = [tile] * (problem.widths[1] <= 128) + [tile._replace(other=CELL)]
    return next((x for x in trials if _output_strip(problem, x)), None)


def _strip(problem: Problem, tile: Tile, name: str) -> int:
    """The columns of this matrix that TMA moves at once."""
    if problem.which == "forward" and name in ("Q", "K"):
        return _key_strip(problem)
    return _output_strip(problem, tile) if name in ("Out", "Spare") else problem.widths[name in AS_WIDE_AS_VALUES]


def _key_strip(problem: Problem) -> int:
    """Three narrow strips save a quarter of the scores' product. Those of 32 lose more than that unless they are full."""
    dim = problem.dims[0]
    return 32 if dim == 96 else 64 if 128 < dim <= 192 else problem.widths[0]


def _output_strip(problem: Problem, tile: Tile) -> int:
    """The widest for which the tile fits shared memory, or 0. Only the forward pass of wide heads stores in parts."""
    whole = problem.widths[1]
    strips = [n for n in (256, 128, 64) if n <= whole] if max(problem.widths) > 128 else [whole]
    return next((n for n in strips if shared_bytes(problem, tile, n) * tile.residents <= SHARED_MEMORY), 0)


def shared_bytes(problem: Problem, tile: Tile, output_strip: int) -> int:
    """At most what a program takes, with what the driver reserves."""
    staged = problem.operands.tensors[load.value].itemsize if (load := _staged(problem)) else 0
    stage = tile.masked_stages * tile.own * tile.other * staged
    if problem.which == "forward":
        keys, values = cdiv(problem.dims[0], _key_strip(problem)) * _key_strip(problem), problem.widths[1]
        return 2 * (tile.own * (keys + output_strip) + tile.stages * tile.other * (keys + values)) + stage + 2048
    rows, exchange = 2 * tile.own + tile.stages * tile.other, 0
    if problem.which == "all_grads":  # two slots of tiles, and no buffer of its own for the keys' gradient
        exchange = 2 * tile.own * (2 * tile.other - problem.widths[0])
    return 2 * rows * sum(problem.widths) + stage + exchange + 2048 * (1 + problem.side)


def has_registers_for_two(problem: Problem) -> bool:
    """In the gradient of the keys. With wide heads, only one number for each pair may outlast the weights."""
    spec, core = problem.spec, masks.split_bias(bright := masks.fills(problem.spec).bright)[0]
    keeps_one = masks.factor(core)[1] is SCORE or masks.is_scale_or_cap(bright)
    plain = spec.softmax and spec.gate is ONE and not spec.dropout and not matrix_loads(bright)
    return max(problem.widths) <= 64 or (plain and keeps_one)
