"""The pass: find candidates, match them, plan a kernel for each, and swap it in."""

from __future__ import annotations

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import fx

from ..capture import Mode, Program, calls, dtensors, liveness
from ..capture.modes import body_of, sdpa_is_free
from ..capture.program import MATH_PATH
from ..capture.templates import signature
from ..compat.dynamo import add_global_guard
from ..compat.trees import tree_leaves
from ..compat.unbacked import NeedsData
from ..kernels import TRITON, Provider, Target
from ..patterns import (
    Advice,
    Candidate,
    Match,
    Mismatch,
    find_candidates,
    fix_selections,
    join_loops,
    match,
    with_edge_lists,
)
from ..planning.eight_bits.judging import SiteKey
from ..planning.eight_bits.sites import in_eight_bits, not_in_eight_bits
from ..planning.options import PIN, Options
from ..planning.planner import Plan, plan, plan_for_all_ranks, too_many_calls
from ..planning.products import computes_products
from ..report import Site
from ..spec import AttentionSpec, Operands, Original, parse
from .collectives import check_collectives
from .edges import EdgeRewriter
from .empty_rows import looks_for_nan
from .footprints import Footprint, ends_of_matches, origins_of
from .loops import apart, gather, read_gathering
from .replacement import Implementation, Replacer, make_operands, target_of, values_of
from .restating import Restater
from .sites import PRODUCTS_STORED, on_the_math_path, planned, statistics_in_words, unmatched
from .states import reduce_states

LAYERS_WITH_WEIGHTS = ("MultiheadAttention", "multi_head_attention_forward", "_native_multi_head_attention")
# Given the matches that share one score matrix, their replacements and the nodes that these make redundant.
Commit = Callable[[Program, list[Match], list[fx.Node], set[fx.Node]], None]
Planner = Callable[[AttentionSpec, Operands, Target, Options, Original, bool], Plan[Implementation]]  # as `plan`


def swap(program: Program, matches: list[Match], replacements: list[fx.Node], redundant: set[fx.Node]) -> None:
    for found, replacement in zip(matches, replacements, strict=True):
        program.replace(found.end, replacement)
    liveness.remove(program, redundant | {x for found in matches for x in (found.second, *found.tail)})


def rewrite_graphs(
    module: fx.GraphModule,
    options: Options,
    commit: Commit = swap,
    planner: Planner = plan,
    for_a_file: bool = False,
    footprints: list[Footprint] | None = None,
) -> list[Site]:
    """Rewrites a graph with example values in place, and the bodies of its higher-order operators.

    A graph `for_a_file` may be trained whatever its examples say, and must not hold our internal operators.
    `footprints` gets one for each rewritten site, except those over edges.
    """
    rewriter = _Rewriter(options, commit, planner, for_a_file, looks_for_nan(module))
    rewriter.rewrite(module, Mode.current(module))
    if footprints is not None:
        footprints += rewriter.footprints
    if sdpa_is_free() and any(candidate.is_sdpa and site.rewritten for candidate, site in rewriter.sites.items()):
        add_global_guard(sdpa_is_free, "a backend of SDPA was switched off")
    return rewriter.reported


