"""Finds a softmax that a graph break has parted from one of its products."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import fx

from ..capture import calls
from .core.candidates import LAYERS, MAX_STEPS, PRODUCTS


def find_splits(graph: fx.Graph, ends_at_break: bool, follows_break: bool) -> list[tuple[fx.Node, bool]]:
    """Each such softmax, and whether the break is at the end of this graph."""
    if not (ends_at_break or follows_break):
        return []
    found = []
    for node in graph.nodes:
        if calls.name_of(node) == "softmax" and getattr(calls.example(node), "ndim", 0) >= 3:
            before, after = _reach(node, calls.data_inputs), _reach(node, lambda x: x.users)
            has_scores = "product" in before or (follows_break and "placeholder" in before)
            if ends_at_break and has_scores and "output" in after and "product" not in after:
                found.append((node, True))
            elif follows_break and "placeholder" in before and "product" not in before and "product" in after:
                found.append((node, False))
    return found


def _reach(node: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[str]:
    """What lies within a few elementwise steps on matrices: a product, the graph's inputs or its output."""
    found, front = set[str](), {node}
    for _ in range(2 * MAX_STEPS):
        front = {y for x in front for y in neighbours(x) if calls.name_of(y) not in LAYERS}
        front = {x for x in front if x.op == "output" or getattr(calls.example(x), "ndim", 0) >= 3}
        ends = {x: "product" if x.op.startswith("call") else x.op for x in front if _is_end(x)}
        found, front = found | set(ends.values()), front - ends.keys()
    return found


def _is_end(node: fx.Node) -> bool:
    return not node.op.startswith("call") or calls.name_of(node) in PRODUCTS
