"""Follows nodes by their names alone, which is cheap enough for every graph."""

from __future__ import annotations

from collections.abc import Collection

from torch import fx

from ...capture import calls
from ..core.candidates import LAYERS, PRODUCTS

MAX_STEPS = 16
CASTS = {"to", "_to_copy", "type_as", "float", "half", "bfloat16", "type"}


def comes_from(node: object, names: Collection[str], steps: int = MAX_STEPS) -> bool:
    """Whether it is one of these operators or follows from one, with no product or layer between."""
    nodes = {node} if isinstance(node, fx.Node) else set()
    for _ in range(steps):
        nodes = {x for x in nodes if x.op.startswith("call")}
        if any(calls.name_of(x) in names for x in nodes):
            return True
        nodes = {y for x in nodes if not ends_a_trail(x) for y in calls.data_inputs(x)}
    return False


def ends_a_trail(node: fx.Node) -> bool:
    return (name := calls.name_of(node)) in PRODUCTS or name in LAYERS


def before_casts(node: fx.Node) -> fx.Node:
    while node.op.startswith("call") and calls.name_of(node) in CASTS and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    return node
