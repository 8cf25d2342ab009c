"""Where a rewritten site lies in its graph, both before and after the pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import fx

from ..capture import Mode
from ..capture.program import ORIGIN, RESTATED
from ..patterns import Match


class Footprint(NamedTuple):
    place: int  # of the site, among those that the pass returns
    module: fx.GraphModule  # the whole graph, or the body of a higher-order operator
    origins: frozenset[int]  # places of nodes in the graph as it was captured. New nodes inherit them
    mode: Mode

    def nodes_in(self, rewritten: fx.Graph) -> list[fx.Node]:
        return [x for x in rewritten.nodes if x.meta.get(ORIGIN) in self.origins]


def origins_of(nodes: Iterable[fx.Node]) -> frozenset[int]:
    """With those at which an identity was applied to them."""
    known = [x for x in nodes if ORIGIN in x.meta]
    return frozenset(n for x in known for n in (x.meta[ORIGIN], *(use.origin for use in x.meta.get(RESTATED, ()))))


def ends_of_matches(matches: Sequence[Match]) -> list[fx.Node]:
    """The nodes that a site's replacement stands at, or changes."""
    statistics = [x.node for found in matches if found.state for x in found.state.reductions]
    return [x for found in matches for x in (found.site, found.second, *found.tail)] + statistics
