"""Gives each node of an ATen graph an example value that shows its aliases and writes, as Dynamo's do.

Those in `meta["val"]` show neither once a program was saved, so the graph is run again on fake tensors.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..capture import calls
from ..capture.modes import Mode, body_of, modes_of
from ..capture.templates import stand_in
from ..compat.fakes import faking, is_plain
from ..compat.operators import declares_aliases, is_composite
from ..compat.symbols import ignoring_guards
from ..compat.trees import tree_leaves, tree_map_only
from ..compat.unbacked import symbols_from_data
from .stored import OPERATOR


def add_examples(module: fx.GraphModule, like: Tensor, parameters: Collection[str]) -> None:
    """`like` is a fake tensor of the graph. `parameters` names nodes."""
    with faking(like), ignoring_guards(like), torch.inference_mode(False), torch.no_grad():
        _run(module, None, parameters)


def _run(module: fx.GraphModule, inputs: Sequence[Any] | None, parameters: Collection[str] = ()) -> Any:
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs or (), strict=False))
    for node, mode in modes_of(module.graph, Mode(False, False)).items():
        if node.op == "output":
            return fx.map_arg(node.args[0], values.__getitem__)
        if node not in values:
            with mode.autocasting():
                values[node] = (
                    node.meta["val"] if mode.transforms and _is_batched(node) else _value(module, node, values)
                )
        if node.name in parameters and isinstance(values[node], Tensor):
            values[node] = torch.nn.Parameter(values[node], requires_grad=False)
        node.meta["example_value"] = values[node]


def _value(module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    known = node.meta.get("val")
    bodies = [x for arg in node.all_input_nodes if (x := body_of(module, arg))]
    if calls.name_of(node) in ("wrap_with_autocast", "wrap_with_set_grad_enabled"):
        with Mode(False, False).inside(node).autocasting():
            operands = [x for x in node.args if isinstance(x, fx.Node)][1:]
            return _run(bodies[0], [values[x] for x in operands])
    for body in bodies:
        _run(body, None)
    if calls.is_item_of_tuple(node) or (calls.is_operator(node) and node.target is not OPERATOR and _may_alias(node)):
        value = calls.run(node, values)
        if _sizes_from_data(value) <= _sizes_from_data(known) or known is None:  # else the run has made up new ones
            return value
    return tree_map_only(Tensor, lambda x: stand_in(x.detach()), known)


def _is_batched(node: fx.Node) -> bool:
    """Such a value of `vmap` cannot be computed with afterwards. `flex_attention` leaves some in a graph."""
    return any(isinstance(x, Tensor) and not is_plain(x) for x in tree_leaves(node.meta.get("val")))


def _sizes_from_data(value: Any) -> set[Any]:
    tensors = (x for x in tree_leaves(value) if isinstance(x, Tensor))
    return {symbol for x in tensors for size in x.shape for symbol in symbols_from_data(size)}


def _may_alias(node: fx.Node) -> bool:
    """A composite operator may return an input and not declare it, as `dropout` does in evaluation."""
    gives_tensors = any(isinstance(x, Tensor) for x in tree_leaves(node.meta.get("val")))
    operator: Any = node.target
    undeclared = gives_tensors and is_composite(operator) and not node.meta.get("unbacked_bindings")
    return declares_aliases(operator) or undeclared


def keep_examples_as_values(module: fx.GraphModule) -> None:
    for graph in calls.graphs_of(module):
        for node in graph.nodes:
            if (value := node.meta.pop("example_value", None)) is not None:
                node.meta.setdefault("val", tree_map_only(Tensor, Tensor.detach, value))
