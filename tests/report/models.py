"""Two groups of layers, for the tests of `measure`."""

import torch
from torch import nn

from tests.helpers import INF, scores


class Layer(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window, self.project = window, nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        at = torch.arange(x.size(2), device=x.device)
        return x + scores(q, k).masked_fill((at[:, None] - at).abs() > self.window, -INF).softmax(-1) @ v


def layers():
    return nn.Sequential(Layer(3), Layer(3), Layer(5))
