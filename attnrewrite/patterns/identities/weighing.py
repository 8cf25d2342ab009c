"""A product of weights and values, which identities take apart and spell again."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ..core.products import Labels, Product, read_product
from ..lifting.digits import is_one, same
from ..mismatch import Mismatch
from .restatement import again
from .trails import comes_from

PLAIN_PRODUCTS = {"matmul", "__matmul__", "bmm", "mm", "einsum"}


class Weighing(NamedTuple):
    product: Product
    side: int  # the operand that holds the weights

    @staticmethod
    def read(program: Program, node: fx.Node, normalisers: Collection[str]) -> Weighing | None:
        try:
            product = read_product(program, node)
        except Mismatch:
            return None
        sides = [n for n, x in enumerate(product.operands) if comes_from(x, normalisers)]
        plain = calls.name_of(product.node) in PLAIN_PRODUCTS and not program.written_by(product.node)
        return Weighing(product, sides[0]) if plain and len(sides) == 1 else None

    @property
    def node(self) -> fx.Node:
        return self.product.node

    @property
    def weights(self) -> fx.Node:
        return self.product.operands[self.side]

    @property
    def values(self) -> fx.Node:
        return self.product.operands[1 - self.side]

    @property
    def labels(self) -> Labels:
        """Of the weights."""
        return self.product.labels[self.side]

    def with_operands(
        self, program: Program, weights: fx.Node, values: fx.Node, at: fx.Node, dtype: torch.dtype | None = None
    ) -> fx.Node:
        old = program.current(self.weights), program.current(self.values)
        return again(program, self.node, dict(zip(old, (weights, values), strict=True)), at, dtype)


def have_one_shape(a: fx.Node, b: fx.Node) -> bool:
    return example(a).ndim == example(b).ndim and all(map(same, example(a).shape, example(b).shape))


def varies_only_along(node: fx.Node, labels: Labels, allowed: Labels) -> bool:
    """For a tensor that is broadcast to one with these labels."""
    shape = example(node).shape
    pairs = zip(reversed(shape), reversed(labels), strict=False)
    return len(shape) <= len(labels) and all(label in allowed or is_one(n) for n, label in pairs)


def relabelled(x: Tensor, have: Labels, want: Labels) -> Tensor:
    """From broadcasting to a tensor with some labels, to broadcasting to one with others."""
    if not x.ndim:
        return x
    have = have[len(have) - x.ndim :]
    x = x[tuple(slice(None) if label in want else 0 for label in have)]
    kept = [label for label in have if label in want]
    x = x.permute([kept.index(label) for label in want if label in kept])
    return x[tuple(slice(None) if label in kept else None for label in want)]
