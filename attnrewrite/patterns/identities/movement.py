"""Finds where pads, views and assignments put each element of a tensor, by running them on numbered elements.

The leading axes of that tensor count its *samples*. Every step must treat all samples alike and keep them apart, which
the strides show. So only one sample is run, however large the batch is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ...capture import Program, calls, dtensors
from ...capture.calls import example
from ...capture.program import Storage
from ...compat.fakes import is_plain
from ...compat.symbols import is_static
from ...spec.isolation import isolated
from ..lifting.cuts import CATS
from ..mismatch import Mismatch
from .constants import Constants, blank_value, is_torch_call

FIRST_NUMBER = 2.0**40 + 0.5  # so that no constant of 32 bits equals an element's number
MAX_MOVES = 64
MAX_SAMPLE = 2**26  # elements, of eight bytes each
AXIS_PADS = {"pad", "constant_pad_nd"}
SELECTIONS = {"where", "masked_fill"}
WRITES = {"copy_", "fill_", "masked_fill_"}  # an assignment by slices expands to one of these, into a view
Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset
SampleAxes = dict[int, tuple[int, int]]  # by dimension from the end: its size, and its stride in samples


class Movement(NamedTuple):
    source: fx.Node  # the one tensor that the elements come from
    nodes: set[fx.Node]  # the steps and their views
    places: Tensor  # for one sample of the result, each element's flat position in the source's; -1 for the fill
    fill: float | None  # the constant in the other places, if there are any
    sample_axes: SampleAxes  # of the result

    def leads_with_samples(self, dims: Sequence[int]) -> bool:
        """Whether the result, with its dimensions in this order, holds its samples one after another."""
        rank, axes = self.places.ndim, self.sample_axes
        strides = [axes.get(dim - rank, (1, 0))[1] for dim in dims if dim - rank in axes or self.places.size(dim) > 1]
        return strides == sorted(strides, reverse=True)


def has_fixed_layout(node: fx.Node) -> bool:
    x = example(node)
    return (
        is_plain(x) and dtensors.of(node) is None and all(map(is_static, (*x.shape, *x.stride(), x.storage_offset())))
    )


def is_plain_step(program: Program, node: fx.Node, like: fx.Node) -> bool:
    """Whether it is torch's own, with the other's mode and dtype. Otherwise even a view may stop the gradient."""
    alike = has_fixed_layout(node) and example(node).dtype == example(like).dtype
    return alike and is_torch_call(node) and program.modes[node] == program.modes[like]


def is_made_by_moving(program: Program, node: fx.Node) -> bool:
    """A quick look at the name of what made its memory."""
    root = min(program.storage(node).nodes)
    return is_torch_call(root) and (
        calls.name_of(root) in AXIS_PADS | CATS | SELECTIONS or blank_value(root) is not None
    )


def read_movement(program: Program, result: fx.Node, reader: fx.Node, samples: Callable[[fx.Node], int]) -> Movement:
    """What `reader` finds in `result`. Given the source, `samples` counts its samples.

    Raises `Mismatch` unless that is elements of one tensor and at most one constant. Of the steps and their views, only
    `result` may have other readers, from `reader` on.
    """
    constants = Constants(program)
    source, steps = _follow_back(program, constants, result, reader, samples)
    result = program.current(result)
    nodes = {x for step in steps for x in program.storage(step).nodes if x < reader} | steps
    if any(x.detached or x.reshapers for x in map(program.storage, (source, *nodes))):
        raise Mismatch(result, "is detached or reshaped in place")
    if program.modes[source] != program.modes[reader]:
        raise Mismatch(source, "is made in another mode")
    for node in nodes:
        if not is_plain_step(program, node, source):
            raise Mismatch(node, "has lengths that vary, another dtype or another mode")
        if any(x not in nodes and (node is not result or x < reader) for x in calls.data_users(node)):
            raise Mismatch(node, "is used elsewhere")
    if program.writers(source, min(steps), reader):
        raise Mismatch(source, "changes while it is moved")
    replay = _Replay(program, constants, source, samples(source))
    places, fill = isolated(replay.run)(sorted(x for x in steps if example(x).numel()), result)
    return Movement(source, nodes, places, fill, replay.sample_axes(result))


def _follow_back(
    program: Program, constants: Constants, result: fx.Node, reader: fx.Node, samples: Callable[[fx.Node], int]
) -> tuple[fx.Node, set[fx.Node]]:
    """The source, and the nodes that make or write memory on the way from it."""
    sources, steps, pending = set[fx.Node](), set[fx.Node](), [result]
    while pending:
        node = program.current(pending.pop())
        if node in constants or (root := min(program.storage(node).nodes)) in steps:
            continue
        if not is_made_by_moving(program, node) or _selects_by_data(root, constants):
            views = (x for x in program.storage(node).nodes if x <= node)
            is_whole = all(is_plain_step(program, x, root) for x in views) and _starts_with(root, samples(root))
            sources.add(root if is_whole else node)
            continue
        root = program.lower(root) if blank_value(root) is None else root
        for writer in program.writers(root, before=reader):
            program.expand(writer)
        writers = program.writers(root, before=reader)
        steps.update((root, *writers))
        if not all(calls.is_aten(x) and calls.name_of(x) in WRITES for x in writers) or len(steps) > MAX_MOVES:
            raise Mismatch(node, "is computed, and not only moved")
        pending += [x for step in (root, *writers) if blank_value(step) is None for x in calls.data_inputs(step)]
    if len(sources) != 1 or not steps or not all(map(has_fixed_layout, sources)):
        raise Mismatch(result, "is not moved from exactly one tensor")
    return sources.pop(), steps


def _selects_by_data(node: fx.Node, constants: Constants) -> bool:
    conditions = (x for x in node.all_input_nodes if getattr(example(x), "dtype", None) == torch.bool)
    return calls.name_of(node) in SELECTIONS and not all(x in constants for x in conditions)


def _starts_with(node: fx.Node, samples: int) -> bool:
    """Whether its samples lie one after another in memory."""
    x = example(node)
    return x.is_contiguous() and not x.storage_offset() and samples in accumulate(x.shape, mul, initial=1)


def _layout_of(node: fx.Node) -> Layout:
    if not has_fixed_layout(node):
        raise Mismatch(node, "has lengths that vary")
    x = example(node)
    return tuple(map(int, x.shape)), tuple(map(int, x.stride())), int(x.storage_offset())


def _strides_for(shape: torch.Size, axes: SampleAxes) -> tuple[int, ...]:
    """With those axes outermost, and the others in their order."""
    dims = range(-len(shape), 0)
    inner = [1 if dim in axes else int(shape[dim]) for dim in dims]
    return tuple(axes[dim][1] * math.prod(inner) if dim in axes else math.prod(inner[dim:][1:]) for dim in dims)


class _Replay:
    def __init__(self, program: Program, constants: Constants, source: fx.Node, samples: int) -> None:
        self.program, self.constants, self.source, self.samples = program, constants, source, samples
        self._memory: dict[Storage, Tensor] = {}
        # For tensors that are read only as a whole, so that their own strides do not matter. The source's are logical.
        self._strides = {source: _strides_for(example(source).shape, {})}

    def run(self, steps: list[fx.Node], result: fx.Node) -> tuple[Tensor, float | None]:
        """The places and the fill."""
        count = len(numbers := self._memory_of(self.source))
        torch.arange(count, out=numbers).add_(FIRST_NUMBER)
        for step in steps:
            if calls.name_of(step) in SELECTIONS:
                self._lay_out_like_its_operand(step)
            self._sample(step).copy_(self._value_of(step))
        values = self._sample(result)
        is_moved = (values >= FIRST_NUMBER) & (values < FIRST_NUMBER + count)
        fills = values[~is_moved].to(example(result).dtype)
        if not (fills == fills[:1]).all():
            raise Mismatch(result, "holds several constants, or memory that was never written")
        return torch.where(is_moved, values - FIRST_NUMBER, -1).long(), fills[0].item() if len(fills) else None

    def _lay_out_like_its_operand(self, step: fx.Node) -> None:
        """Eager may put another axis outermost than the samples."""
        aliases = self.program.storage(step).nodes
        moved = [x for x in step.all_input_nodes if x not in self.constants]
        if moved and len(set(map(_layout_of, aliases))) == 1:
            self._strides |= dict.fromkeys(aliases, _strides_for(example(step).shape, self.sample_axes(moved[0])))

    def _value_of(self, step: fx.Node) -> Tensor:
        if (fill := blank_value(step)) is not None:
            return torch.tensor(fill, dtype=torch.float64)
        axes = self.sample_axes(step)
        if not calls.is_aten(step):
            raise Mismatch(step, "could not be traced to ATen operators")
        if calls.name_of(step) in AXIS_PADS and any(n and -1 - at // 2 in axes for at, n in enumerate(step.args[1])):  # type: ignore[arg-type]
            raise Mismatch(step, "shifts the samples")
        return calls.run(step, {x: self._operand(x, axes) for x in step.all_input_nodes})

    def _operand(self, node: fx.Node, axes: SampleAxes) -> Tensor:
        if node not in self.constants:
            if self.sample_axes(node) != axes:
                raise Mismatch(node, "moves between samples")
            return self._sample(node)
        value = self.constants.value(node)
        for dim in (dim for dim in axes if -dim <= value.ndim):
            whole, value = value, value.narrow(dim, 0, 1)
            if not (whole == value).all():
                raise Mismatch(node, "differs between samples")
        return value.double() if value.is_floating_point() else value

    def sample_axes(self, node: fx.Node) -> SampleAxes:
        (shape, strides, offset), size = self._layout(node), len(self._memory_of(node))
        axes = {
            dim - len(shape): x for dim, x in enumerate(zip(shape, strides, strict=True)) if x[0] > 1 and x[1] >= size
        }
        end = offset + sum((shape[dim] - 1) * strides[dim] for dim in range(-len(shape), 0) if dim not in axes)
        sizes, steps = zip(*sorted(axes.values(), key=lambda x: x[1]), strict=True) if axes else ((), ())
        if end >= size or [*steps, size * self.samples] != list(accumulate(sizes, mul, initial=size)):
            raise Mismatch(node, "does not hold the same part of each sample")
        return {dim: (n, stride // size) for dim, (n, stride) in axes.items()}

    def _sample(self, node: fx.Node) -> Tensor:
        (shape, strides, offset), axes = self._layout(node), self.sample_axes(node)
        sizes = [1 if dim - len(shape) in axes else n for dim, n in enumerate(shape)]
        return self._memory_of(node).as_strided(sizes, strides, offset)

    def _layout(self, node: fx.Node) -> Layout:
        layout = _layout_of(node)
        return (layout[0], self._strides[node], 0) if node in self._strides else layout

    def _memory_of(self, node: fx.Node) -> Tensor:
        if (storage := self.program.storage(node)) not in self._memory:
            whole = self.source if storage is self.program.storage(self.source) else min(storage.nodes)
            size, rest = divmod(int(example(whole).numel()), self.samples)
            if rest or not 0 < size <= MAX_SAMPLE:
                raise Mismatch(node, "is empty or too large to follow")
            self._memory[storage] = torch.full([size], math.nan, dtype=torch.float64)
        return self._memory[storage]
