"""Lays out a table that is indexed by the distance, as in `table[h, j - i]`, so that its tiles are plain rectangles.

All rows of cells see the same *strip* of 64 queries, each further to the left. The strip grows only linearly with the
length and stays in the cache. The kernel adds its gradient to a strip too, whose diagonals autograd then sums.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ....compat.symbols import hint, is_static
from ....spec import AttentionSpec, Operands, masks
from ....spec import algebra as al
from ....spec.distances import all_distances, follows_distance
from ....spec.expr import BATCH, HEAD, KEY, Expr, const, find, load, size
from ..loads import CELL_OF_QUERY, ROW_IN_CELL
from ..shapes import CELL
from ..skipping.tiling import tiling_of
from .slots import with_score


def with_strips_of_diagonals(spec: AttentionSpec, operands: Operands) -> tuple[AttentionSpec, Operands]:
    if not (tables := tables_for_strips(spec, operands)):
        return spec, operands
    queries, keys = operands.extents[2:]
    earlier_cells, tensors, sizes = (queries - 1) // CELL, list(operands.tensors), list(operands.sizes)
    if spec.hints.lengths:
        last_cell = const(int(hint(earlier_cells)))
    else:
        last_cell, sizes = size(len(sizes)), [*sizes, earlier_cells]
    column = al.add(KEY, al.mul(al.sub(last_cell, CELL_OF_QUERY), const(CELL)))
    distances, strips = all_distances(operands.extents, operands.tensors, operands.sizes, operands.q.device), {}
    for table in tables:
        outer = (axis if table.uses(axis) else const(0) for axis in (BATCH, HEAD))
        strips[table] = load(len(tensors), "float", (*outer, ROW_IN_CELL, column))
        tensors.append(_strip(distances(table)[:, :, 0], queries, keys).to(tensors[table.value].dtype))
    return with_score(spec, al.substitute(spec.score, strips), operands._replace(tensors=tensors, sizes=sizes))


def tables_for_strips(spec: AttentionSpec, operands: Operands) -> list[Expr]:
    return [] if is_static(queries := operands.q.size(2)) and queries <= CELL else _tables_by_distance(spec)


@lru_cache(maxsize=1024)
def _tables_by_distance(spec: AttentionSpec) -> list[Expr]:
    """Those that decide no mask. Boxes and jagged sequences have no rows of cells."""
    if spec.jagged or tiling_of(spec).walks:
        return []
    in_masks = find("load", *masks.mask_formulas(spec)) if spec.hints.frozen else []
    tables = (x for x in masks.matrix_loads(spec.score) if x.kind == "float" and x not in in_masks)
    return list(filter(follows_distance, tables))


def _strip(by_distance: Tensor, queries: Any, keys: Any) -> Tensor:
    """Each row is the one above, moved right by one. No real pair reads the places that are clamped."""
    earlier = (queries - 1) // CELL * CELL
    rows, columns = (torch.arange(n, device=by_distance.device) for n in (CELL, earlier + (keys + CELL) // CELL * CELL))
    places = (columns - rows[:, None] + (queries - 1 - earlier)).clamp(0, queries + keys - 2)
    return by_distance.index_select(2, places.flatten()).view(*by_distance.shape[:2], *places.shape)
