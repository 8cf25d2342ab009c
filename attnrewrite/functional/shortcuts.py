"""Takes a call of `attention` straight to a launch plan, once one like it has run on our Triton kernel.

Checking a call and asking for its kernel take the host several times as long as launching it. So the code that restates
the call runs once more on a draft, and all that it asks about shapes becomes a condition of the plan.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakSet

import torch

from ..compat.dispatch import runs_unobserved
from ..kernels import TRITON
from ..kernels.triton.first_run import tried_plan
from ..planning import dispatch
from ..planning.options import PIN
from ..runtime import faults
from ..runtime.bindings import bind
from ..runtime.calls import Inputs, Results, Route, route_text
from ..runtime.first_run.checks import check_forward
from ..runtime.first_run.sample import Site
from ..runtime.first_run.trials import Trial, TriedPlans
from ..runtime.plans import LaunchPlan, LaunchPlans
from ..spec import AttentionSpec, Operands

Restate = Callable[..., tuple[AttentionSpec, Operands]]
_closed: WeakSet[LaunchPlans] = WeakSet()  # those for which a kernel was wrong


def plans_for(tensors: Sequence[Any], window: Any, *options: Any) -> LaunchPlans | None:
    """None if a tracer, a mode, autocast or autograd must see the call."""
    if torch.compiler.is_dynamo_compiling() or not runs_unobserved(tensors):
        return None
    try:
        sides = window if isinstance(window, tuple) else ()  # the cache tells 5.0 from 5, but not inside a tuple
        return _plans(os.environ.get(PIN), *options, window, *sides)
    except TypeError:  # such as a list for `window`
        return None


@lru_cache(maxsize=256, typed=True)
def _plans(*options: Hashable) -> LaunchPlans:
    return TriedPlans()


def learn(
    plans: LaunchPlans,
    arguments: Sequence[Any],
    restate: Restate,
    finish: Callable[[Any], Any],
    spec: AttentionSpec,
    operands: Operands,
    with_lse: bool,
) -> None:
    """For a call that has just run: `restate(*arguments)` gave the spec and operands, and `finish` each result."""
    provider, target = dispatch.choose(spec, operands, with_lse)
    route = Route(spec, provider.key, target.fallbacks, True, with_lse)
    if provider is not TRITON or spec.dropout or plans in _closed or bind(route_text(route)).stand_ins:
        return

    def adapt(describe: Callable[[Inputs], Results], *buffers: Any) -> list[Any]:
        results = describe(Inputs(*restate(*buffers)[1], summaries=[], seed=None))
        return [finish(x) for x in (results.out, results.lse) if x is not None]

    def check(plan: LaunchPlan, given: Sequence[Any], results: Any) -> bool:
        out, *lse = ((x[None] if spec.jagged else x).transpose(1, 2) for x in results)
        return check_forward(Site(spec, restate(*given)[1]), route, Results(out, None, lse[0] if lse else None, None))

    plan = tried_plan(TRITON.maker_around(route, adapt), check, arguments, not plans.plans)
    if isinstance(plan, Trial):
        plan.when_wrong = partial(_close, plans)
    plans.add(plan)


def _close(plans: LaunchPlans, cause: str) -> None:
    """Its calls take the ordinary way from now on, where another kernel can stand in."""
    plans.plans = []
    _closed.add(plans)
    faults.warn("the shortcut to `triton`", "its ordinary call", cause)
