"""`(e @ v) / total` is `(e / total) @ v`, in which a softmax may show."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.templates import signature
from ..core.candidates import EXPONENTIALS
from .restatement import Restatement, supersede_alike
from .trails import before_casts, comes_from
from .weighing import PLAIN_PRODUCTS, Weighing, relabelled, varies_only_along


def dividing_first(program: Program) -> Iterator[Restatement]:
    for node in list(program.graph.nodes):
        if not _looks_like_a_quotient(node):
            continue
        dividend, total = node.all_input_nodes
        chain = [dividend]
        while chain[-1] is not before_casts(dividend):
            chain.append(chain[-1].all_input_nodes[0])
        only_here = all(len(calls.data_users(x)) == 1 and program.modes[x] == program.modes[node] for x in chain)
        if only_here and (weighing := Weighing.read(program, chain[-1], EXPONENTIALS)):
            product = weighing.product
            fits = signature(example(node).shape) == signature(example(product.node).shape)
            unchanged = not any(program.writers(x, product.node, node) for x in (*product.operands, product.node))
            if fits and unchanged and varies_only_along(total, product.result, weighing.labels):
                yield Restatement(node, partial(_divide_first, program, node, weighing))


def _looks_like_a_quotient(node: fx.Node) -> bool:
    if calls.name_of(node) not in ("truediv", "div", "divide") or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    dividend, total = node.all_input_nodes
    product = before_casts(dividend)
    is_sum = isinstance(example(total), Tensor) and comes_from(total, {"sum"}, 6) and comes_from(total, EXPONENTIALS)
    return node.args == (dividend, total) and calls.name_of(product) in PLAIN_PRODUCTS and is_sum


def _divide_first(program: Program, node: fx.Node, weighing: Weighing) -> None:
    labels, wanted = (weighing.product.result, weighing.labels), example(node)

    def divide(weights: Tensor, total: Tensor) -> Tensor:
        return (weights / relabelled(total, *labels)).to(weights.dtype)

    weights = program.spell(("divide", labels), divide, [weighing.weights, node.all_input_nodes[1]], node)
    out = weighing.with_operands(program, weights, program.current(weighing.values), node)
    out = program.spell(("to", wanted.dtype), lambda x: x.to(wanted.dtype), [out], node)
    supersede_alike(program, node, out)
