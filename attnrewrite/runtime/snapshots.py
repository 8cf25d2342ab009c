"""A copy that no compiler removes.

A kernel keeps its inputs and its output for the backward pass, where the plain code mostly keeps other tensors. The
caller may therefore edit them in between, as in `out += x`, unless the kernel and the caller each have their own.
`clone` is not enough for that: Inductor drops it, or moves it into the backward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..compat import private
from .derivatives import register_backward

LIBRARY: torch.library.Library = torch.library.Library("attnrewrite", "FRAGMENT")
LIBRARY.define("snapshot(Tensor x) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
SNAPSHOT = torch.ops.attnrewrite.snapshot.default


def snapshot(x: Tensor) -> Tensor:
    """Without a tracer, PyTorch's own operators take the host less time."""
    if type(x) not in private.PLAIN_TENSORS:
        return SNAPSHOT(x)
    return x.clone() if x.requires_grad else _copy(x)


def _copy(x: Tensor) -> Tensor:
    """A broadcast dimension stays one, so a mask that was expanded over the heads is copied once."""
    broadcast = [private.hint(stride) == 0 for stride in x.stride()]
    if not any(broadcast):
        return x.clone()
    distinct = x[tuple(slice(1 if repeats else None) for repeats in broadcast)]
    return distinct.clone().expand(x.shape).detach()


private.try_ahead_of_dispatch(SNAPSHOT, lambda x: _copy(x) if type(x) in private.PLAIN_TENSORS else None)
LIBRARY.impl("snapshot", _copy, "CompositeExplicitAutograd")
torch.library.register_fake("attnrewrite::snapshot", _copy, lib=LIBRARY)
register_backward(LIBRARY, "snapshot", lambda ctx, grad: grad)
