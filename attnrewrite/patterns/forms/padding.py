"""Finds the operators that pad jagged tokens ahead of an attention, and unpad its result. `jagged.py` proves them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ..lifting import pointwise, views
from ..lifting.digits import Axis, Index, broadcast, leaves, regroup, same
from ..lifting.lift import can_look_through, has_known_shape
from . import projections
from .gathers import is_gather
from .projections import Projection

# name -> the arguments that hold the data and the offsets
UNPADS = {"dense_to_jagged": ("dense", "x_offsets"), "_padded_dense_to_jagged_forward": ("dense", "offsets")}
GATHERS = {"index", "index_select"}
ZEROING = {"mul", "where", "masked_fill", "to"}
BETWEEN = {*ZEROING, *views.RULES, *projections.NAMES, "float", "rearrange"}
MAX_STEPS = 16


@dataclass(frozen=True)
class Step:
    """An elementwise operator, and its input that carries the tokens."""

    node: fx.Node
    source: fx.Node
    index: Index[Axis]


Steps = tuple[Step | Projection, ...]


@dataclass(frozen=True)
class Move:
    """An operator between padded and jagged tokens: by offsets, or by tensors of indices."""

    node: fx.Node
    jagged: fx.Node
    places: Index[Axis]  # the padded dimensions that tell tokens apart
    before: Index[Axis]  # the jagged tensor's dimensions ahead of its tokens
    after: Index[Axis]
    offsets: fx.Node | None = None
    indices: tuple[fx.Node, ...] = ()
    steps: Steps = ()  # that follow a pad
    tail: tuple[fx.Node, ...] = ()  # the nodes from the attention to an unpad, with the jagged result last

    @property
    def tokens(self) -> Any:
        return example(self.jagged).size(len(self.before))

    @property
    def fills_zeros(self) -> bool:
        return self.offsets is not None and not calls.arguments(self.node).get("padding_value")

    def index(self, tokens: tuple[Axis, ...]) -> Index[Axis]:
        return (*self.before, tokens, *self.after)


def find_pad(
    program: Program, tensor: fx.Node, index: Index[Axis], reader: fx.Node, site: fx.Node, steps: Steps = ()
) -> Move | None:
    node = program.as_read(tensor, reader)
    if node is None or len(steps) > MAX_STEPS or program.written_by(node) or not can_look_through(program, node, site):
        return None
    inner = views.source_index(node, index) if views.is_view(node) else None
    if inner is not None:
        return find_pad(program, calls.arguments(node)["input"], inner, node, site, steps)
    may_follow_a_pad = any(calls.name_of(x) in calls.PADS or is_gather(x) for x in leads_to([node]))
    if may_follow_a_pad and (step := projections.read_projection(node, index)):
        reader = node.all_input_nodes[0] if calls.is_item_of_tuple(node) else node
        if not can_look_through(program, step.source, site) or program.modes[reader] != program.modes[node]:
            return None
        program.by_products += reader.users if reader is not node else ()  # unread items would keep a split alive
        return find_pad(program, step.source, step.inner, reader, site, (step, *steps))
    if not calls.is_operator(node):
        return None
    name, named = calls.name_of(node), calls.arguments(node)
    if name in calls.PADS:
        values, offsets = _with_offsets(named, ("values", "offsets"))
        return Move(node, values, index[:2], (), index[2:], offsets, steps=steps) if offsets else None
    if not calls.is_aten(node):
        return None
    if name in GATHERS and len(pickers := _pickers(node)) == 1:
        ((start, rows),) = pickers.items()
        end = start + example(rows).ndim
        return Move(node, named["input"], index[start:end], index[:start], index[end:], None, (rows,), steps)
    for source in calls.data_inputs(node) if pointwise.functional_name(node) in ZEROING else ():
        if _is_floats(example(source)) and same(example(source).numel(), example(node).numel()):
            inner, further = broadcast(index, example(source).shape), (Step(node, source, index), *steps)
            if found := find_pad(program, source, inner, node, site, further):
                return found
    return None


def leads_to(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """The nodes, and those before them that could be their pad. It goes by names, and so expands no layer."""
    level = set(nodes)
    for _ in range(MAX_STEPS):
        yield from level
        level = {y for x in level if _may_keep_tokens(x) for y in calls.data_inputs(x)}


def _may_keep_tokens(node: fx.Node) -> bool:
    """A product with no plain matrix in it is no projection, but an earlier attention."""
    name = calls.name_of(node)
    return name in BETWEEN and (name != "matmul" or any(example(x).ndim == 2 for x in node.all_input_nodes))


def find_unpad(program: Program, site: fx.Node, result: Index[Axis]) -> Move | None:
    """Only if nothing else reads the padded result."""
    node, tail = site, list[fx.Node]()
    while len(tail) < MAX_STEPS and len(readers := calls.data_users(node)) == 1:
        reader = readers[0]
        if calls.name_of(reader) not in UNPADS and not calls.is_operator(reader):
            if program.expand(reader) is None:
                return None
            continue
        if calls.name_of(reader) in UNPADS.keys() | GATHERS:
            move = _read_unpad(program, calls.resolved(reader), node, result)
            return move and replace(move, tail=(*tail, *move.tail))
        if not calls.is_aten(reader) or not _passes_on(program, reader, node, site):
            return None
        if (index := _result_index(reader, result)) is None:
            return None
        node, result = reader, index
        tail.append(node)
    return None


def _passes_on(program: Program, node: fx.Node, source: fx.Node, site: fx.Node) -> bool:
    before, after = example(source), example(node)
    if not _is_floats(after) or not can_look_through(program, node, site) or before.device != after.device:
        return False
    first_cast = pointwise.is_cast(node) and before.dtype == example(site).dtype
    return (views.is_view(node) or first_cast) and same(before.numel(), after.numel())


def _result_index(node: fx.Node, index: Index[Axis]) -> Index[Axis] | None:
    """The inverse of `views.source_index`."""
    marks = tuple(() if same(n, 1) else (Axis(n),) for n in example(node).shape)
    inner = views.source_index(node, marks) if views.is_view(node) else marks
    if inner is None:
        return None
    found: dict[Axis, tuple[Axis, ...]] = {}
    for digits, own in zip(index, map(leaves, inner), strict=True):
        if (parts := regroup(digits, [mark.size for mark in own])) is None:
            return None
        found |= zip(own, parts, strict=True)
    return tuple(tuple(axis for mark in leaves(dim) for axis in found[mark]) for dim in marks)


def _read_unpad(program: Program, node: fx.Node, padded: fx.Node, index: Index[Axis]) -> Move | None:
    name, named = calls.name_of(node), calls.arguments(node)
    items = list(node.users) if isinstance(example(node), tuple | list) else []
    used = [x for x in items if not _is_unread_item(x)] if items else [node]
    if len(used) != 1 or (items and not (calls.is_item_of_tuple(used[0]) and used[0].args[1] == 0)):
        return None
    if not has_known_shape(example(used[0])) or (program.needs_grad(padded) and not program.modes[node].grad):
        return None
    unread = [y for x in items if x is not used[0] for y in (x, *x.users)]
    tail = (node, *unread, used[0]) if items else (node,)
    if name in UNPADS:
        dense, offsets = _with_offsets(named, UNPADS[name])
        if not offsets or dense is not padded:
            return None
        return Move(node, used[0], index[:2], (), index[2:], offsets, tail=tail)
    pickers = _pickers(node)
    if not pickers or named["input"] is not padded or any(example(x).ndim != 1 for x in pickers.values()):
        return None
    others = tuple(digits for dim, digits in enumerate(index) if dim not in pickers)
    start = min(pickers) if max(pickers) - min(pickers) < len(pickers) else 0
    places = tuple(index[dim] for dim in pickers)
    return Move(node, node, places, others[:start], others[start:], None, tuple(pickers.values()), tail=tail)


def _is_unread_item(node: fx.Node) -> bool:
    """Within a checkpoint, Dynamo keeps the items of the list of offsets that fbgemm also returns."""
    return calls.is_item_of_tuple(node) and all(calls.is_item_of_tuple(x) and not x.users for x in node.users)


def _with_offsets(named: dict[str, Any], names: tuple[str, str]) -> tuple[fx.Node, fx.Node | None]:
    """No offsets for several jagged levels."""
    offsets = named[names[1]]
    first, *others = offsets if isinstance(offsets, list | tuple) else [offsets]
    return named[names[0]], None if others else first


def _pickers(node: fx.Node) -> dict[int, fx.Node]:
    """By dimension; none if one is a mask."""
    named = calls.arguments(node)
    pickers = enumerate(named["indices"]) if "indices" in named else [(named["dim"], named["index"])]
    found = {dim % example(named["input"]).ndim: x for dim, x in pickers if x is not None}
    return found if all(example(x).dtype.itemsize >= 4 and example(x).ndim for x in found.values()) else {}


def _is_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
