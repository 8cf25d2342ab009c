"""Providers that call another library's differentiable function."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from ...compat.dispatch import like_user_code
from ...runtime.calls import Call, Gradients
from ...runtime.fused import FusedProvider
from ...spec import AttentionSpec, Operands


class LibraryProvider(FusedProvider):
    """The function runs inside our operator, where no tracer meets its caches or its own compiler.

    Its graph cannot be kept there, so the backward pass runs it once more.
    """

    statistics = 0

    @abstractmethod
    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The output, for these tensors in the place of the call's own."""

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
