"""Operators between a pad and a product that treat each token alone, and so can run on the jagged tokens instead."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.sizes import size_nodes
from ...compat.symbols import is_static
from ..lifting.digits import Axis, Index, is_one, leaves, put, same
from ..lifting.numbering import Numbering, all_sizes
from ..mismatch import Mismatch

aten = torch.ops.aten
PRODUCTS = {"linear", "matmul"}
NORMS = {"layer_norm", "rms_norm"}
ACTIVATIONS = {"silu", "gelu", "relu", "tanh"}  # all zero at zero
SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split", "unbind"}
CUTS = SPLITS | {"slice", "narrow", "select", "getitem"}
NAMES = PRODUCTS | NORMS | ACTIVATIONS | CUTS


@dataclass(frozen=True, eq=False)
class Projection:
    """`operator(source, *arguments)` gives `node`."""

    node: fx.Node
    source: fx.Node
    index: Index[Axis]  # in the node
    inner: Index[Axis]  # in the source, with new axes for the dimensions that it works on
    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    keeps_zeros: bool


def read_projection(node: fx.Node, index: Index[Axis]) -> Projection | None:
    """It treats each token alone if the tokens' axes are among those that `index` and `inner` share."""
    whole = node.all_input_nodes[0] if calls.is_item_of_tuple(node) else node
    if not calls.is_aten(whole) or (name := calls.name_of(whole)) not in NAMES or "out" in whole.kwargs:
        return None
    named, (source, *arguments) = calls.arguments(whole), whole.args
    if not isinstance(source, fx.Node) or any(x is source for x in arguments):
        return None
    shape, operator, keywords = example(source).shape, whole.target, dict(whole.kwargs)
    if name in PRODUCTS and example(named.get("weight") or named["other"]).ndim != 2:
        return None
    if name in PRODUCTS | NORMS | ACTIVATIONS:
        count = len(named["normalized_shape"]) if name in NORMS else int(name in PRODUCTS)
        dims = list(range(len(shape) - count, len(shape)))
    else:
        dims = [named["dim"] % len(shape)]
    if name in SPLITS:
        if not (part := _part(whole, node, dims[0])):
            return None
        (operator, *arguments), keywords = part, {}
    inner = index if len(index) == len(shape) else (*index[: dims[0]], (), *index[dims[0] :])
    for dim in dims:
        inner = put(inner, dim, () if is_one(shape[dim]) else (Axis(shape[dim]),))
    keeps_zeros = name not in NORMS and named.get("bias") is None
    return Projection(node, source, index, inner, operator, tuple(arguments), keywords, keeps_zeros)


def _part(split: fx.Node, item: fx.Node, dim: int) -> tuple[Any, ...] | None:
    """The operator and the arguments that give this one item."""
    if not isinstance(number := item.args[1], int):
        return None
    if calls.name_of(split) == "unbind":
        return aten.select.int, dim, number
    sizes = [x.size(dim) for x in example(split)]
    if not same(sum(sizes), example(split.args[0]).size(dim)):  # the parts of `tensor_split` may overlap
        return None
    return aten.narrow.default, dim, sum(sizes[:number]), sizes[number]


class Projector:
    """Adds the projections of jagged tokens to the graph, once for queries, keys and values that share them."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._added: dict[Hashable, fx.Node] = {}

    def project(
        self, step: Projection, jagged: fx.Node, index: Index[Axis], places: set[Axis], tokens: tuple[Axis, ...]
    ) -> tuple[fx.Node, Index[Axis]]:
        """`tokens` stands for the axes of the padded `places`, in `index` and in the index that it returns."""
        inner, outer = (_with_tokens(step.node, x, places, tokens) for x in (step.inner, step.index))
        number = Numbering(index, inner)
        arrange = number.between(index, inner)
        own = [
            size_nodes(self.program, [x], step.node)[0] if isinstance(x, torch.SymInt) else x for x in step.arguments
        ]
        others: list[fx.Node] = []
        fx.map_arg((own, step.keywords), others.append)

        def code(x: Tensor, *rest: Any) -> Any:
            given = iter(rest)
            arguments, keywords = fx.map_arg((own, step.keywords), lambda _: next(given))
            return step.operator(arrange(x, all_sizes(number.fixed, list(given))), *arguments, **keywords)

        return self._add(step.node, code, jagged, others, number.dynamic), outer

    def without_strays(self, jagged: fx.Node, dim: int, offsets: fx.Node, limit: Any, at: fx.Node) -> fx.Node:
        """Zeroes the tokens that the pad leaves out. A NaN in those would reach the gradient of a weight."""

        def code(x: Tensor, offsets: Tensor, *dynamic: Any) -> Tensor:
            token = torch.arange(x.size(dim), device=x.device)
            owner = (torch.searchsorted(offsets.long().contiguous(), token, right=True) - 1).clamp(min=0)
            place = token - offsets[owner]
            kept = (place >= 0) & (place < (dynamic[0] if dynamic else int(limit))) & (token < offsets[-1])
            return torch.where(kept.view(-1, *[1] * (x.ndim - dim - 1)), x, 0.0)

        if not offsets < at:
            raise Mismatch(at, "comes before the offsets are complete")
        return self._add(at, code, jagged, [offsets], [] if is_static(limit) else [limit], key=offsets)

    def _add(
        self,
        at: fx.Node,
        code: Callable[..., Any],
        x: fx.Node,
        others: list[fx.Node],
        sizes: list[Any],
        key: Any = None,
    ) -> fx.Node:
        program, key = self.program, (at, x, key)
        if key not in self._added:
            inputs: list[Any] = [*map(program.current, (x, *others)), *size_nodes(program, sizes, at)]
            self._added[key] = program.add_by_product(program.template(code, code, inputs, at), inputs, at)
        return self._added[key]


def _with_tokens(node: fx.Node, index: Index[Axis], places: set[Axis], tokens: tuple[Axis, ...]) -> Index[Axis]:
    """The first dimension of the places gets all tokens, and the others a size of one."""
    dims = [dim for dim, digits in enumerate(index) if places & set(leaves(digits))]
    if {axis for dim in dims for axis in leaves(index[dim])} != places:
        raise Mismatch(node, "works on tokens that share a dimension with their heads or features")
    return tuple(tokens if dim == dims[0] else () if dim in dims else digits for dim, digits in enumerate(index))
