"""What the further products of a score ask of the portable schemes' tiles."""

from __future__ import annotations

import math

from ....runtime.faults import Rejected
from ....spec import AttentionSpec
from ....spec.expr import HEAD
from ....spec.products import further_products, holds_products
from ..problem import Problem
from ..shapes import CELL, Pass, Tile

MAX_FEATURES = 256
STAGES: dict[Pass, int] = {"forward": 2, "query_grad": 2, "key_grad": 2}  # each holds blocks of the factors too


def has_tables(spec: AttentionSpec) -> bool:
    """Whether it has a product by distance. That needs square tiles whose rows are one run of tokens."""
    return any(x.by_distance for x in further_products(spec.score))


def fitted(problem: Problem, tile: Tile) -> Tile:
    if not holds_products(problem.spec.score):
        return tile
    tile = tile._replace(stages=min(tile.stages, STAGES[problem.which]), registers=0)
    side = min(tile.own, tile.other, CELL)
    return tile._replace(own=side, other=side, warps=4) if has_tables(problem.spec) else tile


def check(problem: Problem, tile: Tile) -> None:
    if has_tables(problem.spec) and tile.own != tile.other:
        raise Rejected("a product by distance needs a square tile")


def heads_that_share(spec: AttentionSpec, group: int) -> int:
    """How many neighbours among a group of query heads read the same factors for their keys."""
    for head in (x.by_key.head for x in further_products(spec.score) if x.by_key):
        if head.uses(HEAD):
            is_grouped = head.op == "floordiv" and head.args[0] is HEAD and head.args[1].is_const
            group = math.gcd(group, head.args[1].value) if is_grouped else 1
    return group
