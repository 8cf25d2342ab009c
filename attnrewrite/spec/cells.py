"""Formulas that are the same all over each square cell of pairs, as `blocks[h, i // 128, j // 128]` is."""

from __future__ import annotations

from functools import lru_cache

from . import algebra as al
from .expr import KEY, MAX_NODES, QUERY, Expr, find, var


@lru_cache(maxsize=MAX_NODES)
def is_constant_in_cells(x: Expr, side: int) -> bool:
    quotients = (y for y in find("floordiv", x) if y.args[0] in (QUERY, KEY) and y.args[1].is_const)
    coarse = {y: var(f"cell{n}") for n, y in enumerate(quotients) if y.args[1].value % side == 0}
    return not al.substitute(x, coarse).uses(QUERY, KEY)