class _Rewriter:
    def __init__(self, options: Options, commit: Commit, planner: Planner, for_a_file: bool, seeks_nan: bool) -> None:
        self.options, self.commit, self.planner, self.for_a_file = options, commit, planner, for_a_file
        self.seeks_nan, self.sites_in_graph = seeks_nan, 1
        self.templates: dict[Hashable, Any] = {}
        self.plans: dict[Hashable, tuple[Plan[Implementation], Operands]] = {}
        self.sites: dict[Candidate, Site] = {}
        self.visited: set[fx.GraphModule] = set()
        self.replaced: dict[Candidate, tuple[frozenset[int], Mode]] = {}  # see `Footprint`
        self.reported: list[Site] = []
        self.footprints: list[Footprint] = []

    def rewrite(self, module: fx.GraphModule, mode: Mode) -> None:
        self.visited.add(module)
        restater = Restater(module)
        while True:
            program, sites = self._attempt(module, mode, restater)
            if not restater.takes_back(sites):
                break
        places = enumerate(sites, len(self.reported))
        self.footprints += [Footprint(n, module, *self.replaced[x]) for n, x in places if x in self.replaced]
        self.reported += restater.explained(sites)
        for node in module.graph.find_nodes(op="get_attr"):
            if program and (body := body_of(module, node)) and body not in self.visited:
                caller = next(iter(node.users), node)
                self.rewrite(body, program.modes[caller].inside(caller))

    def _attempt(
        self, module: fx.GraphModule, mode: Mode, restater: Restater
    ) -> tuple[Program | None, dict[Candidate, Site]]:
        outputs = [x.meta.get("example_value") for x in _output_nodes(module)]
        try:
            program = Program(module.graph, mode, self.templates, self.options.frozen_masks)
            if self.for_a_file:
                program.assume_gradients()
            if not restater.restate(program):
                return None, {}
            candidates = [x for x in find_candidates(program) if self._may_gain(x)]
            if candidates:
                fix_selections(program, candidates)
            candidates = with_edge_lists(program, candidates)
        except Exception as error:
            last = module.graph.output_node().prev
            reason = self._survive(error, f"the graph that ends at {calls.source_line(last)}")
            return None, {Candidate((), last, last): unmatched(last, reason)}
        groups: dict[fx.Node, dict[Candidate, Match]] = defaultdict(dict)
        edges, self.sites_in_graph = EdgeRewriter(program, self.options, self.for_a_file), len(candidates)
        for candidate in candidates:
            with self._reporting([candidate]):
                if site := edges.rewrite(candidate):
                    self.sites[candidate] = site
                    continue
                found = match(program, candidate)
                groups[found.first][candidate] = found
        matched = {x for group in groups.values() for x in group}
        replacer = Replacer(program, self.for_a_file, self.seeks_nan)
        for first in self._rewrite_loops(replacer, [x for x in groups.values() if len(x) == 1]):
            del groups[first]
        for group in groups.values():
            with self._reporting(list(group)):
                self._rewrite_group(replacer, group)
        if candidates:
            liveness.prune(program, program.by_products)
            _restore_gradient_marks(_output_nodes(module), outputs)
            module.graph.lint()
            module.recompile()
        sites = {x: self.sites[x] for x in candidates if x in self.sites}
        sites |= {x: on_the_math_path(site) for x, site in sites.items() if x.takes_math_path}
        gone = {
            x for x in set(sites) - matched if x.firsts and all(program.is_erased(program.current(y)) for y in x.firsts)
        }
        return program, {x: site for x, site in sites.items() if x not in gone}  # those only followed a fused site

    def _may_gain(self, candidate: Candidate) -> bool:
        return not candidate.is_unmasked_sdpa or candidate.takes_math_path or self._may_beat(candidate.second)

    def _may_beat(self, call: fx.Node) -> bool:
        """For SDPA without a mask. The answer depends on the GPU, about which ranks could disagree."""
        out = calls.example(call)
        plain = isinstance(out, torch.Tensor) and not self.for_a_file and dtensors.of(call) is None
        return plain and bool(self.options.precision or TRITON.may_beat_sdpa(out.device, out.dtype))

    @contextlib.contextmanager
    def _reporting(self, candidates: list[Candidate]) -> Iterator[None]:
        """Whatever goes wrong before the commit, the graph still computes what it did."""
        try:
            yield
        except Mismatch as mismatch:
            reason, advice = str(mismatch), mismatch.advice
            candidates = [x for x in candidates if x.looks_like_attention]
        except NeedsData as error:
            reason, advice = f"it would have to know `{error.cond}`, which depends on data", None
        except Exception as error:
            reason = self._survive(error, f"the attention at {calls.source_line(candidates[0].normaliser)}")
            advice = None
        else:
            return
        for candidate in candidates:
            self.sites[candidate] = unmatched(candidate.normaliser, reason, advice, candidate.is_sdpa)

    def _survive(self, error: Exception, what: str) -> str:
        if self.options.strict:
            raise error
        reason = f"internal error, {type(error).__name__}: {error}"
        warnings.warn(f"attnrewrite left {what} alone after an {reason}", stacklevel=1)
        return reason

    def _rewrite_group(self, replacer: Replacer, group: dict[Candidate, Match]) -> None:
        """The products that share one score matrix are rewritten together or not at all."""
        program = replacer.program
        matches = [self._form_of(replacer, x) for x in group.values()]
        redundant = _redundant_nodes(program, matches)
        _check_transforms(program, matches[0])
        for found in matches:
            if found.shard and not self.options.force:
                check_collectives(program, found, found.shard, redundant)
        state = matches[0].state
        further = state.further_calls if state else ()
        plans, operands = zip(*(self._final_plan(program, found) for found in (*matches, *further)), strict=True)
        declined, sites = next((x for x in plans if x.provider is None), None), {}
        declined = declined or too_many_calls(matches[0].call_count, operands[0], self.options)
        for candidate, found, chosen, values in zip(group, matches, plans, operands, strict=False):
            size, remark = _score_bytes(found), statistics_in_words(found, state) if state else found.remark
            sites[candidate] = planned(
                candidate.normaliser, found.wiring.spec, values, declined or chosen, size, remark
            )
        if not declined:
            built = [
                replacer.build(
                    found, values, x.provider, replace(target_of(program, found, self.options), fallbacks=x.fallbacks)
                )
                for found, values, x in zip((*matches, *further), operands, plans, strict=True)
                if x.provider
            ]
            results = [reduce_states(program, state.reductions, built)] if state else [x.out for x in built]
            self._commit(program, list(group), matches, results, redundant)
        elif self.options.pinned_by == PIN:
            warnings.warn(f"attnrewrite, {sites[candidate]}", stacklevel=1)
        self.sites |= sites

    def _rewrite_loops(self, replacer: Replacer, groups: list[dict[Candidate, Match]]) -> list[fx.Node]:
        """Gives the first products of the sites that it has joined."""
        candidates = {found: candidate for group in groups for candidate, found in group.items()}
        loops, done = list[Match](), list[fx.Node]()
        with self._reporting(list(candidates.values())):
            loops += join_loops(replacer.program, list(candidates))
        for joined in loops:
            with self._reporting(own := [candidates[x] for x in joined.siblings]):
                done += [x.first for x in joined.siblings] * self._rewrite_loop(replacer, joined, own)
        return done

    def _rewrite_loop(self, replacer: Replacer, joined: Match, candidates: list[Candidate]) -> bool:
        """If not, each site of the loop is decided on its own."""
        program, siblings = replacer.program, list(joined.siblings)
        try:
            redundant = set[fx.Node]().union(*(_redundant_nodes(program, [x]) for x in siblings))
            chosen, operands = self._final_plan(program, joined)
        except Mismatch:
            return False
        if chosen.provider is None:
            return False
        remark, size = f"one call serves {len(siblings)} slices of a loop", _score_bytes(joined)
        site = planned(candidates[0].normaliser, joined.wiring.spec, operands, chosen, size, remark)
        target = replace(target_of(program, joined, self.options), fallbacks=chosen.fallbacks)
        gathering = read_gathering(program, [x.end for x in siblings])
        out = replacer.build(joined, operands, chosen.provider, target, gathering and gathering.dim).out
        parts = apart(program, out, joined.site)
        self._commit(program, candidates, siblings, parts, redundant, joined.site)
        if gathering:
            gather(program, gathering, out, parts)
        self.sites |= dict.fromkeys(candidates, replace(site, bytes_avoided=site.bytes_avoided // len(siblings)))
        return True

    def _commit(
        self,
        program: Program,
        candidates: list[Candidate],
        matches: list[Match],
        results: list[fx.Node],
        redundant: set[fx.Node],
        *more: fx.Node,
    ) -> None:
        """Also notes where the sites were. `more` are further nodes at which their replacement stands."""
        place = origins_of([*redundant, *ends_of_matches(matches), *more]), program.modes[matches[0].second]
        self.commit(program, matches, results, redundant)
        self.replaced |= dict.fromkeys(candidates, place)

    def _form_of(self, replacer: Replacer, found: Match) -> Match:
        if found.with_copies and self._needs_copies(replacer, found):
            return found.with_copies
        if found.in_half and self._gains_in_half(replacer.program, found.in_half):
            return found.in_half
        if not found.with_products:
            return found
        if self._computes_products(replacer, found, found.with_products):
            return found.with_products
        return replace(found, remark=PRODUCTS_STORED)

    def _gains_in_half(self, program: Program, found: Match) -> bool:
        unforced = replace(self.options, force=False) if calls.example(found.second).is_cpu else self.options
        return not self.for_a_file and bool(self._plan_by(self.planner, unforced, program, found)[0].provider)

    def _computes_products(self, replacer: Replacer, storing: Match, computing: Match) -> bool:
        if self.for_a_file or replacer.restores_nan(computing):
            return False
        (stored, _), (computed, operands) = (self._plan(replacer.program, x) for x in (storing, computing))
        return computes_products(computed, stored, computing.wiring.spec, operands, self.options)

    def _needs_copies(self, replacer: Replacer, found: Match) -> bool:
        if replacer.restores_nan(found) or (self.for_a_file and found.wiring.spec.pages):
            return True
        return not self._plan(replacer.program, found)[0].provider

    def _final_plan(self, program: Program, found: Match) -> tuple[Plan[Implementation], Operands]:
        """In 8 bits on request. Those cannot be a reason to rewrite a sharded site, as ranks could disagree."""
        chosen, operands = self._plan(program, found)
        if not self.options.precision or (found.shard and not chosen.provider):
            return chosen, operands
        half, node = cast(Plan[Provider], chosen), found.second
        if found.place:
            return not_in_eight_bits(half, "the statistics of its rows are used"), operands
        site = SiteKey(calls.source_line(node), calls.module_path(node), node.name, self.sites_in_graph)
        with program.tracing(node), torch.set_grad_enabled(program.modes[node].grad):
            target = target_of(program, found, self.options)
            return in_eight_bits(half, found.wiring.spec, operands, target, self.options, site), operands

    def _plan(self, program: Program, found: Match) -> tuple[Plan[Implementation], Operands]:
        if not found.shard:
            return self._plan_by(self.planner, self.options, program, found)
        verdict, whole = self._plan_by(plan_for_all_ranks, self.options, program, found.shard.whole)
        if verdict.provider is None:
            return verdict, whole
        chosen, operands = self._plan_by(self.planner, replace(self.options, force=True), program, found)
        if chosen.provider is None:
            chosen = replace(verdict, reason=f"{chosen.reason}, but {verdict.reason}", alternatives=chosen.alternatives)
            warnings.warn(f"attnrewrite runs `{verdict.kernel}` on this rank: {chosen.reason}", stacklevel=1)
        return chosen, operands

    def _plan_by(
        self, planner: Planner, options: Options, program: Program, found: Match
    ) -> tuple[Plan[Implementation], Operands]:
        values, mode = values_of(program, found), program.modes[found.second]
        target = target_of(program, found, options)
        original, with_state = _original_of(found), bool(found.place)
        key = (found.wiring, signature(values), mode, target, planner, options.force, original, with_state)
        if key not in self.plans:
            try:
                parse(found.wiring.spec.text)
            except ValueError as error:
                raise Mismatch(found.second, f"has formulas that a kernel cannot take ({error})") from error
            with program.tracing(found.second), torch.set_grad_enabled(mode.grad):
                operands = make_operands(found, values)
                chosen = planner(found.wiring.spec, operands, target, options, original, with_state)
            self.plans[key] = chosen, operands
        return self.plans[key]


def _original_of(found: Match) -> Original:
    """By its cost. On the math path, SDPA costs what plain code does, but keeps its own results for empty rows."""
    is_sdpa = found.wiring.original in ("sdpa", "unmasked sdpa")
    return "matrix" if is_sdpa and found.second.meta.get(MATH_PATH) else found.wiring.original


def _check_transforms(program: Program, found: Match) -> None:
    if not program.modes[found.second].transformed:
        return
    if found.state or found.shard or found.wiring.spec.confines_nan:
        form = "the statistics of its rows" if found.state else "DTensors" if found.shard else "copied windows"
        raise Mismatch(found.second, f"runs in forward mode or under torch.func, where no kernel takes {form}")


def _score_bytes(found: Match) -> int:
    return calls.example(found.first).itemsize if _original_of(found) == "matrix" else 0


def _output_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [x for x in tree_leaves(module.graph.output_node().args) if isinstance(x, fx.Node)]


def _restore_gradient_marks(outputs: list[fx.Node], examples: list[Any]) -> None:
    """PyTorch drops the gradient of a nested region's output if its example needs none, as those of new nodes do."""
    for node, original in zip(outputs, examples, strict=True):
        if getattr(original, "requires_grad", False):
            node.meta["example_value"] = original


def _redundant_nodes(program: Program, matches: list[Match]) -> set[fx.Node]:
    first = matches[0].first
    if len(matches) > 1 and any(found.wiring.spec.dropout for found in matches):
        raise Mismatch(matches[1].second, "shares its scores with another product, and dropout draws cannot be shared")
    statistics = [x.node for found in matches if found.state for x in found.state.reductions]
    derived, way_out = liveness.derived_from(program, first, [*(found.second for found in matches), *statistics])
    inputs = (program.current(x) for found in matches for x in (*found.qkv, *found.tensors))
    if way_out := way_out or next((x for x in inputs if x in derived), None):
        in_a_layer = calls.captured_as(matches[0].second) in LAYERS_WITH_WEIGHTS
        advice = Advice.NEED_NO_WEIGHTS if in_a_layer else Advice.DROP_THE_OTHER_USE
        raise Mismatch(way_out, "makes the scores or weights needed outside the attention", advice)
    return derived.union(*(found.products for found in matches))
