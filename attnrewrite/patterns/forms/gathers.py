"""Reads an operand as rows that index tensors pick from a table, and a scatter as the rows that it adds to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.symbols import hint
from ..core.operands import Operand, peel
from ..lifting import pointwise, views
from ..lifting.digits import Axis, Index, broadcast, extent, flat, is_one, same
from ..lifting.lift import check_readable, keeps_gradients
from ..mismatch import Mismatch

GATHERS = {"index", "index_select", "gather"}
SCATTERS = {"index_add", "scatter_add", "scatter_reduce", "index_put"}
BROADCASTS = {"expand", "expand_as", "broadcast_to"}
MAX_STEPS = 16


@dataclass(frozen=True)
class Pick:
    """A tensor of positions."""

    node: fx.Node
    index: Index[Axis]
    wraps: bool  # a negative position counts from the end; else it is an error


@dataclass(frozen=True)
class Rows:
    """`table[index] * scale`. A dimension that a tensor picks from has an axis of its own, a key of `picks`."""

    table: fx.Node
    index: Index[Axis]
    picks: Mapping[Axis, Pick]
    scale: float = 1.0

    @property
    def plain_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in flat(self.index) if axis not in self.picks)

    @property
    def picking_axes(self) -> set[Axis]:
        return {axis for pick in self.picks.values() for axis in flat(pick.index)}


class Step(NamedTuple):
    tensor: fx.Node
    reader: fx.Node
    place: Index[Axis]
    source: fx.Node | None  # the ATen node that made the tensor, if the site may read that node's inputs instead


def is_gather(node: fx.Node) -> bool:
    by_a_tensor = any(isinstance(example(x), torch.Tensor) for x in node.all_input_nodes[1:])
    return by_a_tensor and calls.name_of(node) in GATHERS | {"getitem"}


def steps_back(program: Program, tensor: fx.Node, index: Index[Axis], reader: fx.Node, site: fx.Node) -> Iterator[Step]:
    """The tensor, and each that it is a view or an idle cast of."""
    for _ in range(MAX_STEPS):
        node = program.as_read(tensor, reader)
        if node and not (calls.is_aten(node) and keeps_gradients(program, node, site) and not program.written_by(node)):
            node = None
        yield Step(program.current(tensor), reader, index, node)
        if node is None or not (views.is_view(node) or _is_idle_cast(node)):
            return
        if (inner := views.source_index(node, index) if views.is_view(node) else index) is None:
            return
        tensor, reader, index = calls.arguments(node)["input"], node, inner


def _is_idle_cast(node: fx.Node) -> bool:
    before, after = example(calls.arguments(node).get("input")), example(node)
    return pointwise.is_cast(node) and (before.dtype, before.device) == (after.dtype, after.device)


def read_rows(program: Program, tensor: fx.Node, index: Index[Axis], reader: fx.Node, site: fx.Node) -> Rows:
    """Without picks, if the tensor is not gathered."""
    operand = peel(program, Operand(tensor, index, example(tensor).dtype), reader, site, scales=True)
    if operand.node is not tensor:
        reader = site  # `peel` has seen to it that nothing writes it until then
    *_, (_, _, index, node) = steps_back(program, operand.node, operand.index, reader, site)
    if node is None or calls.name_of(node) not in GATHERS or not (rows := _picked(program, node, index, site)):
        return Rows(program.current(operand.node), operand.index, {}, operand.scale)
    table, reader, index, _ = _before_broadcasts(program, rows, node, site)
    check_readable(program, table, reader, site)
    if any(
        hint(step) == 0 and not is_one(n) for n, step in zip(example(table).shape, example(table).stride(), strict=True)
    ):
        raise Mismatch(node, "gathers from a broadcast tensor, which would have to be copied out")
    return Rows(table, index, rows.picks, operand.scale)


def _before_broadcasts(program: Program, rows: Rows, gather: fx.Node, site: fx.Node) -> Step:
    for step in steps_back(program, rows.table, rows.index, gather, site):
        node = step.source
        if not (node and calls.name_of(node) in BROADCASTS):
            break
        if not set(rows.picks) <= set(flat(views.source_index(node, step.place) or ())):
            break
    return step


def read_scatter(program: Program, node: fx.Node) -> tuple[Rows, fx.Node, Index[Axis]]:
    """The rows that it adds to, the tensor that it adds, and an index in the latter."""
    named = calls.arguments(node)
    added = named.get("source") or named.get("src") or named["values"]
    index = tuple(() if is_one(n) else (Axis(n),) for n in example(added).shape)
    adds = named.get("alpha", 1) == 1 and named.get("reduce", "sum") == "sum"
    adds = adds and named.get("include_self", True) and named.get("accumulate", True)
    if not (adds and (rows := _picked(program, node, index, node))):
        raise Mismatch(node, "does not simply add one row for each index")
    return rows, added, index


def _picked(program: Program, node: fx.Node, index: Index[Axis], site: fx.Node) -> Rows | None:
    """`index` is in the result of a gather, or in what a scatter adds."""
    named = calls.arguments(node)
    table, shape = named["input"], example(named["input"]).shape
    if "indices" in named:
        pickers = {dim: x for dim, x in enumerate(named["indices"]) if x is not None}
    else:
        pickers = {named["dim"] % len(shape): named["index"]} if shape else {}
    if not pickers or max(pickers) - min(pickers) >= len(pickers):
        return None
    if not all(_is_positions(example(x), example(table)) for x in pickers.values()):
        return None
    start, elementwise = min(pickers), calls.name_of(node).startswith(("gather", "scatter"))
    end = start + (1 if elementwise else max(example(x).ndim for x in pickers.values()))
    slots = [Axis(shape[dim]) for dim in pickers]
    inner = (*index[:start], *((slot,) for slot in slots), *index[end:])
    places = index if elementwise else index[start:end]
    if not _has_shape(inner, shape) or not _has_shape(places, _broadcast_shape(list(map(example, pickers.values())))):
        return None
    picks = {}
    for slot, picker in zip(slots, pickers.values(), strict=True):
        steps = list(steps_back(program, picker, broadcast(places, example(picker).shape), node, site))
        tensor, reader, at, _ = min(steps, key=lambda step: hint(example(step.tensor).numel()))
        check_readable(program, tensor, reader, site)
        picks[slot] = Pick(tensor, at, "indices" in named)
    return Rows(table, inner, picks)


def _is_positions(x: torch.Tensor, table: torch.Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and x.ndim > 0 and x.device == table.device


def _broadcast_shape(tensors: list[torch.Tensor]) -> list[Any]:
    dims = range(-max(x.ndim for x in tensors), 0)
    return [next((x.size(n) for x in tensors if x.ndim >= -n and not is_one(x.size(n))), 1) for n in dims]


def _has_shape(index: Index[Axis], shape: Any) -> bool:
    return len(index) == len(shape) and all(same(extent(digits), n) for digits, n in zip(index, shape, strict=True))
