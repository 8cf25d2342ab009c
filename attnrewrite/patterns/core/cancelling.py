"""Proves that autograd would give a tensor a gradient of zeros, whatever the graph's inputs and incoming gradients.

The tensor is taken as a variable, and its change is carried forward as autograd sees it, so that `detach` ends it.
No change may reach a result of the graph, or an operator without a rule.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.floats import keeps_changing
from ..lifting import views
from ..lifting.lift import fixed_number
from ..lifting.pointwise import functional_name, is_cast
from ..mismatch import Mismatch
from . import changes
from .changes import NONE, Change, Unknown, dims_of
from .products import read_product
from .statistics import Statistic

# These make one shift of others, as in `maximum(old, new)`. No gradient comes back through one that cancels itself.
SHIFTS = {"maximum", "fmax", "amax", "logsumexp", "logaddexp", "clamp", "where", "masked_fill", "nan_to_num"}
EXPONENTIALS = {"exp": 1.0, "exp2": math.log(2)}
LOGARITHMS = {"log": 1.0, "log2": 1 / math.log(2)}
ZEROS = {"zeros", "zeros_like", "new_zeros"}


def cancels(program: Program, maximum: Statistic) -> bool:
    """Whether its gradient is zero, as in a running softmax, where it only keeps the exponentials in range."""
    if not maximum.has_values:
        return False
    pending, seen = [maximum.values], set[fx.Node]()
    while pending:
        if (variable := pending.pop()) not in program.later_shifts:
            try:
                program.later_shifts[variable] = _Walk(program, variable).run()
            except (Unknown, Mismatch):
                program.later_shifts[variable] = None
        if (shifts := program.later_shifts[variable]) is None:
            return False
        pending += shifts - seen
        seen |= shifts
    return True


class _Walk:
    """Visits, in the graph's order, every node that reads memory whose values change with the variable."""

    def __init__(self, program: Program, variable: fx.Node) -> None:
        self.program, self.last = program, variable
        self.changes: dict[fx.Node, Change] = {}
        self.carriers: set[fx.Node] = set()
        self.shifts: set[fx.Node] = set()
        self._note(variable, changes.of_itself(variable))

    def run(self) -> set[fx.Node]:
        """The variable cancels if all of the returned shifts do."""
        while readers := [x for alias in self._aliases() for x in calls.data_users(alias) if self.last < x]:
            if self.program.expand(node := min(readers)) is None:
                self._note(node, self._change_of(node))
        return self.shifts

    def _aliases(self) -> set[fx.Node]:
        return {alias for x in self.carriers for alias in self.program.storage(x).nodes}

    def _note(self, node: fx.Node, change: Change) -> None:
        self.last, self.changes[node], storage = node, change, self.program.storage(node)
        if change:
            if storage.reshapers or not all(x.op.startswith("call") for x in storage.nodes):
                raise Unknown  # the caller sees what is written to an input
            self.carriers.add(node)
        elif self._overwrites_all_of_its_memory(node):
            self.carriers -= storage.nodes.keys()

    def _overwrites_all_of_its_memory(self, node: fx.Node) -> bool:
        writes = calls.is_aten(node) and bool(self.program.written_by(node))
        return writes and self.program.as_read(min(self.program.storage(node).nodes), node.next) is node

    def read(self, argument: Any, reader: fx.Node) -> Change:
        if not isinstance(argument, fx.Node) or self.carriers.isdisjoint(self.program.storage(argument).nodes):
            return NONE
        if (source := self.program.as_read(argument, reader)) is None or source not in self.changes:
            raise Unknown
        return self.changes[source]

    def _change_of(self, node: fx.Node) -> Change:
        if calls.detaches(node) or not [x for x in calls.data_inputs(node) if self.read(x, node)]:
            return NONE
        if not calls.is_aten(node) or self.program.written_by(node) not in ([], node.all_input_nodes[:1]):
            raise Unknown
        value, name = example(node), functional_name(node)
        is_discrete = isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
        if is_discrete or not self.program.modes[node].grad:
            if not self.carriers.isdisjoint(self.program.storage(node).nodes):
                raise Unknown
            return NONE
        rule = _view if views.is_view(node) and name != "select" else RULES.get(name)
        with suppress(Unknown):
            if rule and isinstance(value, Tensor) and not value.is_complex():
                return rule(_Step(self, node))
        if name not in SHIFTS or not (shift := Statistic(node)).has_values:
            raise Unknown
        self.shifts.add(shift.values)
        return NONE


