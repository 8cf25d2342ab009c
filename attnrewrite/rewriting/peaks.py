"""Gives each row's largest logit a gradient, though no kernel keeps its place.

A second call, without a softmax, sums `logit - peak + 1` over the keys whose logit is the peak. That is their number,
and its gradient is 1 for each of them.
"""

from __future__ import annotations

from torch import Tensor

from ..kernels import Provider, Target
from ..spec import AttentionSpec, Hints, Operands, masks
from ..spec import algebra as al
from ..spec.expr import BATCH, HEAD, QUERY, load

LEEWAY = 2.0**-19  # for a logit that another pass rounds otherwise; relative, or absolute below 1
FEATURES = 8  # of the values, which are ones. Fewer would be padded


def with_gradient(peak: Tensor, provider: Provider, spec: AttentionSpec, operands: Operands, target: Target) -> Tensor:
    """Zeros, which have the gradient of the peaks. Equal logits share it."""
    highest, lowest = (load(len(operands.tensors) + n, "float", (BATCH, HEAD, QUERY)) for n in range(2))
    logit = masks.logit(spec)
    weight = al.where(al.lt(lowest, logit), al.add(al.sub(logit, highest), al.ONE), al.ZERO)
    hints = Hints(lengths=spec.hints.lengths)
    counting = AttentionSpec(weight, spec.mask, softmax=False, bfloat16_scores=spec.bfloat16_scores, hints=hints)
    ones = operands.v.new_ones(*operands.v.shape[:3], FEATURES)
    tensors = [*operands.tensors, peak, peak - LEEWAY * peak.abs().clamp(min=1)]
    count = provider.call(counting, operands._replace(v=ones, tensors=tensors), target, False)[..., 0].float()
    return (count - count.detach()) / count.detach().round().clamp(min=1)
