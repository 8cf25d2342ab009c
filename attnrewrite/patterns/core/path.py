"""The way from the second product back to the first, which shows how their axes correspond."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.symbols import hint
from ..advice import Advice
from ..lifting import views
from ..lifting.digits import Axis, Index, broadcast, is_one, same
from ..lifting.lift import has_known_shape
from ..mismatch import Mismatch, MovedScores
from .rows import read_row_operation


class ScorePath:
    def __init__(self, program: Program, first: fx.Node, ends: Iterable[fx.Node] = ()) -> None:
        """The `ends`, and what follows only from them, count as tensors like any other."""
        self.program, self.first = program, first
        self._carries: dict[fx.Node, bool] = {first: True, **dict.fromkeys(ends, False)}

    def carries(self, node: fx.Node) -> bool:
        """Whether a tensor derives from the scores at any time."""
        return self._may_carry(node, self.program.graph.output_node())

    def source(self, node: fx.Node, reader: fx.Node) -> fx.Node | None:
        """The node that last set a tensor, if the tensor derives from the scores."""
        if not self._may_carry(node, reader):
            return None
        source = self.program.as_read(node, reader)
        if source is None:
            writer = self.program.writers(node, before=reader)[-1]
            raise MovedScores(
                writer,
                "overwrites a part of the scores, or a detached alias of them",
                Advice.WHOLE_MATRIX,
            )
        return source

    def _may_carry(self, node: fx.Node, reader: fx.Node) -> bool:
        return any(map(self._derives, self._setters(node, reader)))

    def _setters(self, node: fx.Node, reader: fx.Node) -> list[fx.Node]:
        """The nodes from the first product on that may have given a tensor the values which `reader` sees."""
        node = self.program.current(node)
        setters = node, *self.program.writers(node, max(node, self.first.prev), reader)
        return [x for x in setters if not x < self.first]

    def _derives(self, root: fx.Node) -> bool:
        pending = [root]
        while pending:
            node = pending.pop()
            if node not in self._carries:
                sources = [y for x in calls.data_inputs(node) for y in self._setters(x, node)]
                unknown = [x for x in sources if x not in self._carries]
                if (carries := any(map(self._carries.get, sources))) or not unknown:
                    self._carries[node] = carries
                else:
                    pending += [node, *unknown]
        return self._carries[root]

    def follow(self, node: fx.Node, reader: fx.Node, index: Index[Axis]) -> Index[Axis]:
        """The index in the first product that an index in the weights comes from.

        This takes one branch and trusts unknown operators to be elementwise. Lifting then proves it for all.
        """
        while (source := self.source(node, reader)) is not self.first:
            if source is None:
                raise Mismatch(reader, "does not pass the scores on")
            node, reader, index = self._step_back(source, index)
        return index

    def _step_back(self, source: fx.Node, index: Index[Axis]) -> tuple[fx.Node, fx.Node, Index[Axis]]:
        """The input that carries the scores, its reader, and the index in it."""
        if not isinstance(example(source), torch.Tensor) or not has_known_shape(example(source)):
            raise Mismatch(source, "gives an empty tensor, or one whose shape depends on data")
        if (row := read_row_operation(self.program, source)) and row.sink:
            return row.source, row.reader, index
        if views.is_view(source):
            inner = views.source_index(source, index)
            if inner is None:
                advice = Advice.SLICE_THE_OPERANDS if self._slices_the_product(source) else None
                raise MovedScores(source, "cuts the scores or mixes their axes", advice)
            return calls.arguments(source)["input"], source, inner
        shape = example(source).shape
        carriers = [x for x in calls.data_inputs(source) if _fits(example(x), shape) and self.source(x, source)]
        if not carriers:
            raise not_elementwise(source)
        widest = max(carriers, key=lambda x: hint(example(x).numel()))  # not a statistic of each row
        return widest, source, broadcast(index, example(widest).shape)

    def _slices_the_product(self, view: fx.Node) -> bool:
        """After a softmax, a slice of the keys would mean something else."""
        return calls.name_of(view) == "slice" and self.source(view.all_input_nodes[0], view) is self.first


def _fits(value: object, shape: torch.Size) -> bool:
    """Whether a value is a tensor that broadcasts to `shape`."""
    if not isinstance(value, torch.Tensor) or value.ndim > len(shape):
        return False
    return all(is_one(a) or same(a, b) for a, b in zip(reversed(value.shape), reversed(shape), strict=False))


def not_elementwise(node: fx.Node) -> Mismatch:
    return Mismatch(node, "is not a known elementwise step between the two products")
