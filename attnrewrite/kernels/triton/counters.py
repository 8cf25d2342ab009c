"""The counters through which the programs of one launch share out work. No launch sees those of another."""

from __future__ import annotations

import torch
from torch import Tensor

from .codegen.build import build
from .device import cdiv
from .launch import Launch

STEP = 128


class Counters:
    """Gives new zeros at each call. Unlike PyTorch's kernel for that, ours can overlap with the launches around it."""

    def __init__(self, count: int, device: torch.device, early: bool) -> None:
        self.count, self.early = count, early
        kernel = build("", "counters").clear_kernel
        self._clear = Launch(kernel, device, cdiv(count, STEP), num_warps=1, launch_pdl=early)

    def __call__(self, like: Tensor) -> Tensor:
        counters = like.new_empty(max(self.count, 1), dtype=torch.int32)
        if self.count:
            self._clear(counters, self.count, STEP, self.early)
        return counters
