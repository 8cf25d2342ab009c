"""Finds the biases of a reading that come from further products, and puts those into its score.

The product may be aligned with the scores, or reach them through a shift or a gather by the distance.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import permutations
from typing import Any, cast

import torch
from torch import fx

from ...capture import Program, calls, liveness
from ...capture.calls import example
from ...capture.sizes import size_node
from ...compat.symbols import hint, is_static
from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.expr import FEATURE, KEY, QUERY, SCORE, Expr, const, find, is_pairwise, walk
from ...spec.products import dot, holds_products
from ..core.candidates import LAYERS, PRODUCTS
from ..core.operands import Operand
from ..core.products import Product, read_product
from ..core.reading import Reading
from ..lifting import distances, pointwise, views
from ..lifting.coords import Coord, join
from ..lifting.digits import Index, extent, flat, head_size, is_one, put, regroup, same
from ..lifting.lift import Lifter
from ..lifting.shifts import Shifts
from ..mismatch import Mismatch
from .factors import factor_of

SUMS_OF_PRODUCTS = PRODUCTS | {"sum"}
MAX_PRODUCTS = 4
MAX_STEPS = 200  # that are searched behind a bias
MAX_DIGITS = 3  # of one dimension of a bias


def with_products(program: Program, reading: Reading) -> tuple[Reading, set[fx.Node]] | None:
    """The same attention, and the nodes that it makes redundant: each further product and all that follows from it."""
    spec, lifter = reading.spec, _ProductLifter(program, reading)
    decisive = find("load", spec.mask, spec.gate, reading.sink or al.ZERO, *_conditions(spec.score))
    changes = {}
    for bias in find("load", spec.score):
        fills_rows = bias.uses(KEY) and (is_pairwise(bias) or is_one(extent(reading.roles.query)))
        if fills_rows and bias not in decisive and _may_follow_a_product(program, reading.captured[bias.value]):
            with suppress(Mismatch):
                if holds_products(formula := lifter.again(bias)):
                    changes[bias] = formula
    if not changes or _narrows_a_product(score := al.substitute(spec.score, changes), reading.roles.dtype):
        return None
    score = al.transform(score, _unrounded)
    if len(dots := find("dot", score)) > MAX_PRODUCTS or holds_products(*_conditions(score)):
        return None
    if spec.fill_dtype and _hides_a_fill(score):
        return None
    spec = masks.normalise(replace(spec, score=score)).with_hints(gathers=len(lifter.gathered.intersection(dots)))
    redundant = set().union(*(lifter.derived[x] for x in dots))
    read = (lifter.captured[x.value] for x in find("load", *spec.formulas, reading.sink or al.ZERO))
    operands = (x.node for x in (reading.roles.q, reading.roles.k, reading.roles.v))
    if redundant.intersection(map(program.current, (*read, *operands))):
        return None
    return replace(reading, spec=spec, captured=lifter.captured), redundant


def _may_follow_a_product(program: Program, bias: fx.Node) -> bool:
    """By the names of the steps that lead to it, which spares most biases a second lifting."""
    seen, pending = set[fx.Node](), [program.current(bias)]
    while pending and len(seen) < MAX_STEPS:
        if (node := pending.pop(0)) in seen or not node.op.startswith("call") or calls.name_of(node) in LAYERS:
            continue
        if calls.name_of(node) in SUMS_OF_PRODUCTS:
            return True
        seen.add(node)
        pending += (*calls.data_inputs(node), *program.writers(node))
    return False


def _conditions(score: Expr) -> list[Expr]:
    return [x for x in walk(score) if x.kind != "float"]


def _narrows_a_product(score: Expr, dtype: torch.dtype) -> bool:
    """Whether the code casts it to another half precision than the attention has. That is no mere rounding error."""
    return any(x.op == "round" and getattr(torch, x.value) != dtype and holds_products(x) for x in walk(score))


def _unrounded(x: Expr) -> Expr:
    """Eager rounds a product and its scaled sums to half precision, and a kernel need not. Beside a fill it must."""
    return x.args[0] if x.op == "round" and holds_products(x) and not _may_hold_a_fill(x) else x


def _may_hold_a_fill(x: Expr) -> bool:
    return any(map(masks.is_fill, walk(x))) or any(y.uses(KEY) and not y.uses(FEATURE) for y in find("load", x))


def _hides_a_fill(score: Expr) -> bool:
    """`masks.logit` rounds the sum with a fill as eager does, but looks for none in the same term as a product."""
    sides = (y for x in walk(score) if x.op == "add" and x.uses(SCORE) for y in x.args if not y.uses(SCORE))
    return any(holds_products(term) and _may_hold_a_fill(term) for x in sides for term in al.operands("add", x))


def _band_of(spec: AttentionSpec) -> masks.Band:
    """Outside it, the score is masked or replaced by a fill."""
    keep, score = spec.mask, spec.score
    while (score := masks.factor(score)[1]).op == "where" and score.args[2].is_const:
        keep, score = al.and_(keep, score.args[0]), score.args[1]
    return masks.split_band(keep)[0]


class _ProductLifter(Lifter):
    """It also looks through products, and through the shifts and gathers behind them."""

    def __init__(self, program: Program, reading: Reading) -> None:
        roles, sizes = reading.roles, reading.sizes
        super().__init__(program, reading.second, sizes, roles.extents(sizes))
        self.captured, self.dtype = list(reading.captured), roles.dtype
        self.derived: dict[Expr, set[fx.Node]] = {}  # for each product, the nodes that hold its data
        self.gathered: set[Expr] = set()
        self._coords = list(roles.coords(sizes).values())
        lengths = extent(roles.query), extent(roles.key)
        value_of = cache(lambda symbol: example(size_node(program, symbol, self.site)))
        self._shifts = Shifts(sizes, value_of, lengths, _band_of(reading.spec))

    def again(self, bias: Expr) -> Expr:
        """Lifts what was loaded."""
        node = self.program.current(self.captured[bias.value])
        return self.lift(node, self.site, tuple(map(self._digits, bias.args, example(node).shape)))

    def _digits(self, position: Expr, size: Any) -> tuple[Coord, ...]:
        """Takes `b * heads + h` apart again, so that views can."""
        coords = [x for x in self._coords if x.position.variables <= position.variables]
        orders = (order for n in range(2, MAX_DIGITS + 1) for order in permutations(coords, n))
        fitting = (x for x in orders if join(x) is position and same(extent(x), size))
        return next(fitting, self.sizes.digits(position, size))

    def position(self, node: fx.Node, reader: fx.Node, index: Index[Coord], size: Any) -> Expr | None:
        return super().position(node, reader, index, size) or distances.position_by_distance(
            self, node, reader, index, size
        )

    def step(self, node: fx.Node, index: Index[Coord], exact: bool) -> Expr | None:
        name, named = pointwise.functional_name(node), calls.arguments(node)
        if name in SUMS_OF_PRODUCTS:
            return self._product(read_product(self.program, node), index)
        if name in distances.LOOKUPS:
            formula = distances.LOOKUPS[name](self, node, named, index)
            self.gathered.update(find("dot", formula or al.ZERO))
            return self._only_products(formula)
        if source := self._before_a_shift(node, name, index):
            return self._only_products(self.lift(source[0], node, source[1]))
        return super().step(node, index, exact)

    def _is_worth_inlining(self, node: fx.Node, index: Index[Coord], formula: Expr) -> bool:
        has_float64 = any(getattr(example(x), "dtype", None) == torch.float64 for x in (node, *node.all_input_nodes))
        return not has_float64 if holds_products(formula) else super()._is_worth_inlining(node, index, formula)

    def _only_products(self, formula: Expr | None) -> Expr | None:
        """Any other load at a shifted position would be slow, and might be out of range for a masked pair."""
        return formula if formula and holds_products(formula) and not masks.matrix_loads(_outside(formula)) else None

    def _before_a_shift(self, node: fx.Node, name: str, index: Index[Coord]) -> tuple[fx.Node, Index[Coord]] | None:
        """The input and the index in it, for a reshape across rows, a pad or a concatenation."""
        named = calls.arguments(node)
        if name in views.RESHAPES and views.is_view(node):
            shape = example(named["input"]).shape
            inner = None if _keeps_rows(index, shape) else self._shifts.before_reshape(index, shape)
            return (named["input"], inner) if inner else None
        if name in ("pad", "constant_pad_nd"):
            starts = {-1 - n: example(x) for n, x in enumerate(named["pad"][::2])}
            return self._inside(named["input"], index, starts)
        start, dim = 0, named.get("dim", 0)
        for part in named["tensors"] if name in ("cat", "concat", "concatenate") else ():
            if example(part).ndim != len(index) or example(part).dtype != example(node).dtype:
                break
            if found := self._inside(part, index, {dim: start}):
                return found
            start += example(part).size(dim)
        return None

    def _inside(
        self, part: fx.Node, index: Index[Coord], starts: dict[int, Any]
    ) -> tuple[fx.Node, Index[Coord]] | None:
        """The index in a part of a tensor that starts there, if all pairs lie in it."""
        for dim, start in starts.items():
            size, position = example(part).size(dim), al.sub(join(index[dim]), self.sizes(start))
            if self.sizes(size) is not self.sizes(extent(index[dim])) or self.sizes(start) is not const(0):
                if not self._shifts.is_within(position, size):
                    return None
                index = put(index, dim, self.sizes.digits(position, size))
        return part, index

    def _product(self, product: Product, index: Index[Coord]) -> Expr | None:
        node, dtype = product.node, example(product.node).dtype
        summed = {label: n for label, n in product.sizes().items() if label not in product.result}
        features = [head_size(n, self.site) for n in summed.values()]
        if product.bias is not None or not features or not all(map(is_static, features)):
            return None
        if not dtype.is_floating_point or not self.looks_through(product.reader):
            return None
        derived, way_out = liveness.derived_from(self.program, node, [self.site])
        if way_out:
            return None
        parts = regroup(self.sizes.digits(FEATURE, math.prod(features)), features)
        digits = dict(zip(product.result, index, strict=True)) | dict(zip(summed, parts or (), strict=True))
        factors, is_partial = [], self._shifts.band != masks.Band()
        for side, operand in enumerate(product.operands):
            whole = Operand(operand, cast(Any, product.operand_index(side, digits)), dtype)
            found = factor_of(self, whole, product.reader, self.dtype, is_partial)
            if not found or torch.promote_types(found[1], self.dtype) != self.dtype:
                return None
            factors.append(found[0])
        rows = {x.row for x in factors}
        if len(rows) < 2 or (rows != {QUERY, KEY} and torch.promote_types(dtype, self.dtype) != self.dtype):
            return None  # the kernels round a product by distance to their own dtype
        self.derived[formula := dot(*factors)] = derived
        if rows != {QUERY, KEY} and not any(is_pairwise(x.position) for x in flat(index)):  # its table was looked up
            self.gathered.add(formula)
        return formula


def _keeps_rows(index: Index[Coord], shape: Sequence[Any]) -> bool:
    """Whether a reshape only regroups digits, without splitting those of `i` and `j`. It adds no guard."""
    borders = {hint(math.prod(shape[:dim])) for dim in range(len(shape))}
    digits = flat(index)
    starts = [hint(extent(digits[:n])) for n in range(len(digits) + 1)]
    spans = (starts[n : n + 2] for n, x in enumerate(digits) if x.position.uses(QUERY, KEY))
    return not any(start < border < end for start, end in spans for border in borders)


def _outside(formula: Expr) -> Expr:
    return al.substitute(formula, dict.fromkeys(find("dot", formula), SCORE))
