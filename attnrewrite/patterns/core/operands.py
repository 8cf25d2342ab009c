"""Looks behind the queries, keys and values for work that a kernel does for free: repeats, scales and upcasts."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.floats import keeps_changing
from ..lifting import pointwise, views
from ..lifting.digits import Axis, Index, flat, same
from ..lifting.lift import can_look_through, check_readable, fixed_number
from ..mismatch import Mismatch

MAX_STEPS = 12


@dataclass(frozen=True)
class Operand:
    """`node[index] * scale`, rounded to `dtype`."""

    node: fx.Node
    index: Index[Axis]
    dtype: torch.dtype
    scale: float = 1.0

    @property
    def axes(self) -> tuple[Axis, ...]:
        return flat(self.index)


def peel(program: Program, operand: Operand, reader: fx.Node, site: fx.Node, scales: bool) -> Operand:
    """The operand before its repeats, scales and upcasts: for `k.repeat_interleave(4, 1).float()`, that is `k`."""
    check_readable(program, operand.node, reader, site)
    best = operand
    for node, factor in _steps(program, operand, reader, site, scales):
        source = calls.arguments(node)["input"]
        index = views.source_index(node, operand.index) if views.is_view(node) else operand.index
        if index is None:
            break
        narrower = example(source).dtype if example(source).dtype.itemsize < operand.dtype.itemsize else operand.dtype
        operand = replace(operand, node=source, index=index, dtype=narrower, scale=operand.scale * factor)
        if _saves_work(node):
            best = operand
    return best


def _saves_work(node: fx.Node) -> bool:
    source, result = example(calls.arguments(node)["input"]), example(node)
    if views.is_view(node):
        return not same(source.numel(), result.numel())
    return source.dtype != result.dtype or not pointwise.is_cast(node)


def _steps(
    program: Program, operand: Operand, reader: fx.Node, site: fx.Node, scales: bool
) -> list[tuple[fx.Node, float]]:
    """The nodes to pass, each with its factor, up to the last that saves work."""
    steps: list[tuple[fx.Node, float]] = []
    tensor = operand.node
    while len(steps) < MAX_STEPS:
        node = program.as_read(tensor, reader)
        if node is None or not calls.is_aten(node) or not can_look_through(program, node, site):
            break
        factor = _factor(node, operand.dtype, scales)
        if factor is None or program.written_by(node):
            break
        tensor, reader = calls.arguments(node)["input"], node
        try:
            check_readable(program, tensor, reader, site)
        except Mismatch:
            break
        steps.append((node, factor))
    while steps and not _saves_work(steps[-1][0]):
        steps.pop()
    return steps


def _factor(node: fx.Node, dtype: torch.dtype, scales: bool) -> float | None:
    """What the node multiplies its input by, if it does nothing else to the values."""
    name, named = pointwise.functional_name(node), calls.arguments(node)
    source, result = example(named.get("input")), example(node)
    if views.is_view(node):
        return 1.0
    if not isinstance(source, torch.Tensor) or source.device != result.device or not source.is_floating_point():
        return None
    if pointwise.is_cast(node):
        widens = source.dtype in (torch.float16, torch.bfloat16) and result.dtype == torch.float32
        return 1.0 if widens or source.dtype == result.dtype else None
    if scales and name in ("mul", "div") and not named.get("rounding_mode") and source.dtype.itemsize <= dtype.itemsize:
        number = None if keeps_changing(other := example(named["other"])) else fixed_number(other)
        if number and math.isfinite(number):
            return number if name == "mul" else 1 / number
    return None
