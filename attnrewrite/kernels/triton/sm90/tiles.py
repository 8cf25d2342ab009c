"""The tiles on Hopper, measured on an H100 or H200, and how they lie in shared memory."""

from __future__ import annotations

from typing import Any

from ....spec import masks
from ....spec.expr import KEY, QUERY, Expr
from ....spec.masks import matrix_loads
from ..device import cdiv
from ..layout import is_describable
from ..problem import AS_WIDE_AS_VALUES, Problem
from ..shapes import CELL, Table, Tile

SHARED_MEMORY = 228 * 1024  # of a multiprocessor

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
LONG_STEPS: Table = {"forward": {64: Tile(64, 128, 4, 2, 1, residents=2)}}  # with fixed lengths and no tile map
ONE_PASS: Table = {"all_grads": {64: Tile(128, 64, 4, 4, 2), 128: Tile(128, 64, 4, 3, 1)}}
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


def plain_tiles(problem: Problem) -> Table:
    spec = problem.spec
    lean = masks.plain_scale(spec) and not spec.dropout and all(x.kind == "bool" for x in matrix_loads(spec.mask))
    return (PLAIN_LEAN if lean else PLAIN_MAPPED) if problem.tiling.mapped else PLAIN


def staged_load(problem: Problem) -> Expr | None:
    """A mask or bias whose tiles TMA can bring."""
    for load in matrix_loads(*problem.spec.formulas):
        tensor: Any = problem.operands.tensors[load.value]
        outer = load.args[:-2]
        plain = load.args[-2:] == (QUERY, KEY) and len(outer) <= 3 and not any(x.uses(QUERY, KEY) for x in outer)
        if plain and tensor.itemsize <= 4 and is_describable(tensor):
            return load
    return None


def fitted(problem: Problem, table: Table) -> Tile | None:
    """The table's tile, or a smaller one that fits."""
    if (tile := table.get(problem.which, {}).get(max(problem.widths))) is None:
        return None
    if problem.widths[1] > 128:  # wide values leave no registers for the scores of more keys
        trials = [tile._replace(other=CELL)]
    elif problem.widths[0] > 128:
        trials = [tile, tile._replace(other=CELL)]
    else:
        trials = [tile, *(tile._replace(masked_stages=1, stages=n) for n in range(tile.stages, 1, -1))]
    return next((x for x in trials if _fitting_output_strips(problem, x)), None)


def strip_width(problem: Problem, tile: Tile, name: str) -> int:
    """The columns of this matrix that TMA moves at once."""
    if problem.which == "forward" and name in ("Q", "K"):
        return _key_strip(problem)
    if name in ("Out", "Spare"):
        return max(_fitting_output_strips(problem, tile), default=problem.widths[1])
    return problem.widths[name in AS_WIDE_AS_VALUES]


def _key_strip(problem: Problem) -> int:
    """Three strips save a quarter of the scores' product. With heads of 72, strips of 32 measured slower."""
    dim = problem.dims[0]
    return 32 if dim == 96 else 64 if 128 < dim <= 192 else problem.widths[0]


def _fitting_output_strips(problem: Problem, tile: Tile) -> list[int]:
    """The widths with which the tile fits shared memory. Only the forward pass of wide heads stores in parts."""
    whole = problem.widths[1]
    strips = [n for n in (256, 128, 64) if n <= whole] if max(problem.widths) > 128 else [whole]
    return [n for n in strips if _shared_bytes(problem, tile, n) * tile.residents <= SHARED_MEMORY]


def _shared_bytes(problem: Problem, tile: Tile, output_strip: int) -> int:
    """At most what a program takes, with what the driver reserves."""
    staged = problem.operands.tensors[load.value].itemsize if (load := staged_load(problem)) else 0
    stage = tile.masked_stages * tile.own * tile.other * staged
    if problem.which == "forward":
        keys, values = cdiv(problem.dims[0], _key_strip(problem)) * _key_strip(problem), problem.widths[1]
        return 2 * (tile.own * (keys + output_strip) + tile.stages * tile.other * (keys + values)) + stage + 2048
    rows, exchange = 2 * tile.own + tile.stages * tile.other, 0
    if problem.which == "all_grads":  # two slots of tiles, and no buffer of its own for the keys' gradient
        exchange = 2 * tile.own * (2 * tile.other - problem.widths[0])
    return 2 * rows * sum(problem.widths) + stage + exchange + 2048 * (1 + problem.side)
