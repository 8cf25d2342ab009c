"""Decides whether a score matrix can disappear from a graph, and removes it."""

from __future__ import annotations

from collections.abc import Collection, Container

import torch
from torch import fx

from ..compat.operators import Operator
from ..compat.trees import tree_leaves
from . import calls, dtensors
from .calls import example
from .program import Program
from .sizes import size_nodes

aten = torch.ops.aten
MAX_DERIVED = 200  # more nodes than this descend from scores only if the model goes on with them


def derived_from(program: Program, root: fx.Node, ends: Container[fx.Node]) -> tuple[set[fx.Node], fx.Node | None]:
    """The nodes that carry data of `root`, up to `ends`; and the node by which that data escapes, if there is one."""
    derived, pending = set[fx.Node](), [(root, root)]
    while pending:
        node, source = pending.pop(0)
        if node in derived or node in ends:
            continue
        written = program.written_by(node)
        opaque = written is None or (isinstance(node.target, Operator) and not calls.is_aten(node))
        if node.op == "output" or opaque or len(derived) > MAX_DERIVED or calls.name_of(node).startswith("_assert"):
            return derived, source if node.op == "output" else node
        derived.add(node)
        pending += [(user, node) for user in calls.data_users(node)]
        for alias in [alias for target in written or [] for alias in program.storage(target).nodes]:
            if not alias.op.startswith("call"):
                return derived, node
            pending += [(user, node) for user in calls.data_users(alias) if node < user]
    return derived, None


def remove(program: Program, nodes: Collection[fx.Node]) -> None:
    """Erases nodes whose data nothing else reads, and then what only they needed."""
    for node in sorted(nodes, reverse=True):
        if program.is_erased(node):
            continue
        if node.users:
            node.replace_all_uses_with(_empty_like(program, node))
        inputs = node.all_input_nodes
        program.erase(node)
        prune(program, [x for x in inputs if x not in nodes])


def prune(program: Program, nodes: list[fx.Node]) -> None:
    """Erases those of the nodes that are unused and free of effects, and likewise their inputs."""
    while nodes:
        node = nodes.pop()
        if program.is_erased(node) or node.users or not _is_known(node) or calls.is_random(node):
            continue
        written = program.written_by(node) or ()
        tensors = all(isinstance(x, torch.Tensor) for x in tree_leaves([example(node)]))
        if tensors and all(_dies_at(program, x, node) for x in written):
            nodes += node.all_input_nodes
            program.erase(node)


def _dies_at(program: Program, tensor: fx.Node, writer: fx.Node) -> bool:
    """Whether the graph made the tensor's memory, and nothing reads that after the writer."""
    aliases = program.storage(tensor).nodes
    return all(calls.is_aten(x) and not any(writer < user for user in x.users) for x in aliases)


def _is_known(node: fx.Node) -> bool:
    pads = calls.is_operator(node) and calls.name_of(node) in calls.PADS
    part = calls.is_item_of_tuple(node) and calls.is_aten(node.all_input_nodes[0])
    return calls.is_aten(node) or pads or part or dtensors.is_replication(node)


def _empty_like(program: Program, node: fx.Node) -> fx.Node:
    """A tensor of the node's shape and dtype, for users that want no more than these."""
    value = example(node)
    shape = size_nodes(program, value.shape, node)
    if (own := dtensors.of(node)) is not None:
        return dtensors.mark(program.insert(dtensors.empty_factory(own), (shape,), {}, value, node), own)
    strides, options = size_nodes(program, value.stride(), node), {"dtype": value.dtype, "device": value.device}
    return program.insert(aten.empty_strided.default, (shape, strides), options, value, node)
