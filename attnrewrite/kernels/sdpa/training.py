"""Runs PyTorch's GPU kernels inside our operators, so that their gradients can be redone; see `large_scores.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import hint
from ...runtime.calls import Call, Gradients, Inputs, Route, allocate_output, split_arguments
from ...runtime.fused import PlannedProvider
from ...runtime.plans import LaunchPlan
from ...runtime.provider import Offer, Target
from ...spec import AttentionSpec, Operands
from ...spec import algebra as al
from ...spec.expr import KEY, POSITION, QUERY, SCORE, TRUE, const, load
from ..adapters.large_scores import Redo, can_redo_on_the_device
from ..adapters.score_form import accepted_score_form
from ..tiled import TILED


class Vendor(ABC):
    row_multiple: int = 1  # the rows of its logsumexp are padded to a multiple of this

    @property
    @abstractmethod
    def key(self) -> str: ...

    @abstractmethod
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        """Starts with the output and the logsumexp."""

    @abstractmethod
    def backward(self, tensors: list[Tensor], bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, ...]:
        """`tensors` are the output's gradient, q, k, v, the output and the logsumexp. There is no dropout."""


class Training(PlannedProvider):
    name, statistics = "sdpa", 1

    def __init__(self, vendor: Vendor, redoes_on_the_device: bool) -> None:
        self.vendor, self.redoes_on_the_device, self.row_multiple = vendor, redoes_on_the_device, vendor.row_multiple
        super().__init__()

    @property
    def key(self) -> str:
        return f"{self.vendor.key}/{'training' if self.redoes_on_the_device else 'waiting'}"

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer:
        raise NotImplementedError("the planner asks the vendor's own provider")

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        return not self.redoes_on_the_device

    def plan_forward(self, route: Route) -> LaunchPlan:
        def forward(*arguments: Any) -> list[Tensor]:
            inputs = Inputs(*arguments)
            q, k, v = map(_aligned, (inputs.q, inputs.k, inputs.v))
            out, lse, *_ = self.vendor.forward(q, k, v, _bias(inputs), 0.0, causal, scale)
            if not (out.transpose(1, 2) if route.heads_last else out).is_contiguous():
                out = allocate_output(q, k, v, route.heads_last).copy_(out)
            return [out, lse.view(*out.shape[:2], 1, -1)]

        causal, scale = _settings(route.spec)
        return forward

    def plan_backward(self, route: Route) -> LaunchPlan:
        def backward(*arguments: Any) -> list[Tensor]:
            inputs, (out, stats, grad, _, _) = split_arguments(arguments)
            tensors = [*map(_aligned, (grad, *inputs[:3], out)), lse := stats[:, :, 0]]
            grads = self.vendor.backward(tensors, _bias(inputs), causal, scale)
            dq, dk, dv = map(_laid_out_like, inputs[:3], grads)
            call, into = Call(route.spec, inputs.operands, [], None), Gradients(dq, dk, dv, None, {})
            lse = lse if self.row_multiple == 1 else lse[..., : dq.size(2)]
            redo.if_scores_are_huge(call, lse, grad, into)
            return [dq, dk, dv]

        causal, scale = _settings(route.spec)
        redo = Redo(self.redoes_on_the_device, may_give_way=bool(route.fallbacks))
        return backward


class Trainings:
    """For one vendor's kernel."""

    def __init__(self, vendor: Vendor) -> None:
        self._providers = {on_the_device: Training(vendor, on_the_device) for on_the_device in (False, True)}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float, target: Target
    ) -> Tensor:
        """The output lies in memory as the queries do, which is how the kernels write it."""
        varies = None if bias is None else tuple(hint(n) != 1 for n in bias.shape)
        spec, operands = _spec(varies, causal, scale), Operands(q, k, v, None, [] if bias is None else [bias], [])
        provider = self._providers[can_redo_on_the_device(spec, operands)]
        heads_last = hint(q.stride(1)) < hint(q.stride(2))
        fallbacks = (TILED.key,) if target.fallbacks else ()  # the site's own may not take this spec
        return provider.call(spec, operands, Target(q.device.type, fallbacks=fallbacks), heads_last)


@lru_cache(maxsize=256)
def _spec(bias_varies: tuple[bool, ...] | None, causal: bool, scale: float) -> AttentionSpec:
    score = al.mul(SCORE, const(scale))
    if bias_varies:
        index = tuple(axis if varies else const(0) for axis, varies in zip(POSITION, bias_varies, strict=True))
        score = al.add(score, load(0, "float", index))
    return AttentionSpec(score, al.le(KEY, QUERY) if causal else TRUE)


def _settings(spec: AttentionSpec) -> tuple[bool, float]:
    """Whether it is causal, and its scale."""
    return spec.mask is not TRUE, accepted_score_form(spec).scale


def _bias(inputs: Inputs) -> Tensor | None:
    return inputs.tensors[0] if inputs.tensors else None


def _aligned(x: Tensor) -> Tensor:
    """At an odd address, these kernels crash or read wrong numbers."""
    return x.clone() if x.data_ptr() % 16 else x


def _laid_out_like(x: Tensor, grad: Tensor) -> Tensor:
    """As the operator promises."""
    if grad.stride() == x.stride():
        return grad
    promised = torch.empty_like(x)
    return grad if grad.stride() == promised.stride() else promised.copy_(grad)
