"""Runs the pass on a copy of an ATen graph."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from ..capture import Program, calls
from ..capture.calls import graphs_of
from ..compat.fakes import faking, is_plain
from ..compat.symbols import ignoring_guards, refusing_guards
from ..compat.trees import copying_trees, tree_leaves
from ..kernels import Target
from ..patterns import Match
from ..patterns.mismatch import Unproven
from ..planning.options import Options
from ..report import Report, Site
from ..rewriting import sites
from ..rewriting.rewriter import rewrite_graphs, swap
from ..spec import Operands, parse
from .planning import Planner
from .spelling import respell
from .stored import OPERATOR
from .values import add_examples, keep_examples_as_values


def rewrite_copy(
    original: fx.GraphModule,
    planner: Planner,
    options: Options,
    parameters: Collection[str],
    constants: Mapping[str, Any],
) -> tuple[fx.GraphModule, Report]:
    """`parameters` and `constants` go by the names of nodes. See `respell` for the latter."""
    module = copy_of(original)
    values = tree_leaves([x.meta.get("val") for x in module.graph.nodes])
    if (like := next(filter(is_plain, values), None)) is None:
        return module, Report()
    earlier = [
        _describe(x, like, planner, options) for graph in graphs_of(module) for x in graph.nodes if x.target is OPERATOR
    ]
    respell(module, constants)
    add_examples(module, like, parameters)
    with refusing_guards(like, Unproven, unless_faking=True), torch.enable_grad():
        found = rewrite_graphs(module, options, _swap_keeping_names, planner, for_a_file=True)
    if not any(site.rewritten for site in found):
        return copy_of(original), Report(earlier + found)
    keep_examples_as_values(module)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            part.recompile()
    return module, Report(earlier + found)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Its graphs are new, and its tensors are the original's."""
    tensors = [*module.parameters(), *module.buffers()]
    tensors += [x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor)]
    with copying_trees():
        twin = copy.deepcopy(module, {id(x): x for x in tensors})
    for new, old in zip(graphs_of(twin), graphs_of(module), strict=True):
        for ours, theirs in zip(new.nodes, old.nodes, strict=True):
            ours.name = theirs.name
    return twin


def _swap_keeping_names(program: Program, matches: list[Match], new: list[fx.Node], redundant: set[fx.Node]) -> None:
    """A program's signature refers to nodes by name."""
    swap(program, matches, new, redundant)
    for found, node in zip(matches, new, strict=True):
        node.name = found.end.name


def _describe(node: fx.Node, like: torch.Tensor, planner: Planner, wanted: Options) -> Site:
    """A site that was rewritten before."""
    arguments = fx.map_arg(tuple(calls.arguments(node).values()), calls.example)
    operands, spec = Operands(*arguments[:6]), parse(arguments[6])
    options = Options(tuple(arguments[7].split()), tuple(arguments[8].split()), force=True)
    if planner.portable or wanted.kernel not in ((), options.kernel) or wanted.exclude not in ((), options.exclude):
        raise ValueError(
            "it was rewritten before, so it cannot become portable or change kernels; start from the original"
        )
    with faking(like), ignoring_guards(like):
        chosen = Planner(planner.target, False)(spec, operands, Target.of(operands.q.device), options, "matrix", False)
    return sites.planned(node, spec, operands, chosen, operands.q.itemsize, "it was rewritten before")
