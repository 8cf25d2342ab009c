"""A decay that is written as a power: `gamma ** distance == exp(distance * log(gamma))`.

A number must be positive. A tensor may hold anything, so the distances must be whole: odd ones then keep the sign of
`gamma`, and a zero becomes a number so small that it has the same powers and gradients in float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...capture import Program, calls, dtensors
from ...capture.calls import example
from ...compat.floats import keeps_changing
from ...compat.symbols import hint
from ...spec import DTYPES
from ..core.candidates import LAYERS, PRODUCTS, chains_of
from ..core.chains import Chain
from ..lifting import pointwise, views
from ..lifting.lift import fixed_number
from .restatement import Restatement, supersede_alike

NEARLY_ZERO = 2.0**-64
MAX_STEPS = 8
KEEP_WHOLE = {"to", "add", "sub", "neg", "abs", "clamp", "relu", "tril", "triu", "slice", "arange"}


def powers(program: Program) -> Iterator[Restatement]:
    for chain in chains_of(program):
        for node in map(program.lower, _powers_beside(program, chain)):
            if calls.is_aten(node) and dtensors.of(node) is None and _is_exponential(program, node):
                yield Restatement(program.current(chain.second), partial(_as_an_exponential, program, node))


def _powers_beside(program: Program, chain: Chain) -> list[fx.Node]:
    """Those among the matrices that the scores meet."""
    own = set(map(program.current, chain.steps))
    seen, front = set(own), own - {program.current(chain.first)}
    for _ in range(MAX_STEPS):
        front = {y for x in front for y in calls.data_inputs(x) if _is_matrix(y)} - seen
        front = {x for x in front if x.op.startswith("call") and calls.name_of(x) not in LAYERS | PRODUCTS}
        seen |= front
    return sorted(x for x in seen - own if calls.name_of(x) == "pow")


def _is_matrix(node: Any) -> bool:
    value = example(node)
    return isinstance(value, Tensor) and value.ndim >= 2 and 1 not in map(hint, value.shape[-2:])


def _is_exponential(program: Program, node: fx.Node) -> bool:
    named = calls.arguments(node)
    base, exponent = named["input"], named["exponent"]
    if not _is_matrix(exponent) or _is_matrix(base) or example(node).dtype not in DTYPES or "out" in named:
        return False
    if isinstance(example(base), Tensor):
        return _is_whole(program, exponent, node, MAX_STEPS)
    number = None if keeps_changing(example(base)) else fixed_number(example(base))
    return number is not None and 0 < number < math.inf and number != 1


def _is_whole(program: Program, argument: Any, reader: fx.Node, steps: int) -> bool:
    value = example(argument)
    if not isinstance(value, Tensor):
        return not isinstance(value, float | torch.SymFloat) or (isinstance(value, float) and value.is_integer())
    if not value.is_floating_point():
        return True
    node = program.as_read(argument, reader)
    if not (steps and node and calls.is_aten(node)) or value.dtype != torch.float32:
        return False
    known = views.is_view(node) or pointwise.functional_name(node) in KEEP_WHOLE
    return known and all(_is_whole(program, x, node, steps - 1) for x in calls.arguments(node).values())


def _as_an_exponential(program: Program, node: fx.Node) -> None:
    named, dtype = calls.arguments(node), example(node).dtype
    base, exponent = named["input"], named["exponent"]

    def of_a_number(distance: Tensor) -> Tensor:
        return (distance.float() * math.log(fixed_number(example(base)) or 0)).exp().to(dtype)

    def of_a_tensor(gamma: Tensor, distance: Tensor) -> Tensor:
        gamma = gamma.to(distance.device, torch.float32)
        size = (torch.where(gamma < 0, -gamma, gamma) + (gamma == 0) * NEARLY_ZERO).clamp(max=torch.finfo().max)
        sign = torch.where((gamma < 0) & (distance.long() % 2 == 1), -1.0, 1.0)
        return ((distance.float() * size.log()).exp() * sign).to(dtype)

    if isinstance(example(base), Tensor):
        supersede_alike(program, node, program.spell((powers, node), of_a_tensor, (base, exponent), node))
    else:
        supersede_alike(program, node, program.spell((powers, node), of_a_number, (exponent,), node))
