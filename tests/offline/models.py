"""A small model to export, and a factory for the command line."""

import torch
from torch import nn
from torch.export import Dim

from tests.helpers import grid


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.softmax, self.drop = nn.Linear(16, 48), nn.Softmax(-1), nn.Dropout(0.1)

    def forward(self, x, keep):
        qkv = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        scores = qkv[0] @ qkv[1].transpose(-1, -2) / 8**0.5
        later = torch.ones_like(scores[0, 0]).triu(1) > 0
        weights = self.softmax(scores.masked_fill(later | ~keep[:, None, None], -1e30))
        return x + (self.drop(weights) @ qkv[2]).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Attention(), Attention()])

    def forward(self, x, keep):
        for layer in self.layers:
            x = layer(x, keep)
        return x


class Wrapped(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def inputs(batch=2, length=12):
    """The first sequence is padded on the left, which fills its first rows everywhere."""
    return torch.randn(batch, length, 16), torch.arange(length) >= 3 * (torch.arange(batch) == 0)[:, None]


def export(model=None):
    sizes = {0: Dim("batch"), 1: Dim("length")}
    return torch.export.export((model or Model()).eval(), inputs(), dynamic_shapes=(sizes, sizes))


def factory():
    print("a remark that is no JSON")
    return Model().eval(), inputs(length=256)


def returns_its_weights(q, k, v):
    i, j = grid(q, k)
    weights = (q @ k.mT).masked_fill(j > i, -torch.inf).softmax(-1)
    return weights @ v, weights


def factory_with_a_miss():
    return returns_its_weights, (), dict(zip("qkv", torch.randn(3, 2, 6, 4), strict=True))
