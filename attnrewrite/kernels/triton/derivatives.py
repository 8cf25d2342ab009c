"""Launches the kernels for a request with one direction: a tangent, and the tangents of gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import hint
from ...runtime.calls import Inputs, Route
from ...runtime.derivatives.request import FIRST_CAPTURED, SINK, Derived, K, Q, Request, V
from ...runtime.first_run.trials import TriedPlans
from ...runtime.plans import Buffer, LaunchPlan, LaunchPlans
from ...runtime.provider import Refusal, Target
from ...spec.derivative import feels_delta
from ...spec.products import holds_products
from ..tiled.first_run import check_derivative
from .arguments import Sinks
from .choosing import Chooser, PlanMaker
from .copies import copy_padded, readable
from .device import cdiv
from .first_run import tried_plan
from .layout import PITCH, Moment, Statistic
from .passes import Passes, write_logsumexp, zero_sums
from .portable.tangents import MAX_DIM
from .shapes import Pass
from .skipping.runs import takes_runs

TANGENTS = {Q: "TQ", K: "TK", V: "TV"}


def refusal(request: Request) -> Refusal | None:
    spec, operands = request.spec, request.operands
    if request.learned and Target.of(operands.q.device).deterministic:
        return Refusal("it adds up the gradient of a bias atomically, which is not deterministic")
    if not request.directions:
        return None
    rounds_delta = spec.softmax and operands.q.itemsize == 2
    lacking = {
        "derivatives along several directions": len(request.directions) > 1,
        f"head sizes over {MAX_DIM}": max(hint(operands.q.size(3)), hint(operands.v.size(3))) > MAX_DIM,
        "further products": holds_products(spec.score),
        "padding that counts in the softmax": spec.jagged and spec.jagged.padding is not None,
        "dropout in frozen documents": spec.dropout and takes_runs(spec, operands),
        "learned scale in half precision": rounds_delta and feels_delta(spec.score, tuple(request.learned)),
    }
    return next((Refusal(f"its tangents take no {name}") for name, found in lacking.items() if found), None)


def derive(request: Request, into: Derived, key_norm: list[Tensor]) -> None:
    """Frozen documents run under their mask here, and not as packed sequences."""
    route = request.route._replace(spec=request.spec.with_hints(runs=()), tunes=False)
    plans = _plans(route, len(request.variables), tuple(request.directions[0]), tuple(request.wanted))
    plans(request.variables[Q], request.differentiable, list(request.sizes), request.seed, key_norm, into.as_list())


@lru_cache(maxsize=1024)
def _plans(route: Route, count: int, moving: tuple[int, ...], wanted: tuple[int, ...]) -> LaunchPlans:
    """The first argument of a plan only names the device."""

    def unpack(_: Any, tensors: Any, sizes: Any, seed: Any, key_norm: Any, results: Any) -> tuple[Request, Derived]:
        outline = Request(route, [None] * count, sizes, seed, [dict.fromkeys(moving)], wanted=wanted)
        return outline.holding(tensors), Derived.from_list(outline, results)

    def describe(chooser: Chooser, *arguments: Any) -> list[Buffer]:
        request, into = unpack(*arguments)
        _TangentPasses(chooser, request, arguments[-2]).write(into)
        return []

    def check(plan: LaunchPlan, arguments: Sequence[Any], results: Any) -> bool:
        return check_derivative(*unpack(*arguments))

    return TriedPlans(partial(tried_plan, PlanMaker(route, describe), check))


class _TangentPasses(Passes):
    """The tangents of captured tensors are captured too, behind the others."""

    def __init__(self, chooser: Chooser, request: Request, key_norm: list[Buffer]) -> None:
        (direction,), self.request = request.directions, request
        q, k, v, sink, tensors, sizes = request.operands
        moving = {n - FIRST_CAPTURED: x for n, x in direction.items() if n >= FIRST_CAPTURED}
        super().__init__(chooser, Inputs(q, k, v, sink, [*tensors, *moving.values()], sizes, key_norm, request.seed))
        self.tangent_slots = tuple((slot, place) for place, slot in enumerate(moving, len(tensors)))
        self.qkv |= {name: readable(direction[n]) for n, name in TANGENTS.items() if n in direction}
        absent = [*TANGENTS.values(), "DOut"]
        absent += [*(f"{name.lower()}_strides" for name in absent), "DLse", "DSink", "Revisited"]
        self.vectors |= dict.fromkeys(absent)  # unless a matrix of that name, or a later step, gives one
        self.vectors["TSink"] = Sinks(direction[SINK], *direction[SINK].strides) if SINK in direction else None

    def _add(self, which: Pass, matrices: Mapping[str, Buffer], sums: Mapping[int, Buffer] | None = None) -> None:
        problem = self._problem(which, matrices, {}, sums or {})
        self.chooser.add(replace(problem, tangent_slots=self.tangent_slots))

    def _new_rows(self, *count: int) -> Buffer:
        """Float32 numbers for each query."""
        batch, heads, queries, _ = self.inputs.q.shape
        return self.draft.new_empty((batch, heads, *count, cdiv(queries, PITCH) * PITCH), torch.float32)

    def write(self, into: Derived) -> None:
        stats, moments = self._new_rows(len(Statistic)), self._new_rows(len(Moment))
        self.vectors |= {"Stats": stats, "Moments": moments}
        if into.pulled:
            self._take_upstream(into)
        self._add("forward", {"Out": into.value[0], "TOut": into.pushed[0]})
        if self.request.route.with_lse:
            self.draft.run(write_logsumexp, stats, into.value[1])
            self.draft.run(_write_mean, moments, into.pushed[1])
        if into.pulled:
            self._write_gradients(into.pulled)

    def _take_upstream(self, into: Derived) -> None:
        grad, lse_grad = self.request.upstream
        self.qkv["DOut"] = readable(grad or self.draft.apply(torch.zeros_like, into.value[0]))
        if lse_grad:
            self.vectors["DLse"] = self._new_rows()
            self.draft.run(copy_padded, self.vectors["DLse"], lse_grad)
        if SINK in into.pulled:
            self.vectors["DSink"] = self.draft.new_empty(self.inputs.q.shape[:3], torch.float32)

    def _write_gradients(self, pulled: Mapping[int, Buffer]) -> None:
        def gradient(number: int) -> Buffer:
            x = self.request.variables[number]
            return pulled.get(number) or x.new_empty(x.shape)

        if self.tiling.revisits:
            self.vectors["Revisited"] = self._revisited_heads(self.vectors["Stats"])  # type: ignore[arg-type]
        sums = {slot: self.draft.apply(zero_sums, self.inputs.tensors[slot]) for slot in self.request.learned}
        if sums or Q in pulled:
            self._add("query_grad", {"DQ": gradient(Q)}, sums)
        if K in pulled or V in pulled:
            self._add("key_grad", {"DK": gradient(K), "DV": gradient(V)})
        wide = {FIRST_CAPTURED + slot: x for slot, x in sums.items()} | {SINK: self.vectors["DSink"]}
        for number in wide.keys() & pulled.keys():
            self.draft.run(Tensor.copy_, pulled[number], wide[number])


def _write_mean(moments: Tensor, tangent: Tensor) -> None:
    tangent.copy_(moments[:, :, Moment.MEAN, : tangent.size(2)])
