"""Joins the sites of a loop over equal slices of the queries, heads or batch into one.

The number of the slice becomes one more axis, and the leading digit of `b`, `h` or `i`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.templates import signature
from ...compat.symbols import is_static
from ...spec import algebra as al
from ...spec.expr import POSITION, Expr, const
from ...spec.layout import Grouping, Rearrangement
from ..lifting import views
from ..lifting.cuts import Cut, read_cuts, sliced
from ..lifting.digits import Axis, is_one, same
from ..lifting.lift import can_look_through
from ..matches import Match, Wiring

MAX_STEPS = 8
BATCHES, HEADS, QUERIES = range(3)


class _Slice(NamedTuple):
    """An operand as a part of a larger tensor."""

    whole: fx.Node
    cut: Cut
    axes: Grouping  # for the dimensions of the whole


def join_loops(program: Program, matches: Sequence[Match]) -> Iterator[Match]:
    """Each has the sites that it stands for as its `siblings`."""
    pending = [x for x in matches if _is_plain(x)]
    while len(pending) > 1:
        first, *later = pending
        loop = _Loop.starting_with(program, first, later[0])
        count = 1
        while loop and count < len(pending) and loop.continues_with(pending[count], count):
            count += 1
        if loop and count > 1:
            yield loop.joined(pending[:count])
        pending = pending[count:]


def _is_plain(found: Match) -> bool:
    has_other_forms = found.with_copies or found.with_products or found.in_half
    return not (found.state or found.shard or found.tail or has_other_forms)


class _Loop:
    def __init__(self, program: Program, first: Match, slices: list[_Slice | None], position: int) -> None:
        self.program, self.first, self.slices, self.position = program, first, slices, position
        sizes = (first.wiring.axis_sizes[n] for n in first.wiring.inputs[0].target[position])
        self.length = const(1)
        for size in sizes:
            self.length = al.mul(self.length, size)

    @staticmethod
    def starting_with(program: Program, first: Match, second: Match) -> _Loop | None:
        if calls.source_line(first.second) != calls.source_line(second.second):
            return None
        differ = [not _are_equal(program, *pair) for pair in zip(first.qkv, second.qkv, strict=True)]
        slices = [_slice_of(program, first, n) if differs else None for n, differs in enumerate(differ)]
        if differ not in ([True] * 3, [True, False, False]) or list(map(bool, slices)) != differ or not slices[0]:
            return None
        (q, k, _), (_, cut, axes) = first.wiring.inputs, slices[0]
        if axes[cut.dim]:
            position = next(n for n, group in enumerate(q.target) if axes[cut.dim][0] in group)
        else:
            position = QUERIES if not differ[1] else BATCHES if -cut.dim == len(axes) else HEADS
        fits = {BATCHES: differ[1], HEADS: differ[1] or not k.target[HEADS], QUERIES: not differ[1]}
        return _Loop(program, first, slices, position) if fits.get(position) else None

    def continues_with(self, found: Match, count: int) -> bool:
        """Whether it is what the first site would be, `count` slices further."""
        program, first = self.program, self.first
        if found.sizes != first.sizes or len(found.tensors) != len(first.tensors):
            return False
        if program.modes[found.second] != program.modes[first.second]:
            return False
        if _without_hints(found.wiring) != self._moved_by(al.mul(self.length, const(count))):
            return False
        pairs = list(zip(first.tensors, found.tensors, strict=True))
        for n, start in enumerate(self.slices):
            if start is None:
                pairs.append((first.qkv[n], found.qkv[n]))
                continue
            part, cut = _slice_of(program, found, n), start.cut
            wanted = cut._replace(start=cut.start + count * cut.length)
            if part is None or part.axes != start.axes or not all(map(same, part.cut, wanted)):
                return False
            pairs.append((start.whole, part.whole))
        unchanged = not any(program.writers(x, first.first.prev, found.second) for x, _ in pairs)
        return unchanged and all(_are_equal(program, *pair) for pair in pairs)

    def _moved_by(self, offset: Expr) -> Wiring:
        wiring, variable = _without_hints(self.first.wiring), POSITION[self.position]
        formulas = (*wiring.spec.formulas, wiring.sink)
        *own, sink = (x and al.substitute(x, {variable: al.add(variable, offset)}) for x in formulas)
        return replace(wiring, spec=wiring.spec.with_formulas(*own), sink=sink)  # type: ignore[arg-type]

    def joined(self, siblings: Sequence[Match]) -> Match:
        wiring, count, nodes, inputs = _without_hints(self.first.wiring), len(siblings), [], []
        number = len(wiring.axis_sizes)

        def led(grouping: Grouping, dim: int) -> Grouping:
            return tuple((number, *axes) if n == dim % len(grouping) else axes for n, axes in enumerate(grouping))

        for node, arrange, part in zip(self.first.qkv, wiring.inputs, self.slices, strict=True):
            if part:
                node, cut = self.program.current(part.whole), part.cut._replace(length=part.cut.length * count)
                if not same(cut.length, example(node).size(cut.dim)):
                    self.program.by_products.append(node := sliced(self.program, node, cut, self.first.second))
                arrange = Rearrangement(led(part.axes, cut.dim), led(arrange.target, self.position))
            nodes.append(node)
            inputs.append(arrange)
        lengths = wiring.spec.hints.lengths
        lengths = lengths and (lengths[0] * (count if self.position == QUERIES else 1), lengths[1])
        wiring = replace(
            wiring,
            spec=wiring.spec.with_hints(lengths=lengths),
            axis_sizes=(*wiring.axis_sizes, const(count)),
            inputs=tuple(inputs),
            result=Rearrangement(led(wiring.result.source, self.position), ((number,), *wiring.result.target)),
        )
        return replace(self.first, wiring=wiring, qkv=tuple(nodes), siblings=tuple(siblings))


def _without_hints(wiring: Wiring) -> Wiring:
    """Those on a frozen mask are for a single slice."""
    return replace(wiring, spec=wiring.spec.with_hints(frozen=None, occupancy=None, runs=()))


def _slice_of(program: Program, found: Match, operand: int) -> _Slice | None:
    """Between the cut and the operand, dimensions may only change their order."""
    node, axes = found.qkv[operand], found.wiring.inputs[operand].source
    for _ in range(MAX_STEPS):
        node = program.lower(node)
        step = node.all_input_nodes[0] if calls.is_item_of_tuple(node) else node
        if not calls.is_aten(step) or not isinstance(whole := calls.arguments(step).get("input"), fx.Node):
            break
        if program.writers(node, step, found.second) or program.modes[step] != program.modes[found.second]:
            break
        if cut := read_cuts(step, whole).get(node):
            if example(node).ndim < example(whole).ndim:
                axes = (*axes[: len(axes) + 1 + cut.dim], (), *axes[len(axes) + 1 + cut.dim :])
            return _Slice(whole, cut, axes) if is_static(cut.length) and same(cut.step, 1) else None
        marks = tuple(() if is_one(n) else (Axis(n),) for n in example(node).shape)
        inner = views.source_index(node, marks) if views.is_view(node) else None
        if inner is None or not can_look_through(program, node, found.second):
            break
        if sorted(map(id, sum(inner, ()))) != sorted(map(id, sum(marks, ()))) or max(map(len, inner), default=0) > 1:
            break
        node, axes = whole, tuple(axes[marks.index(mark)] if mark else () for mark in inner)
    return None


def _are_equal(program: Program, a: fx.Node, b: fx.Node, steps: int = MAX_STEPS) -> bool:
    """Whether they are one tensor, or made by the same steps of tensors that do not change between the two."""
    if program.current(a) is program.current(b):
        return True
    a, b = program.lower(a), program.lower(b)
    if not (steps and calls.is_aten(a) and a.target == b.target and program.modes[a] == program.modes[b]):
        return False
    if calls.is_random(a) or "empty" in calls.name_of(a) or program.writers(a, a) or program.writers(b, b):
        return False
    spellings = [repr(fx.map_arg((x.args, x.kwargs), x.all_input_nodes.index)) for x in (a, b)]
    if spellings[0] != spellings[1] or program.written_by(a) or len(a.all_input_nodes) != len(b.all_input_nodes):
        return False
    return all(
        _are_equal_inputs(program, x, y, (a, b), steps - 1)
        for x, y in zip(a.all_input_nodes, b.all_input_nodes, strict=True)
    )


def _are_equal_inputs(program: Program, a: fx.Node, b: fx.Node, readers: tuple[fx.Node, ...], steps: int) -> bool:
    if not hasattr(example(a), "shape"):
        return a is b or (example(a) is not None and signature(example(a)) == signature(example(b)))
    return not program.writers(a, min(readers), max(readers)) and _are_equal(program, a, b, steps)
