"""Corrects the sites of a custom `autograd.Function`, whose backward pass may compute the scores again."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torch import fx

from ..capture import calls
from ..capture.modes import body_of
from ..compat.frames import untraced_autograd_function
from ..report import Site, Unseen

RECOMPUTED = "the backward pass of a custom `autograd.Function` computes these scores, and needs them in full"


class Passes(NamedTuple):
    """The source lines in the two passes of a function that Dynamo has traced."""

    forward: set[str]
    backward: set[str]


def traced_functions(module: fx.GraphModule) -> list[Passes]:
    """Takes the graph before it is rewritten."""

    def lines(owner: fx.GraphModule, name: fx.Node) -> set[str]:
        """A saved tensor's placeholder has the line of the forward pass that made it."""
        graphs = calls.graphs_of(body) if (body := body_of(owner, name)) else ()
        return {calls.source_line(x) for graph in graphs for x in graph.nodes if x.op.startswith("call")}

    owners = [x for x in module.modules() if isinstance(x, fx.GraphModule)]
    found = ((owner, x) for owner in owners for x in owner.graph.nodes if calls.name_of(x) == "autograd_function_apply")
    return [Passes(*(lines(owner, name) for name in node.all_input_nodes[:2])) for owner, node in found]


def with_traced_backward(sites: list[Site], functions: list[Passes]) -> list[Site]:
    """If a backward pass keeps its scores, the forward pass avoids none, and no advice on attention applies."""
    for forward, backward in functions:
        if any(site.missed and site.source in backward for site in sites):
            sites = [replace(x, bytes_avoided=0) if x.source in forward else x for x in sites]
            sites = [
                replace(x, reason=RECOMPUTED, advice=None) if x.missed and not x.mask and x.source in backward else x
                for x in sites
            ]
    return sites


def with_unseen_backward(sites: list[Site]) -> tuple[list[Site], list[Unseen]]:
    """Inside a custom `autograd.Function` that Dynamo could not trace, only the forward pass reaches us."""
    if not (sites and (name := untraced_autograd_function())):
        return sites, []
    reason = f"the backward pass of `{name}` runs outside any graph, and holds the scores if it computes them again"
    unseen = [Unseen(source, "backward", reason) for source in dict.fromkeys(site.source for site in sites)]
    return [replace(site, bytes_avoided=0) for site in sites], unseen
