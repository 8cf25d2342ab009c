"""Recognises a bias as FlashAttention's ALiBi, which is `-slope * |i + keys - queries - j|`."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ...spec import algebra as al
from ...spec import linear
from ...spec.expr import KEY, QUERY, Expr, const


class Alibi(NamedTuple):
    slope: Expr  # of batch and head
    centre: Expr | None  # the `j - i` that the distance counts from; None if the bias only rises with `j`


@lru_cache(maxsize=256)
def read_alibi(bias: Expr) -> Alibi | None:
    """Also reads `slope * j`: under a causal mask that is ALiBi plus a constant in each row, which softmax ignores."""
    factors = al.operands("mul", bias)
    varying = [x for x in factors if x.uses(QUERY, KEY)]
    if len(varying) != 1 or (integer := _as_integer(varying[0])) is None:
        return None
    slope, terms = al.ONE, linear.terms(integer)
    for factor in factors:
        slope = slope if factor is varying[0] else al.mul(slope, factor)
    by_key = [x for x in terms if x.uses(KEY)]
    if len(by_key) != 1:
        return None
    term, slope = by_key[0], al.mul(slope, const(float(terms[by_key[0]])))
    if term is KEY:
        return Alibi(slope, None)
    if term.op == "abs":
        for distance in (term.args[0], al.neg(term.args[0])):
            centre = al.sub(al.sub(KEY, QUERY), distance)
            if all(x is linear.INT_ONE or x.op == "size" for x in linear.terms(centre)):
                return Alibi(al.neg(slope), centre)
    return None


def _as_integer(x: Expr) -> Expr | None:
    if x.op == "abs" and (inner := _as_integer(x.args[0])):
        return al.apply("abs", inner)
    return x.args[0] if x.op == "to_float" else None
