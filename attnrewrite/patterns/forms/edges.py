"""Attention over an edge list, or over each query's gathered neighbours.

Only its two products hold a row of features for each edge, so only they are matched. Whatever lies between them has one
number for each edge and head, and runs as it is written: a softmax by scatter, a leaky ReLU, a bias, dropout.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.fakes import is_plain
from ...compat.symbols import hint
from ...spec import DTYPES
from ..core.candidates import LAYERS, MAX_SOURCES, PRODUCTS, SOFTMAXES, Candidate
from ..core.products import read_product
from ..core.reading import check_mode
from ..lifting import views
from ..lifting.digits import Axis, Index, broadcast, extent, flat
from ..lifting.lift import check_readable, keeps_gradients
from ..mismatch import Mismatch
from .gathers import SCATTERS, Rows, is_gather, read_rows, read_scatter, steps_back

Axes = tuple[Axis, ...]
KEEP_VALUES = {*views.RULES, "getitem", "to", "type_as", "float", "rearrange"}
KEEP_ROWS = KEEP_VALUES | {"mul", "div", "truediv"}
MAX_STEPS = 24


class EdgeCandidate(Candidate):
    """Its second product is a scatter, and it may have no first."""

    looks_like_attention, is_sdpa, takes_math_path = True, False, False


@dataclass(frozen=True)
class EdgeProduct:
    """Either the dots of near and far rows, or the sums of weighted far rows. `near.table` is then what they add to."""

    node: fx.Node
    near: Rows
    far: Rows
    weights: fx.Node | None  # None for dots
    per_edge: Index[Axis]  # of the weights, or of the dots
    edges: Axes
    heads: Axes
    features: Axes

    def row_axes(self, rows: Rows) -> Axes:
        return tuple(axis for axis in flat(rows.index) if axis not in self.heads + self.features)


def with_edge_lists(program: Program, candidates: list[Candidate]) -> list[Candidate]:
    """From names alone. A candidate with the same softmax only ends in a product that follows such an attention."""
    scatters = [x for x in program.graph.nodes if x.op.startswith("call") and _is_scatter(x)]
    found = list(filter(None, map(_site_of_scatter, scatters)))
    others = [x for x in candidates if not any(x.normaliser is site.normaliser for site in found)]
    return sorted([*found, *others], key=lambda x: x.second)


def _is_scatter(node: fx.Node) -> bool:
    return calls.name_of(node).removesuffix("_") in SCATTERS


def _ancestors(node: fx.Node, passes: set[str] | None = None) -> Iterator[fx.Node]:
    """The floats that it was made from within one layer, nearest first."""
    seen, level = {node}, [node]
    for _ in range(MAX_STEPS):
        inputs = dict.fromkeys(x for y in level for x in calls.data_inputs(y) if x not in seen and _is_floats(x))
        seen.update(inputs)
        yield from inputs
        names = {x: calls.name_of(x) for x in inputs}
        level = [x for x, name in names.items() if (name in passes if passes else name not in LAYERS | PRODUCTS)]


def _is_floats(node: fx.Node) -> bool:
    value = example(node)
    return node.op.startswith("call") and isinstance(value, torch.Tensor) and value.is_floating_point()


def reads_a_gather(node: fx.Node) -> bool:
    return any(map(is_gather, _ancestors(node, KEEP_ROWS)))


def _site_of_scatter(node: fx.Node) -> EdgeCandidate | None:
    """Its softmax must have a scatter of its own for the divisor, which a router's has not."""
    if not any(calls.name_of(x) == "mul" for x in _ancestors(node, KEEP_ROWS)):
        return None
    earlier = list(_ancestors(node))
    if not (normaliser := next((x for x in earlier if calls.name_of(x) in SOFTMAXES), None)):
        return None
    if not any(_is_scatter(x) and normaliser in _ancestors(x, KEEP_VALUES) for x in earlier):
        return None
    products = (x for x in _ancestors(normaliser) if calls.name_of(x) in PRODUCTS | {"sum"} and reads_a_gather(x))
    return EdgeCandidate(tuple(products)[:MAX_SOURCES], node, normaliser)


def match_edges(program: Program, candidate: Candidate) -> list[EdgeProduct]:
    """The weighted sum, and then those dots that can be read. Raises `Mismatch` if the former cannot."""
    node = program.lower(candidate.second)
    if not calls.is_aten(node):
        raise Mismatch(node, "could not be traced to ATen operators")
    products = [_scattered_sums(program, node) if _is_scatter(node) else _dense_sums(program, node)]
    for first in candidate.firsts:
        with suppress(Mismatch):
            if not program.is_erased(program.current(first)):
                products.append(_dots(program, first))
    return products


