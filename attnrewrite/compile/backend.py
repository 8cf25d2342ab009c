"""The `torch.compile` entry point: check the options, rewrite, hand the graph on."""

from __future__ import annotations

import logging
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..capture.math_path import mark_math_paths
from ..compat.autograd import in_forward_ad
from ..compat.dispatch import in_this_thread
from ..compat.dynamo import lookup_backend, recompile_for_forward_ad, register_backend, without_recompile_limit
from ..compat.encoders import trace_through_encoders
from ..compat.inductor import autotunes, free_cuda_graphs, option_names
from ..compat.loop_breaks import on_a_break_in_a_loop
from ..planning.flex_calls import plan_site
from ..planning.options import Options, parse_options
from ..report import Report, publish, record, reporting, start_logging
from ..rewriting.footprints import Footprint
from ..rewriting.rewriter import rewrite_graphs
from . import inductor
from .custom_backward import traced_functions, with_traced_backward, with_unseen_backward
from .double_backward import refusing_double_backward, trains_fused_attention
from .fused_calls import find_fused_calls, find_unfused_calls, other_than
from .measuring import Measurement
from .retrace import rewrite_or_retrace
from .splits import marking_scores, split_attentions, warn_of_a_break_in_a_loop
from .stand_ins import StandInFollower
from .unseen import find_unseen
from .verify import verifying
from .watching import Watcher

log = logging.getLogger("attnrewrite")


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = parse_options(options or {}, option_names)
    start_logging()
    asked_for_inductor = "compiler" in (options or {}) or chosen.inductor or mode not in (None, "default")
    if chosen.compiler == "inductor" and not asked_for_inductor and not inductor.can_compile(graph):
        log.info("Inductor needs triton-ascend on an NPU, so the rest of this graph goes to aot_eager")
        chosen = replace(chosen, compiler="aot_eager")
    recompile_for_forward_ad()
    if in_forward_ad() and chosen.compiler in ("inductor", "aot_eager"):
        log.info("AOTAutograd would drop the tangents of dual inputs, so this graph runs eagerly")
        chosen = replace(chosen, compiler="eager")
    chosen = replace(chosen, tunes=autotunes(mode, chosen.inductor))
    if chosen.compiler == "inductor":
        compiler = inductor.compiler(mode, chosen.inductor)
    else:
        compiler = chosen.compiler if callable(chosen.compiler) else lookup_backend(chosen.compiler)
    mark_math_paths(graph)
    wrap = verifying(graph, chosen) if chosen.verify else None
    measurement = Measurement(graph, chosen, compiler) if chosen.measure else None
    mark_scores = marking_scores(graph)
    findings, footprints = _rewrite(graph, example_inputs, chosen)
    follower = StandInFollower(findings, footprints)
    if measurement:
        measurement.cut_out(graph, findings, footprints)
    trains = trains_fused_attention(graph, any(site.rewritten for site in findings.sites))
    compiled = compiler(graph, example_inputs)
    if chosen.compiler != "eager" and trains:
        compiled = refusing_double_backward(compiled)
    publish(findings)  # only now: a compiler may make Dynamo start this graph over
    compiled = follower.around(mark_scores(wrap(compiled) if wrap else compiled))
    return reporting(measurement.around(compiled, findings) if measurement else compiled, findings)


def _rewrite(graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> tuple[Report, list[Footprint]]:
    warnings, fused, unseen = split_attentions(graph, inputs), find_fused_calls(graph), find_unseen(graph)
    functions, unfused, footprints = traced_functions(graph), find_unfused_calls(graph), list[Footprint]()
    sites = rewrite_or_retrace(graph, lambda: rewrite_graphs(graph, options, planner=plan_site, footprints=footprints))
    sites, backward = with_unseen_backward(with_traced_backward(sites, functions))
    unseen += [x for x in unfused if all(x.source != site.source for site in sites)]
    return Report(sites, warnings, other_than(sites, fused), unseen + backward), footprints


backend.reset = free_cuda_graphs  # type: ignore[attr-defined]


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls the model once, without Inductor, and reports what `torch.compile` would rewrite for these inputs."""
    if not callable(model):
        raise TypeError(f"explain() takes a module or a function, not {type(model).__name__}")
    return explain_with({}, model, args, kwargs)


def explain_with(
    options: Mapping[str, Any], model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Report:
    watcher = Watcher((args, kwargs))

    def call() -> Any:
        return model(*args, **kwargs)

    def fresh_backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return watcher.around(backend(graph, example_inputs, options={**options, "compiler": "eager"}))

    # Dynamo caches by code object and backend. New ones get a new compilation, and use up none of the model's.
    fresh_call = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    with record() as report, without_recompile_limit(), in_this_thread(watcher):
        torch.compile(fresh_call, backend=fresh_backend, dynamic=False)()
    report.unseen = [x for x in report.unseen if x.is_attention] or watcher.doubts  # it has looked into the rest
    return report


def register() -> None:
    register_backend("attnrewrite", backend)  # for a copy that is not installed, and so has no entry point
    trace_through_encoders(__name__)
    on_a_break_in_a_loop(warn_of_a_break_in_a_loop)
