"""Finds attention whose scores pass through a linear layer, as CaiT's do. It is no candidate, but worth a mention."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import fx

from ..capture import calls
from ..compat.symbols import hint
from .core.candidates import MAX_STEPS, PRODUCTS


def find_mixed_heads(graph: fx.Graph) -> list[fx.Node]:
    """The softmax of each."""
    found = []
    for node in graph.nodes:
        if node.op.startswith("call") and calls.name_of(node) == "softmax" and len(_sizes(node)) == 4:
            before, after = _steps(node, calls.data_inputs), _steps(node, calls.data_users)
            if before & PRODUCTS and after & PRODUCTS and "linear" in before | after:
                found.append(node)
    return found


def _steps(softmax: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[str]:
    """The names of the operators that touch tensors of the size of its own, up to a product."""
    names, front = set[str](), {softmax}
    for _ in range(MAX_STEPS):
        near = {y for x in front for y in neighbours(x) if y.op.startswith("call")}
        front = {x for x in near if _sizes(x) == _sizes(softmax) and calls.name_of(x) not in PRODUCTS}
        names |= {calls.name_of(x) for x in near if x in front or calls.name_of(x) in PRODUCTS}
    return names


def _sizes(node: fx.Node) -> list[int]:
    value = calls.example(node)
    return sorted(hint(n) or 0 for n in value.shape) if isinstance(value, torch.Tensor) else []
