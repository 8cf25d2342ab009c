"""Runs a provider's pass and, where that fails, the next provider in its place.

Kernels are built at their first call, when the graph is fixed. So the stand-in runs inside the failed provider's
operator, and its backward pass computes the forward one again. From then on it takes all calls of that site.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..compat import private
from ..spec import Operands
from . import replay
from .calls import Call, Gradients
from .provider import Target, provider_of
from .seeds import reused, seeded

if TYPE_CHECKING:
    from .fused import FusedProvider

log = logging.getLogger("attnrewrite")
MARK = -1.0  # in place of all statistics, when a stand-in drew the dropout
MAX_REHEARSED = 4096
SHORTAGE = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED", re.IGNORECASE
)
stand_ins: dict[Hashable, str] = {}
rehearsed: set[Hashable] = set()


def forward(provider: FusedProvider, call: Call, out: Tensor, stats: Tensor) -> None:
    if stand_ins and (key := stand_ins.get(_site(call))):
        return _forward_by(call, out, stats, key)
    try:
        provider.forward(call, out, stats)
        if call.seed is not None and call.route.fallbacks:
            _rehearse_backward(provider, call, out, stats)
    except Exception as error:
        _give_way(call, error, partial(_forward_by, call, out, stats))


def backward(provider: FusedProvider, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
    key = stand_ins.get(_site(call)) if stand_ins else None
    if key and (call.seed is None or (stats == MARK).all()):
        return _backward_by(call, grad, into, key)
    try:
        provider.backward(call, out, stats, grad, into)
    except Exception as error:
        if call.seed is not None:
            error.add_note(f"No other kernel can repeat the dropout of `{provider.name}`; `exclude` rules it out.")
            raise
        _give_way(call, error, partial(_backward_by, call, grad, into))


def _site(call: Call) -> Hashable:
    q, _, v = call.operands[:3]
    return call.route, call.spec, q.dtype, q.device, q.size(3), v.size(3)


def _rehearse_backward(provider: FusedProvider, call: Call, out: Tensor, stats: Tensor) -> None:
    """No other kernel can repeat the draws, so a backward pass that does not build must show before they are used."""
    if (site := _site(call)) in rehearsed or private.is_capturing_graph():
        return
    try:
        provider.backward(call, out, stats, out, Gradients.empty(call.operands, list(call.route.learned)))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    if len(rehearsed) >= MAX_REHEARSED:
        rehearsed.clear()
    rehearsed.add(site)


def _give_way(call: Call, error: Exception, run: Callable[[str], None]) -> None:
    """If no stand-in runs either, the fault lies in the inputs, and the site keeps its kernel."""
    for key in () if is_out_of_memory(error) else call.route.fallbacks:
        try:
            run(key)
        except Exception as another:
            if is_out_of_memory(another):
                raise
            log.debug("the kernel %s cannot stand in: %r", key, another)
            continue
        stand_ins[_site(call)] = key
        replay.scripts.clear()
        log.debug("the kernel %s fails", call.route.kernel, exc_info=error)
        return warn(f"the kernel `{call.route.kernel}`", f"`{key}`", cause_of(error))
    raise error


def is_out_of_memory(error: Exception) -> bool:
    """That may pass, and is no fault of the kernel. The CPU's allocator and CUDA's libraries say so only in words."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(SHORTAGE.search(str(error)))


def cause_of(error: Exception) -> str:
    """A compiler's message ends with it."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


@cache
def warn(failed: str, instead: str, cause: str) -> None:
    """Once, however many sites it concerns."""
    warnings.warn(f"attnrewrite: {failed} fails, so {instead} runs in its place ({cause})", stacklevel=1)


def _attend(call: Call, operands: Operands, key: str, with_lse: bool) -> list[Tensor]:
    later = call.route.fallbacks[call.route.fallbacks.index(key) + 1 :]
    provider, target = provider_of(key), replace(Target.of(operands.q.device), fallbacks=later)
    with reused(call.seed) if provider.draws_a_seed else seeded(call.seed):
        return provider.results(call.spec, operands, target, False, with_lse)


def _forward_by(call: Call, out: Tensor, stats: Tensor, key: str) -> None:
    with private.like_user_code(), torch.no_grad():
        result, *lse = _attend(call, call.operands, key, call.lse is not None)
    out.copy_(result)
    stats.fill_(MARK)
    if call.spare is not None:
        call.spare.copy_(result)
    if call.lse is not None:
        call.lse.copy_(lse[0])


def _backward_by(call: Call, grad: Tensor, into: Gradients, key: str) -> None:
    def leaf(x: Tensor, learned: bool = True) -> Tensor:
        return (x.clone() if x.is_inference() else x.detach()).requires_grad_(learned)

    with private.like_user_code(), torch.enable_grad():
        q, k, v, sink, tensors, sizes = call.operands
        tensors = [leaf(x, n in into.tensors) for n, x in enumerate(tensors)]
        operands = Operands(leaf(q), leaf(k), leaf(v), None if sink is None else leaf(sink), tensors, sizes)
        leaves = Gradients(*operands[:4], {n: tensors[n] for n in into.tensors}).as_list()
        upstream = [grad] if call.lse_grad is None else [grad, call.lse_grad]
        results = _attend(call, operands, key, call.lse_grad is not None)
        grads = torch.autograd.grad(results, leaves, upstream, materialize_grads=True)
    for target, result in zip(into.as_list(), grads, strict=True):
        target.copy_(result)
