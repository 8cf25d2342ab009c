"""A sink for each row, `[batch, heads, queries]`, in terms of the maximum and sum that the kernel keeps for the row.

The kernel's own sink is one number for each head. Any other joins the results of a call without one. Either way the
saved maximum and sum then count the sink, which is all that the gradients of q, k and v need.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...spec import masks


def logits(sink: Tensor, shift: Tensor | None = None) -> Tensor:
    """Finite, in float32, with a last axis of one. `shift` was taken off the row's other logits."""
    column = sink.detach().float()[..., None]
    column = column if shift is None else column - shift.masked_fill(shift == -torch.inf, 0.0)
    return column.clamp(masks.VOID, -masks.VOID)


def joined(out: Tensor, peak: Tensor, total: Tensor, sink: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The output, maximum and sum with one more logit."""
    new_peak = peak.maximum(sink)
    of_keys = total * (peak - new_peak).exp()
    new_total = of_keys + (sink - new_peak).exp()
    return (out * (of_keys / new_total)[..., :1]).to(out.dtype), new_peak, new_total


def gradient(out: Tensor, grad: Tensor, peak: Tensor, total: Tensor, sink: Tensor) -> Tensor:
    """For each row, as our operator gives it. The kernel's own is summed over the rows of a head."""
    weight = (sink - peak[..., :1]).exp() / total[..., :1]
    return -weight * (out.float() * grad).sum(-1, keepdim=True)
