"""Runs the graph of a function of scalar tensors, such as a `score_mod`, on grids of them that broadcast."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...capture import calls
from ...compat.operators import OperatorPacket
from ...compat.trees import tree_leaves, tree_map_only

# Elementwise, though ATen has no operator of that name with the tag `pointwise`
UNTAGGED = {"to", "type_as", "float", "half", "bfloat16", "int", "long", "bool", "floor_divide", "absolute", "square"}
UNTAGGED |= {"and", "or", "xor", "invert", "truediv", "floordiv", "mod", "lshift", "rshift", "pos", "detach"}
UNTAGGED |= {"zeros_like", "ones_like", "full_like"}


class _Picked(NamedTuple):
    """A tensor with its first axes indexed, as `table[h]` is in `table[h][i]`."""

    table: Tensor
    places: tuple[Any, ...]


def on_grids(function: fx.GraphModule, grids: Sequence[Tensor], captured: Sequence[Any]) -> Tensor:
    """Raises `ValueError` at a step that would not treat each element of a grid as it treats a scalar."""
    inputs = function.graph.find_nodes(op="placeholder")
    values: dict[fx.Node, Any] = dict(zip(inputs, (*grids, *captured), strict=True))
    varying = set(inputs[: len(grids)])
    for step in (x for x in function.graph.nodes if x.op not in ("placeholder", "output")):
        name = _name(step)
        if not _is_pure(step):
            raise ValueError(f"`{name}` is not torch's own, or writes a tensor")
        if not varying.intersection(step.all_input_nodes) or name in ("new_ones", "new_zeros", "new_full"):
            values[step] = calls.run(step, values)
            continue
        varying.add(step)
        if step.target is operator.getitem:
            table, index = fx.map_arg(step.args, values.__getitem__)
            values[step] = _pick(table if step.args[0] in varying else _Picked(table, ()), index)
        else:
            values[step] = _elementwise(step, {x: values[x] for x in step.all_input_nodes}, varying, grids[0].ndim)
    (result,) = tree_leaves(function.graph.output_node().args)
    if calls.example(result).ndim:
        raise ValueError("its result is no scalar")
    return values[result]


def _name(step: fx.Node) -> str:
    """`and` for `operator.and_` and `Tensor.__and__` alike. An in-place method keeps its underscore."""
    name = calls.name_of(step)
    return name.strip("_") if name.startswith("__") or name in ("and_", "or_") else name


def _is_pure(step: fx.Node) -> bool:
    """Not so `x += 1`, `x.add_(1)` or a custom operator."""
    name = _name(step)
    augmented = name.startswith("i") and hasattr(operator, f"__{name}__") and hasattr(operator, f"__{name[1:]}__")
    writes = augmented or name.endswith("_") or name == "setitem" or "out" in step.kwargs or step.kwargs.get("inplace")
    return calls.is_traceable(step) and not (writes or isinstance(step.target, OperatorPacket))


def _pick(picked: Any, index: Any) -> Tensor | _Picked:
    index = index if isinstance(index, tuple) else (index,)
    whole_numbers = all(type(x) is int or getattr(x, "dtype", None) in (torch.int32, torch.int64) for x in index)
    if not isinstance(picked, _Picked) or not whole_numbers:
        raise ValueError("an index is no whole number")
    table, index = picked.table, (*picked.places, *index)
    return table[index] if len(index) == table.ndim else _Picked(table, index)


def _elementwise(step: fx.Node, values: dict[fx.Node, Any], varying: set[fx.Node], rank: int) -> Tensor:
    """Other scalars get the grids' rank, or they would count for less in the result's dtype."""
    name, tensors = _name(step), [x for x in values if isinstance(calls.example(x), Tensor)]
    if any(calls.example(x).ndim for x in (step, *tensors)) or not (name in UNTAGGED or _is_pointwise(name, step)):
        raise ValueError(f"`{name}` is no elementwise step on scalars")
    lifted = {x: tree_map_only(Tensor, lambda y: y.view([1] * rank), values[x]) for x in values.keys() - varying}
    return calls.run(step, values | lifted)


def _is_pointwise(name: str, step: fx.Node) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    reduces = name in ("max", "min") and len(step.all_input_nodes) < 2
    return bool(
        packet and not reduces and any(torch.Tag.pointwise in getattr(packet, x).tags for x in packet.overloads())
    )
