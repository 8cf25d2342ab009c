"""Builds the nodes that stand in for the products of an attention over edges."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ..capture import Program, calls, liveness
from ..capture.calls import example
from ..capture.sizes import size_nodes
from ..capture.templates import signature
from ..compat.symbols import hint, is_static
from ..kernels.csr.edges import DOTS, POSITIONS, SUMS, listed
from ..patterns.forms.edges import KEEP_ROWS, EdgeProduct
from ..patterns.forms.gathers import GATHERS, Rows
from ..patterns.lifting import views
from ..patterns.lifting.numbering import FixedSizes, Numbering, all_sizes
from ..runtime.snapshots import SNAPSHOT
from ..spec.layout import Grouping, Rearrangement
from .exposure import Exposure
from .replacement import in_order

aten = torch.ops.aten


@dataclass(frozen=True)
class _RowNumbers:
    """Computes, for each edge, the number of its row in a table. Its inputs are the tensors of positions."""

    fixed: FixedSizes
    edges: tuple[int, ...]
    digits: tuple[tuple[int, Grouping | None, bool], ...]  # of a row's number: the axis, its pick's index, and `wraps`
    device: torch.device

    def __call__(self, *inputs: Any) -> Tensor:
        count = sum(index is not None for _, index, _ in self.digits)
        picks, sizes, rows = iter(inputs), all_sizes(self.fixed, inputs[count:]), None
        for axis, index, wraps in self.digits:
            if index is None:
                digit, index = torch.arange(sizes[axis], device=self.device), ((axis,),)
            else:
                digit = POSITIONS(next(picks), sizes[axis], wraps)
            digit = Rearrangement(index, (self.edges,))(digit, sizes)
            rows = digit if rows is None else rows * sizes[axis] + digit
        if rows is None:
            return torch.zeros(math.prod(sizes[axis] for axis in self.edges), dtype=torch.int64, device=self.device)
        return rows.contiguous()


@dataclass(frozen=True)
class _Recipe:
    """Its inputs are the near table or the weights, the far table, the rows of both, and what a scatter adds to."""

    fixed: FixedSizes
    gives_dots: bool
    inputs: tuple[Rearrangement, Rearrangement]
    result: Rearrangement
    scale: float
    dtype: torch.dtype
    order: tuple[int, ...]  # of the result's dimensions in memory
    adds: bool

    def __call__(self, x: Tensor, far: Tensor, *rest: Any) -> Tensor:
        near_list, far_rows, rest = list(rest[:3]), rest[3], rest[4:]
        sizes = all_sizes(self.fixed, rest[self.adds :])
        x, far = (arrange(y.float(), sizes) for arrange, y in zip(self.inputs, (x, far), strict=True))
        out = (DOTS if self.gives_dots else SUMS)(x, far, near_list, far_rows)
        out = self.result(out if self.scale == 1 else out * self.scale, sizes).to(self.dtype)
        return in_order(rest[0] + out if self.adds else out, self.order)


class EdgeReplacer:
    """Layers with the same edges share the check of their indices, and their sorting."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._exposure = Exposure(program)
        self._shared: dict[Hashable, list[fx.Node]] = {}

    def replace(self, products: list[EdgeProduct]) -> None:
        """The sums come first. Dots get the same near side if they can, so that one sorting serves both."""
        sums, *all_dots = self._equally_strict(products)
        sorted_by = self._key(sums, sums.near)
        for dots in sorted(all_dots, key=lambda x: x.node):
            swaps = self._key(dots, dots.far) == sorted_by
            self._replace(replace(dots, near=dots.far, far=dots.near) if swaps else dots)
        self._replace(sums)

    def _equally_strict(self, products: list[EdgeProduct]) -> list[EdgeProduct]:
        """If one use of an index raises for a negative position, all may, and so become the same."""
        picks = [pick for x in products for rows in (x.near, x.far) for pick in rows.picks.values()]
        span = min(x.node for x in products), products[0].node
        strict = {self._origin(x.node) for x in picks if not x.wraps and not self.program.writers(x.node, *span)}

        def tightened(rows: Rows) -> Rows:
            wraps = {axis: x.wraps and self._origin(x.node) not in strict for axis, x in rows.picks.items()}
            return replace(rows, picks={axis: replace(x, wraps=wraps[axis]) for axis, x in rows.picks.items()})

        return [replace(x, near=tightened(x.near), far=tightened(x.far)) for x in products]

    def _replace(self, product: EdgeProduct) -> None:
        program, site, near, far = self.program, product.node, product.near, product.far
        number, value = Numbering(near.index, far.index, product.per_edge), example(site)
        near_table, far_table = ((product.row_axes(x), product.heads, product.features) for x in (near, far))
        per_edge = product.edges, product.heads
        if product.weights:
            first, result = number.between(product.per_edge, per_edge), number.between(near_table, near.index)
        else:
            first, result = number.between(near.index, near_table), number.between(per_edge, product.per_edge)
        in_place = bool(program.written_by(site))
        adds = bool(product.weights and near.picks) and not in_place
        order = tuple(sorted(range(value.ndim), key=lambda dim: -hint(value.stride(dim))))
        arrangements, scale = (first, number.between(far.index, far_table)), near.scale * far.scale
        recipe = _Recipe(number.fixed, not product.weights, arrangements, result, scale, value.dtype, order, adds)
        inputs: list[Any] = [self._safe(x, site) for x in (product.weights or near.table, far.table)]
        inputs += [*self._rows(product, near, sorts=True), *self._rows(product, far, sorts=False)]
        inputs += [program.current(near.table)] * adds + size_nodes(program, number.dynamic, site)
        new, sources = program.spell(recipe, recipe, inputs, site), site.all_input_nodes
        if in_place:
            target = program.current(near.table)
            new = program.insert(aten.add_.Tensor, (target, new), {}, value, site, program.storage(target))
        program.replace(site, new)
        program.erase(site)
        _release(program, sources)

    def _safe(self, node: fx.Node, site: fx.Node) -> fx.Node:
        """Eager keeps gathered copies for the backward pass, so the table itself may be edited before then."""
        program, node = self.program, self.program.current(node)
        if not program.trains(site):
            return node
        exposed = not program.modes[site].checkpointed and self._exposure.is_exposed(node)
        if not exposed and not program.writers(node, after=site.prev):
            return node
        copy = SNAPSHOT if exposed else aten.clone.default
        with program.tracing(site):
            return program.insert(copy, (node,), {}, copy(example(node).detach()), site)

    def _rows(self, product: EdgeProduct, rows: Rows, sorts: bool) -> list[fx.Node]:
        """Each edge's row in the table and, if asked for, the rest of a `near_list`."""
        program, site, key = self.program, product.node, (self._key(product, rows), self.program.modes[product.node])
        recipe, sizes = _row_numbers(product, rows)
        picks: list[Any] = [program.current(x.node) for x in rows.picks.values()]
        nodes = self._shared.get(key, [])
        if not nodes or not nodes[-1] < site or any(program.writers(x, nodes[0], site) for x in picks):
            nodes = [program.spell(recipe, recipe, picks + size_nodes(program, sizes, site), site)]
        if sorts and len(nodes) == 1:
            count = math.prod(axis.size for axis in product.row_axes(rows))
            dynamic: list[Any] = [] if is_static(count) else size_nodes(program, [count], site)
            fixed = [] if dynamic else [int(count)]
            nodes = program.spell((listed, *fixed), lambda *xs: listed(*xs, *fixed), [*nodes, *dynamic], site)
        self._shared[key] = nodes
        return nodes if sorts else nodes[:1]

    def _key(self, product: EdgeProduct, rows: Rows) -> Hashable:
        recipe, sizes = _row_numbers(product, rows)
        return recipe, signature(sizes), tuple(self._origin(x.node) for x in rows.picks.values())

    def _origin(self, node: fx.Node) -> Hashable:
        """Equal for equal views of one tensor, as each layer makes its own `edges[0]`."""
        node = self.program.lower(node)
        if not views.is_view(node) or self.program.storage(node) is not self.program.storage(node.all_input_nodes[0]):
            return node
        return node.target, self._origin(node.all_input_nodes[0]), repr((node.args[1:], node.kwargs))