class _Step:
    """An ATen node whose operands are read by their names."""

    def __init__(self, walk: _Walk, node: fx.Node) -> None:
        self.walk, self.node, self.name, self.named = walk, node, functional_name(node), calls.arguments(node)

    def __getitem__(self, operand: str) -> Change:
        return self.walk.read(self.named[operand], self.node)

    def number(self, operand: str) -> float:
        value = example(self.named[operand])
        if isinstance(value, Tensor) or keeps_changing(value) or (number := fixed_number(value)) is None:
            raise Unknown
        return number

    def is_zero(self, operand: str) -> bool:
        return _is_zero(self.walk.program, self.named[operand], self.node)

    def shared_by(self, first: str, second: str) -> Change:
        """Of a sum of two operands or a choice between them, if both change alike. Zero changes by any factor."""
        for ours, theirs in ((first, second), (second, first)):
            if self[ours] and self[ours].relative and not self[theirs] and self.is_zero(theirs):
                return self[ours]
        if self[first] - self[second]:
            raise Unknown
        return self[first]


def _is_zero(program: Program, argument: Any, reader: fx.Node) -> bool:
    while isinstance(example(argument), Tensor):
        if (node := program.as_read(argument, reader)) is None or not calls.is_aten(node):
            return False
        name, named = functional_name(node), calls.arguments(node)
        if name in ZEROS:
            return True
        if not (name in ("full", "scalar_tensor") or views.is_view(node) or is_cast(node)):
            return False
        argument, reader = named.get("fill_value", named.get("s", named.get("input"))), node
    return isinstance(value := example(argument), int | float) and value == 0


def _view(step: _Step) -> Change:
    return changes.viewed(step["input"], step.node)


def _sum_or_difference(step: _Step) -> Change:
    if any(x and x.relative for x in (step["input"], step["other"])):
        return step.shared_by("input", "other")
    first, second = ("other", "input") if step.name == "rsub" else ("input", "other")
    return step[first] + step[second] * (step.number("alpha") * (1 if step.name == "add" else -1))


def _product(step: _Step) -> Change:
    if step["input"] and not step["input"].relative:
        return step["input"] * step.number("other")
    return step["input"] + step["other"].must_be(relative=True)


def _quotient(step: _Step) -> Change:
    if step.named.get("rounding_mode"):
        raise Unknown
    if step["input"] and not step["input"].relative:
        return step["input"] * (1 / divisor if (divisor := step.number("other")) else math.inf)
    return step["input"] - step["other"].must_be(relative=True)


def _exponential(step: _Step) -> Change:
    return replace(step["input"].must_be(relative=False) * EXPONENTIALS[step.name], relative=True)


def _logarithm(step: _Step) -> Change:
    return replace(step["input"].must_be(relative=True) * LOGARITHMS[step.name], relative=False)


def _choice(step: _Step) -> Change:
    """The exponential of -inf does not change, whatever is added to it."""
    other = "value" if step.name == "masked_fill" else "other"
    is_a_mask = isinstance(fill := step.named[other], float) and fill == -math.inf and not step["input"].relative
    readers = {functional_name(x) for x in calls.data_users(step.node)}
    if is_a_mask and readers <= EXPONENTIALS.keys() and not step.walk.program.written_by(step.node):
        return step["input"]
    return step.shared_by("input", other)


def _total(step: _Step) -> Change:
    dims = step.named.get("dim") or dims_of(step.named["input"])
    source, keeps_dims = step.named["input"], bool(step.named.get("keepdim"))
    return changes.reduced(step["input"].must_be(relative=step.name == "sum"), source, dims, keeps_dims)


def _softmax(step: _Step) -> Change:
    changes.reduced(step["input"].must_be(relative=False), step.named["input"], [step.named["dim"]], keeps_dims=True)
    return NONE


def _contraction(step: _Step) -> Change:
    product, total = read_product(step.walk.program, step.node), NONE
    for operand, labels in zip(product.operands, product.labels, strict=True):
        total += step.walk.read(operand, step.node).must_be(relative=True).renamed(dims_of(operand), labels)
    return total.renamed(product.result, dims_of(step.node))


def _join(step: _Step) -> Change:
    parts = step.named["tensors"]
    return changes.joined([step.walk.read(x, step.node) for x in parts], parts, step.node, step.named["dim"])


RULES: dict[str, Callable[[_Step], Change]] = {
    **dict.fromkeys(("add", "sub", "rsub"), _sum_or_difference),
    **dict.fromkeys(EXPONENTIALS, _exponential),
    **dict.fromkeys(LOGARITHMS, _logarithm),
    **dict.fromkeys(("where", "masked_fill"), _choice),
    **dict.fromkeys(("sum", "logsumexp"), _total),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("matmul", "bmm", "mm", "einsum"), _contraction),
    **dict.fromkeys(("stack", "cat"), _join),
    **dict.fromkeys(("dropout", "tril", "triu"), lambda step: step["input"].must_be(relative=True)),
    "mul": _product,
    "div": _quotient,
    "neg": lambda step: step["input"] * (1 if step["input"].relative else -1),
    "reciprocal": lambda step: step["input"].must_be(relative=True) * -1,
    "to": lambda step: step["input"],
    "copy": lambda step: step["src"],
    "select": lambda step: changes.selected(step["input"], step.node),
}
