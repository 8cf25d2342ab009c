"""Finds two products with no normaliser between them, from names and shapes alone.

Most such chains are no attention: LoRA, an MLP, or linear attention that is already written as `q @ (k.mT @ v)`. So a
chain counts only if no operand is a weight, and the matrix in its middle is the largest tensor in it.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import fx

from ...capture import calls
from ...capture.calls import example
from ...compat.symbols import hint, is_static

MAX_STEPS_FROM_A_PARAMETER = 6


class Chain(NamedTuple):
    first: fx.Node
    second: fx.Node
    steps: list[fx.Node]  # the matrices that follow from the first product


def find_chains(graph: fx.Graph, products: Container[str], barriers: Container[str]) -> list[Chain]:
    """`products` and `barriers` are names of operators. No chain leads through a barrier."""
    firsts: dict[fx.Node, fx.Node] = {}
    steps: dict[fx.Node, list[fx.Node]] = {}
    found = []
    for node in graph.nodes:
        if not node.op.startswith("call") or (name := calls.name_of(node)) in barriers:
            continue
        first = max((firsts[x] for x in calls.data_inputs(node) if x in firsts), default=None) if firsts else None
        if name in products and first:
            if _outgrows(first, node) and not any(map(_is_weight, node.all_input_nodes)):
                found.append(Chain(first, node, steps[first]))
        elif name in products and _makes_scores(node):
            firsts[node], steps[node] = node, [node]
        elif first and (calls.is_aten(node) or calls.is_traceable(node)) and _bulk(node)[1] >= _bulk(first)[1]:
            firsts[node] = first
            steps[first].append(node)
    return found


def _makes_scores(product: fx.Node) -> bool:
    """A plain matrix is taken for a weight, unless it meets as many tokens as it has, as in `q @ k.T`."""
    operands = [x for x in product.all_input_nodes if isinstance(example(x), torch.Tensor)][-2:]
    if not operands or not all(_outgrows(product, x) and not _is_weight(x) for x in operands):
        return False
    shape = [hint(n) for n in example(product).shape]
    return all(example(x).ndim > 2 for x in operands) or (len(shape) == 2 and shape[0] == shape[1])


def _outgrows(node: fx.Node, other: fx.Node) -> bool:
    return _bulk(node) > _bulk(other) > (0, 0)


def _bulk(node: fx.Node) -> tuple[int, int]:
    """How many axes of a tensor may grow in later calls, and its elements in this one."""
    if not isinstance(value := example(node), torch.Tensor) or value.is_nested:
        return 0, 0
    return sum(not is_static(n) for n in value.shape), math.prod(hint(n) or 0 for n in value.shape)


def _is_weight(node: fx.Node) -> bool:
    """A parameter, also behind views, casts and lookups."""
    for _ in range(MAX_STEPS_FROM_A_PARAMETER):
        if isinstance(example(node), torch.nn.Parameter):
            return True
        sources = [x for x in calls.data_inputs(node) if isinstance(example(x), torch.Tensor)]
        if len(sources) != 1 and not (sources and calls.name_of(node) in ("getitem", "index", "index_select")):
            return False
        node = sources[0]
    return False
