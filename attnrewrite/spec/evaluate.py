"""Evaluates formulas with ordinary PyTorch operators, over a block of positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..compat.symbols import hint
from . import algebra as al
from .attention import AttentionSpec, Operands
from .expr import KEY, POSITION, QUERY, SHALLOW, Expr, const, find, walk
from .linear import by_side, may_overflow
from .masks import matrix_loads, split_band
from .products import Factor, read_dot
from .skews import skewed_gradients, skewed_product

DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
SIZE_OPERATORS: dict[str, Callable[..., Any]] = {**al.FOLDS, "to_int": lambda x: x, "maximum": max, "minimum": min}
TRACED_SIZE_OPERATORS = SIZE_OPERATORS | {"maximum": torch.sym_max, "minimum": torch.sym_min}
OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    **{op: getattr(torch, op) for op in ("add", "mul", "div", "maximum", "minimum", "clamp_min", "lt", "le", "eq")},
    **{op: getattr(torch, op) for op in ("abs", "exp", "log", "sqrt", "tanh", "sigmoid", "where", "clamp")},
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "to_float": lambda x: x.to(torch.float32),
    "to_int": lambda x: x.to(torch.int64),
}
Span = tuple[Any, Any]  # start and length


def evaluate_size(x: Expr, sizes: Sequence[int]) -> Any:
    """An integer formula of sizes alone."""
    values: dict[Expr, Any] = {}
    for y in walk(x):
        if y.op in ("const", "size"):
            values[y] = y.value if y.is_const else sizes[y.value]
        else:
            args = [values[arg] for arg in y.args]
            traced = any(isinstance(n, torch.SymInt) for n in args)
            values[y] = (TRACED_SIZE_OPERATORS if traced else SIZE_OPERATORS)[y.op](*args)
    return values[x]


def padded_extents(spec: AttentionSpec, operands: Operands) -> tuple[int, int, int, int]:
    """The lengths of the axes b, h, i and j, also where the operands hold jagged sequences or pages."""
    if spec.pages:
        return *operands.extents[:3], evaluate_size(spec.pages.keys, operands.sizes)
    if spec.jagged is None:
        return operands.extents
    batch = next(operands.tensors[x.offsets].size(0) - 1 for x in spec.jagged.sides if x.offsets is not None)
    queries, keys = (evaluate_size(x.limit, operands.sizes) for x in spec.jagged.sides)
    return batch, operands.q.size(1), queries, keys


def stored_like_scores(spec: AttentionSpec, operands: Operands) -> list[torch.Tensor]:
    """The masks and biases that have an element for each score of the example."""
    extents = [hint(n) for n in padded_extents(spec, operands)]
    axes = [axis for axis, n in zip(POSITION, extents, strict=True) if n > 1]
    tensors = (operands.tensors[x.value] for x in matrix_loads(*spec.formulas) if all(map(x.uses, axes)))
    return [x for x in tensors if hint(x.numel()) >= math.prod(extents)]


def offsets_of(spec: AttentionSpec, operands: Operands) -> list[torch.Tensor]:
    """Those of the queries and of the keys of a jagged spec, as int64."""
    assert spec.jagged
    batch, _, *limits = padded_extents(spec, operands)
    return [
        torch.arange(batch + 1, device=operands.q.device) * limit
        if side.offsets is None
        else operands.tensors[side.offsets].long()
        for side, limit in zip(spec.jagged.sides, limits, strict=True)
    ]


def without_pages(spec: AttentionSpec, operands: Operands) -> tuple[AttentionSpec, Operands]:
    """Gathers the keys and values."""
    if not spec.pages:
        return spec, operands
    batch, _, _, keys = padded_extents(spec, operands)
    tokens = Block.whole((batch, 1, 1, keys), operands.tensors, operands.sizes, operands.q.device)
    page, place = (tokens(x)[:, 0, 0].expand(batch, keys) for x in spec.pages[:2])
    k, v = (pool[page, :, place].transpose(1, 2) for pool in (operands.k, operands.v))
    return replace(spec, pages=None), operands._replace(k=k, v=v)


def band_limits(mask: Expr, sizes: Sequence[int], queries: int, keys: int) -> tuple[int, int]:
    """The least and greatest `j - i` that the mask's band admits."""
    band = split_band(mask)[0]
    low = evaluate_size(band.low, sizes) if band.low else -queries
    high = evaluate_size(band.high, sizes) if band.high else keys
    traced = any(isinstance(n, torch.SymInt) for n in (low, high, queries, keys))
    least, greatest = ((TRACED_SIZE_OPERATORS if traced else SIZE_OPERATORS)[op] for op in ("minimum", "maximum"))
    return least(greatest(low, -queries), keys), least(greatest(high, -queries), keys)


