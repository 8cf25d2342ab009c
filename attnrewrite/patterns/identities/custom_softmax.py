"""A softmax in a custom `autograd.Function` is its forward pass alone, if its backward pass is the derivative."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.templates import Template, make_template, without_writes
from ...compat.fakes import is_plain
from ...compat.nodes import SET_GRAD_ENABLED
from ..core.candidates import SOFTMAXES
from .restatement import Restatement
from .row_algebra import is_the_derivative
from .whole_calls import bodies_of, replace_call

log = logging.getLogger("attnrewrite")


def custom_softmax(program: Program) -> Iterator[Restatement]:
    for node in list(program.graph.nodes):
        if node.op != "call_function" or calls.name_of(node) != "autograd_function_apply":
            continue
        forward, backward = (x.graph for x in bodies_of(node).values())
        normalises = any(calls.name_of(x) in SOFTMAXES for x in forward.nodes)
        if normalises and (proven := _proven(program, node, forward, backward)):
            yield Restatement(node, partial(_inline, program, node, proven))


def _proven(program: Program, node: fx.Node, forward: fx.Graph, backward: fx.Graph) -> Template | None:
    """A trace of both passes, from the inputs and the output's gradient to the output and the inputs' gradients."""
    inputs: Any = node.args[2:]
    steps = [x for graph in (forward, backward) for x in graph.nodes if x.op not in ("placeholder", "output")]
    if not all(calls.is_traceable(x) or x.target is SET_GRAD_ENABLED for x in steps):
        return None
    if any(node.kwargs.get(name) for name in ("non_differentiable_idx", "dirty_idx")):
        return None
    if not all(calls.is_item_of_tuple(x) and (x.args[1] == 0 or not x.users) for x in node.users):
        return None
    values = [*map(example, inputs), example(node)[0]]
    if program.modes[node].transformed or not all(is_plain(x) for x in values if isinstance(x, Tensor)):
        return None

    def both_passes(*xs: Any) -> tuple[Any, ...]:
        (out, *unused), saved = _run(forward, xs[:-1])  # torch 2.11 returns every intermediate
        return out, *_run(backward, (xs[-1], *[None] * len(unused), *saved))

    try:
        with program.tracing(node), torch.no_grad():
            trace = without_writes(make_template(both_passes, values))
    except Exception as error:  # the function stays opaque
        log.debug("%s stays opaque: %s", node.name, error)
        return None
    return trace if trace and is_the_derivative(trace, list(map(program.needs_grad, inputs))) else None


def _run(body: fx.Graph, arguments: Sequence[Any]) -> Any:
    values = dict(zip(body.find_nodes(op="placeholder"), arguments, strict=True))
    for step in body.nodes:
        if step.op.startswith("call") and step.target is not SET_GRAD_ENABLED:
            values[step] = calls.run(step, values)
    return fx.map_arg(body.output_node().args[0], values.__getitem__)


def _inline(program: Program, node: fx.Node, trace: Template) -> None:
    needed = {trace.result[0]}
    for step in reversed(trace.steps):
        needed.update(step.all_input_nodes if step in needed else ())

    def forward(*xs: Any) -> Any:
        values = dict(zip(trace.inputs, xs, strict=False))
        for step in filter(needed.__contains__, trace.steps):
            values[step] = values[step.all_input_nodes[0]] if calls.detaches(step) else calls.run(step, values)
        return (values[trace.result[0]],)

    inputs: Any = node.args[2:]
    replace_call(program, node, program.template(forward, forward, inputs, node), inputs)
