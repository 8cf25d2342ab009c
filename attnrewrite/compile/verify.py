"""The option `verify`: on a graph's first real inputs, each fused site is compared with the code that it replaces.

That happens in a copy of the graph that computes both, eagerly, on copies of the inputs, and without dropout.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ..capture import Program, calls, dtensors
from ..compat.dynamo import is_recompiling
from ..compat.fakes import has_no_data
from ..compat.wrappers import of_all_samples
from ..patterns import Match
from ..planning.options import Options
from ..rewriting.rewriter import rewrite_graphs
from .extra_runs import copying_inputs, unnoticed

log = logging.getLogger("attnrewrite")
PLACES_OF_DROPOUT = {calls.SDPA: 4, "multi_head_attention_forward": 10}  # among their arguments
HALF = (torch.float16, torch.bfloat16)
FLOORS = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 2e-2}  # float32 leaves room for TF32


def verifying(graph: fx.GraphModule, options: Options) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Takes the graph before it is rewritten. Returns a decorator for the compiled graph."""
    if is_recompiling() and dtensors.may_communicate(graph):
        log.info("not verified: this rank may compile alone, and no other would join the collectives of the check")
        return lambda compiled: compiled
    audit, in_half = _copy_without_dropout(graph), replace(options, precision=None)  # 8 bits measure themselves
    pending = any(site.rewritten for site in rewrite_graphs(audit, in_half, _compare_instead_of_swapping))
    copy_inputs = copying_inputs(graph)

    def decorate(compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            nonlocal pending
            if pending:
                with unnoticed(args):
                    audit(*copy_inputs(args))
                pending = False
            return compiled(*args)

        return run

    return decorate


def _copy_without_dropout(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in list(graph.nodes):
        if node.op == "call_function" and calls.name_of(node) == "dropout":
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif place := PLACES_OF_DROPOUT.get(calls.name_of(node)):
            node.args = tuple(0.0 if n == place else x for n, x in enumerate(node.args))
            node.kwargs = {name: 0.0 if name == "dropout_p" else x for name, x in node.kwargs.items()}
    copy = fx.GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, _copy_without_dropout(child))
    return copy


def _compare_instead_of_swapping(
    program: Program, matches: list[Match], replacements: list[fx.Node], redundant: set[fx.Node]
) -> None:
    for found, replacement in zip(matches, replacements, strict=True):
        before = (x for x in redundant | {found.second} if not found.second < x)
        steps = sorted((*before, *(x for x in found.tail if not found.end < x)))
        inputs = list(dict.fromkeys(x for step in steps for x in step.all_input_nodes if x not in steps))
        comparison = _comparison(steps, inputs, calls.source_line(found.second))
        program.insert(comparison, (replacement, found.end, *inputs), {}, None, found.end.next)


def _comparison(steps: list[fx.Node], inputs: list[fx.Node], source: str) -> Callable[..., None]:
    def compare_with_original(fused: Tensor, original: Tensor, *values: Any) -> None:
        if has_no_data(fused):  # `torch.cond` traces its branches in training
            return
        with torch.no_grad(), torch.autocast(fused.device.type, enabled=False):
            fused, original = dtensors.gathered(fused), dtensors.gathered(original)
            finite = original.isfinite()

            def distance(x: Tensor) -> float:
                squares = (x.double() - original.double()).where(finite, 0.0).square()
                return of_all_samples(squares).sum().sqrt().item()

            half = [x.dtype for x in map(calls.example, steps) if getattr(x, "dtype", None) in HALF]
            error, size = distance(fused), distance(torch.zeros_like(original))
            allowed = FLOORS[half[0] if half else torch.float32] * size
            if half and not error <= allowed:  # the original may be the less precise one
                allowed += 3 * distance(_run_in_float32(steps, dict(zip(inputs, values, strict=True))))
        if not error <= allowed:
            raise RuntimeError(
                f"attnrewrite: the fused attention at {source} differs from the original by {error:.3g}, where "
                f"{allowed:.3g} is allowed for an output of norm {size:.3g}. The option `exclude` rules a kernel out"
            )

    return compare_with_original


def _run_in_float32(steps: list[fx.Node], inputs: dict[fx.Node, Any]) -> Tensor:
    def widen(x: Any) -> Any:
        if isinstance(x, Tensor):
            return dtensors.gathered(x).to(widen(x.dtype), copy=True)
        return torch.float32 if isinstance(x, torch.dtype) and x in HALF else x

    values = {node: widen(x) for node, x in inputs.items()}
    for step in steps:
        values[step] = calls.run(step, values, widen)
    return values[steps[-1]]
