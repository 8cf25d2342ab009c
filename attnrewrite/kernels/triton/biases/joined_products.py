"""Joins an aligned further product to the first one, as `q . k + a . c` is the product of `[q, a]` and `[k, c]`.

That copies the keys, which pays with many queries: every scheme then takes the site, and no gradient needs atomics.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import torch

from ....compat.symbols import hint
from ....spec import AttentionSpec, Operands, masks
from ....spec import algebra as al
from ....spec.expr import BATCH, HEAD, MAX_NODES, SCORE, Expr, const, find, var, walk
from ....spec.products import FurtherProduct, further_products
from ..layout import MAX_DIM, MAX_TILE_WIDTH
from ..problem import has_wide_heads
from .slots import with_score

MIN_QUERIES = 256


def with_joined_products(spec: AttentionSpec, operands: Operands) -> tuple[AttentionSpec, Operands]:
    if not (products := products_to_join(spec, operands)):
        return spec, operands

    def joined(x: torch.Tensor, side: int) -> torch.Tensor:
        factors = (operands.tensors[y.factors[side].slot][: x.size(0), : x.size(1)] for y in products)
        return torch.cat([x, *(y.expand(*x.shape[:3], -1) for y in factors)], 3)

    spec = without(spec, products)
    return with_score(spec, spec.score, operands._replace(q=joined(operands.q, 0), k=joined(operands.k, 1)))


def without(spec: AttentionSpec, products: list[FurtherProduct]) -> AttentionSpec:
    score = al.substitute(spec.score, {x.formula: al.ZERO for x in products})
    return spec.with_formulas(score, *spec.all_formulas[1:])


def products_to_join(spec: AttentionSpec, operands: Operands) -> list[FurtherProduct]:
    (q, k), zero = operands[:2], const(0)
    found, width = [], hint(q.size(3))
    key_heads = (zero, al.floordiv(HEAD, const(hint(q.size(1)) // hint(k.size(1)))))
    for product in further_products(spec.score) if hint(q.size(2)) >= MIN_QUERIES else ():
        (a, c), features = product.factors, product.features(operands.tensors)
        broadcast = a.head in (zero, HEAD) and c.head in key_heads and {a.batch, c.batch} <= {zero, BATCH}
        fits = broadcast and width + features <= (MAX_DIM if has_wide_heads(operands) else MAX_TILE_WIDTH)
        if fits and not product.by_distance and _counts_like_the_score(spec.score, product.formula):
            found.append(product)
            width += features
    return found


def _counts_like_the_score(score: Expr, product: Expr) -> bool:
    """Whether the formula depends on `q . k` and the product only through their sum."""
    for total in (x for x in walk(score) if x.op == "add" and x.kind == "float"):
        gains = dict(_gains(total))
        if SCORE in gains and gains.pop(SCORE) == gains.pop(product, None):
            others = [*gains, al.substitute(score, {total: var("total", "float")})]
            return not any(x.uses(SCORE) for x in others) and product not in find("dot", *others)
    return False


@lru_cache(maxsize=MAX_NODES)
def _gains(x: Expr) -> Mapping[Expr, float]:
    """The terms of a sum with their constant factors."""
    gain, rest = masks.factor(x)
    if rest.op != "add":
        return {rest: gain}
    left, right = map(_gains, rest.args)
    return {term: (left.get(term, 0.0) + right.get(term, 0.0)) * gain for term in (*left, *right)}
