"""Evenly spaced parts of one axis, however code takes them."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.sizes import size_nodes
from ...compat.symbols import hint
from ...compat.unbacked import depends_on_data
from .digits import same
from .lift import has_known_shape

aten = torch.ops.aten
SPLITS = {"split", "split_with_sizes", "chunk", "unbind"}
CATS = {"cat", "concat", "concatenate"}
CUTS = {"getitem", "slice", "narrow", "select"} | SPLITS


class Cut(NamedTuple):
    dim: int  # counted from the end, so that it holds for operands that are broadcast
    start: Any
    length: Any
    step: Any = 1

    def overlaps(self, other: Cut) -> bool:
        mine, theirs = (range(hint(x.start), hint(x.start + x.length * x.step), hint(x.step)) for x in (self, other))
        return self.dim != other.dim or not set(mine).isdisjoint(theirs)


def end_to_end(dim: int, lengths: list[Any]) -> list[Cut]:
    """The parts of a split or a `cat`."""
    return [Cut(dim, start, n) for start, n in zip(accumulate(lengths, initial=0), lengths, strict=False)]


def sliced(program: Program, node: fx.Node, cut: Cut, before: fx.Node) -> fx.Node:
    """A view."""
    node, limits = program.current(node), (cut.start, cut.start + (cut.length - 1) * cut.step + 1, cut.step)
    with program.tracing(before):
        value = aten.slice.Tensor(example(node).detach(), cut.dim, *limits)
    arguments = node, cut.dim, *size_nodes(program, limits, before)
    return program.insert(aten.slice.Tensor, arguments, {}, value, before, program.storage(node))


def read_cuts(node: fx.Node, tensor: fx.Node) -> dict[fx.Node, Cut]:
    """What an ATen node cuts out of the tensor, by the node that holds each part."""
    name, named, whole = calls.name_of(node), calls.arguments(node), example(tensor)
    if name not in CUTS or named["input"] is not tensor or not has_known_shape(whole):
        return {}
    dim = named["dim"] % whole.ndim - whole.ndim
    if name in SPLITS:
        lengths = [1 if name == "unbind" else x.size(dim) for x in example(node)]
        cuts = end_to_end(dim, lengths)
        itemised = all(map(calls.is_item_of_tuple, node.users)) and all(
            hint(n) and not depends_on_data(n) for n in lengths
        )
        return {x: cuts[x.args[1]] for x in node.users if x.users} if itemised else {}  # type: ignore[index]
    start, length = example(named.get("index", named.get("start"))), 1 if name == "select" else example(node).size(dim)
    start = 0 if start is None else start
    if (
        isinstance(start, Tensor)
        or depends_on_data(start)
        or depends_on_data(length)
        or not hint(length)
        or same(length, whole.size(dim))
    ):
        return {}
    start = torch.sym_max(start + whole.size(dim), 0) if start < 0 else start
    return {node: Cut(dim, start, length, example(named.get("step", 1)))}
