"""Asks the planner for the kernel of a call that was not compiled by us, and remembers the answer."""

from __future__ import annotations

import logging
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.backends import cuda

from .kernels import Provider, Target
from .kernels.fused import FusedProvider
from .options import PIN, Options, pinned_kernels
from .planner import plan
from .spec import AttentionSpec, Operands

log = logging.getLogger("attnrewrite")
Names = tuple[str, ...]
STORES_THE_MASK = ("sdpa",)
SDPA_SWITCHES = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
MAX_CHOICES = 1024
choices: dict[Hashable, Provider] = {}  # planning takes the host longer than many kernels run


def choose(
    spec: AttentionSpec, operands: Operands, with_lse: bool = False, exclude: Names = (), kernel: Names = ()
) -> Provider:
    """A kernel that the environment pins is taken even if `exclude` names it."""
    pinned, target, key = kernel or pinned_kernels(), Target.of(operands.q.device), None
    if type(operands.q) is Tensor and not torch.compiler.is_compiling():
        layouts = [
            (x.shape, x.stride(), x.storage_offset(), x.requires_grad) for x in (*operands[:3], *operands.tensors)
        ]
        modes = torch.is_grad_enabled(), cuda.matmul.fp32_precision, *(enabled() for enabled in SDPA_SWITCHES)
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
    if key:
        if len(choices) >= MAX_CHOICES:
            choices.clear()
        choices[key] = chosen.provider
    return chosen.provider


def attend(
    spec: AttentionSpec,
    operands: Operands,
    heads_last: bool,
    with_lse: bool = False,
    exclude: Names = (),
    kernel: Names = (),
) -> list[Tensor]:
    """The output and, on request, the logsumexp."""
    provider = choose(spec, operands, with_lse, exclude, kernel)
    if with_lse:
        assert isinstance(provider, FusedProvider)
        return provider.run(spec, operands, heads_last, with_lse)[::2]
    return [provider.call(spec, operands, Target.of(operands.q.device), heads_last)]
