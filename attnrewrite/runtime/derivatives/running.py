"""Hands a request to the first provider of its route that can answer it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from ...compat.autograd import without_saved_tensor_hooks
from ...compat.dispatch import like_user_code
from ...spec import Operands
from .. import faults
from ..bindings import kind_of
from ..calls import Route
from ..provider import Provider, Target, provider_of
from ..seeds import reused
from .request import Derived, Request

LAST_RESORT = "tiled"  # it takes any request


def answer(request: Request) -> Derived:
    with like_user_code(), torch.inference_mode(False), without_saved_tensor_hooks(), torch.no_grad():
        request = request.holding(map(_for_autograd, request.differentiable))
        if not all(x.numel() for x in request.variables[:2]):
            return _without_pairs(request)
        return _by_the_first_that_runs(_providers_for(request), request)


def _by_the_first_that_runs(providers: list[Provider], request: Request) -> Derived:
    """If none runs, the fault lies in the inputs, and the route keeps its kernel."""
    provider, *others = providers
    try:
        return _by(provider, request)
    except Exception as error:
        if faults.is_out_of_memory(error) or not (others and request.route.fallbacks):
            raise
        cause = faults.cause_of(error)
    results = _by_the_first_that_runs(others, request)
    _failed(request.route).add(_kind(provider, request))
    faults.warn(f"a derivative by `{provider.name}`", f"`{others[0].name}`", cause)
    return results


def _for_autograd(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.clone() if x.is_inference() else x.detach()


def _without_pairs(request: Request) -> Derived:
    results = Derived.empty(request)
    for x in results.as_list():
        x.zero_()
    for lse in results.value[1:]:
        lse.fill_(-torch.inf)
    return results


def _providers_for(request: Request) -> list[Provider]:
    """With dropout, only the one that drew for the output can draw the same again."""
    route = request.route
    keys = [route.kernel] if route.spec.dropout else dict.fromkeys([route.kernel, *route.fallbacks, LAST_RESORT])
    working = (x for x in map(provider_of, keys) if _kind(x, request) not in _failed(route))
    if able := [x for x in working if x.takes_transforms and not x.refuses(request)]:
        return able
    raise NotImplementedError(
        f"attnrewrite's kernel `{provider_of(route.kernel).name}` lacks this derivative, and no other can repeat its "
        f"dropout; set the option `kernel`, or ATTNREWRITE_KERNEL, to {LAST_RESORT} or triton"
    )


@lru_cache(maxsize=1024)
def _failed(route: Route) -> set[Hashable]:
    return set()


def _kind(provider: Provider, request: Request) -> Hashable:
    q, _, v, *_ = request.variables
    return provider.key, kind_of(q, v), len(request.directions), bool(request.wanted)


def _by(provider: Provider, request: Request) -> Derived:
    if not request.directions:
        return _by_ordinary_passes(provider, request)
    provider.derive(request, results := Derived.empty(request))
    return results


def _by_ordinary_passes(provider: Provider, request: Request) -> Derived:
    route, leaves = request.route, [request.variables[n].requires_grad_() for n in request.wanted]
    q, k, v, sink, *tensors = request.variables
    operands = Operands(q, k, v, None if sink is None else sink.float(), tensors, list(request.sizes))
    target = replace(Target.of(q.device), tunes=route.tunes)
    with torch.enable_grad(), reused(request.seed):
        value = provider.results(route.spec, operands, target, route.heads_last, route.with_lse)
    outputs = [x for x, grad in zip(value, request.upstream, strict=False) if grad is not None]
    upstream = [grad for grad in request.upstream if grad is not None]
    grads = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True) if leaves else ()
    laid_out = map(_laid_out, [*value, *grads], Derived.empty(request).as_list())
    return Derived.from_list(request, list(laid_out))


def _laid_out(x: Tensor, promised: Tensor) -> Tensor:
    """Compiled code counts on the strides."""
    return x.detach() if x.stride() == promised.stride() and x.storage_offset() == 0 else promised.copy_(x)
