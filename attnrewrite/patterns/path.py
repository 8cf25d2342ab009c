"""The way from the second product back to the first, which shows how their axes correspond."""

from __future__ import annotations

import torch
from torch import fx

from .. import private
from ..capture import Program, calls
from ..capture.calls import example
from . import views
from .digits import Axis, Index, broadcast, is_one, same
from .lift import has_known_shape
from .mismatch import Mismatch
from .rows import read_row_operation


class ScorePath:
    def __init__(self, program: Program, first: fx.Node) -> None:
        self.program, self.first = program, first
        self._carries: dict[fx.Node, bool] = {first: True}

    def source(self, node: fx.Node, reader: fx.Node) -> fx.Node | None:
        """The node that last set a tensor, if the tensor derives from the scores."""
        if not self._may_carry(node, reader):
            return None
        source = self.program.as_read(node, reader)
        if source is None:
            writer = self.program.writers(node, before=reader)[-1]
            raise Mismatch(
                writer,
                "overwrites a part of the scores, or a detached alias of them",
                "use masked_fill or where on the whole matrix",
            )
        return source

    def _may_carry(self, node: fx.Node, reader: fx.Node) -> bool:
        node = self.program.current(node)
        return any(map(self._derives, (node, *self.program.writers(node, node, reader))))

    def _derives(self, node: fx.Node) -> bool:
        if node not in self._carries:
            self._carries[node] = self.first < node and any(self._may_carry(x, node) for x in calls.data_inputs(node))
        return self._carries[node]

    def follow(self, node: fx.Node, reader: fx.Node, index: Index[Axis]) -> Index[Axis]:
        """The index in the first product that an index in the weights comes from.

        This takes one branch and trusts unknown operators to be elementwise. Lifting then proves it for all.
        """
        source = self.source(node, reader)
        if source is None:
            raise Mismatch(reader, "does not pass the scores on")
        if source is self.first:
            return index
        if not isinstance(example(source), torch.Tensor) or not has_known_shape(example(source)):
            raise Mismatch(source, "gives an empty tensor, or one whose shape depends on data")
        if (row := read_row_operation(self.program, source)) and row.sink:
            return self.follow(row.source, row.reader, index)
        if views.is_view(source):
            inner = views.source_index(source, index)
            if inner is None:
                raise Mismatch(source, "cuts the scores or mixes their axes", "apply it to the queries or keys instead")
            return self.follow(calls.arguments(source)["input"], source, inner)
        shape = example(source).shape
        carriers = [x for x in calls.data_inputs(source) if _fits(example(x), shape) and self.source(x, source)]
        if not carriers:
            raise not_elementwise(source)
        widest = max(carriers, key=lambda x: private.hint(example(x).numel()))  # not a statistic of each row
        return self.follow(widest, source, broadcast(index, example(widest).shape))


def _fits(value: object, shape: torch.Size) -> bool:
    """Whether a value is a tensor that broadcasts to `shape`."""
    if not isinstance(value, torch.Tensor) or value.ndim > len(shape):
        return False
    return all(is_one(a) or same(a, b) for a, b in zip(reversed(value.shape), reversed(shape), strict=False))


def not_elementwise(node: fx.Node) -> Mismatch:
    return Mismatch(
        node,
        "is not a known elementwise step between the two products",
        "scales, biases, masks, caps, casts, dropout and one softmax over the keys can be fused",
    )
