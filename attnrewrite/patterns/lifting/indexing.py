"""Operators whose elements depend on their own position: ranges, triangles, slices and gathers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx

from ...capture import calls
from ...capture.calls import example
from ...compat.symbols import always
from ...compat.unbacked import depends_on_data
from ...spec import algebra as al
from ...spec import linear
from ...spec.elementwise import kind_of
from ...spec.expr import Expr, const
from .coords import Coord, Sizes, join
from .digits import Index, broadcast, extent, flat, put, regroup, same
from .pointwise import convert
from .views import RESHAPES

Named = dict[str, Any]


class Inputs(Protocol):
    """How a rule reads its operator's arguments as formulas. See `Lifter`."""

    sizes: Sizes
    extents: dict[Expr, Expr]

    def lift(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr: ...
    def number(self, argument: Any) -> Expr: ...
    def size(self, value: Any) -> Expr | None: ...
    def position(self, node: fx.Node, reader: fx.Node, index: Index[Coord], size: Any) -> Expr | None: ...


def _arange(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    limits = [example(a.get(name, default)) for name, default in (("start", 0), ("step", 1))]
    limits = [int(x) if isinstance(x, float) and x.is_integer() else x for x in limits]
    dtype = example(node).dtype
    if not all(isinstance(x, int | torch.SymInt) for x in limits) or dtype.itemsize < 4:
        return None
    start, step = map(lifter.size, limits)
    if not (start and step) or not (linear.is_modest(start) and linear.is_modest(step)):
        return None
    element = al.add(start, al.mul(join(index[0]), step))
    if dtype.is_floating_point:
        return None if linear.may_overflow(element) else al.to_kind(element, "float")
    return convert(element, None, dtype)


def _eye(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr:
    return al.to_kind(al.eq(join(index[0]), join(index[1])), kind_of(example(node).dtype))


def _triangle(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr:
    distance, diagonal = al.sub(join(index[-1]), join(index[-2])), lifter.number(a["diagonal"])
    inside = al.le(distance, diagonal) if "tril" in calls.name_of(node) else al.le(diagonal, distance)
    x = lifter.lift(a["input"], node, index)
    return al.where(inside, x, al.to_kind(const(0), x.kind))


def _put_under_mask(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    """`x[mask] = number`"""
    masks = [(dim, x) for dim, x in enumerate(a["indices"]) if x is not None]
    if len(masks) != 1 or a["accumulate"] or example(a["values"]).ndim or example(masks[0][1]).dtype != torch.bool:
        return None
    dim, mask = masks[0]
    cond = lifter.lift(mask, node, index[dim : dim + example(mask).ndim])
    return al.where(cond, lifter.lift(a["values"], node, ()), lifter.lift(a["input"], node, index))


def _at(lifter: Inputs, node: fx.Node, source: fx.Node, index: Index[Coord], dim: int, position: Expr) -> Expr:
    return lifter.lift(source, node, put(index, dim, lifter.sizes.digits(position, example(source).shape[dim])))


def _start(lifter: Inputs, start: Any, size: Any) -> Expr | None:
    """A Python slice's start as a position."""
    start = 0 if start is None else example(start)
    if isinstance(start, torch.Tensor) or (depends_on_data(start) and not always(start >= 0)):
        return None
    return lifter.size(start if start >= 0 else torch.sym_max(start + size, 0))


def _slice(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    start = _start(lifter, a["start"], example(a["input"]).shape[a["dim"]])
    offset = al.mul(join(index[a["dim"]]), lifter.number(a.get("step", 1)))
    return start and _at(lifter, node, a["input"], index, a["dim"], al.add(start, offset))


def _select(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    dim = a["dim"] % (len(index) + 1)
    position = _start(lifter, a["index"], example(a["input"]).shape[dim])
    return position and _at(lifter, node, a["input"], (*index[:dim], (), *index[dim:]), dim, position)


def _diff(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    dtype, dim = example(node).dtype, a["dim"]
    if a["n"] != 1 or a["prepend"] is not None or a["append"] is not None or kind_of(dtype) != "int":
        return None
    later, earlier = (_at(lifter, node, a["input"], index, dim, al.add(join(index[dim]), const(n))) for n in (1, 0))
    return convert(al.sub(later, earlier), None, dtype)


def _flip(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr:
    for dim in a["dims"] if index else ():
        size = example(node).shape[dim]
        index = put(index, dim, lifter.sizes.digits(al.sub(lifter.sizes(size - 1), join(index[dim])), size))
    return lifter.lift(a["input"], node, index)


def _reshape(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    """A reshape across the borders of digits."""
    whole = regroup(lifter.sizes.digits(join(flat(index)), extent(flat(index))), example(a["input"]).shape)
    same_bits = example(a["input"]).dtype == example(node).dtype
    return lifter.lift(a["input"], node, whole) if whole is not None and same_bits else None


def gather(lifter: Inputs, node: fx.Node, source: fx.Node, pickers: list[Any], index: Index[Coord]) -> Expr | None:
    """Advanced indexing, for index tensors side by side whose values are formulas that provably stay in range."""
    dims = [dim for dim, x in enumerate(pickers) if x is not None]
    if dims != list(range(dims[0], dims[-1] + 1)) or any(example(pickers[dim]).dtype.itemsize < 4 for dim in dims):
        return None
    end = dims[0] + max(example(pickers[dim]).ndim for dim in dims)
    picked = []
    for dim in dims:
        size, at = example(source).shape[dim], broadcast(index[dims[0] : end], example(pickers[dim]).shape)
        if not (position := lifter.position(pickers[dim], node, at, size)):
            return None
        picked.append(lifter.sizes.digits(position, size))
    return lifter.lift(source, node, (*index[: dims[0]], *picked, *index[end:]))


def in_range(position: Expr, size: Expr, extents: dict[Expr, Expr]) -> bool:
    clamped = position.op == "maximum" and position.args[1] is const(0) and position.args[0].op == "minimum"
    if clamped and position.args[0].args[1] is al.sub(size, const(1)):
        return True
    low, high = linear.bounds(position, {x: n.value for x, n in extents.items() if n.is_const})
    if size.is_const and 0 <= low <= high < size.value:
        return True
    weights = linear.terms(position)
    if any(x.variables and x not in extents for x in weights):
        return False
    least, most = (
        al.substitute(
            position, {x: al.sub(n, const(1)) if sign * weights.get(x, 0) > 0 else const(0) for x, n in extents.items()}
        )
        for sign in (-1, 1)
    )
    return linear.nonnegative(least) and linear.nonnegative(al.sub(al.sub(size, const(1)), most))


def _embedding(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    plain_gradient = a["padding_idx"] < 0 and not a["scale_grad_by_freq"] and not a["sparse"]
    return gather(lifter, node, a["weight"], [a["indices"]], index) if plain_gradient else None


def _index_select(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    return gather(lifter, node, a["input"], [None] * (a["dim"] % len(index)) + [a["index"]], index)


def _gather_along(lifter: Inputs, node: fx.Node, a: Named, index: Index[Coord]) -> Expr | None:
    shape, dim = example(a["input"]).shape, a["dim"] % len(index)
    others_whole = all(n == dim or same(size, example(node).size(n)) for n, size in enumerate(shape))
    if not others_whole or not (position := lifter.position(a["index"], node, index, shape[dim])):
        return None
    return lifter.lift(a["input"], node, put(index, dim, lifter.sizes.digits(position, shape[dim])))


# Not among `RULES`: a mask or a bias that these build is loaded as it is, unless it follows from the distance.
GATHER_RULES = {"index_select": _index_select, "gather": _gather_along}
RULES: dict[str, Callable[[Inputs, fx.Node, Named, Index[Coord]], Expr | None]] = {
    "arange": _arange,
    "eye": _eye,
    "tril": _triangle,
    "triu": _triangle,
    "index_put": _put_under_mask,
    "slice": _slice,
    "narrow": _slice,
    "select": _select,
    "flip": _flip,
    "diff": _diff,
    **dict.fromkeys(RESHAPES, _reshape),
    "index": lambda lifter, node, a, index: gather(lifter, node, a["input"], a["indices"], index),
    "embedding": _embedding,
}
