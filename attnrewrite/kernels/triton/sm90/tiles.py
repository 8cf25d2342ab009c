"""The tiles on Hopper, measured on an H100 or H200, and how they lie in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ....spec import masks
from ....spec.expr import Expr
from ....spec.masks import matrix_loads
from ..device import next_power_of_two
from ..layout import is_describable
from ..loads import reads_rectangles
from ..problem import Problem
from ..shapes import CELL, Pass, Table, Tile

SHARED_MEMORY = 228 * 1024  # of a multiprocessor
STRIP, NARROW_STRIP = 64, 32  # the features that the copy engine moves at once

# Two warpgroups share each tile of the stream if that wastes little, and else one has its own.
TWO_WARPGROUPS: Table = {
    "forward": {128: Tile(128, 128, 4, 2, 1), 256: Tile(128, 128, 4, 2, 1)},
    "query_grad": {128: Tile(128, 64, 4, 3, 1), 256: Tile(128, 64, 4, 2, 1)},
    "key_grad": {64: Tile(128, 64, 4, 4, 2), 128: Tile(128, 64, 4, 3, 1)},
}
ONE_WARPGROUP: Table = {
    "forward": {64: Tile(64, 64, 4, 3, 2, residents=3), 128: Tile(64, 64, 4, 2, 1, residents=2)},
    "query_grad": {64: Tile(64, 64, 4, 4, 2, residents=2)},
    "key_grad": {64: Tile(64, 64, 4, 4, 2, residents=2)},
}
NARROW: Table = {"forward": {32: Tile(64, 64, 4, 3, 2, residents=4)}}  # in narrow strips, a fourth program fits
LONG_STEPS: Table = {"forward": {64: Tile(64, 128, 4, 2, 1, residents=2)}}  # with fixed lengths and no tile map
ONE_PASS: Table = {"all_grads": {64: Tile(128, 64, 4, 4, 2), 128: Tile(128, 64, 4, 3, 1)}}
RELAY: dict[Pass, Tile] = {"query_grad": Tile(64, 64, 4, 4, 2), "key_grad": Tile(64, 64, 4, 4, 2)}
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


def strip_of(problem: Problem) -> int:
    """Narrow strips are measured only in the forward pass over runs of tokens."""
    plain_order = not (problem.spec.jagged or problem.tiling.walks)
    return NARROW_STRIP if problem.which == "forward" and max(problem.widths) == NARROW_STRIP and plain_order else STRIP


def staged_load(problem: Problem) -> Expr | None:
    """A mask or bias whose tiles TMA can bring."""
    for load in matrix_loads(*problem.spec.formulas):
        tensor: Any = problem.operands.tensors[load.value]
        if reads_rectangles(load) and tensor.itemsize <= 4 and is_describable(tensor) and not problem.tiling.walks:
            return load
    return None


def parts_of(dim: int) -> tuple[int, ...]:
    """The features as the products take them: in several parts if that saves a quarter, and else padded to one."""
    strips, rest = divmod(dim - 1, STRIP)
    parts = *[STRIP] * strips, max(16, next_power_of_two(rest + 1))
    return parts if 4 * sum(parts) <= 3 * next_power_of_two(dim) else (max(16, next_power_of_two(dim)),)


def parts_in(problem: Problem) -> tuple[tuple[int, ...], ...]:
    """Of keys and of values. The sums of the one-pass scheme need whole tiles."""
    return tuple(map(parts_of, problem.widths if problem.which == "all_grads" else problem.dims))


def fitted(problem: Problem, table: Table) -> Tile | None:
    """The table's tile, or a smaller one that fits."""
    if (tile := table.get(problem.which, {}).get(max(*problem.widths, strip_of(problem)))) is None:
        return None
    if problem.widths[1] > 128:  # wide values leave no registers for the scores of more keys
        trials = [tile._replace(other=CELL)]
    elif problem.widths[0] > 128:
        trials = [tile, tile._replace(other=CELL)]
    else:
        trials = with_fewer_stages(tile)
    return fitting(problem, trials, _least_forward_bytes if problem.which == "forward" else _backward_bytes)


def with_fewer_stages(tile: Tile) -> list[Tile]:
    return [
        tile._replace(stages=n, masked_stages=m) for n in range(tile.stages, 1, -1) for m in (tile.masked_stages, 1)
    ]


def fitting(problem: Problem, trials: Iterable[Tile], size: Callable[[Problem, Tile], int]) -> Tile | None:
    """The first whose buffers fit shared memory. `size` gives their bytes."""
    return next((x for x in trials if size(problem, x) <= _room(problem, x)), None)


def least_output_width(problem: Problem) -> int:
    """Of the buffer for the output, or for the gradient of the queries. With wide heads, that may leave in strips."""
    width = problem.widths[1 if problem.which == "forward" else 0]
    return STRIP if max(problem.widths) > 128 else max(width, strip_of(problem))


def output_width(problem: Problem, tile: Tile) -> int:
    """The features of the buffer through which the output leaves. Only that of wide heads is narrower than a row."""
    room = _room(problem, tile) - _forward_bytes(problem, tile, 0)
    return max([strip_of(problem), *(n for n in (128, 256) if n <= problem.widths[1] and 2 * tile.own * n <= room)])


def query_stages(problem: Problem, tile: Tile) -> int:
    """In the forward pass. With two, an item's queries come during the item before. Only small tiles gain."""
    used = _forward_bytes(problem, tile, output_width(problem, tile))
    return 1 + (tile.own == CELL and used + 2 * tile.own * _stored_widths(problem)[0] <= _room(problem, tile))


def _room(problem: Problem, tile: Tile) -> int:
    """What is left for a program's buffers beside its mask, its barriers and vectors, and the driver's own share."""
    staged = problem.operands.tensors[load.value].itemsize if (load := staged_load(problem)) else 0
    small = 1536 + 2048 * problem.side
    return SHARED_MEMORY // tile.residents - tile.masked_stages * tile.own * tile.other * staged - small


def _stored_widths(problem: Problem) -> list[int]:
    return [len(parts) * max(parts[0], strip_of(problem)) for parts in parts_in(problem)]


def _forward_bytes(problem: Problem, tile: Tile, output: int) -> int:
    keys, values = _stored_widths(problem)
    return 2 * (tile.own * (keys + output) + tile.stages * tile.other * (keys + values))


def _least_forward_bytes(problem: Problem, tile: Tile) -> int:
    return _forward_bytes(problem, tile, least_output_width(problem))


def _backward_bytes(problem: Problem, tile: Tile) -> int:
    if max(problem.widths) > 128:  # only the gradient of the queries has such tiles
        keys, values = _stored_widths(problem)
        own = keys + 2 * values + least_output_width(problem)
        return 2 * (tile.own * own + tile.stages * tile.other * (keys + values))
    rows, exchange = 2 * tile.own + tile.stages * tile.other, 0
    if problem.which == "all_grads":  # two slots of tiles, and no buffer of its own for the keys' gradient
        exchange = 2 * tile.own * (2 * tile.other - problem.widths[0])
    return 2 * rows * sum(max(n, STRIP) for n in problem.widths) + exchange


def relay_bytes(problem: Problem, tile: Tile) -> int:
    """Beside the stages, a slot for the block's own rows, and strips for the handover and for each gradient."""
    return 2 * CELL * ((tile.stages + 1) * sum(_stored_widths(problem)) + (2 + problem.side) * STRIP)
