"""All that is remembered of a route: its launch plans, and the provider that stands in if its own has failed.

Kernels are built at their first call, when the graph is fixed. So a stand-in runs inside the failed provider's
operator, and its backward pass computes the forward one again. From then on it takes all calls of that kind.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, cast
from weakref import WeakSet

import torch
from torch import Tensor

from ..compat.dispatch import like_user_code
from ..compat.symbols import hint
from ..spec import Operands
from . import faults
from .calls import Gradients, Inputs, Results, Route, Upstream, parse_route, split_arguments
from .constant_cache import is_capturing
from .first_run import trials
from .provider import PlannedPasses, Target, provider_of
from .seeds import reused, seeded

log = logging.getLogger("attnrewrite")
MARK = -1.0  # in place of all statistics, when a stand-in ran the forward pass


class StandIn(NamedTuple):
    key: str
    ran: str  # that key, or the one of its own stand-in
    cause: str  # of the failure
    held_bytes: int  # in the call that failed; see `Provider.held_bytes`


class Listener(Protocol):
    def on_stand_in(self) -> None: ...


class _Latest(threading.local):
    stand_in: str | None = None  # the key of the last one that this thread has called


latest = _Latest()
listeners: WeakSet[Listener] = WeakSet()


@lru_cache(maxsize=1024)
def bind(route: str) -> Binding:
    return Binding(parse_route(route))


class Binding:
    def __init__(self, route: Route) -> None:
        self.route, self.provider = route, cast(PlannedPasses, provider_of(route.kernel))
        self.forward_plan, self.backward_plan = self.provider.plan_forward(route), self.provider.plan_backward(route)
        self.stand_ins: dict[Hashable, StandIn] = {}  # by `kind_of`
        self._rehearses, self._rehearsed = bool(route.spec.dropout and route.fallbacks), dict[Hashable, int]()

    def forward(self, *arguments: Any) -> list[Tensor]:
        if self.stand_ins and (other := self.stand_ins.get(_kind(Inputs(*arguments)))):
            return self._forward_by(Inputs(*arguments), other.key)
        try:
            results = self.forward_plan(*arguments)
            if self._rehearses:
                self._rehearse_backward(Inputs(*arguments), Results.from_list(self.route, results))
            return results
        except Exception as error:
            return self._give_way(inputs := Inputs(*arguments), error, partial(self._forward_by, inputs))

    def backward(self, *arguments: Any) -> list[Tensor]:
        if self.stand_ins:
            inputs, upstream = split_arguments(arguments)
            other = self.stand_ins.get(_kind(inputs))
            if other and (inputs.seed is None or (upstream.stats == MARK).all()):
                return self._backward_by(inputs, upstream, other.key)
        try:
            return self.backward_plan(*arguments)
        except Exception as error:
            inputs, upstream = split_arguments(arguments)
            if inputs.seed is None:
                return self._give_way(inputs, error, partial(self._backward_by, inputs, upstream))
            error.add_note(f"No other kernel can repeat the dropout of `{self.provider.name}`; `exclude` rules it out.")
            raise

    def _rehearse_backward(self, inputs: Inputs, results: Results) -> None:
        """No other kernel can repeat the draws, so a backward pass that fails must show before they are used.

        After a check of a first run it is tried again, as the forward pass may have had a new kernel or only zeros.
        """
        if self._rehearsed.get(kind := _kind(inputs)) == trials.checks or is_capturing(inputs.q.device):
            return
        try:
            upstream = Upstream(results.out, results.stats, results.out, results.lse, list(self.route.rehearsed))
            self.backward_plan(*inputs, *upstream)
        except Exception as error:
            if not faults.is_out_of_memory(error):
                raise
        self._rehearsed[kind] = trials.checks

    def _give_way(self, inputs: Inputs, error: Exception, run: Callable[[str], list[Tensor]]) -> list[Tensor]:
        """If no stand-in runs either, the fault lies in the inputs, and the route keeps its kernel."""
        for key in () if faults.is_out_of_memory(error) else self.route.fallbacks:
            try:
                results = run(key)
            except Exception as another:
                if faults.is_out_of_memory(another):
                    raise
                log.debug("the kernel %s cannot stand in: %r", key, another)
                continue
            ran = latest.stand_in or key
            held = provider_of(ran).held_bytes(self.route.spec, inputs.operands)
            self.stand_ins[_kind(inputs)] = StandIn(key, ran, faults.cause_of(error), held)
            for listener in list(listeners):
                listener.on_stand_in()
            log.debug("the kernel %s fails", self.route.kernel, exc_info=error)
            faults.warn(f"the kernel `{self.route.kernel}`", f"`{key}`", faults.cause_of(error))
            return results
        raise error

    def _attend(self, operands: Operands, seed: Tensor | None, key: str, with_lse: bool) -> list[Tensor]:
        latest.stand_in = key
        later = self.route.fallbacks[self.route.fallbacks.index(key) + 1 :]
        provider, target = provider_of(key), replace(Target.of(operands.q.device), fallbacks=later)
        operands = operands._replace(sink=None if operands.sink is None else operands.sink.float())
        if self.route.remainders:
            operands = operands._replace(q=operands.q.float(), k=operands.k.float(), v=operands.v.float())
        with reused(seed) if provider.draws_a_seed else seeded(seed):
            if self.route.with_peak:
                return list(provider.state(self.route.spec, operands, target, False))
            return provider.results(self.route.spec, operands, target, False, with_lse)

    def _forward_by(self, inputs: Inputs, key: str) -> list[Tensor]:
        results = self.provider.allocate(self.route, inputs)
        with like_user_code(), torch.no_grad():
            out, *rows = self._attend(inputs.operands, inputs.seed, key, self.route.with_lse)
        targets = results.out, results.spare, results.lse, results.peak
        second = _remainder(out, inputs.q.dtype) if self.route.remainders else out
        for target, result in zip(targets, (out, second, *rows), strict=False):
            if target is not None:
                target.copy_(result)
        results.stats.fill_(MARK)
        return results.as_list()

    def _backward_by(self, inputs: Inputs, upstream: Upstream, key: str) -> list[Tensor]:
        def leaf(x: Tensor, learned: bool = True) -> Tensor:
            return (x.clone() if x.is_inference() else x.detach()).requires_grad_(learned)

        with like_user_code(), torch.enable_grad():
            values = inputs.v.float() if self.route.remainders else inputs.v
            q, k, v, sink = (None if x is None else leaf(x) for x in (inputs.q, inputs.k, values, inputs.sink))
            tensors = [leaf(x, n in upstream.learned) for n, x in enumerate(inputs.tensors)]
            leaves = [x for x in (q, k, v, sink, *(tensors[n] for n in upstream.learned)) if x is not None]
            operands = inputs._replace(q=q, k=k, v=v, sink=sink, tensors=tensors).operands
            given = [x for x in (upstream.grad, upstream.lse_grad) if x is not None]
            results = self._attend(operands, inputs.seed, key, upstream.lse_grad is not None)
            grads = torch.autograd.grad(results[: len(given)], leaves, given, materialize_grads=True)
        into = Gradients.empty(inputs.operands, upstream.learned, self.route.remainders).as_list()
        grads += (_remainder(grads[2], inputs.v.dtype),) if self.route.remainders else ()
        return [target.copy_(result) for target, result in zip(into, grads, strict=True)]


def _remainder(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x - x.to(dtype)


def _kind(inputs: Inputs) -> Hashable:
    return kind_of(inputs.q, inputs.v)


def kind_of(q: Tensor, v: Tensor) -> Hashable:
    """What a kernel is built for, beside its route."""
    return q.dtype, q.device, hint(q.size(3)), hint(v.size(3))
