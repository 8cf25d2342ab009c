"""Applies the identities to a graph, and takes back those that lead to no fused site."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from ..capture import Program
from ..capture.program import ORIGIN, RESTATED
from ..compat.trees import copying_trees
from ..patterns import IDENTITIES, Candidate, Mismatch
from ..report import Site

log = logging.getLogger("attnrewrite")


class Use(NamedTuple):
    """Of an identity, at a node of the graph as it was captured."""

    identity: str
    origin: int


class Restater:
    """For one graph, over all attempts to rewrite it."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self._refused: set[Use] = set()
        self._applied: set[Use] = set()
        self._copy: fx.Graph | None = None
        self._verdicts: dict[str, Site] = {}  # on the restated sites that were left alone, by their source
        for n, node in enumerate(module.graph.nodes):
            node.meta[ORIGIN] = n
            node.meta.pop(RESTATED, None)

    def restate(self, program: Program) -> bool:
        """False if an identity gave up halfway, so that the graph must be taken back."""
        for name, identity in IDENTITIES.items():
            for anchor, apply in identity(program):
                if (use := Use(name, anchor.meta[ORIGIN])) not in self._refused:
                    self._copy = self._copy or _copied(program.graph)
                    self._applied.add(use)
                    anchor.meta[RESTATED] = (*anchor.meta.get(RESTATED, ()), use)
                    try:
                        apply()
                    except Mismatch as mismatch:
                        log.debug("the code is not restated %s: %s", name, mismatch)
                        self._applied = {use}
                        return False
        return True

    def takes_back(self, sites: Mapping[Candidate, Site]) -> bool:
        """If so, the module has its graph as it was, and the next attempt does without the idle identities."""
        useful = {use for candidate, site in sites.items() if site.rewritten for use in _uses(candidate)}
        if not (self._copy and (idle := self._applied - useful)):
            return False
        self._verdicts |= {site.source: site for x, site in sites.items() if idle.intersection(_uses(x))}
        self._refused |= idle
        self.module.graph, self._copy, self._applied = self._copy, None, set()
        return True

    def explained(self, sites: Mapping[Candidate, Site]) -> list[Site]:
        """A site that was tried in another spelling is reported by what stopped that one."""
        found = [self._explained(candidate, site) for candidate, site in sites.items()]
        sources = {site.source for site in found}
        return found + [site for source, site in self._verdicts.items() if source not in sources]

    def _explained(self, candidate: Candidate, site: Site) -> Site:
        if not site.rewritten:
            return self._verdicts.get(site.source, site)
        names = dict.fromkeys(use.identity for use in _uses(candidate))
        return replace(site, reason="; ".join([site.reason, *(f"restated {name}" for name in names)]))


def _uses(candidate: Candidate) -> Iterable[Use]:
    nodes = candidate.normaliser, candidate.second, *candidate.firsts
    return (use for node in nodes for use in node.meta.get(RESTATED, ()))


def _copied(graph: fx.Graph) -> fx.Graph:
    with copying_trees():
        twin = copy.deepcopy(graph)
    for ours, theirs in zip(twin.nodes, graph.nodes, strict=True):
        ours.name = theirs.name
        vars(ours).update(vars(theirs) | vars(ours))  # Dynamo notes the sources of inputs in attributes of its own
    return twin
