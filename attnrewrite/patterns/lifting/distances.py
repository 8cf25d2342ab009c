"""Computes a bias once for each distance where it follows from that alone, as T5's table of buckets does.

No formula can hold such steps as `log(distance).long()`, whose last bit counts. So PyTorch's own operators run on a
vector of all distances instead of on the matrix of all pairs, and the kernel loads from that vector.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, fx

from ...capture import Program, calls, dtensors
from ...capture.calls import example
from ...capture.sizes import size_node
from ...compat.symbols import hint
from ...spec import algebra as al
from ...spec import linear
from ...spec.distances import all_distances, follows_distance
from ...spec.elementwise import kind_of
from ...spec.evaluate import evaluate_size
from ...spec.expr import BATCH, HEAD, KEY, POSITION, QUERY, Expr, const, find, load, var
from . import indexing, pointwise, views
from .coords import Coord
from .digits import Index, broadcast, flat, is_one

MAX_STEPS = 64
LOOKUPS = {name: indexing.RULES[name] for name in ("index", "embedding")} | indexing.GATHER_RULES
UNTAGGED = "where", "floor_divide", "bucketize"  # these are elementwise too, but for the boundaries of the last


class Lifting(indexing.Inputs, Protocol):
    """See `Lifter`."""

    program: Program
    site: fx.Node
    captured: list[fx.Node]

    def slot_of(self, node: fx.Node, reader: fx.Node) -> int: ...
    def looks_through(self, node: fx.Node) -> bool: ...


class _Values(NamedTuple):
    captured: Sequence[Any]
    sizes: Sequence[Any]
    results: list[Any]  # of the steps so far


class _Result(NamedTuple):
    step: int


class _OtherPairs(Exception):
    """A tensor may differ between two pairs of the same distance."""


def by_distance(lifter: Lifting, node: fx.Node, index: Index[Coord]) -> Expr | None:
    """The element of an ATen node as a load from a new vector. Sites share that, and it is pruned if none uses it."""
    dtype = example(node).dtype
    return None if dtype == torch.bool else _loaded(lifter, (node, index), dtype, lambda x: x.operator(node, index))


def position_by_distance(
    lifter: Lifting, node: fx.Node, reader: fx.Node, index: Index[Coord], size: Any
) -> Expr | None:
    """The same for an element of a tensor of indices into an axis of this size, wrapped and checked as in eager."""
    if not all(x.position.variables <= {axis.value for axis in POSITION} for x in flat(index)):
        return None  # a step of another recipe, which has variables of its own
    key = node, reader, index, lifter.sizes(size)
    return _loaded(lifter, key, torch.int64, lambda x: x.checked(node, reader, index, size))


def _loaded(
    lifter: Lifting, what: tuple[Any, ...], dtype: torch.dtype, last_step: Callable[[_Recipe], _Result]
) -> Expr | None:
    program, site = lifter.program, lifter.site
    if set(lifter.extents) != set(POSITION) or dtensors.of(site) is not None:
        return None
    key = *what, *lifter.extents.values(), *lifter.sizes.symbols, program.modes[site]
    vector = program.distance_vectors.get(key)
    if vector is None or program.is_erased(vector) or not vector < site:
        try:
            recipe = _Recipe(lifter)
            vector = program.distance_vectors[key] = recipe.insert(key, last_step(recipe), dtype)
        except _OtherPairs:
            return None
    outer = (const(0) if is_one(n) else axis for axis, n in zip((BATCH, HEAD), example(vector).shape, strict=False))
    distance = al.add(al.sub(KEY, QUERY), al.sub(lifter.extents[QUERY], const(1)))
    return load(lifter.slot_of(vector, site), kind_of(dtype), (*outer, distance))


class _Recipe:
    """Steps that each give a tensor with the axes batch, head, 1 and distance."""

    def __init__(self, lifter: Lifting) -> None:
        self.lifter, self.sizes, self.extents = lifter, lifter.sizes, lifter.extents
        self.lift, self.number, self.size = lifter.lift, lifter.number, lifter.size
        self.device = example(lifter.site).device
        self._steps: list[Callable[[_Values], Any]] = []
        self._known: dict[tuple[fx.Node, fx.Node, Index[Coord]], _Result] = {}
        self._positions: dict[Expr, _Result] = {}
        self._visits = 0

    def insert(self, key: Any, last: _Result, dtype: torch.dtype) -> fx.Node:
        program, site = self.lifter.program, self.lifter.site
        count = len(self.lifter.captured)

        def compute(*given: Any) -> Tensor:
            values = _Values(given[:count], given[count:], [])
            for step in self._steps:
                values.results.append(step(values))
            _, _, queries, keys = self._lengths(values)
            return values.results[last.step][:, :, 0].expand(-1, -1, queries + keys - 1).contiguous()

        sizes = [cast(fx.Node, size_node(program, symbol, site)) for symbol in self.sizes.symbols]
        inputs = [*map(program.current, self.lifter.captured), *sizes]
        template = program.template((key, *inputs), compute, inputs, site)
        if example(template.result).dtype != dtype:  # as the site may be under another autocast
            raise _OtherPairs
        return program.add_by_product(template, inputs, site)

    def position(self, node: fx.Node, reader: fx.Node, index: Index[Coord], size: Any) -> Expr:
        """For the rules of `indexing.py`: a variable for indices that are wrapped and checked as in eager."""
        picked = self.checked(node, reader, index, size)
        self._positions[leaf := var(f"picked{len(self._positions)}")] = picked
        return leaf

    def checked(self, node: fx.Node, reader: fx.Node, index: Index[Coord], size: Any) -> _Result:
        if hint(size) > linear.MAX_EXTENT:
            raise _OtherPairs
        picked, length = self._element(node, reader, index), self.sizes(size)

        def in_range(values: _Values) -> Tensor:
            return torch.arange(evaluate_size(length, values.sizes), device=self.device)[values.results[picked.step]]

        return self._add(in_range)

    def _element(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> _Result:
        if (node, reader, index) not in self._known:
            if self._takes(formula := self.lift(node, reader, index)) and pointwise.is_reproducible(formula):
                result = self._formula(formula, example(node).dtype)
            elif (source := self.lifter.program.as_read(node, reader)) is None:
                raise _OtherPairs
            else:
                result = self.operator(source, index)
            self._known[node, reader, index] = result
        return self._known[node, reader, index]

    def operator(self, node: fx.Node, index: Index[Coord]) -> _Result:
        self._visits += 1
        if self._visits > MAX_STEPS or not self.lifter.looks_through(node) or calls.is_random(node):
            raise _OtherPairs
        name, named, dtype = pointwise.functional_name(node), calls.arguments(node), example(node).dtype
        if views.is_view(node) and (inner := views.source_index(node, index)) is not None:
            return self._element(named["input"], node, inner)
        if name in LOOKUPS and (formula := LOOKUPS[name](self, node, named, index)) and self._takes(formula):
            return self._formula(formula, dtype)
        if pointwise.is_cast(node) and example(named["input"]).ndim:
            source = self._element(named["input"], node, broadcast(index, example(named["input"]).shape))
            return self._add(lambda values: values.results[source.step].to(dtype))
        target: Any = node.target
        if "out" in named or not (torch.Tag.pointwise in target.tags or name in UNTAGGED):
            raise _OtherPairs
        whole, writes = named.get("boundaries"), bool(self.lifter.program.written_by(node))
        operands = {x: self._operand(x, node, index, x is whole) for x in node.all_input_nodes}

        def run(values: _Values) -> Tensor:
            given = {self.lifter.program.current(x): values.results[result.step] for x, result in operands.items()}
            if writes:  # into a copy that is large enough
                first, tensors = node.all_input_nodes[0], [x for x in given.values() if isinstance(x, Tensor)]
                given[first] = torch.broadcast_tensors(given[first], *tensors)[0].clone()
            return calls.run(node, given)

        return self._add(run)

    def _operand(self, node: fx.Node, reader: fx.Node, index: Index[Coord], whole: bool) -> _Result:
        """A scalar stays as it is, as its rank and device decide how PyTorch promotes and rounds."""
        if getattr(example(node), "ndim", 0) and not whole:
            return self._element(node, reader, broadcast(index, example(node).shape))
        slot = self.lifter.slot_of(node, reader)
        return self._add(lambda values: values.captured[slot])

    def _takes(self, formula: Expr) -> bool:
        sources = (example(self.lifter.captured[x.value]) for x in find("load", formula))
        loadable = all(isinstance(x, Tensor) and x.device == self.device and x.dtype != torch.float64 for x in sources)
        return loadable and follows_distance(formula)

    def _formula(self, formula: Expr, dtype: torch.dtype) -> _Result:
        if dtype == torch.float64:  # which no formula holds
            raise _OtherPairs
        positions = {leaf: x for leaf, x in self._positions.items() if formula.uses(leaf)}

        def evaluate(values: _Values) -> Tensor:
            block = all_distances(self._lengths(values), values.captured, values.sizes, self.device)
            return block(formula, {leaf: values.results[x.step] for leaf, x in positions.items()}).to(dtype)

        return self._add(evaluate)

    def _lengths(self, values: _Values) -> list[Any]:
        return [evaluate_size(self.extents[axis], values.sizes) for axis in POSITION]

    def _add(self, step: Callable[[_Values], Any]) -> _Result:
        self._steps.append(step)
        return _Result(len(self._steps) - 1)
