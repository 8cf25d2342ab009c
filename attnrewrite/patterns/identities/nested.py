"""Padding a nested tensor is padding its values by its offsets, which the jagged proof can read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.sizes import size_nodes
from ...compat.fakes import faking, is_plain
from ...compat.symbols import is_static
from ..core.candidates import find_candidates
from ..forms.padding import leads_to
from ..lifting.lift import has_known_shape
from .restatement import Restatement

PADS = {"to_padded_tensor", "nested_to_padded_tensor"}


def pads_of_nested_tensors(program: Program) -> Iterator[Restatement]:
    if not any(calls.name_of(x) in PADS for x in program.graph.nodes):
        return
    for candidate in find_candidates(program):
        operands = [x for product in (*candidate.firsts, candidate.second) for x in product.all_input_nodes]
        if pads := sorted(set(filter(_is_plain_pad, leads_to(operands)))):
            yield Restatement(candidate.second, partial(_pad_values_instead, program, pads))


def _is_plain_pad(node: fx.Node) -> bool:
    """Of sequences along dimension 1 that have no holes between them, to a length that is fixed or given."""
    if calls.name_of(node) not in PADS or not node.args or not is_plain(padded := example(node)):
        return False
    nested = example(node.args[0])
    if nested.layout != torch.jagged or nested.lengths() is not None or not isinstance(_padding(node), int | float):
        return False
    is_given = len(node.args) > 2 or "output_size" in node.kwargs
    is_ragged = isinstance(nested.size(1), torch.SymInt) and nested.size(1).node.is_nested_int()
    return (
        is_ragged
        and has_known_shape(padded)
        and has_known_shape(_values(nested))
        and (is_given or is_static(padded.size(1)))
    )


def _values(nested: Tensor) -> Tensor:
    with faking(nested.offsets()), torch.no_grad():  # type: ignore[attr-defined]
        return torch.empty_like(nested.values())


def _padding(pad: fx.Node) -> Any:
    return pad.args[1] if pad.args[1:] else pad.kwargs.get("padding")


def copied_values(nested: Tensor) -> Tensor:
    """A copy, as the pass does not follow edits of a nested tensor."""
    return nested.values().clone()


def offsets_of(nested: Any) -> Any:
    return nested.offsets()


def _pad(fill: float, values: Tensor, offsets: Tensor, length: int) -> Tensor:
    place = torch.arange(length, device=values.device)
    rows, is_padding = (offsets[:-1, None] + place).clamp(max=values.size(0) - 1), place >= offsets.diff()[:, None]
    return values[rows].masked_fill(is_padding[(..., *[None] * (values.ndim - 1))], fill)


def _pad_values_instead(program: Program, pads: list[fx.Node]) -> None:
    for pad in pads:
        nested, fill = pad.all_input_nodes[0], float(_padding(pad))
        value = _values(example(nested))
        inputs = [program.insert(copied_values, (nested,), {}, value, pad), _offsets(program, nested, pad)]
        (length,) = size_nodes(program, [example(pad).size(1)], pad)
        code = partial(_pad, fill, length=length) if isinstance(length, int) else partial(_pad, fill)
        inputs += [length] if isinstance(length, fx.Node) else []
        program.replace(pad, program.spell(code, code, inputs, pad))
        program.erase(pad)


def _offsets(program: Program, nested: fx.Node, pad: fx.Node) -> fx.Node:
    """One node for all that give these very offsets, so that a mask made from any of them is seen to fit."""
    value = example(nested).offsets()
    givers = [x for x in program.graph.nodes if example(x) is value]
    if givers and givers[0] < pad:
        first = givers.pop(0)
    else:
        first = program.insert(offsets_of, (nested,), {}, value, pad, program.storage(givers[0]) if givers else None)
    for other in (x for x in givers if calls.name_of(x) in ("offsets", offsets_of.__name__)):
        program.replace(other, first)
        program.erase(other)
    return first
