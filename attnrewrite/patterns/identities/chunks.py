"""Products whose operands are overlapping chunks of a sequence, as `as_strided` or `unfold` makes them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ..core.products import Product, read_product
from ..mismatch import Mismatch
from .movement import has_fixed_layout, is_plain_step
from .weighing import PLAIN_PRODUCTS


class Chunks(NamedTuple):
    """An operand whose chunk `n` holds the tokens from `n * step` on."""

    tokens: fx.Node  # [*batch, tokens, features]
    step: int

    @property
    def length(self) -> int:
        return int(example(self.tokens).size(-2))


def overlaps_itself(node: fx.Node) -> bool:
    if not has_fixed_layout(node):
        return False
    axes = [(n, stride) for n, stride in zip(example(node).shape, example(node).stride(), strict=True) if stride]
    return bool(math.prod(n for n, _ in axes) > 1 + sum((n - 1) * stride for n, stride in axes))


def batch_of(product: fx.Node) -> tuple[int, ...]:
    return tuple(map(int, example(product).shape[:-3]))


def read_chunked_product(program: Program, node: fx.Node) -> Product:
    """Its result must be `[*batch, chunks, rows, columns]`."""
    product = read_product(program, node)
    fixed = all(map(has_fixed_layout, (product.node, *product.operands)))
    plain = calls.name_of(product.node) in PLAIN_PRODUCTS and not program.written_by(product.node)
    ranks = {len(x) for x in (product.result, *product.labels)}
    if not (fixed and plain and len(ranks) == 1 and len(product.result) >= 3):
        raise Mismatch(node, "is no product of chunks with fixed sizes")
    return product


def read_chunks(program: Program, product: Product, side: int, token: Hashable, feature: Hashable) -> Chunks:
    """Finds the view that the operand's chunks were taken from."""
    node, labels, order = product.operands[side], product.labels[side], (*product.result[:-2], token, feature)
    if set(labels) != set(order):
        raise Mismatch(product.node, "is no product of chunks")
    axes = [(int(example(node).size(n)), int(example(node).stride(n))) for n in map(labels.index, order)]
    *batch, (count, apart), (size, stride), features = axes
    step, rest = divmod(apart, stride) if count > 1 and stride else (size, count - 1)
    wanted = _addressing([*batch, ((count - 1) * step + size, stride), features]), example(node).storage_offset()
    fits = step > 0 and not rest and [n for n, _ in axes[:-2]] == list(example(product.node).shape[:-2])
    fits, storage = fits and program.modes[node] == program.modes[product.node], program.storage(node)
    while fits and program.storage(node) is storage and has_fixed_layout(node) and not storage.detached:
        x = example(node)
        if (_addressing(zip(x.shape, x.stride(), strict=True)), x.storage_offset()) == wanted:
            return Chunks(node, step)
        if not (node.all_input_nodes and is_plain_step(program, node, product.operands[side])):
            break
        node = node.all_input_nodes[0]
    raise Mismatch(product.node, "takes chunks that are no view of a sequence")


def _addressing(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, less those strides that address nothing."""
    return [(n, stride if n > 1 else 0) for n, stride in axes]
