"""The option `measure`: on a graph's first real inputs, times one site of each group as written and as rewritten.

Copies of the graph from before and after the pass run once, eagerly, to find the tensors that reach those sites.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from ..capture import Mode, dtensors
from ..compat.dynamo import lookup_backend
from ..compat.trees import tree_leaves
from ..planning.options import Options
from ..report import Report, Site, Timing, amend
from ..report.sites import groups, label
from ..rewriting.footprints import Footprint
from ..runtime import faults, timings
from .excerpts import Excerpt, copy_graphs, excerpts_of
from .extra_runs import copying_inputs, unnoticed

WARM_UPS, ROUNDS = 2, 7
NOT_REACHED = "the first call of its graph did not reach it"
Compiler = Callable[..., Any]
_Group = tuple[list[int], Mode, Excerpt, Excerpt]  # the places of its sites, and one as written and as rewritten


class Measurement:
    def __init__(self, graph: fx.GraphModule, options: Options, compiler: Compiler) -> None:
        """Takes the graph before it is rewritten."""
        self.before, self.copy_inputs, self.options = copy_graphs(graph), copying_inputs(graph), options
        self.on_mesh = dtensors.occur_in(graph)
        self.compilers = lookup_backend("inductor") if options.compiler == "inductor" else compiler, compiler
        self.pending: list[_Group] = []

    def cut_out(self, graph: fx.GraphModule, findings: Report, footprints: Sequence[Footprint]) -> None:
        """Takes the rewritten graph."""
        if footprints:
            with self._warning(findings, f"the graph of {findings.sites[0].source}"):
                self.pending = self._excerpts(graph, findings, footprints)

    def _excerpts(self, graph: fx.GraphModule, findings: Report, footprints: Sequence[Footprint]) -> list[_Group]:
        """The last site stands for its group, as the first one also builds a shared mask."""
        self.after, paths = copy_graphs(graph), {module: path for path, module in graph.named_modules()}
        if self.on_mesh:
            findings.warnings.append("a graph with DTensors is not measured, as one rank alone cannot run its sites")
            return []
        if any(x.mode.transformed for x in footprints):
            findings.warnings.append("a graph with a site under torch.func or in forward mode is not measured")
            return []
        pending = list[_Group]()
        by_site = {id(findings.sites[x.place]): x for x in footprints}
        for group in groups([findings.sites[x.place] for x in footprints]):
            members = list(
                {(x.module, x.origins): x for x in (by_site[id(site)] for site in group)}.values()
            )  # a loop is one
            last, path = members[-1], paths[members[-1].module]
            parts = (cast(fx.GraphModule, x.get_submodule(path)) for x in (self.before, self.after))
            pending.append(([x.place for x in members], last.mode, *excerpts_of(last, *parts)))
        for _, _, before, after in pending:
            before.watch()
            after.watch()
        return pending

    def around(self, compiled: Callable[..., Any], findings: Report) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            if self.pending:
                with unnoticed(args):
                    amend(findings, self._measure(args, findings))
            return compiled(*args)

        return run

    def _measure(self, args: Sequence[Any], findings: Report) -> Report:
        """It is tried once, and then lets go of the tensors that it has noted."""
        pending, self.pending, found = self.pending, [], Report()
        with self._warning(found, f"the graph of {findings.sites[0].source}"):
            for module in (self.before, self.after):
                with torch.set_grad_enabled(torch.is_grad_enabled()):  # which a graph may switch
                    module(*self.copy_inputs(args))
            for places, mode, before, after in pending:
                group = [findings.sites[n] for n in places]
                if not (before.has_run and after.has_run):
                    found.warnings.append(f"the attention at {group[0].source} is not measured, as {NOT_REACHED}")
                    continue
                with self._warning(found, f"the attention at {group[0].source}"):
                    found.timings.append(self._time(group, mode, before, after))
        del self.before, self.after
        return found

    @contextlib.contextmanager
    def _warning(self, report: Report, what: str) -> Iterator[None]:
        """A failure ends only this part of the measurement, unless the option `strict` is set."""
        try:
            yield
        except Exception as error:
            if faults.is_out_of_memory(error):
                report.warnings.append(f"memory ran out in measuring {what}")
            elif self.options.strict:
                raise
            else:
                cause = f"{type(error).__name__}: {''.join(str(error).splitlines()[:1])}"
                report.warnings.append(f"measuring {what} failed ({cause})")

    def _time(self, group: list[Site], mode: Mode, *excerpts: Excerpt) -> Timing:
        with torch.set_grad_enabled(mode.grad), mode.autocasting():
            steps = [
                _Step(*x.with_its_inputs(), compiler) for x, compiler in zip(excerpts, self.compilers, strict=True)
            ]
            device = steps[0].device
            rounds = [[_milliseconds(step, device) for step in steps] for _ in range(WARM_UPS + ROUNDS)]
        before, after = (statistics.median(times) for times in zip(*rounds[WARM_UPS:], strict=True))
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        compiler = getattr(self.options.compiler, "__name__", str(self.options.compiler))
        where = group[0].source, label(group), len(group), group[0].shape
        return Timing(*where, name, compiler, steps[0].trains, before, after)


class _Step:
    """The forward pass, and the backward pass if an input needs a gradient."""

    def __init__(self, module: fx.GraphModule, inputs: list[Tensor], compiler: Compiler) -> None:
        self.forward, self.inputs = compiler(module, inputs), inputs
        outputs = [x for x in tree_leaves(self.forward(*inputs)) if isinstance(x, Tensor)]
        self.device, self.leaves = outputs[-1].device, [x for x in inputs if x.requires_grad]
        self.upstream = [torch.randn_like(x) for x in outputs if x.requires_grad]
        self.trains = bool(self.upstream) and torch.is_grad_enabled()

    def __call__(self) -> None:
        outputs = self.forward(*self.inputs)
        if self.trains:
            tracked = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad]
            torch.autograd.grad(tracked, self.leaves, self.upstream, allow_unused=True)


def _milliseconds(step: _Step, device: torch.device) -> float:
    if device.type == "cuda":
        return timings.milliseconds(step, device)
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return 1e3 * (time.perf_counter() - start)
