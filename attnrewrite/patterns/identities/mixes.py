"""`(a - gain * b) @ v` is `a @ v - gain * (b @ v)`, as in the Differential Transformer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.program import CANCELS
from ...compat.dynamo import is_compiling_a_frame
from ..core.candidates import SOFTMAXES
from ..lifting import pointwise
from ..mismatch import Mismatch
from .restatement import Restatement, supersede_alike
from .trails import before_casts, comes_from
from .weighing import PLAIN_PRODUCTS, Weighing, have_one_shape, relabelled, varies_only_along

MAX_CANCELLATION = 4  # by which the rounding of the terms may grow in their sum


class _Term(NamedTuple):
    weights: fx.Node
    factors: tuple[Any, ...]  # numbers, and nodes that are the same for all keys


def one_product_for_each_softmax(program: Program) -> Iterator[Restatement]:
    for node in list(program.graph.nodes):
        if calls.name_of(node) in PLAIN_PRODUCTS and any(map(_looks_like_a_mix, node.all_input_nodes)):
            weighing = Weighing.read(program, node, SOFTMAXES)
            if weighing and len(terms := _terms(program, weighing, weighing.weights, weighing.node, ())) > 1:
                yield Restatement(weighing.node, partial(_distribute, program, weighing, terms))


def _looks_like_a_mix(node: fx.Node) -> bool:
    node = before_casts(node)
    if calls.name_of(node) in ("mul", "truediv", "div", "dropout"):
        return any(map(_looks_like_a_mix, node.all_input_nodes))
    return calls.name_of(node) in ("add", "sub") and sum(comes_from(x, SOFTMAXES) for x in node.args) == 2


def _terms(
    program: Program, weighing: Weighing, tensor: fx.Node, reader: fx.Node, factors: tuple[Any, ...]
) -> list[_Term]:
    """Each is read where the product stands, so nothing may have changed it by then."""
    node, whole = program.lower(tensor), [_Term(program.current(tensor), factors)]
    if program.as_read(node, reader) is not node or not calls.is_aten(node) or program.written_by(node):
        return whole
    changed = any(program.writers(x, node, weighing.node) for x in node.all_input_nodes)
    if changed or len(calls.data_users(node)) > 1 or program.modes[node] != program.modes[weighing.node]:
        return whole
    name, named = pointwise.functional_name(node), calls.arguments(node)
    a: Any = named.get("input")
    b: Any = named.get("other")
    weights = [x for x in (a, b) if comes_from(x, SOFTMAXES) and have_one_shape(x, node)]
    if name == "to" and weights == [a] and example(a).device == example(node).device:
        return _terms(program, weighing, a, node, factors) if example(node).is_floating_point() else whole
    if pointwise.is_idle_dropout(node):
        return _terms(program, weighing, a, node, factors)
    if name in ("add", "sub") and len(weights) == 2 and isinstance(named["alpha"], int | float):
        second = *factors, named["alpha"] * (1 if name == "add" else -1)
        return _terms(program, weighing, a, node, factors) + _terms(program, weighing, b, node, second)
    if name == "div" and weights == [a] and isinstance(b, int | float) and b and not named.get("rounding_mode"):
        return _terms(program, weighing, a, node, (*factors, 1 / b))
    if name == "mul" and len(weights) == 1:
        factor = b if weights[0] is a else a
        if not isinstance(example(factor), Tensor) or varies_only_along(
            factor, weighing.labels, weighing.product.result
        ):
            return _terms(program, weighing, weights[0], node, (*factors, factor))
    return whole


def _may_cancel(terms: list[_Term]) -> bool:
    """Whatever the values have in common is in every output, and goes with the sum of the gains."""
    if not all(isinstance(x, int | float) for term in terms for x in term.factors):
        return True
    gains = [math.prod(term.factors) for term in terms]
    return math.hypot(*gains) > MAX_CANCELLATION * abs(sum(gains))


def _cast(program: Program, tensor: fx.Node, dtype: torch.dtype, at: fx.Node) -> fx.Node:
    return program.spell(("to", dtype), lambda x: x.to(dtype), [tensor], at)


def _products_in_float32(program: Program, weighing: Weighing, terms: list[_Term]) -> list[fx.Node]:
    """They share one copy of the values, so that the gradients of those are added up in float32 too."""
    node, wanted, outs = weighing.node, example(weighing.node), []
    autocasts = program.modes[node].may_autocast(wanted.device)
    if autocasts and not is_compiling_a_frame():
        raise Mismatch(node, "weighs by softmaxes that may cancel, and autocast would round each product")
    with program.without_autocast(node, wanted.device) if autocasts else contextlib.nullcontext():
        values = _cast(program, weighing.values, torch.float32, node)
        for term in terms:
            weights = _cast(program, term.weights, torch.float32, node)
            outs.append(weighing.with_operands(program, weights, values, node, torch.float32))
            outs[-1].meta[CANCELS] = wanted.dtype
    return outs


def _distribute(program: Program, weighing: Weighing, terms: list[_Term]) -> None:
    node, labels, wanted = weighing.node, (weighing.labels, weighing.product.result), example(weighing.node)
    if wanted.itemsize == 2 and _may_cancel(terms):
        outs = _products_in_float32(program, weighing, terms)
    else:
        weights = (_cast(program, x.weights, example(weighing.weights).dtype, node) for x in terms)
        outs = [weighing.with_operands(program, x, program.current(weighing.values), node) for x in weights]
    given = list(dict.fromkeys(x for term in terms for x in term.factors if isinstance(x, fx.Node)))
    recipe = tuple(tuple((given.index(x),) if x in given else x for x in term.factors) for term in terms)

    def add_up(*values: Any) -> Tensor:
        total: Any = 0
        for out, factors in zip(values, recipe, strict=False):
            share = out.to(torch.promote_types(out.dtype, torch.float32))
            for x in factors:
                x = values[len(terms) + x[0]] if isinstance(x, tuple) else x
                share = share * (relabelled(x, *labels) if isinstance(x, Tensor) else x)
            total = total + share
        return total.to(wanted.dtype)

    out = program.spell(("add up", recipe, labels, wanted.dtype), add_up, [*outs, *given], node)
    supersede_alike(program, node, out)
