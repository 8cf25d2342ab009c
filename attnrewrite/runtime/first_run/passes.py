"""Puts the launch plans of our two operators on trial."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

from ...spec import Hints
from ..calls import Inputs, Results, Route, split_arguments
from ..plans import LaunchPlan
from . import trials
from .checks import check_backward, check_forward
from .sample import Site

FEW_QUERIES = 64


def forward_check(route: Route, site_of: Callable[[Route, Inputs], Site]) -> trials.Check:
    def check(plan: LaunchPlan, arguments: Sequence[Any], results: Any) -> bool:
        return check_forward(site_of(route, Inputs(*arguments)), route, Results.from_list(route, results))

    return check


def backward_check(route: Route, site_of: Callable[[Route, Inputs], Site]) -> trials.Check:
    """It reruns the plan."""

    def check(plan: LaunchPlan, arguments: Sequence[Any], results: Any) -> bool:
        inputs, upstream = split_arguments(arguments)
        return check_backward(site_of(route, inputs), upstream, lambda probe: plan(*inputs, *probe))

    return check


def tried_by_kind(route: Route, plan: LaunchPlan, check: trials.Check, is_backward: bool) -> LaunchPlan:
    """For one plan that serves all shapes. We do not see its kernels, so each kind of call counts as one."""
    needs_checks, spec = cache(trials.unproven), route.spec.with_hints(**Hints()._asdict())

    @cache
    def plan_for(device: Any, *kind: Hashable) -> LaunchPlan:
        kernel = route.kernel, spec, route.with_lse, is_backward, *kind
        return trials.on_trial(plan, [kernel], device, check, is_backward)

    def run(q: Any, k: Any, v: Any, *rest: Any) -> Any:
        if not needs_checks(device := q.device):
            return plan(q, k, v, *rest)
        (_, heads, queries, dim), (_, key_heads, _, value_dim) = q.shape, v.shape
        return plan_for(device, q.dtype, dim, value_dim, heads == key_heads, queries <= FEW_QUERIES)(q, k, v, *rest)

    return run