def at(formula: Expr, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """A formula of `i` and `j` alone, for queries and keys that broadcast together, as a vector."""
    values = Block((), (), (), keys.device)(formula, {QUERY: queries, KEY: keys})
    return torch.broadcast_tensors(values, queries, keys)[0].flatten()


class Block:
    """A box of positions. Every value has the four axes b, h, i, j, of size 1 where it does not vary."""

    def __init__(
        self, spans: Sequence[Span], tensors: Sequence[torch.Tensor], sizes: Sequence[int], device: torch.device
    ) -> None:
        self.spans, self.tensors, self.sizes, self.device = spans, tensors, sizes, device
        self.values: dict[Expr, torch.Tensor] = {}

    @staticmethod
    def whole(
        extents: Sequence[int], tensors: Sequence[torch.Tensor], sizes: Sequence[int], device: torch.device
    ) -> Block:
        return Block([(0, n) for n in extents], tensors, sizes, device)

    def __call__(self, x: Expr, given: Mapping[Expr, torch.Tensor] | None = None) -> torch.Tensor:
        self.values.update(given or {})
        for product in find("dot", x):  # whose factors are no values of their own
            if product not in self.values:
                self.values[product] = self._product(product)
        for deep in walk(x, known=self.values, deeper_than=SHALLOW):  # operands first, which keeps the stack short
            self.values[deep] = self._compute(deep)
        if x not in self.values:
            self.values[x] = self._compute(x)
        return self.values[x]

    def _compute(self, x: Expr) -> torch.Tensor:
        match x.op:
            case "const" | "size":
                number = al.round_to(x, "float32").value if x.kind == "float" else evaluate_size(x, self.sizes)
                return torch.full((1, 1, 1, 1), number, dtype=DTYPES[x.kind], device=self.device)
            case "var":
                start, length = self.spans[POSITION.index(x)]
                shape = [-1 if axis is x else 1 for axis in POSITION]
                return torch.arange(start, start + length, device=self.device).view(shape)
            case "load":
                return self.as_stored(x).to(DTYPES[x.kind])
            case "round":
                return self(x.args[0]).to(getattr(torch, x.value)).to(torch.float32)
            case "le" if x.args[1] is const(0) and (sides := by_side(x.args[0])):  # spares a matrix of integers
                return self(sides[0]) <= self(al.neg(sides[1]))
        return OPERATORS[x.op](*map(self, x.args))

    def as_stored(self, load: Expr) -> torch.Tensor:
        """The loaded elements in their own dtype."""
        view = self._view(tensor := self.tensors[load.value], load)
        return tensor[tuple(map(self, load.args))] if view is None else view

    def _view(self, tensor: torch.Tensor, load: Expr) -> torch.Tensor | None:
        """The loaded elements as a view, if each index is one axis plus an offset."""
        axes = [next((axis for axis in POSITION if index.uses(axis)), None) for index in load.args]
        offsets = [al.sub(index, axis) if axis else index for index, axis in zip(load.args, axes, strict=True)]
        used = [axis for axis in axes if axis]
        fixed = not any(x.operators & {"var", "load", "where"} or may_overflow(x) for x in offsets)
        if len(set(used)) < len(used) or not fixed:
            return None
        for dim in reversed(range(len(axes))):
            offset = evaluate_size(offsets[dim], self.sizes)
            if axis := axes[dim]:
                start, length = self.spans[POSITION.index(axis)]
                tensor = tensor.narrow(dim, start + offset, length)
            else:
                tensor = tensor.select(dim, offset)
        order = used + [axis for axis in POSITION if axis not in used]
        return tensor[(..., *[None] * (4 - len(used)))].permute([order.index(axis) for axis in POSITION])

    def scatter_add(self, total: torch.Tensor, load: Expr, grad: torch.Tensor) -> None:
        """The transpose of a load: adds `grad` to the elements of `total` that the load reads."""
        self.add_where_loaded(total, load, grad.expand([length for _, length in self.spans]))

    def add_where_loaded(self, total: torch.Tensor, load: Expr, grad: torch.Tensor) -> None:
        """As `scatter_add`, for a gradient that may be summed already over axes that the load does not use."""
        if (view := self._view(total, load)) is not None:
            view += grad.sum_to_size(view.shape)
        else:
            index = torch.broadcast_tensors(*map(self, load.args))
            total.index_put_(index, grad.sum_to_size(index[0].shape), accumulate=True)

    def _rows(self, tensor: torch.Tensor, factor: Factor) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """The rows of a factor that the block meets, and the index of its batch and heads among those."""
        (i, queries), (j, keys) = self.spans[2:]
        if factor.row in (QUERY, KEY):
            start, count = self.spans[POSITION.index(factor.row)]
        else:
            offset = evaluate_size(al.substitute(factor.row, {QUERY: const(0), KEY: const(0)}), self.sizes)
            start, count = offset + j - (i + queries - 1), queries + keys - 1
        index = torch.broadcast_tensors(*(self(x)[:, :, 0, 0] for x in (factor.batch, factor.head)))
        return tensor.narrow(2, start, count), tuple(index)

    def _factors(self, product: Expr) -> list[torch.Tensor]:
        pairs = (self._rows(self.tensors[x.slot], x) for x in read_dot(product).factors)
        return [rows[index].float() for rows, index in pairs]

    def _product(self, product: Expr) -> torch.Tensor:
        found, (x, y) = read_dot(product), self._factors(product)
        if not found.by_distance:
            return x @ y.mT
        return skewed_product(x, y) if found.by_query else skewed_product(x, y.flip(2)).mT

    def add_to_factors(self, totals: Mapping[int, torch.Tensor], product: Expr, grad: torch.Tensor) -> None:
        """The transpose of a further product. `totals` holds the gradients of those factors that need one, by slot."""
        found, (x, y) = read_dot(product), self._factors(product)
        grad = grad.expand([length for _, length in self.spans])
        if not found.by_distance:
            grads = grad @ y, grad.mT @ x
        elif found.by_query:
            grads = skewed_gradients(x, y, grad)
        else:
            of_keys, mirrored = skewed_gradients(x, y.flip(2), grad.mT)
            grads = of_keys, mirrored.flip(2)
        for factor, share in zip(found.factors, grads, strict=True):
            if factor.slot in totals:
                rows, index = self._rows(totals[factor.slot], factor)
                rows.index_put_(index, share.sum_to_size(*index[0].shape, *share.shape[2:]), accumulate=True)
