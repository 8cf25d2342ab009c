"""Finds a softmax that a graph break has parted from one of its products."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import fx

from ..capture import calls
from .core.candidates import EXPONENTIALS, LAYERS, MAX_STEPS, PRODUCTS, SOFTMAXES


def find_splits(
    graph: fx.Graph, ends_at_break: bool, follows_break: bool, scores: set[fx.Node]
) -> list[tuple[fx.Node, bool]]:
    """Each such softmax, and whether the break is at the end of this graph.

    `scores` are the inputs that an earlier graph made as `returned_scores`. Of others, only a guess is possible.
    """
    if not (ends_at_break or follows_break or scores):
        return []
    found = []
    for node in filter(_is_softmax, graph.nodes):
        is_batched = _rank(node) >= 3  # a matrix is more often a classifier's or a router's
        sources = _reach(node, calls.data_inputs, 2 + is_batched)
        before, after = _kinds(sources), _kinds(_reach(node, lambda x: x.users, 2 + is_batched))
        from_an_input = bool(sources & scores) or (is_batched and follows_break and "placeholder" in before)
        has_scores = from_an_input or (is_batched and "product" in before)
        if ends_at_break and has_scores and "output" in after and "product" not in after:
            found.append((node, True))
        elif from_an_input and "product" not in before and ("product" in after or sources & scores):
            found.append((node, False))
    return found


def returned_scores(graph: fx.Graph) -> list[int]:
    """The places of the outputs that `may_be_scores`."""
    outputs = graph.output_node().args[0]
    nodes = enumerate(outputs if isinstance(outputs, tuple | list) else ())
    return [n for n, x in nodes if isinstance(x, fx.Node) and may_be_scores(x)]


def may_be_scores(node: fx.Node) -> bool:
    """Whether it comes from a product that takes neither a parameter nor the weights of a softmax."""
    sources = {node} if _is_end(node) else _reach(node, calls.data_inputs, 2)
    return _rank(node) >= 2 and any(_is_product(x) and _makes_scores(x) for x in sources)


def _makes_scores(product: fx.Node) -> bool:
    transposed = (x.all_input_nodes[0] for x in product.all_input_nodes if _rank(x) == 2 and x.all_input_nodes)
    if any(isinstance(calls.example(x), torch.nn.Parameter) for x in (*product.all_input_nodes, *transposed)):
        return False
    return not any(calls.name_of(x) in SOFTMAXES for x in _reach(product, calls.data_inputs, 2))


def _is_softmax(node: fx.Node) -> bool:
    if calls.name_of(node) in EXPONENTIALS:
        return any(calls.name_of(x) == "sum" for x in node.users)
    return calls.name_of(node) == "softmax"


def _reach(node: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]], rank: int) -> set[fx.Node]:
    """What lies within a few steps on tensors of at least this rank, up to a product, an input or the output."""
    found, front = set[fx.Node](), {node}
    for _ in range(2 * MAX_STEPS):
        front = {y for x in front for y in neighbours(x) if calls.name_of(y) not in LAYERS}
        front = {x for x in front - found if x.op == "output" or _rank(x) >= rank}
        found, front = found | front, {x for x in front if not _is_end(x)}
    return found


def _kinds(nodes: set[fx.Node]) -> set[str]:
    return {"product" if _is_product(x) else x.op for x in nodes}


def _rank(node: fx.Node) -> int:
    return getattr(calls.example(node), "ndim", 0)


def _is_product(node: fx.Node) -> bool:
    return node.op.startswith("call") and calls.name_of(node) in PRODUCTS


def _is_end(node: fx.Node) -> bool:
    return not node.op.startswith("call") or _is_product(node)
