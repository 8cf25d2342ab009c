"""Cuts one site out of a graph, as written and as rewritten, so that each can run alone."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor, fx

from ..capture import calls
from ..capture.program import ORIGIN
from ..compat.fakes import has_no_data
from ..compat.trees import tree_leaves
from ..rewriting.footprints import Footprint


def copy_graphs(module: fx.GraphModule) -> fx.GraphModule:
    """With the bodies of its higher-order operators."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = fx.GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, copy_graphs(child))
    return copy


def excerpts_of(footprint: Footprint, before: fx.GraphModule, after: fx.GraphModule) -> tuple[Excerpt, Excerpt]:
    """A site includes the steps that only it needed and that are gone with it, such as building its mask."""
    captured = list(before.graph.nodes)
    own, kept = {captured[n] for n in footprint.origins}, {x.meta.get(ORIGIN) for x in after.graph.nodes}
    for n, node in reversed(list(enumerate(captured))):
        if n not in kept and node.op.startswith("call") and _serves_only(node, own):
            own.add(node)
    origins = frozenset(n for n, node in enumerate(captured) if node in own)
    return Excerpt(before, own), Excerpt(after, footprint._replace(origins=origins).nodes_in(after.graph))


def _serves_only(node: fx.Node, site: set[fx.Node]) -> bool:
    """A step in place, such as `mask.triu_(1)`, serves the readers of the tensor that it edits."""
    if users := calls.data_users(node):
        return site.issuperset(users)
    return calls.may_write(node) and any(site.intersection(x.users) for x in node.all_input_nodes[:1])


class Excerpt:
    """Some nodes of a module's graph."""

    def __init__(self, module: fx.GraphModule, nodes: Collection[fx.Node]) -> None:
        self.module, self.values, self.has_run = module, dict[str, Any](), False
        self.nodes = sorted(x for x in nodes if x.op.startswith("call"))
        inside = set(self.nodes)
        self.inputs = list(dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes if x not in inside))
        self.outputs = [x for x in self.nodes if not inside.issuperset(calls.data_users(x))]

    def watch(self) -> None:
        """Makes the module note the values that the nodes take from outside, when it next runs."""

        def keep(*values: Any) -> None:
            if not has_no_data(values):  # `torch.cond` runs one branch, but may trace both
                self.values = {node.name: x for node, x in zip(self.inputs, values, strict=True)}
                self.has_run = True

        graph = self.module.graph
        with graph.inserting_before(graph.output_node()):
            graph.call_function(keep, tuple(self.inputs))
        self.module.recompile()

    def with_its_inputs(self) -> tuple[fx.GraphModule, list[Tensor]]:
        """As a graph of its own, in which numbers are constants."""
        graph, inputs = fx.Graph(), list[Tensor]()

        def stand_in(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            inputs.append(value.detach().requires_grad_(value.requires_grad))
            return graph.placeholder(f"input_{len(inputs)}")

        copies: dict[fx.Node, Any] = {}
        for node in self.inputs:
            value = self.values.pop(node.name)
            is_a_body = isinstance(value, fx.GraphModule)
            copies[node] = graph.get_attr(str(node.target)) if is_a_body else fx.node.map_aggregate(value, stand_in)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
        has_tensors = (x for x in self.outputs if any(isinstance(y, Tensor) for y in tree_leaves([calls.example(x)])))
        graph.output(tuple(copies[x] for x in has_tensors))
        return fx.GraphModule(self.module, graph), inputs
