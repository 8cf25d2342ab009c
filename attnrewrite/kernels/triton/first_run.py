"""Puts the generated kernels on trial; see `runtime/first_run/`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

from ...runtime.calls import Inputs, Route
from ...runtime.first_run import trials
from ...runtime.first_run.passes import backward_check, forward_check
from ...runtime.first_run.sample import Site
from ...runtime.plans import LaunchPlan, LaunchPlans
from ...spec import runs
from .choosing import PlanMaker
from .draws import dropout_factors
from .launch import KernelDraft
from .skipping.runs import takes_runs


def forward_plans(maker: PlanMaker) -> LaunchPlans:
    return trials.TriedPlans(partial(tried_plan, maker, forward_check(maker.route, _site)))


def backward_plans(maker: PlanMaker) -> LaunchPlans:
    def check(plan: LaunchPlan, arguments: Sequence[Any], results: Any) -> bool:
        """The plan refuses the check's gradient if the real one is broadcast. Its kernels then run in another."""
        return on_a_sample(lambda *given: plan(*given) or maker(given, True)(*given), arguments, results)

    on_a_sample = backward_check(maker.route, _site)
    return trials.TriedPlans(partial(tried_plan, maker, check, reruns=True))


def tried_plan(
    maker: PlanMaker, check: trials.Check, arguments: Sequence[Any], exact: bool, reruns: bool = False
) -> LaunchPlan:
    plan, attempts = maker.best(arguments, exact)
    kernels = (x for attempt in attempts for x in compiled_kernels(attempt.problem.draft, arguments[0].dtype))
    return trials.on_trial(plan, kernels, arguments[0].device, check, reruns)


def compiled_kernels(draft: KernelDraft, dtype: torch.dtype) -> list[Hashable]:
    """What tells its compiled kernels from all others. The interpreter has only their functions."""
    return [(getattr(x.compiled, "hash", x.function), dtype) for x in draft.launches]


def _site(route: Route, inputs: Inputs) -> Site:
    spec, operands = route.spec, inputs.operands
    if not spec.dropout:
        return Site(spec, operands)
    if takes_runs(spec, operands):  # whose draws count from the start of each document
        offsets = torch.tensor(spec.hints.runs, device=inputs.q.device)
        spec, operands = runs.as_sequences(spec), operands._replace(tensors=[offsets], sizes=[])
    return Site(spec, operands, partial(dropout_factors, inputs.seed, spec.dropout, inputs.q.size(1)))
