"""Traces a small function once, and copies its ATen operators into a graph as often as needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ..compat.fakes import constant_scalar, trace
from ..compat.operators import Operator, out_of_place, written_arguments
from ..compat.symbols import is_static, symbolic
from ..compat.tensors import storage_id, was_written
from .calls import example

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Template:
    inputs: list[fx.Node]
    steps: list[fx.Node]  # each has its fake result in meta["val"]
    result: Any  # a node, None, or a tuple of these
    written: frozenset[int]  # which inputs it changes in place


def signature(value: Any) -> Hashable:
    """All that a trace can depend on in a value."""
    if isinstance(value, torch.Tensor):
        layout = signature((value.shape, value.stride(), value.storage_offset()))
        return layout, value.dtype, value.device, value.requires_grad
    if isinstance(value, torch.SymInt) and is_static(value):
        return repr(int(value))
    if isinstance(value, SYMBOLIC):
        return type(value).__name__, symbolic(value)
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    return repr(value)


def make_template(fn: Callable[..., Any], values: Sequence[Any]) -> Template:
    """Must run under `faking`. Traces on new tensors, so that no aliasing among `values` leaks in."""
    fresh = [stand_in(x) if isinstance(x, torch.Tensor) else x for x in values]
    module = trace(fn, fresh)
    _inline_constants(module)
    for node in module.graph.find_nodes(op="call_function", target=aten.promote_types.default):
        module.graph.erase_node(node)  # its dtype stands in the trace as a constant, and an export takes no such node
    nodes = list(module.graph.nodes)
    written = frozenset(n for n, x in enumerate(fresh) if isinstance(x, torch.Tensor) and was_written(x))
    return Template(nodes[: len(values)], nodes[len(values) : -1], nodes[-1].args[0], written)


def without_writes(template: Template) -> Template | None:
    """Edits it to hold no in-place operator. None if one writes an input, or a tensor that has another view."""
    if template.written:
        return None
    for step in template.steps:
        if not (isinstance(step.target, Operator) and written_arguments(step.target)):
            continue
        pure, value = out_of_place(step.target), step.meta["val"]
        if pure is None or written_arguments(pure) or written_arguments(step.target) != ["self"]:
            return None
        operands = [x for x in map(example, step.all_input_nodes) if isinstance(x, torch.Tensor)]
        if any(x.ndim and x.dtype not in (value.dtype, torch.bool) for x in operands):  # would promote
            return None
        earlier = [x for x in template.steps if x < step and isinstance(example(x), torch.Tensor)]
        for alias in (x for x in earlier if storage_id(example(x)) == storage_id(value)):
            if signature(example(alias)) != signature(value):
                return None
            alias.replace_all_uses_with(step, step.__lt__)
        step.target = pure
    graph = template.inputs[0].graph
    return replace(template, result=graph.output_node().args[0])


def stand_in(x: torch.Tensor) -> torch.Tensor:
    """Keeps the offset too: it tells two slices of one tensor apart, and shows a kernel their alignment."""
    with torch.inference_mode(False):
        fresh = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        if signature(x.storage_offset()) != signature(0):
            span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
            fresh = fresh.new_empty(x.storage_offset() + span).as_strided(x.shape, x.stride(), x.storage_offset())
        return fresh.detach().requires_grad_(x.requires_grad)


def _inline_constants(module: fx.GraphModule) -> None:
    """Turns `torch.tensor(number)` into `full`, since a template has nowhere to keep a tensor."""
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            tensor = getattr(module, node.target)
            number = constant_scalar(tensor)
            if number is None:
                raise ValueError("the trace holds a constant tensor")
            node.op, node.target, node.args = "call_function", aten.full.default, ([], number)
            node.kwargs = {"dtype": tensor.dtype, "device": tensor.device}
        elif node.target in (aten.lift_fresh_copy.default, aten.detach_.default):
            source = node.args[0]
            if source.target is aten.full.default:
                source.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(source)
                module.graph.erase_node(node)
