"""Computes a part of a matrix of weights from parts of what the matrix is made of, back to the queries and keys."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from ...capture import Program, calls, liveness
from ...capture.calls import example
from ...capture.program import OTHER_OPERANDS
from ...capture.sizes import size_nodes
from ...capture.templates import signature
from ...compat.symbols import hint
from ...spec.elementwise import OPERATORS
from ..core.candidates import PRODUCTS
from ..core.products import read_product
from ..core.rows import read_row_operation
from ..lifting import pointwise, views
from ..lifting.cuts import CATS, Cut, end_to_end, sliced
from ..lifting.digits import Axis, extent, is_one, leaves, same
from ..mismatch import Mismatch
from .restatement import again
from .trails import comes_from
from .weighing import PLAIN_PRODUCTS

aten = torch.ops.aten
ELEMENTWISE = (set(OPERATORS) - {"copy", "fill", "full", "scalar_tensor"}) | {"dropout", "nan_to_num"}
MAX_STEPS = 48


def blocks_of(program: Program, tensor: fx.Node, reader: fx.Node, dim: int) -> list[Cut]:
    """Its parts along an axis, if it goes back to a `cat` of several products. Else nothing."""
    for _ in range(MAX_STEPS):
        node = program.as_read(tensor, reader)
        if node is None or not calls.is_aten(node):
            break
        if calls.name_of(node) in CATS:
            parts, ndim = calls.arguments(node)["tensors"], example(node).ndim
            if calls.arguments(node)["dim"] % ndim - ndim != dim or any(example(x).ndim != ndim for x in parts):
                break
            lengths = [example(x).size(dim) for x in parts]
            cuts = end_to_end(dim, lengths)
            return cuts if sum(comes_from(x, PRODUCTS) for x in parts) > 1 and all(map(hint, lengths)) else []
        carriers = [x for x in calls.data_inputs(node) if comes_from(x, CATS) and comes_from(x, PRODUCTS)]
        if views.is_view(node) and (inner := _behind_a_view(node, Cut(dim, 0, example(node).size(dim)))):
            dim = inner.dim
        elif not (pointwise.functional_name(node) in ELEMENTWISE or _softmax_dim(program, node)):
            break
        if not carriers or example(carriers[0]).ndim < -dim:
            break
        tensor, reader = carriers[0], node
    return []


class Cutter:
    """Each new node stands just ahead of the one that it is a part of, and so reads the same values."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._parts: dict[tuple[fx.Node, Any], fx.Node] = {}
        self._draws: dict[fx.Node, list[Cut]] = {}
        self._originals: set[fx.Node] = set()

    def part(self, tensor: fx.Node, reader: fx.Node, cut: Cut) -> fx.Node:
        """Raises `Mismatch` if some step on the way cannot be cut."""
        value = example(tensor)
        if not isinstance(value, Tensor) or value.ndim < -cut.dim or is_one(value.size(cut.dim)):
            return self.program.current(tensor)
        node = self.program.as_read(tensor, reader)
        if node is None or not comes_from(node, PRODUCTS):
            return sliced(self.program, tensor, cut, reader)
        if (key := (node, signature(cut))) not in self._parts:
            self._originals.add(node)
            if len(self._originals) > MAX_STEPS or not calls.is_aten(node):
                raise Mismatch(node, "cannot be computed in parts")
            self._parts[key] = self._new_part(node, cut)
        if self.program.writers(self._parts[key], node, reader):
            raise Mismatch(node, "has an input that changes later")
        return self._parts[key]

    def clean_up(self) -> None:
        """Erases the originals that nothing needs any more. A dropout must be among them, as its parts draw anew."""
        program = self.program
        for node in sorted(self._originals, reverse=True):
            if not program.is_erased(node) and not calls.data_users(node) and not program.written_by(node):
                liveness.remove(program, [node])
            liveness.prune(program, [node])
            if node in self._draws and not program.is_erased(node):
                raise Mismatch(node, "is needed both whole and in parts")

    def _new_part(self, node: fx.Node, cut: Cut) -> fx.Node:
        program, name = self.program, pointwise.functional_name(node)
        if name in CATS:
            blocks = zip(blocks_of(program, node, node.next, cut.dim), calls.arguments(node)["tensors"], strict=False)
            if found := next((x for block, x in blocks if all(map(same, block, cut))), None):
                return found
        elif name in PLAIN_PRODUCTS:
            return self._part_of_a_product(node, cut)
        elif views.is_view(node) and (inner := _behind_a_view(node, cut)):
            return self._part_of_a_view(node, cut, inner)
        elif _softmax_dim(program, node) == cut.dim:
            return self._block_of_a_softmax(node, cut)
        elif name in ELEMENTWISE or _softmax_dim(program, node) or name == "detach":
            if name == "dropout" and calls.arguments(node)["train"]:
                if any(map(cut.overlaps, self._draws.setdefault(node, []))):
                    raise Mismatch(node, "is read in parts that overlap")
                self._draws[node].append(cut)
            operands = {x: self.part(x, node, cut) for x in calls.data_inputs(node)}
            return again(program, node, {program.current(x): part for x, part in operands.items()}, node)
        raise Mismatch(node, "cannot be computed in parts")

    def _part_of_a_product(self, node: fx.Node, cut: Cut) -> fx.Node:
        product, operands = read_product(self.program, node), {}
        if product.operands[0] is product.operands[1]:
            raise Mismatch(node, "multiplies a tensor with itself")
        for x, labels in zip(product.operands, product.labels, strict=True):
            label = product.result[cut.dim]
            if label in labels and not is_one(example(x).size(dim := labels.index(label) - len(labels))):
                operands[x] = sliced(self.program, x, cut._replace(dim=dim), node)
        node.meta[OTHER_OPERANDS] = True
        return again(self.program, node, operands, node)

    def _part_of_a_view(self, node: fx.Node, cut: Cut, inner: Cut) -> fx.Node:
        program, name = self.program, calls.name_of(node)
        part = self.part(calls.arguments(node)["input"], node, inner)
        if name in ("slice", "narrow"):  # of all elements
            return part
        if name not in views.RESHAPES | {"select"}:
            return again(program, node, {calls.arguments(node)["input"]: part}, node)
        shape = list(example(node).shape)
        shape[cut.dim] = cut.length
        with program.tracing(node):
            value = example(part).detach().reshape(shape)
        arguments = part, size_nodes(program, shape, node)
        return program.insert(aten.reshape.default, arguments, {}, value, node, program.storage(part))

    def _block_of_a_softmax(self, node: fx.Node, cut: Cut) -> fx.Node:
        """As exponentials over their common sum, each of which is an attention with a state."""
        source, dtype = calls.arguments(node)["input"], example(node).dtype
        blocks = blocks_of(self.program, source, node, cut.dim)
        if not any(all(map(same, block, cut)) for block in blocks):
            raise Mismatch(node, "is cut elsewhere than between its blocks of scores")
        parts = [self.part(source, node, block) for block in blocks]

        def softmax(*scores: Tensor) -> list[Tensor]:
            wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in scores]
            peak = reduce(torch.maximum, (x.detach().amax(cut.dim, keepdim=True) for x in wide))
            exponentials = [(x - peak).exp() for x in wide]
            total = reduce(torch.add, (x.sum(cut.dim, keepdim=True) for x in exponentials))
            return [(x / total).to(dtype) for x in exponentials]

        weights = list(zip(blocks, self.program.spell(("softmax", cut.dim, dtype), softmax, parts, node), strict=True))
        for block, part in weights:
            self._parts[node, signature(block)] = part
            self._originals.add(part)  # the weights of a block without values are needless
        return next(part for block, part in weights if all(map(same, block, cut)))


def _softmax_dim(program: Program, node: fx.Node) -> int | None:
    row = read_row_operation(program, node)
    plain = row and row.op == "softmax" and not row.inner and calls.name_of(node) != "_safe_softmax"
    return row.dim - example(node).ndim if row and plain else None


def _behind_a_view(node: fx.Node, cut: Cut) -> Cut | None:
    """The same elements in the view's input, if they are evenly spaced along one of its axes."""
    index = tuple(() if is_one(n) else (Axis(n),) for n in example(node).shape)
    inner = views.source_index(node, index)
    if inner is None or not same(example(node).numel(), example(calls.arguments(node)["input"]).numel()):
        return None
    axes = leaves(index[cut.dim])
    for dim, digits in enumerate(map(leaves, inner), -len(inner)):
        if axes and digits[: len(axes)] == axes and (digits == axes or same(cut.step, 1)):
            below = extent(digits[len(axes) :])
            return Cut(dim, cut.start * below, cut.length * below, cut.step)
        if axes and digits[-len(axes) :] == axes and is_one(cut.length):
            return Cut(dim, cut.start, extent(digits[: -len(axes)]), extent(axes))
    return None
