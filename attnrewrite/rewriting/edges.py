"""Decides whether the products of an attention over edges go to `csr`, and describes the site."""

from __future__ import annotations

from dataclasses import replace

from ..capture import Program
from ..capture.calls import example, name_of
from ..compat.symbols import hint
from ..compat.unbacked import depends_on_data
from ..kernels import CSR, Target
from ..kernels.csr import edge_loops
from ..patterns import Candidate, Mismatch, match
from ..patterns.forms.edges import EdgeCandidate, EdgeProduct, match_edges, reads_a_gather
from ..patterns.lifting.digits import extent
from ..planning.edges import EdgeWork, doubt
from ..planning.options import Options
from ..planning.planner import USE_FORCE, has_few_keys
from ..report import Site
from .edge_products import EdgeReplacer
from .sites import unmatched

REASON = "its products read the nodes through the list of edges, and keep no features for each edge"
SCORES_STAY = "its scores are no dot product of gathered rows, and are computed as written"


class EdgeRewriter:
    """For one graph."""

    def __init__(self, program: Program, options: Options, for_a_file: bool) -> None:
        self.program, self.options, self.for_a_file = program, options, for_a_file
        self.replacer = EdgeReplacer(program)

    def rewrite(self, candidate: Candidate) -> Site | None:
        """None leaves the candidate to the other kernels, which take gathered neighbours as copies."""
        if isinstance(candidate, EdgeCandidate):
            return self._rewrite(candidate, match_edges(self.program, candidate))
        if candidate.is_sdpa or self._obstacle() or not reads_a_gather(self.program.current(candidate.second)):
            return None
        try:
            products = match_edges(self.program, candidate)
        except Mismatch:
            return None
        copies_nothing = name_of(products[0].node) == "sum" and not example(products[0].node).is_cpu  # under Inductor
        if len(products) < 2 or (self._doubt(products) and not copies_nothing) or self._needs_no_copies(candidate):
            return None
        return self._rewrite(candidate, products)

    def _rewrite(self, candidate: Candidate, products: list[EdgeProduct]) -> Site:
        sums, site = products[0], unmatched(candidate.normaliser, "")
        site = replace(site, mask="edge list" if sums.near.picks else "gathered neighbours")
        if obstacle := self._obstacle():
            return replace(site, reason=obstacle)
        if why := self._doubt(products):
            return replace(site, reason=f"no gain expected ({why}); {USE_FORCE}", advice=USE_FORCE)
        avoided = sum(extent(x.edges + x.heads + x.features) * example(x.node).itemsize for x in products)
        avoided = 0 if depends_on_data(avoided) else hint(avoided)
        self.replacer.replace(products)
        reason = REASON if products[1:] else f"{REASON}; {SCORES_STAY}"
        return replace(site, rewritten=True, kernel=CSR.name, reason=reason, missed=False, bytes_avoided=avoided)

    def _obstacle(self) -> str | None:
        if self.for_a_file:
            return "a stored program cannot hold attention over edges"
        if CSR.name in self.options.exclude:
            return "only `csr` takes edges, and it is ruled out by the option `exclude`"
        if self.options.kernel and CSR.name not in self.options.kernel:
            return f"only `csr` takes edges, and it is ruled out by {self.options.pinned_by}"
        return None

    def _doubt(self, products: list[EdgeProduct]) -> str | None:
        if self.options.insists:
            return None
        sums, device = products[0], example(products[0].node).device
        edges = None if depends_on_data(extent(sums.edges)) else hint(extent(sums.edges))
        width, trains = hint(extent(sums.heads + sums.features)), self.program.trains(sums.node)
        found = doubt(EdgeWork(edges, width, bool(sums.near.picks), len(products) > 1, trains), Target.of(device))
        return found or (edge_loops.obstacle(hint(extent(sums.features))) if device.type == "cpu" else None)

    def _needs_no_copies(self, candidate: Candidate) -> bool:
        """Whether the gather is a pad, a window that is a formula, or pages on a GPU. Other kernels do better."""
        try:
            found = match(self.program, candidate)
        except Mismatch:
            return False
        spec, on_the_cpu = found.wiring.spec, example(found.second).is_cpu
        is_paged = spec.pages and not on_the_cpu and not has_few_keys(spec)
        return found.wiring.original != "matrix" or bool(spec.jagged or is_paged)
