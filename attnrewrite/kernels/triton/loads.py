"""The kinds of load for each pair that kernels can read faster than one element at a time."""

from __future__ import annotations

from functools import lru_cache

from ...runtime.numbers import Size
from ...spec import AttentionSpec, linear
from ...spec import algebra as al
from ...spec.cells import is_constant_in_cells
from ...spec.expr import BATCH, HEAD, KEY, QUERY, Expr, const, find
from ...spec.masks import matrix_loads
from .shapes import CELL
from .skipping.tiling import tiling_of

ROW_IN_CELL, CELL_OF_QUERY = al.mod(QUERY, const(CELL)), al.floordiv(QUERY, const(CELL))


def is_aligned_key(index: Expr) -> bool:
    """Whether it is the key, perhaps moved by whole cells, and alike for all queries of a cell."""
    shift = al.sub(index, KEY)
    by_cells = all(weight % CELL == 0 for weight in linear.terms(shift).values())
    return by_cells and not shift.uses(KEY) and not find("load", shift) and is_constant_in_cells(shift, CELL)


def reads_rectangles(load: Expr) -> bool:
    """Whether the queries of a cell and a run of keys read a rectangle of the last two axes."""
    if not 2 <= len(load.args) <= 5 or any(x.uses(QUERY, KEY) for x in load.args[:-2]):
        return False
    return load.args[-2] in (QUERY, ROW_IN_CELL) and is_aligned_key(load.args[-1])


@lru_cache(maxsize=1024)
def block_loads(spec: AttentionSpec, side: int = CELL) -> list[Expr]:
    """Those that read one element for each cell of this side, as a mask of blocks does."""
    return [x for x in matrix_loads(*spec.formulas) if is_constant_in_cells(x, side)]


def scalar_loads(spec: AttentionSpec) -> list[Expr]:
    """Those that the Hopper kernels read once for a tile. Boxes do not lie in cells."""
    return [] if tiling_of(spec).walks else block_loads(spec)


def is_read_once(spec: AttentionSpec, slot: int, batch: Size, heads: Size) -> bool:
    """Whether no two scores read the same element of a captured tensor."""
    load, *others = (x for x in find("load", *spec.formulas) if x.value == slot)
    if others or spec.jagged or QUERY not in load.args or KEY not in load.args:
        return False
    folded = al.add(al.mul(BATCH, const(int(heads))), HEAD) in load.args
    return folded or all(axis in load.args or n == 1 for axis, n in ((BATCH, batch), (HEAD, heads)))
