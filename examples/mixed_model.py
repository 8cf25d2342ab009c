"""A model with three kinds of attention, one of which cannot be fused. To see its report:

attnrewrite explain examples.mixed_model:make --html report.html
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn

WIDTH, HEADS, LENGTH = 256, 4, 4096


class Attention(nn.Module):
    def __init__(self, window: int | None = None, cap: float | None = None) -> None:
        super().__init__()
        self.project, self.window, self.cap = nn.Linear(WIDTH, 3 * WIDTH), window, cap

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        at, scores = torch.arange(x.size(1), device=x.device), q @ k.mT / q.size(-1) ** 0.5
        scores = scores if self.cap is None else torch.tanh(scores / self.cap) * self.cap
        keep = at <= at[:, None]
        keep = keep if self.window is None else keep & ((at > at[:, None] - self.window) | (at < 128))
        weights = scores.masked_fill(~keep, -torch.inf).softmax(-1)
        return x + (weights @ v).transpose(1, 2).flatten(2)


class Pool(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weights = (x[:, -8:] @ x.mT / WIDTH**0.5).softmax(-1)
        return weights @ x, weights


def make() -> tuple[nn.Module, tuple[Tensor]]:
    blocks = [OrderedDict(local=Attention(window=512, cap=30.0), full=Attention()) for _ in range(3)]
    layers = nn.Sequential(*map(nn.Sequential, blocks))
    return nn.Sequential(OrderedDict(layers=layers, pool=Pool())), (torch.randn(1, LENGTH, WIDTH),)
