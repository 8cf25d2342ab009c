"""Corrects a graph's sites in the report when another kernel takes over from one that failed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..capture import calls
from ..report import Report, correct
from ..rewriting.footprints import Footprint
from ..runtime import bindings
from ..runtime.operators import CAPTURABLE, UNCAPTURED
from ..runtime.provider import provider_of
from ..runtime.unrounded import UNROUNDED


class StandInFollower:
    """Takes the footprints before a compiler changes their graph. It listens while the compiled graph lives."""

    def __init__(self, findings: Report, footprints: Sequence[Footprint]) -> None:
        self.findings = findings
        self.calls = {
            (x.place, str(node.args[0]), bindings.kind_of(calls.example(node.args[1]), calls.example(node.args[3])))
            for x in footprints
            for node in x.nodes_in(x.module.graph)
            if node.target in (CAPTURABLE, UNCAPTURED, UNROUNDED)
        }

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Once the findings are published. A kernel may have failed in an earlier graph."""
        self.compiled = compiled
        self.on_stand_in()
        bindings.listeners.add(self)
        return self.run if self.calls else compiled

    def run(self, *args: Any) -> Any:
        return self.compiled(*args)

    def on_stand_in(self) -> None:
        for place, route, kind in self.calls:
            site, stand_in = self.findings.sites[place], bindings.bind(route).stand_ins.get(kind)
            if stand_in and (name := provider_of(stand_in.ran).name) != site.kernel:
                failed = {str(site.kernel): f"it failed ({stand_in.cause})"}
                others = {x: why for x, why in site.alternatives.items() if x != name} | failed
                reason = f"it stands in for `{site.kernel}`, which failed ({stand_in.cause})"
                avoided = max(0, site.bytes_avoided - stand_in.held_bytes)
                new = replace(site, kernel=name, reason=reason, alternatives=others, bytes_avoided=avoided)
                correct(self.findings, site, new)
