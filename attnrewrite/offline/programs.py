"""`rewrite`, for each kind of program."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram

from ..capture import calls
from ..capture.calls import graphs_of
from ..compat.export import INPUT_CHECKS, with_graph
from ..compat.fakes import unify_fake_values
from ..compat.nodes import attribute
from ..compat.symbols import is_static, symbolic
from ..compat.trees import tree_map
from ..planning.options import Options, parse_offline_options
from ..report import Report, publish, start_logging
from .graphs import copy_of, rewrite_copy
from .planning import TARGETS, Planner

aten = torch.ops.aten
AnyProgram = TypeVar("AnyProgram", ExportedProgram, fx.GraphModule)


def rewrite(
    program: AnyProgram,
    example_inputs: Sequence[Any] | None = None,
    *,
    target: str | None = None,
    portable: bool = False,
    options: Mapping[str, Any] | None = None,
) -> AnyProgram:
    """A program of the same kind with its attention fused. It shares the weights, and the original is left unchanged.

    A graph from `symbolic_trace` needs `example_inputs`. `target` is the device to plan for, by default that of the
    program. With `portable`, the result holds only PyTorch's own operators. `record()` gives the report.
    """
    if not isinstance(program, ExportedProgram | fx.GraphModule):
        advice = "; pass it through torch.export.export first" if isinstance(program, torch.nn.Module) else ""
        raise TypeError(f"rewrite() takes an ExportedProgram or a GraphModule, not {type(program).__name__}{advice}")
    if target is not None and target not in TARGETS:
        raise ValueError(f"unknown target {target!r}; the valid ones are {', '.join(TARGETS)}")
    if example_inputs is not None and not isinstance(example_inputs, tuple | list):
        raise TypeError(f"example_inputs must be a tuple of arguments, not {type(example_inputs).__name__}")
    chosen, planner = checked_options(options, portable), Planner(target, bool(portable))
    result: Any
    if isinstance(program, ExportedProgram):
        result, findings = rewrite_exported(program, planner, chosen)
    elif _is_aten(program):
        result, findings = _rewrite_aten(program, planner, chosen)
    else:
        exported, findings = rewrite_exported(_export(program, example_inputs), planner, chosen)
        result = exported.module() if any(site.rewritten for site in findings.sites) else copy_of(program)
    publish(findings)
    return result


def checked_options(options: Mapping[str, Any] | None, portable: bool) -> Options:
    chosen = parse_offline_options(options or {})
    if portable and (chosen.kernel or chosen.exclude):
        raise ValueError("a portable program has no choice of kernels, so it takes neither `kernel` nor `exclude`")
    start_logging()
    return chosen


def rewrite_exported(program: ExportedProgram, planner: Planner, options: Options) -> tuple[ExportedProgram, Report]:
    signature = program.graph_signature
    literals = {x: name for x, name in signature.inputs_to_lifted_tensor_constants.items() if "lifted_tensor_" in name}
    constants = {x: program.constants[name] for x, name in literals.items()}
    module, findings = rewrite_copy(program.graph_module, planner, options, signature.inputs_to_parameters, constants)
    specs = {name: copy.deepcopy(getattr(signature, name)) for name in ("input_specs", "output_specs")}
    return with_graph(program, module, dataclasses.replace(signature, **specs)), findings


def _is_aten(module: fx.GraphModule) -> bool:
    """As from `make_fx` or `ExportedProgram.module()`."""
    steps = [x for x in module.graph.nodes if x.op.startswith("call") and x.target != INPUT_CHECKS]
    known = all("val" in x.meta for x in module.graph.find_nodes(op="placeholder") if x.users)
    return known and any(map(calls.is_operator, steps)) and all(x.op == "call_function" for x in steps)


def _rewrite_aten(original: fx.GraphModule, planner: Planner, options: Options) -> tuple[fx.GraphModule, Report]:
    module = copy_of(original)
    stored = {x: attribute(module, x) for x in module.graph.find_nodes(op="get_attr")}
    unify_fake_values(graphs_of(module), {x: y for x, y in stored.items() if isinstance(y, Tensor)})
    parameters = [x.name for x, value in stored.items() if isinstance(value, torch.nn.Parameter)]
    literals = {x.name: value for x, value in stored.items() if "_tensor_constant" in x.name and _is_literal(x)}
    module, findings = rewrite_copy(module, planner, options, parameters, literals)
    if any(site.rewritten for site in findings.sites):
        _check_shapes(module)
    return module, findings


def _is_literal(node: fx.Node) -> bool:
    return all(calls.name_of(x) == "lift_fresh_copy" for x in node.users)


def _check_shapes(module: fx.GraphModule) -> None:
    """The original may happen to run where a fixed size differs, or two equal ones do. The rewritten graph must not."""
    graph, known = module.graph, dict[Any, fx.Node]()
    inputs = [x for x in graph.find_nodes(op="placeholder") if x.users and isinstance(x.meta.get("val"), Tensor)]
    if hasattr(module, INPUT_CHECKS) or any(x.meta.get("checks_shapes") for x in graph.nodes):
        return

    def size(node: fx.Node, dim: int, value: Any) -> Any:
        if is_static(value):
            return int(value)
        if symbolic(value) not in known:
            known[symbolic(value)] = graph.call_function(aten.sym_size.int, (node, dim))
            known[symbolic(value)].meta["val"] = value
        return known[symbolic(value)]

    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        for node in inputs:
            sizes = [size(node, dim, value) for dim, value in enumerate(node.meta["val"].shape)]
            graph.call_function(aten._assert_tensor_metadata.default, (node, sizes)).meta["checks_shapes"] = True
    module.recompile()


def _export(module: fx.GraphModule, inputs: Sequence[Any] | None) -> ExportedProgram:
    """Every size that the example leaves open stays open, but for the features."""
    if inputs is None:
        raise ValueError("this graph has no shapes, as from symbolic_trace, so rewrite() needs example_inputs")

    def shape(x: Any) -> Any:
        return dict.fromkeys(range(x.ndim - _has_features(x)), Dim.AUTO) if isinstance(x, Tensor) else None

    return torch.export.export(module, tuple(inputs), dynamic_shapes=tree_map(shape, tuple(inputs)))


def _has_features(x: Tensor) -> bool:
    """A square matrix of floats may be an added mask. Were it not, its use would fix its size."""
    return x.is_floating_point() and x.ndim >= 2 and x.size(-1) != x.size(-2)
