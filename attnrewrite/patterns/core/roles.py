"""Gives every axis of the two products a role: batch, head, query, key or feature."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import fx

from ...capture.calls import example
from ...capture.program import CANCELS
from ...spec.expr import POSITION, Expr
from ..lifting.coords import Coord, Sizes
from ..lifting.digits import Axis, Index, check_head_sizes, extent, flat, head_size, leaves, regroup
from ..mismatch import Mismatch
from .operands import Operand, peel
from .path import ScorePath
from .products import Product

Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Roles:
    q: Operand
    k: Operand
    v: Operand
    scores: Index[Axis]  # of the first product
    weights: Index[Axis]  # of the operand that the second product takes
    result: Index[Axis]
    batch: Axes
    kv_head: Axes
    group: Axes  # the query heads that share a key head
    query: Axes
    key: Axes
    feature: Axes
    value_feature: Axes

    @property
    def scale(self) -> float:
        return self.q.scale * self.k.scale

    @property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, (self.q.dtype, self.k.dtype, self.v.dtype))

    @property
    def positions(self) -> dict[Expr, Axes]:
        return dict(zip(POSITION, (self.batch, self.kv_head + self.group, self.query, self.key), strict=True))

    def extents(self, sizes: Sizes) -> dict[Expr, Expr]:
        return {variable: sizes(extent(axes)) for variable, axes in self.positions.items()}

    def coords(self, sizes: Sizes) -> dict[Axis, Coord]:
        """Each axis of the weights as a formula of b, h, i and j."""
        coords: dict[Axis, Coord] = {}
        for variable, axes in self.positions.items():
            coords |= self.spread(sizes, variable, axes)
        return coords

    @staticmethod
    def spread(sizes: Sizes, position: Expr, axes: Axes) -> dict[Axis, Coord]:
        """The digits of a position along these axes."""
        parts = regroup(sizes.digits(position, extent(axes)), [axis.size for axis in axes])
        assert parts is not None
        return {axis: coord for axis, (coord,) in zip(axes, parts, strict=True)}

    @staticmethod
    def locate(index: Index[Axis], coords: Mapping[Axis, Coord]) -> Index[Coord]:
        return tuple(tuple(coords[axis] for axis in leaves(digits)) for digits in index)


def assign_roles(path: ScorePath, first: Product, second: Product, side: int) -> Roles:
    """`side` says which operand of the second product holds the weights."""
    program, site = path.program, second.node
    axes = {label: (Axis(size),) for label, size in second.sizes().items()}
    result = tuple(axes.get(label, ()) for label in second.result)
    weights, values = second.operand_index(side, axes), second.operand_index(1 - side, axes)
    keys = [axis for label, (axis,) in axes.items() if label not in second.result]
    if not keys:
        raise Mismatch(site, "has a single key, which leaves nothing to fuse")
    scores = path.follow(second.operands[side], second.reader, weights)

    summed = {label: size for label, size in first.sizes().items() if label not in first.result}
    value_size = extent(axis for axis in flat(result) if axis not in flat(weights))
    check_head_sizes([math.prod(summed.values()), value_size], extent(keys), site)
    features = {label: (Axis(head_size(size, site)),) for label, size in summed.items()}
    digits = features | dict(zip(first.result, scores, strict=True))
    pair = [Operand(x, first.operand_index(n, digits), example(first.node).dtype) for n, x in enumerate(first.operands)]
    q, k = sorted(pair, key=lambda x: len(set(leaves(keys)) & set(x.axes)))
    v = Operand(second.operands[1 - side], values, example(site).dtype)
    key, feature = set(leaves(keys)), set(flat(tuple(features.values())))
    if key & set(q.axes) or not key <= set(k.axes) & set(v.axes):
        raise Mismatch(site, "sums over an axis that is not the keys of the first product")
    if not feature <= set(q.axes) & set(k.axes):
        raise Mismatch(first.node, "sums over an axis that only one of its operands has")
    q, k = (peel(program, x, first.reader, site, scales=True) for x in (q, k))
    if CANCELS not in site.meta:  # or the gradient must reach the float32 values
        v = replace(peel(program, v, second.reader, site, scales=False), dtype=v.dtype)  # for the weights' precision
    return sort_axes(first.node, (q, k, v), scores, weights, result, leaves(keys), flat(tuple(features.values())))


def sort_axes(
    first: fx.Node,
    qkv: tuple[Operand, Operand, Operand],
    scores: Index[Axis],
    weights: Index[Axis],
    result: Index[Axis],
    key: Axes,
    feature: Axes,
) -> Roles:
    """Axes that the keys or values have are batch or KV heads. The others are queries, or the heads of a GQA group."""
    q, k, v = qkv
    rest = [axis for axis in flat(weights) if axis not in key]
    free = [axis for axis in rest if axis not in k.axes + v.axes]
    whole_dims = [dim for dim in map(leaves, scores) if dim and set(dim) <= set(free)]
    query = whole_dims[-1] if whole_dims else tuple(free)
    shared = [axis for axis in rest if axis not in free]
    if not query and any((axis in k.axes) != (axis in v.axes) for axis in shared):
        raise Mismatch(first, "mixes scores instead of making them, as heads that talk to each other do")
    leads = len(shared) == 1 and shared[0] in leaves(weights[0])
    kv_head = () if leads else tuple(shared[-1:])
    return Roles(
        q,
        k,
        v,
        scores,
        weights,
        result,
        batch=tuple(axis for axis in shared if axis not in kv_head),
        kv_head=kv_head,
        group=tuple(axis for axis in free if axis not in query),
        query=query,
        key=key,
        feature=feature,
        value_feature=tuple(axis for axis in flat(result) if axis not in flat(weights)),
    )
