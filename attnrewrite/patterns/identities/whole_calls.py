"""Replaces a call that hides an attention by other code for the same arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ...capture import Program
from ...capture.calls import example
from ...capture.modes import body_of
from ...capture.templates import Template
from ...compat.fakes import is_plain
from .restatement import supersede


def bodies_of(node: fx.Node) -> dict[fx.Node, fx.GraphModule]:
    """Those of a higher-order operator, by the arguments that name them."""
    module = node.graph.owning_module
    return {x: body for x in node.all_input_nodes if module and (body := body_of(module, x))}


def can_be_spelled_out(program: Program, node: fx.Node) -> bool:
    """It takes ordinary tensors that keep their shapes. Autocast would treat its steps otherwise than the whole."""
    tensors = [x for x in map(example, node.all_input_nodes) if isinstance(x, Tensor)]
    if not all(map(is_plain, tensors)) or any(program.storage(x).reshapers for x in node.all_input_nodes):
        return False
    return not program.modes[node].may_autocast(tensors[0].device)


def traced(program: Program, node: fx.Node, code: Callable[..., Any]) -> tuple[Template, list[fx.Node]]:
    """A trace of the code on the node's arguments, and the nodes that it takes. A body is passed as its module."""
    bodies = bodies_of(node)
    inputs = [x for x in node.all_input_nodes if x not in bodies]

    def call(*values: Any) -> Any:
        known: dict[fx.Node, Any] = bodies | dict(zip(inputs, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
        return code(*args, **kwargs)

    shape_of_call = repr(fx.map_arg((node.args, node.kwargs), lambda x: f"%{node.all_input_nodes.index(x)}"))
    return program.template((code, shape_of_call, *bodies.values()), call, inputs, node), inputs


def replace_call(program: Program, node: fx.Node, template: Template, inputs: Sequence[fx.Node]) -> None:
    """If the call gives a tuple, so does the template, as far as the items that are read."""
    copies, named = program.splice(template, inputs, node), [x for x in node.all_input_nodes if x.op == "get_attr"]
    if isinstance(template.result, fx.Node):
        supersede(program, node, copies[template.result])
        return
    for item in list(node.users):
        if item.users:
            supersede(program, item, copies[template.result[item.args[1]]])
        else:
            program.erase(item)
    for spent in (node, *named):
        if not spent.users and not program.is_erased(spent):
            program.erase(spent)
