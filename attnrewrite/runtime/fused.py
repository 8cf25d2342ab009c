"""Providers that bring their own forward and backward pass, and so run behind our operators."""

from __future__ import annotations

from abc import abstractmethod

from torch import Tensor

from ..spec import AttentionSpec, Operands
from . import operators
from .calls import Call, Gradients, Inputs, Results, Route, route_text, split_arguments
from .derivatives.operator import derive
from .derivatives.request import Request
from .first_run.passes import backward_check, forward_check, tried_by_kind
from .first_run.sample import Site
from .plans import LaunchPlan
from .provider import PlannedPasses, State, Target
from .seeds import draw_seed
from .unrounded import UNROUNDED


class PlannedProvider(PlannedPasses):
    """Adds to `PlannedPasses` what a graph calls: our operator, with a seed and the summaries of the mask."""

    draws_a_seed = True

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        """Work that stays in the graph ahead of the kernel, where layers with the same mask share it."""
        return []

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        return self.runs_on("cuda") or self.runs_on("npu")

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        return self.run(spec, operands, target, heads_last).out

    def results(
        self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool, with_lse: bool
    ) -> list[Tensor]:
        if not with_lse:
            return [self.call(spec, operands, target, heads_last)]
        results = self.run(spec, operands, target, heads_last, with_lse)
        return [results.out, results.lse]

    def state(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> State:
        results = self.run(spec, operands, target, heads_last, with_lse=True, with_peak=True)
        return State(results.out, results.lse, results.peak)

    def run(
        self,
        spec: AttentionSpec,
        operands: Operands,
        target: Target,
        heads_last: bool,
        with_lse: bool = False,
        summaries: list[Tensor] | None = None,
        with_peak: bool = False,
    ) -> Results:
        seed = draw_seed(operands.q.device, target) if spec.dropout else None
        if target.transformed:
            request = Request.of(Route(spec, self.key, target.fallbacks, heads_last, with_lse), operands, seed)
            out, *lse = derive(request).value
            return Results(out, None, lse[0] if lse else None, None)
        if summaries is None:
            constants = [x.detach() if x.requires_grad else x for x in operands.tensors]
            summaries = self.summarise(spec, operands._replace(k=operands.k.detach(), tensors=constants))
        rehearsed = tuple(n for n, x in enumerate(operands.tensors) if spec.dropout and x.requires_grad)
        flags = heads_last, with_lse, target.output_may_change, target.tunes, with_peak
        route = Route(spec, self.key, target.fallbacks, *flags, rehearsed, operands.unrounded)
        if route.remainders:
            return Results(UNROUNDED(route_text(route), *operands, summaries, seed), None, None, None)
        operator = operators.UNCAPTURED if self.reads_on_host(spec) else operators.CAPTURABLE
        return Results.from_list(route, operator(route_text(route), *operands, summaries, seed))


class FusedProvider(PlannedProvider):
    """For a kernel that is called from ordinary Python code. It needs no draft, as one plan serves all shapes."""

    checks_first_run = False  # whether its kernels are compared with the plain formula on an unproven GPU

    def site_of(self, route: Route, inputs: Inputs) -> Site:
        """For that comparison."""
        return Site(route.spec, inputs.operands)

    @abstractmethod
    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        """Fills `out` and `stats`."""

    @abstractmethod
    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        """Fills `into`, whose `tensors` start at zero. Unless it `keeps_output`, `out` has only the right shape."""

    def plan_forward(self, route: Route) -> LaunchPlan:
        plan, check = self.bare_forward(route), forward_check(route, self.site_of)
        return tried_by_kind(route, plan, check, False) if self.checks_first_run else plan

    def plan_backward(self, route: Route) -> LaunchPlan:
        plan, check = self.bare_backward(route), backward_check(route, self.site_of)
        return tried_by_kind(route, plan, check, True) if self.checks_first_run else plan

    def bare_forward(self, route: Route) -> LaunchPlan:
        def forward(*arguments: object) -> list[Tensor]:
            results = self.allocate(route, inputs := Inputs(*arguments))  # type: ignore[arg-type]
            call = Call(route.spec, inputs.operands, inputs.summaries, inputs.seed, results.lse, peak=results.peak)
            self.forward(call, results.out, results.stats)
            return results.as_list()

        return forward

    def bare_backward(self, route: Route) -> LaunchPlan:
        def backward(*arguments: object) -> list[Tensor]:
            inputs, (out, stats, grad, lse_grad, learned) = split_arguments(arguments)
            into = Gradients.empty(inputs.operands, learned)
            call = Call(route.spec, inputs.operands, inputs.summaries, inputs.seed, lse_grad=lse_grad)
            self.backward(call, grad if out is None else out, stats, grad, into)
            return into.as_list()

        return backward
