"""Shows the code inside `torch.func` and forward mode as ordinary code.

Dynamo records a transform as nodes that open and close it, and that wrap and unwrap tensors. Those stay opaque. A fused
call between them is transformed like any other operator.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx

from ..compat.fakes import without_wrappers
from ..compat.nodes import MAKE_DUAL
from . import calls
from .modes import Mode


def show_plain(node: fx.Node) -> None:
    value: Any = node.meta.get("example_value")
    if type(value) in (tuple, list):
        node.meta["example_value"] = type(value)(map(_plain, value))
    elif isinstance(value, Tensor):
        node.meta["example_value"] = _plain(value)


def _plain(value: object) -> object:
    plain = without_wrappers(value)
    return value if plain is None else plain


def with_tangents(modes: Mapping[fx.Node, Mode], written: set[fx.Node]) -> set[fx.Node]:
    """The nodes that may have one. No example value tells, and unlike a gradient, a tangent ignores `no_grad`."""
    found: set[fx.Node] = set()
    for node in (x for x, mode in modes.items() if mode.forward_ad or calls.name_of(x) == MAKE_DUAL):
        is_source = calls.name_of(node) == MAKE_DUAL or not node.op.startswith("call") or node in written
        inherits = not calls.detaches(node) and not found.isdisjoint(calls.data_inputs(node))
        if (is_source or inherits) and calls.is_differentiable(calls.example(node)):
            found.add(node)
    return found
