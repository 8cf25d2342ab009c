"""Every spelling of a contraction, read as an einsum."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ..advice import Advice
from ..lifting.digits import D, Index, is_one
from ..mismatch import Mismatch

Labels = tuple[Hashable, ...]


@dataclass(frozen=True)
class Product:
    """`alpha * einsum(labels -> result, *operands) + beta * bias`"""

    node: fx.Node
    reader: fx.Node  # the node that reads the operands
    operands: tuple[fx.Node, fx.Node]
    labels: tuple[Labels, Labels]
    result: Labels
    bias: fx.Node | None = None
    alpha: Any = 1
    beta: Any = 1

    def sizes(self) -> dict[Hashable, Any]:
        """The size of every label that has more than one position."""
        pairs = (
            zip(labels, example(x).shape, strict=True) for x, labels in zip(self.operands, self.labels, strict=True)
        )
        return {label: size for pair in pairs for label, size in pair if not is_one(size)}

    def operand_index(self, side: int, digits: Mapping[Hashable, tuple[D, ...]]) -> Index[D]:
        shape = example(self.operands[side]).shape
        return tuple(
            () if is_one(size) else digits[label] for label, size in zip(self.labels[side], shape, strict=True)
        )


def read_product(program: Program, node: fx.Node) -> Product:
    node = program.lower(node)
    if not calls.is_aten(node):
        raise Mismatch(
            node,
            "could not be traced to ATen operators, as with tensor subclasses, torch.func, hooks or in-place reshapes",
        )
    named = calls.arguments(node)
    match calls.name_of(node):
        case "matmul" | "bmm" | "mm":
            return _matmul(node, named["input"], named.get("other") or named["mat2"])
        case "baddbmm" | "baddbmm_":
            extras = {"bias": named["input"], "alpha": named["alpha"], "beta": named["beta"]}
            return _matmul(node, named["batch1"], named["batch2"], **extras)
        case "einsum" if len(named["tensors"]) == 2:
            return _einsum(node, named["equation"], named["tensors"])
        case "sum" if named.get("dim") and not named["dtype"]:
            terms = program.as_read(named["input"], node)
            if terms and calls.is_aten(terms) and calls.name_of(terms) == "mul" and len(terms.all_input_nodes) == 2:
                return _multiply_and_sum(node, terms, named["dim"], named["keepdim"])
    raise Mismatch(node, "is not a product of exactly two tensors")


def _trailing(count: int) -> Labels:
    """Labels for dimensions that broadcast from the right."""
    return tuple(range(-count, 0))


def _matmul(node: fx.Node, a: fx.Node, b: fx.Node, **extras: Any) -> Product:
    ranks = example(a).ndim - 2, example(b).ndim - 2
    if min(ranks) < 0:
        raise Mismatch(node, "has a one-dimensional operand", Advice.ADD_A_DIMENSION)
    labels = (*_trailing(ranks[0]), "m", "k"), (*_trailing(ranks[1]), "k", "n")
    return Product(node, node, (a, b), labels, (*_trailing(max(ranks)), "m", "n"), **extras)


def _multiply_and_sum(node: fx.Node, terms: fx.Node, dims: Sequence[int], keep: bool) -> Product:
    a, b = terms.all_input_nodes
    rank = example(terms).ndim
    summed = [dim % rank - rank for dim in dims]
    result = tuple(("summed", x) if x in summed else x for x in _trailing(rank) if keep or x not in summed)
    return Product(node, terms, (a, b), (_trailing(example(a).ndim), _trailing(example(b).ndim)), result)


def _einsum(node: fx.Node, equation: str, tensors: Sequence[fx.Node]) -> Product:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))

    def spell(term: str, tensor: fx.Node) -> Labels:
        before, _, after = term.partition("...")
        return (*before, *_trailing(example(tensor).ndim - len(before + after)), *after)

    left, right = (spell(term, x) for term, x in zip(inputs.split(","), tensors, strict=True))
    if len(set(left)) < len(left) or len(set(right)) < len(right):
        raise Mismatch(node, "repeats a subscript within one operand")
    return Product(node, node, (tensors[0], tensors[1]), (left, right), spell(output, node))
