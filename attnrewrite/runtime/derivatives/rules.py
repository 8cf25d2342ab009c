"""The derivatives of a request's results, as further requests.

`pushed` and `pulled` are linear in each direction, and `pulled` is linear in `upstream`. The order of the directions
does not matter, and the variable that a gradient is for acts as one more.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .request import Derive, Derived, Direction, Request

NO_UPSTREAM = None, None


def gradients(derive: Derive, request: Request, needs: Request, grads: Derived) -> list[Tensor | None]:
    """For `request.differentiable`. `needs` holds a flag for each of those, and `grads` None for an unused result."""

    def pulled(directions: Sequence[Direction], upstream: Sequence[Any], wanted: list[int]) -> Mapping[int, Tensor]:
        if not wanted or all(x is None for x in upstream):
            return {}
        padded = [*upstream, None][:2]
        return derive(request._replace(directions=directions, upstream=padded, wanted=wanted)).pulled

    totals = request.holding([None] * len(request.differentiable))
    wanted = [n for n, needed in enumerate(needs.variables) if needed]
    _add(totals.variables, pulled([], grads.value, wanted))
    _add(totals.variables, pulled(request.directions, grads.pushed, wanted))
    if further := _moving(grads.pulled):
        longer = derive(request._replace(directions=[*request.directions, further], wanted=wanted))
        _add(totals.variables, longer.pulled)
        _add(totals.upstream, {n: x for n, x in enumerate(longer.pushed) if needs.upstream[n]})
    for place, flags in enumerate(needs.directions):
        others, wanted = request.without_direction(place), [n for n, needed in flags.items() if needed]
        _add(totals.directions[place], pulled(others, grads.pushed, wanted))
        if further:
            _add(totals.directions[place], pulled([*others, further], request.upstream, wanted))
    return totals.differentiable


def with_tangents(derive: Derive, request: Request, tangents: Request) -> tuple[Derived, list[Tensor]]:
    """The results, and the tangent of each. `tangents` holds None for a tensor that has none."""
    moving = _moving(dict(enumerate(tangents.variables)))
    of_value = derive(request._replace(directions=[moving], upstream=NO_UPSTREAM, wanted=())) if moving else None
    if of_value and not (request.directions or request.wanted):
        return Derived(of_value.value, [], {}), list(of_value.pushed)
    results = derive(request)
    value = list(of_value.pushed) if of_value else [None] * len(results.value)
    totals = Derived(value, [None] * len(results.pushed), dict.fromkeys(results.pulled))
    terms = [[*request.directions, moving]]
    terms += [[*request.without_direction(place), _moving(x)] for place, x in enumerate(tangents.directions)]
    for term in (derive(request._replace(directions=directions)) for directions in terms if directions[-1]):
        _add(totals.pushed, dict(enumerate(term.pushed)) if request.directions else {})
        _add(totals.pulled, term.pulled)
    if any(x is not None for x in tangents.upstream):
        _add(totals.pulled, derive(request._replace(upstream=tangents.upstream)).pulled)
    pairs = zip(results.as_list(), totals.as_list(), strict=True)
    return results, [torch.zeros_like(result) if tangent is None else tangent for result, tangent in pairs]


def _moving(tensors: Mapping[int, Tensor | None]) -> Direction:
    return {n: x for n, x in tensors.items() if x is not None}


def _add(totals: Any, terms: Mapping[int, Tensor]) -> None:
    for n, term in terms.items():
        totals[n] = term if totals[n] is None else totals[n] + term
