"""Builds the reductions of a site from the states that its calls give; see `patterns/forms/states.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from ..capture import Program, calls
from ..capture.sizes import size_node
from ..patterns.consumers import wanted_order
from ..patterns.core.statistics import Statistic
from ..patterns.matches import Reduction, RowFormula
from ..spec.evaluate import Block, evaluate_size
from .replacement import Built, in_order, on_device

FLOAT32_ROUNDING = 2**-21  # of a peak, after a few steps


def reduce_states(program: Program, reductions: Sequence[Reduction], built: Sequence[Built]) -> fx.Node:
    """Gives the replacement of the second product. Each statistic is left to reduce one number for each row."""
    product, *statistics = reductions = _reading_float32(program, reductions)
    rows_for = partial(_rows_for, program, reductions, built)
    rows = [rows_for(x, Statistic(x.node).dtype) for x in statistics]
    out = built[0].out
    if product.row.shift:
        order, factor = wanted_order(program, product.node), rows_for(product, torch.float32)
        out = program.spell((_scaled, order), partial(_scaled, order), [out, factor], product.node)
    for statistic, source in zip(statistics, rows, strict=True):
        statistic.node.replace_input_with(calls.arguments(statistic.node)["input"], source)
    return out


def _reading_float32(program: Program, reductions: Sequence[Reduction]) -> list[Reduction]:
    """A shift's gradients from the output and from the sum nearly cancel, so they must meet before they are rounded."""
    widened: dict[fx.Node, fx.Node] = {}
    changed: dict[Reduction, Reduction] = {}
    for reduction in sorted((x for x in reductions if program.trains(x.node)), key=lambda x: x.node):
        for node in reduction.tensors:
            is_half = getattr(calls.example(node), "itemsize", None) == 2 and program.needs_grad(node)
            if is_half and node not in widened and not program.writers(node, reduction.node):
                widened[node] = program.spell("float", lambda x: x.float(), [node], reduction.node)
        changed[reduction] = replace(reduction, tensors=tuple(widened.get(x, x) for x in reduction.tensors))
    return [changed.get(x, x) for x in reductions]


def _scaled(order: tuple[int, ...], out: Tensor, factor: Tensor) -> Tensor:
    return in_order((out * factor).to(out.dtype), order)


def _rows_for(
    program: Program, reductions: Sequence[Reduction], built: Sequence[Built], reduction: Reduction, dtype: torch.dtype
) -> fx.Node:
    node, count = reduction.node, len(reduction.tensors)
    maxima = (x for x in reductions if x.call == reduction.call and x.row.kind == "max")
    maximum = next(((x.row.gain, half) for x in maxima if (half := Statistic(x.node).dtype).itemsize == 2), None)
    state = built[reduction.call].state[: 3 if reduction.row.kind == "max" else 2]
    inputs = [*state, *map(program.current, reduction.tensors)]
    inputs += [cast(fx.Node, size_node(program, symbol, node)) for symbol in reduction.sizes]

    def code(log_total: Tensor, peak: Tensor, *values: Any) -> Tensor:
        row, (zeros, values) = reduction.row, (values[: len(state) - 2], values[len(state) - 2 :])
        tensors, sizes = [on_device(x, peak.device) for x in values[:count]], values[count:]
        block = Block.whole((*peak.shape, 1), tensors, sizes, peak.device)
        peak = sum(zeros, _as_rounded(peak, *maximum) if maximum else peak)
        result = _for_each_row(row, block, log_total[..., None], peak[..., None])[..., 0].expand(peak.shape)
        result = result.detach() if row.detached else result
        return row.layout(result, [evaluate_size(n, sizes) for n in row.axis_sizes]).to(dtype).contiguous()

    return program.spell((reduction.row, dtype, len(state), count, maximum), code, inputs, node)


def _for_each_row(row: RowFormula, block: Block, log_total: Tensor, peak: Tensor) -> Tensor:
    assert row.shift
    shift = block(row.shift)
    if row.kind == "max":
        return (_following(peak, log_total) if row.cancels else peak) * row.gain + shift
    if row.kind == "logsumexp":
        return _logsumexp(peak + shift, log_total, shift + log_total)
    empty, exponent = peak == -math.inf, _without_rounding(peak + shift, peak, row.rounding)
    if not row.zeroes:
        return (exponent + log_total).exp() * block(row.factor)
    return torch.where(empty, 0.0, (exponent.masked_fill(empty, 0.0) + log_total).exp() * block(row.factor))


def _following(peak: Tensor, log_total: Tensor) -> Tensor:
    """The peak with the gradient of the logsumexp, for a maximum whose own gradient is zero but for rounding.

    That remainder is the negative of the error in the sum of the row's gradients, and in eager it removes this error.
    """
    return peak.detach() + (log_total - log_total.detach())


def _logsumexp(peak: Tensor, log_total: Tensor, varying: Tensor) -> Tensor:
    """Eager's gradient is `exp(logit - result)`, which sums to more than one where a fill has swallowed the total."""
    result = (peak + log_total).detach()
    gain = torch.where(result.isfinite(), (peak - result + log_total).exp(), 0.0).detach()
    return result + (varying - varying.detach()) * gain


def _as_rounded(peak: Tensor, gain: float, dtype: torch.dtype) -> Tensor:
    """For code that holds the maximum in half precision, and counts on the largest score being exactly that.

    This takes bits, as Inductor drops a cast there and back.
    """
    last_bit = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    return (((peak * gain).view(torch.int32) + last_bit // 2) & -last_bit).view(torch.float32) * (1 / gain)


def _without_rounding(exponent: Tensor, peak: Tensor, eps: float) -> Tensor:
    """Eager rounds a huge score and what it subtracts alike, so that they cancel. Ours may differ in their last bit."""
    error = peak.abs() * max(eps / 2, FLOAT32_ROUNDING)
    cancels = (error > 1) & (error < math.inf) & (exponent.abs() <= error)
    return exponent - torch.where(cancels, exponent.detach(), 0.0)