def _row_numbers(product: EdgeProduct, rows: Rows) -> tuple[_RowNumbers, list[Any]]:
    """With its dynamic sizes."""
    row_axes, digits = product.row_axes(rows), []
    number = Numbering((product.edges, row_axes))
    for axis in row_axes:
        pick = rows.picks.get(axis)
        digits.append((number.axes.index(axis), number(pick.index) if pick else None, bool(pick and pick.wraps)))
    edges = number((product.edges,))[0]
    return _RowNumbers(number.fixed, edges, tuple(digits), example(product.node).device), number.dynamic


def _release(program: Program, nodes: list[fx.Node]) -> None:
    """Erases the gathered rows that are no longer read. Users of their shape alone get a tensor of one element."""
    while nodes:
        node = max(nodes)
        nodes = [x for x in nodes if x is not node]
        if program.is_erased(node):
            continue
        if node.users and _is_only_a_shape(node):
            value, options = example(node), {"dtype": example(node).dtype, "device": example(node).device}
            with program.tracing(node):
                hollow = aten.empty_strided.default(value.shape, [0] * value.ndim, **options)
            layout = size_nodes(program, value.shape, node), [0] * value.ndim
            node.replace_all_uses_with(program.insert(aten.empty_strided.default, layout, options, hollow, node))
        if not node.users and calls.is_aten(node) and calls.name_of(node) in KEEP_ROWS | GATHERS:
            nodes += node.all_input_nodes
            program.erase(node)
        else:
            liveness.prune(program, [node])


def _is_only_a_shape(node: fx.Node) -> bool:
    needs_strides = any(calls.name_of(x).endswith(("stride", "_like")) for x in node.users)
    is_a_step = calls.is_aten(node) and calls.name_of(node) in KEEP_ROWS | GATHERS
    return is_a_step and not needs_strides and not calls.data_users(node)
