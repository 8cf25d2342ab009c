"""Finds an earlier place for a fused call than that of its second product, and moves its inputs there."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import fx

from ...capture import Program, calls
from ..mismatch import Mismatch

MAX_MOVES = 64


def place_ahead_of(
    program: Program, readers: Sequence[fx.Node], inputs: Collection[fx.Node], earliest: fx.Node
) -> fx.Node:
    """The node ahead of which one call can serve all `readers`, in the mode of the first that is listed."""
    place, mode = min(readers), program.modes[readers[0]]
    while program.modes[place] != mode and earliest < place:
        place = place.prev
    inputs = [program.current(x) for x in inputs]
    if program.modes[place] != mode:
        raise Mismatch(min(readers), "runs in another mode of autograd or autocast than the product with the values")
    for node in inputs:
        if writers := program.writers(node, place.prev, max(readers)):
            raise Mismatch(writers[0], "overwrites an input before the attention ends")
    return hoist(program, inputs, place)


def hoist(program: Program, nodes: Collection[fx.Node], place: fx.Node) -> fx.Node:
    """Moves the nodes ahead of `place`, with all that they need. Returns the first node that stays behind them."""
    late, pending = set[fx.Node](), list(nodes)
    while pending:
        if (node := pending.pop()) < place or node in late:
            continue
        if node is place or len(late) > MAX_MOVES or not _can_move(program, node, place):
            raise Mismatch(node, "gives an input of the attention too late")
        late.add(node)
        pending += node.all_input_nodes
    for node in sorted(late):
        place.prepend(node)
    return place


def _can_move(program: Program, node: fx.Node, place: fx.Node) -> bool:
    if node.op == "get_attr" or calls.is_item_of_tuple(node):
        return True
    known = calls.is_aten(node) or (calls.is_traceable(node) and not calls.is_operator(node))
    draws = calls.is_random(node) or any(word in calls.name_of(node) for word in ("rand", "dropout", "bernoulli"))
    if not known or draws or program.written_by(node) != [] or program.modes[node] != program.modes[place]:
        return False
    return not any(program.writers(x, place.prev, node) for x in node.all_input_nodes)
