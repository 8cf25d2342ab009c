"""Providers that call another library's differentiable function, as for NATTEN and FlexAttention."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from ...compat.dispatch import like_user_code
from ...runtime.calls import Call, Gradients
from ...runtime.fused import FusedProvider
from ...spec import AttentionSpec, Operands


class AutogradFunctionProvider(FusedProvider):
    """The library's function runs inside our operator, which hides its caches and its own compiler from Dynamo.

    An operator cannot return an autograd graph, so the backward pass runs the function again and differentiates it.
    """

    statistics = 0

    @abstractmethod
    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Calls the library on these q, k and v, which stand for those of the call."""

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        return False

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        with like_user_code(), torch.no_grad():
            result = self.attend(call, *(x.detach() for x in call.operands[:3]))
        out.copy_(result)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        with like_user_code(), torch.enable_grad():
            qkv = [x.detach().requires_grad_() for x in call.operands[:3]]
            grads = torch.autograd.grad(self.attend(call, *qkv), qkv, grad)
        for target, result in zip(into[:3], grads, strict=True):
            target.copy_(result)
