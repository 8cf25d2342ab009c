"""Finds the maxima, sums and logsumexps that code takes of a site's scores or weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from ...capture import Program, calls, liveness
from ...capture.calls import example
from ..lifting.digits import Axis, Index, flat, is_one, leaves, regroup
from ..mismatch import Mismatch
from .path import ScorePath
from .products import Product
from .roles import Roles
from .rows import NOT_OVER_THE_KEYS, SOFTMAXES

Kind = Literal["max", "sum", "logsumexp"]
KINDS: dict[str, Kind] = {"amax": "max", "max": "max", "sum": "sum", "logsumexp": "logsumexp"}
MAX_READERS = 32  # that are searched for the end of a gradient, or of a statistic's use
NO_LONGER_LOGITS = {"exp", "exp2", "sigmoid", "square", "pow", *SOFTMAXES}
QUOTIENTS = {"div", "reciprocal"}


@dataclass(frozen=True)
class Statistic:
    """An ATen reduction over the keys, and perhaps over further axes."""

    node: fx.Node

    @property
    def kind(self) -> Kind:
        return KINDS[calls.name_of(self.node)]

    @property
    def source(self) -> fx.Node:
        return calls.arguments(self.node)["input"]

    @property
    def values(self) -> fx.Node:
        """`max(dim)` gives them in a tuple."""
        return next((x for x in self.node.users if calls.is_item_of_tuple(x) and x.args[1] == 0), self.node)

    @property
    def has_values(self) -> bool:
        """Whether one node holds them for all readers. Code may take them from the tuple twice, or not at all."""
        if not self.picks_one_key:
            return True
        return all(map(calls.is_item_of_tuple, self.node.users)) and [x.args[1] for x in self.node.users].count(0) == 1

    @property
    def picks_one_key(self) -> bool:
        """`max(dim)` does. Other maxima share their gradient between equal scores."""
        return isinstance(example(self.node), tuple | list)

    @property
    def dtype(self) -> torch.dtype:
        return example(self.values).dtype

    def index_in(self, path: ScorePath, roles: Roles) -> Index[Axis]:
        """The axes of its source, which must be those of the weights."""
        places = any(calls.is_item_of_tuple(x) and x.args[1] and x.users for x in self.node.users)
        if places or not isinstance(example(self.values), torch.Tensor):
            raise Mismatch(self.node, "gives the places of the largest scores, which no kernel keeps")
        own = tuple(() if is_one(n) else (Axis(n),) for n in example(self.source).shape)
        known: dict[Axis, tuple[Axis, ...]] = {}
        for digits, axes in zip(path.follow(self.source, self.node, own), roles.scores, strict=True):
            known |= zip(leaves(digits), regroup(axes, [x.size for x in leaves(digits)]) or (), strict=False)
        index = tuple(leaves(y for x in leaves(digits) for y in known.get(x, ())) for digits in own)
        dims = calls.arguments(self.node).get("dim")
        reduced = {dim % len(index) for dim in ([dims] if isinstance(dims, int) else dims or range(len(index)))}
        keys = set(leaves(roles.key))
        over_keys = all(dim in reduced for dim, axes in enumerate(index) if keys.intersection(axes))
        if not (over_keys and set(flat(own)) <= set(known) and set(flat(index)) == set(flat(roles.weights))):
            raise Mismatch(self.node, NOT_OVER_THE_KEYS)
        return index


class _Ends:
    """The second product and all reductions, as a walk from the first product meets them."""

    def __init__(self, first: fx.Node, second: fx.Node) -> None:
        self.first, self.second, self.reductions = first, second, dict[fx.Node, None]()

    def __contains__(self, node: object) -> bool:
        if isinstance(node, fx.Node) and node not in (self.first, self.second) and _is_reduction(node):
            self.reductions[node] = None
        return node is self.second or node in self.reductions


def _is_reduction(node: fx.Node) -> bool:
    tensors = [x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)]
    return node.op.startswith("call") and calls.name_of(node) in KINDS and len(tensors) == 1


def find_statistics(program: Program, first: fx.Node, second: fx.Node) -> list[Statistic]:
    """In the graph's order. There are none if the scores are also needed in another way."""
    while True:
        if liveness.derived_from(program, first, ends := _Ends(first, second))[1]:
            return []
        if not any(map(program.expand, ends.reductions)):
            return [Statistic(x) for x in sorted(ends.reductions)] if all(map(calls.is_aten, ends.reductions)) else []


def leads_to_the_weights(program: Program, first: fx.Node, second: Product) -> bool:
    """Other than through a statistic."""
    first = program.current(first)
    derived, _ = liveness.derived_from(program, first, _Ends(first, program.current(second.node)))
    return not derived.isdisjoint(map(program.current, second.operands))


def gets_a_gradient(program: Program, node: fx.Node) -> bool:
    """False if it needs none, or if all that follows from it is detached within a few steps."""
    pending, seen = [node], set[fx.Node]()
    while pending and len(seen) < MAX_READERS:
        step = pending.pop()
        if step.op == "output" or (step is not node and program.written_by(step) != []):
            return program.needs_grad(node)
        if step not in seen and (program.needs_grad(step) or not isinstance(example(step), torch.Tensor)):
            seen.add(step)
            pending += calls.data_users(step)
    return bool(pending) and program.needs_grad(node)


def may_meet_other_scores(path: ScorePath, statistic: Statistic) -> bool:
    """Whether it could be compared with that of another block, or added to it, here or outside the graph."""
    pending, seen = calls.data_users(statistic.node), set[fx.Node]()
    ends = NO_LONGER_LOGITS | (QUOTIENTS if statistic.kind == "sum" else set())
    while pending and len(seen) < MAX_READERS:
        step = pending.pop()
        if step.op == "output" or not all(map(path.carries, _tensors_read_by(step))):
            return True
        if step not in seen and calls.name_of(step) not in ends:
            seen.add(step)
            pending += calls.data_users(step)
    return bool(pending)


def _tensors_read_by(node: fx.Node) -> list[fx.Node]:
    return [x for x in calls.data_inputs(node) if isinstance(example(x), torch.Tensor)]
