"""Further products in a score, beside `q . k`, which a kernel computes for each tile.

In a formula, one is `dot(x, y)` of two loads `tensor[batch, head, row, FEATURE]`, its *factors*. Their tensors have
four axes and the dtype of the queries. `batch` is a formula of `b`, and `head` one of `h` such as `h // 4` or 0.
The rows are:

    aligned       i and j                    as in the rotary part of latent attention
    by distance   i and j - i + queries - 1  as in Transformer-XL, or j and that distance, as in DeBERTa's p2c

Only the score holds them, and never under a comparison, with jagged sequences or pages, or in a stored program.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .expr import FEATURE, KEY, QUERY, Expr, find, load


class Factor(NamedTuple):
    slot: int
    batch: Expr
    head: Expr
    row: Expr

    @property
    def load(self) -> Expr:
        return load(self.slot, "float", (self.batch, self.head, self.row, FEATURE))


class FurtherProduct(NamedTuple):
    """It has exactly two of the three factors."""

    formula: Expr  # as it stands in the score
    by_query: Factor | None
    by_key: Factor | None
    by_distance: Factor | None

    @property
    def factors(self) -> list[Factor]:
        """In the order of the fields."""
        return [x for x in (self.by_query, self.by_key, self.by_distance) if x]

    def features(self, tensors: Sequence[Any]) -> int:
        """Given the captured tensors. The matcher takes only a fixed number."""
        return int(tensors[self.factors[0].slot].size(3))


def dot(x: Factor, y: Factor) -> Expr:
    ordered = sorted((x, y), key=lambda factor: (factor.row is not QUERY, factor.row is not KEY))
    return Expr("dot", "float", tuple(factor.load for factor in ordered))


def holds_products(*formulas: Expr) -> bool:
    return any("dot" in x.operators for x in formulas)


@lru_cache(maxsize=1024)
def further_products(score: Expr) -> tuple[FurtherProduct, ...]:
    return tuple(map(read_dot, find("dot", score)))


def read_dot(formula: Expr) -> FurtherProduct:
    factors = {x.args[2]: Factor(x.value, *x.args[:3]) for x in formula.args}
    return FurtherProduct(formula, factors.pop(QUERY, None), factors.pop(KEY, None), next(iter(factors.values()), None))


def factor_slots(score: Expr) -> set[int]:
    return {x.slot for product in further_products(score) for x in product.factors}
