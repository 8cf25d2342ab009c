"""Floats that hold whole numbers exactly, such as the distances between the elements of a float `arange`."""

from __future__ import annotations

from functools import lru_cache

from . import algebra as al
from . import linear
from .expr import MAX_NODES, Expr, const

EXACT_IN_FLOAT32 = 2**24
SAME_ON_INTEGERS = {"add": "add", "mul": "mul", "abs": "abs", "maximum": "maximum", "minimum": "minimum"}
SAME_ON_INTEGERS |= {"clamp_min": "maximum"}


@lru_cache(maxsize=MAX_NODES)
def as_integer(x: Expr) -> Expr | None:
    """An integer formula that equals a float one, if no step of that can round."""
    if x.kind != "float":
        return None
    found = None
    if x.op == "to_float":
        found = x.args[0]
    elif x.is_const and x.value.is_integer() and abs(x.value) <= EXACT_IN_FLOAT32:
        found = const(int(x.value))
    elif x.op in SAME_ON_INTEGERS and len(args := [y for y in map(as_integer, x.args) if y]) == len(x.args):
        op = SAME_ON_INTEGERS[x.op]
        found = al.BUILDERS[op](*args) if op in al.BUILDERS else al.apply(op, *args)
    return found if found and max(map(abs, linear.magnitudes(found))) <= EXACT_IN_FLOAT32 else None
