"""What the further products of a score ask of the portable schemes' tiles."""

from __future__ import annotations

import math

from ....runtime.faults import Rejected
from ....spec import AttentionSpec, Operands
from ....spec.expr import HEAD
from ....spec.products import further_products, holds_products
from ..problem import Problem
from ..shapes import CELL, Tile

MAX_FEATURES = 256
FEW_FEATURES = 64  # of all tables together. With more, registers spill and a second stage leaves room for one program


def has_tables(spec: AttentionSpec) -> bool:
    """Whether it has a product by distance. That needs square tiles whose rows are one run of tokens."""
    return any(x.by_distance for x in further_products(spec.score))


def table_features(spec: AttentionSpec, operands: Operands) -> int:
    """Of all products by distance together."""
    return sum(x.features(operands.tensors) for x in further_products(spec.score) if x.by_distance)


def fitted(problem: Problem, tile: Tile, shared_operands: bool) -> Tile:
    """Each stage holds blocks of the factors too. The choices are measured on an H100.

    With `shared_operands`, products read shared memory. Elsewhere their operands need registers, so tiles are smaller.
    """
    if not holds_products(problem.spec.score):
        return tile
    tile = tile._replace(stages=min(tile.stages, 2), registers=0)
    if not (features := table_features(problem.spec, problem.operands)):
        return tile
    has_room = shared_operands or (problem.which == "forward" and features <= FEW_FEATURES)
    side = min(tile.other, CELL if has_room else CELL // 2)
    tile = tile._replace(own=side, other=side, warps=4)
    if features <= FEW_FEATURES:
        return tile
    return tile._replace(warps=8) if problem.which == "query_grad" and tile.own == CELL else tile._replace(stages=1)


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
