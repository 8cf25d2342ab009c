"""How a tensor of the model maps to one of the four-dimensional tensors of a kernel, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

Grouping = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Rearrangement:
    """Both tensors are seen as made of the same numbered axes. Axes that only the target has are broadcast."""

    source: Grouping
    target: Grouping

    def __call__(self, x: torch.Tensor, axis_sizes: Sequence[int]) -> torch.Tensor:
        have, want = ([axis for dim in grouping for axis in dim] for grouping in (self.source, self.target))
        added = [axis for axis in want if axis not in have]
        if sorted(self.source) == sorted(self.target):
            order = self.order()
            return x if order == sorted(order) else x.permute(order)
        x = x.reshape([axis_sizes[axis] for axis in have] + [1] * len(added))
        x = x.permute([(have + added).index(axis) for axis in want])
        if added:
            x = x.expand([axis_sizes[axis] for axis in want])
        return x.reshape([math.prod(axis_sizes[axis] for axis in dim) for dim in self.target])

    def order(self) -> list[int]:
        """The permutation, for groupings with the same dimensions."""
        left = list(range(len(self.source)))
        return [left.pop([self.source[n] for n in left].index(dim)) for dim in self.target]