def _scattered_sums(program: Program, node: fx.Node) -> EdgeProduct:
    near, added, index = read_scatter(program, node)
    *_, (_, _, index, terms) = steps_back(program, added, index, node, node)
    if terms is None or calls.name_of(terms) != "mul" or len(terms.all_input_nodes) != 2:
        raise Mismatch(node, "adds something other than weights times gathered values")
    operands = [(x, broadcast(index, example(x).shape)) for x in terms.all_input_nodes]
    return _sums(program, node, terms, near, operands)


def _read_dense(
    program: Program, node: fx.Node
) -> tuple[fx.Node, fx.Node, Index[Axis], list[tuple[fx.Node, Index[Axis]]]]:
    """The product's node, the reader of its operands, an index in its result, and each operand with an index."""
    product = read_product(program, node)
    if product.bias is not None or program.written_by(product.node):
        raise Mismatch(product.node, "adds to or writes into another tensor")
    axes = {label: (Axis(size),) for label, size in product.sizes().items()}
    operands = [(x, product.operand_index(n, axes)) for n, x in enumerate(product.operands)]
    return product.node, product.reader, tuple(axes.get(label, ()) for label in product.result), operands


def _dense_sums(program: Program, node: fx.Node) -> EdgeProduct:
    node, reader, result, operands = _read_dense(program, node)
    sums = _sums(program, node, reader, Rows(node, result, {}), operands)
    if hint(extent(sums.edges)) <= hint(extent(sums.row_axes(sums.far))):
        raise Mismatch(node, "reads values that are only selected, and not copied for several queries")
    return sums


def _sums(
    program: Program, node: fx.Node, reader: fx.Node, near: Rows, operands: list[tuple[fx.Node, Index[Axis]]]
) -> EdgeProduct:
    (weights, per_edge), values = sorted(operands, key=lambda x: hint(example(x[0]).numel()))
    if not hint(example(weights).numel()):
        raise Mismatch(reader, "has no edges to weigh")
    check_readable(program, weights, reader, node)
    if not (far := read_rows(program, *values, reader, node)).picks:
        raise Mismatch(reader, "weighs values that are not plainly gathered, so each edge has features of its own")
    return _with_roles(program, node, reader, near, far, program.current(weights), per_edge)


def _dots(program: Program, node: fx.Node) -> EdgeProduct:
    node, reader, result, operands = _read_dense(program, node)
    near, far = sorted((read_rows(program, *x, reader, node) for x in operands), key=lambda x: bool(x.picks))
    dots = _with_roles(program, node, reader, near, far, None, result)
    if not far.picks or set(dots.edges) <= set(near.plain_axes):
        raise Mismatch(node, "has an operand with features of its own for each edge")
    return dots


def _with_roles(
    program: Program,
    node: fx.Node,
    reader: fx.Node,
    near: Rows,
    far: Rows,
    weights: fx.Node | None,
    per_edge: Index[Axis],
) -> EdgeProduct:
    """Axes that both tables have, and no index depends on, are heads or features. All others count the edges."""
    check_mode(program, node)
    if program.modes[node].transformed:
        raise Mismatch(node, "runs in forward mode or under torch.func, which the kernels for edges lack")
    for x in filter(None, (node, near.table, far.table, weights)):
        value = example(x)
        if not is_plain(value) or calls.WHOLE in x.meta or value.dtype not in DTYPES or not hint(value.numel()):
            raise Mismatch(node, "needs ordinary tensors of float32, float16 or bfloat16 that are not empty")
        if value.device != example(node).device or not keeps_gradients(program, reader, node):
            raise Mismatch(node, "has an operand from another device, or from a region without gradients")
    outer, picking = flat(per_edge), near.picking_axes | far.picking_axes
    shared = [axis for axis in far.plain_axes if axis in near.plain_axes and axis not in picking]
    heads, features = (tuple(axis for axis in shared if (axis in outer) == wanted) for wanted in (True, False))
    edges = tuple(axis for axis in outer if axis not in heads)
    if not features or not {*near.plain_axes, *far.plain_axes, *picking} <= {*outer, *features}:
        raise Mismatch(node, "is not a product of whole rows of features")
    if not set(edges) <= picking | set(far.plain_axes) or not set(far.plain_axes) <= {*shared, *picking}:
        raise Mismatch(node, "shares gathered rows among several queries or heads, or gathers whole blocks")
    return EdgeProduct(node, near, far, weights, per_edge, edges, heads, features)
