"""Asks the planner for the kernel of a call that was not compiled by us, and remembers the answer."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor
from torch.backends import cuda

from ..capture.modes import SDPA_FLAGS
from ..kernels import Provider, Target
from ..runtime.provider import has_backward
from ..runtime.snapshots import snapshot
from ..spec import AttentionSpec, Operands
from .options import PIN, Options, pinned_kernels
from .planner import plan

log = logging.getLogger("attnrewrite")
Names = tuple[str, ...]
STORES_THE_MASK = ("sdpa",)
MAX_CHOICES = 1024
choices: dict[Hashable, tuple[Provider, Target]] = {}  # planning takes the host longer than many kernels run


def choose(
    spec: AttentionSpec, operands: Operands, with_lse: bool = False, exclude: Names = (), kernel: Names = ()
) -> tuple[Provider, Target]:
    """A kernel that the environment pins is taken even if `exclude` names it."""
    pinned, target, key = kernel or pinned_kernels(), Target.of(operands.q.device), None
    if type(operands.q) is Tensor and not torch.compiler.is_dynamo_compiling():
        layouts = [
            (x.shape, x.stride(), x.storage_offset(), x.requires_grad) for x in (*operands[:3], *operands.tensors)
        ]
        modes = torch.is_grad_enabled(), cuda.matmul.fp32_precision, *(enabled() for enabled in SDPA_FLAGS)
        key = (spec, with_lse, exclude, kernel, pinned, target, operands.q.dtype, modes, *layouts, *operands.sizes)
        if known := choices.get(key):
            return known
    options = Options(
        pinned, exclude if kernel or not pinned else (), force=True, pinned_by="the file" if kernel else PIN
    )
    chosen = plan(spec, operands, target, options, with_lse=with_lse)
    if chosen.provider is None:
        raise RuntimeError(f"attnrewrite: {chosen.reason}")
    log.debug("a call goes to %s: %s", chosen.kernel, chosen.reason)
    choice = chosen.provider, replace(target, fallbacks=chosen.fallbacks)
    if key:
        if len(choices) >= MAX_CHOICES:
            choices.clear()
        choices[key] = choice
    return choice


def attend(
    spec: AttentionSpec,
    operands: Operands,
    heads_last: bool,
    with_lse: bool = False,
    exclude: Names = (),
    kernel: Names = (),
) -> list[Tensor]:
    """The output and, on request, the logsumexp.

    The caller may edit the output, the sink and the captured tensors before the backward pass.
    """
    if has_backward(operands) and not spec.hints.frozen:  # a frozen mask is our own copy
        sink = None if operands.sink is None else snapshot(operands.sink)
        operands = operands._replace(sink=sink, tensors=list(map(snapshot, operands.tensors)))
    provider, target = choose(spec, operands, with_lse, exclude, kernel)
    out, *lse = provider.results(spec, operands, target, heads_last, with_lse)
    return [editable(out, provider, spec, operands), *lse]


def editable(out: Tensor, provider: Provider, spec: AttentionSpec, operands: Operands) -> Tensor:
    """The provider's output, or a copy if its backward pass will read it."""
    return snapshot(out) if has_backward(operands) and provider.keeps_output(spec, operands) else out
