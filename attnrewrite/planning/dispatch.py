"""Asks the planner for the kernel of a call that was not compiled by us, and remembers the answer.

Planning takes the host longer than many kernels run. So once calls of one kind have come in a few shapes, they are
planned for lengths that vary, and a kernel that takes any lengths gets all further ones without a question.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor
from torch.backends import cuda

from ..capture.modes import SDPA_FLAGS
from ..compat.autograd import is_transformed
from ..compat.fakes import PLAIN_TENSORS, has_no_data
from ..compat.sdpa import flash_override
from ..kernels import TRITON, Provider, Target
from ..report import note_direct_call
from ..runtime.bindings import latest
from ..runtime.calls import Route
from ..runtime.derivatives.backward import with_any_derivative
from ..runtime.derivatives.request import Request
from ..runtime.provider import PlannedPasses, has_backward, provider_of
from ..runtime.snapshots import snapshot
from ..spec import AttentionSpec, Operands
from .eight_bits import direct as eight_bits
from .options import PIN, Options, pinned_kernels
from .planner import plan

log = logging.getLogger("attnrewrite")
Names = tuple[str, ...]
Choice = tuple[Provider, Target]
STORES_THE_MASK = ("sdpa",)
FEW_SHAPES = 2


@dataclass(eq=False)
class Remembered:
    choice: Choice | None = None
    shapes: int = 0  # that calls of a kind have come in


@lru_cache(maxsize=1024)
def remembered(*key: Hashable) -> Remembered:
    return Remembered()


def choose(
    spec: AttentionSpec, operands: Operands, with_lse: bool = False, exclude: Names = (), kernel: Names = ()
) -> Choice:
    """A kernel that the environment pins is taken even if `exclude` names it."""
    q, k, v, sink, tensors, sizes = operands
    inputs = (q, k, v, *tensors) if sink is None else (q, k, v, sink, *tensors)
    transformed = is_transformed(inputs)
    if type(q) is not Tensor or torch.compiler.is_dynamo_compiling() or (transformed and has_no_data(q)):
        return _plan(spec, operands, with_lse, exclude, kernel, transformed, False)
    gradients = torch.is_grad_enabled() and tuple([x.requires_grad for x in inputs])
    precision = q.dtype is torch.float32 and cuda.matmul.fp32_precision
    modes = gradients, precision, torch.are_deterministic_algorithms_enabled(), os.environ.get(PIN), transformed
    kind = remembered(spec, sink is None, with_lse, exclude, kernel, modes, q.dtype, q.device, q.size(3), v.size(3))
    if kind.choice:
        return kind.choice
    layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in inputs]
    shaped = remembered(kind, *layouts, *sizes, flash_override(), *(enabled() for enabled in SDPA_FLAGS))
    if not shaped.choice:
        kind.shapes += 1
        lengths_vary = kind.shapes > FEW_SHAPES
        shaped.choice = _plan(spec, operands, with_lse, exclude, kernel, transformed, lengths_vary)
        if lengths_vary and shaped.choice[0].takes_any_lengths:
            kind.choice = shaped.choice
    return shaped.choice


def _plan(
    spec: AttentionSpec,
    operands: Operands,
    with_lse: bool,
    exclude: Names,
    kernel: Names,
    transformed: bool,
    lengths_vary: bool,
) -> Choice:
    """Under a transform, another kernel may take over for a derivative, unless it would have to repeat a dropout."""
    pinned, target = kernel or pinned_kernels(), replace(Target.of(operands.q.device), lengths_vary=lengths_vary)
    target = replace(target, transformed=transformed, differentiated=transformed and bool(spec.dropout))
    excluded = exclude if kernel or not pinned else ()
    options = Options(pinned, excluded, force=True, pinned_by="the file" if kernel else PIN)
    chosen = plan(spec, operands, target, options, with_lse=with_lse)
    if chosen.provider is None:
        raise RuntimeError(f"attnrewrite: {chosen.reason}")
    log.debug("a call goes to %s: %s", chosen.kernel, chosen.reason)
    return chosen.provider, replace(target, fallbacks=chosen.fallbacks)


def attend(
    spec: AttentionSpec,
    operands: Operands,
    heads_last: bool,
    with_lse: bool = False,
    exclude: Names = (),
    kernel: Names = (),
    precision: str | None = None,
) -> list[Tensor]:
    """The output and, on request, the logsumexp.

    The caller may edit the output, the sink and the captured tensors before the backward pass.
    """
    if (trains := has_backward(operands)) and not spec.hints.frozen:  # a frozen mask is our own copy
        sink = None if operands.sink is None else snapshot(operands.sink)
        operands = operands._replace(sink=sink, tensors=list(map(snapshot, operands.tensors)))
    provider, target = choose(spec, operands, with_lse, exclude, kernel)
    if runs_now := type(operands.q) in PLAIN_TENSORS and not torch.compiler.is_dynamo_compiling():
        latest.stand_in = None
    runner = eight_bits.around(provider, spec, operands, target) if precision else provider
    out, *lse = runner.results(spec, operands, target, heads_last, with_lse)
    if runs_now and trains and not (isinstance(provider, PlannedPasses) or spec.dropout):
        out = with_any_derivative(out, Request.of(Route(spec, provider.key, target.fallbacks), operands, None))
    if runs_now:
        note_direct_call(provider_of(latest.stand_in or provider.key).name if runner is provider else TRITON.name)
    return [editable(out, provider, spec, operands) if trains and not target.transformed else out, *lse]


def editable(out: Tensor, provider: Provider, spec: AttentionSpec, operands: Operands) -> Tensor:
    """The provider's output, or a copy if its backward pass will read it."""
    return snapshot(out) if has_backward(operands) and provider.keeps_output(spec, operands) else out
