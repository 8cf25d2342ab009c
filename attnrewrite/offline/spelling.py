"""Undoes the spellings that only export and its decompositions give, so that one matcher serves every graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, fx

from ..capture import calls
from ..capture.modes import body_of

aten = torch.ops.aten


def respell(module: fx.GraphModule, constants: Mapping[str, Any]) -> None:
    """`constants` are the literals of the source, such as `torch.tensor(0.0)`, by the name of their node."""
    graph = module.graph
    for node in list(graph.nodes):
        name = calls.name_of(node) if calls.is_aten(node) else None
        if name == "_assert_tensor_metadata" and node.all_input_nodes[0].op != "placeholder":
            graph.erase_node(node)  # the graph fixes what it checks, and it would keep the scores alive
        elif name in ("clone", "lift_fresh_copy") and isinstance(literal := constants.get(str(node.args[0])), Tensor):
            _inline(node, literal)
        elif name == "native_dropout":
            _join_dropout(node)
        elif name == "where" and len(node.args) == 3:
            _join_safe_softmax(node)
            _join_nan_to_num(node)
        elif node.op == "call_function" and calls.name_of(node).startswith("wrap_with_"):
            wrapped, *operands = [x for x in node.args if isinstance(x, fx.Node)]
            if body := body_of(module, wrapped):
                inputs = zip(body.graph.find_nodes(op="placeholder"), operands, strict=True)
                respell(body, {inner.name: constants.get(outer.name) for inner, outer in inputs})


def _become(node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> None:
    node.target, node.args, node.kwargs = target, args, kwargs


def _inline(node: fx.Node, literal: Tensor) -> None:
    if literal.ndim or literal.is_meta or literal.requires_grad:
        return
    _become(node, aten.full.default, [], literal.item(), dtype=literal.dtype, device=literal.device)
    for user in [x for x in node.users if x.target is aten.detach_.default]:
        user.target = aten.alias.default


def _join_dropout(node: fx.Node) -> None:
    items = [x for x in node.users if x.users]
    if len(items) == 1 and items[0].target is operator.getitem and items[0].args[1] == 0:
        named = calls.arguments(node)
        _become(items[0], aten.dropout.default, named["input"], named["p"], named["train"] is not False)
        for unused in (*node.users, node):
            node.graph.erase_node(unused)


def _join_safe_softmax(node: fx.Node) -> None:
    """`where(~(~(x == -inf)).any(dim, keepdim=True), full_like(y, 0), y)` for `y = softmax(x, dim)`, as in SDPA."""
    steps: list[Any] = [node.args[0]]
    for name in ("logical_not", "any", "logical_not", "eq"):
        if not _is(steps[-1], name):
            return
        steps.append(steps[-1].args[0])
    zeros, softmax = cast(Any, node.args[1:])
    if not _is(zeros, "full_like") or not _is(softmax, "_softmax") or not set(softmax.users) <= {node, zeros}:
        return
    some, equal, filled, named = map(calls.arguments, (steps[1], steps[3], zeros, softmax))
    rows = some.get("dim") == named["dim"] and some.get("keepdim") and not named["half_to_float"]
    masked = steps[4] is named["input"] and equal["other"] == -math.inf and filled["fill_value"] == 0
    if rows and masked and _can_join(node, [zeros, *steps[:4]], softmax):
        _join(node, [zeros, *steps[:4], softmax], aten._safe_softmax.default, named["input"], named["dim"])


def _join_nan_to_num(node: fx.Node) -> None:
    """Three `where`s on one tensor, which replace its NaN, its -inf and its inf."""
    current: Any = node
    parts, numbers, sources = [], [], set()
    for test, other in (("eq", math.inf), ("eq", -math.inf), ("isnan", None)):
        if not _is(current, "where") or len(current.args) != 3:
            return
        condition, number, rest = current.args
        if (
            not _is(condition, test)
            or not _is(number, "scalar_tensor")
            or calls.arguments(condition).get("other") != other
        ):
            return
        parts += [current, condition, number]
        numbers.append(number.args[0])
        sources.add(condition.args[0])
        current = rest
    if sources == {current} and all(isinstance(x, float) for x in numbers) and _can_join(node, parts[1:], current):
        _join(node, parts[1:], aten.nan_to_num.default, current, numbers[2], numbers[0], numbers[1])


def _can_join(node: fx.Node, parts: list[fx.Node], source: fx.Node) -> bool:
    step, written = min(source, *parts), False
    while (step := step.next) is not node:
        written = written or _may_write(step)
    return (
        not written
        and all(len(x.users) == 1 for x in parts)
        and calls.example(node).dtype == calls.example(source).dtype
    )


def _join(node: fx.Node, parts: list[fx.Node], target: Any, *args: Any) -> None:
    _become(node, target, *args)
    for part in sorted(parts, reverse=True):
        node.graph.erase_node(part)


def _is(node: Any, name: str) -> bool:
    return isinstance(node, fx.Node) and calls.is_aten(node) and calls.name_of(node) == name


def _may_write(node: fx.Node) -> bool:
    return not calls.is_aten(node) or calls.name_of(node).endswith("_") or "out" in node.kwargs
