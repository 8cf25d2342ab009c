"""Joins softmax attentions over different keys, by their logsumexps. The heads are the last axis of a logsumexp."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def merged(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> list[Tensor]:
    """The output and the logsumexp. Each row must have a key in both."""
    share = (second_lse - first_lse).sigmoid()[..., None]
    rest = (first_lse - second_lse).sigmoid()[..., None]
    return [(first * rest + second * share).to(first.dtype), torch.logaddexp(first_lse, second_lse)]


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> list[Tensor]:
    """A sink is one more key, whose value is zero. A sink or a logsumexp may be -inf, or both."""
    empty, sinks = lse == -math.inf, sinks.float().masked_fill(sinks == -math.inf, -math.inf)  # without a gradient
    lse = lse.masked_fill(empty, 0.0)
    out = (out * (lse - sinks).sigmoid()[..., None]).to(out.dtype)
    return [out, torch.where(empty, sinks, torch.logaddexp(lse, sinks))]
