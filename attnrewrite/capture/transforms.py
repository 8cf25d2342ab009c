"""Shows the code inside `torch.func` and forward mode as ordinary code.

Dynamo records a transform as nodes that open and close it, and that wrap and unwrap tensors. Those stay opaque. A fused
call between them is transformed like any other operator.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx

from ..compat.fakes import faking, is_plain
from ..compat.nodes import MAKE_DUAL
from ..compat.wrappers import is_wrapped, needs_gradient_at_any_level, of_all_samples, of_the_first_sample
from . import calls
from .modes import Mode


def show_plain(node: fx.Node) -> None:
    value: Any = node.meta.get("example_value")
    if type(value) in (tuple, list):
        node.meta["example_value"] = type(value)(map(_plain, value))
    elif isinstance(value, Tensor):
        node.meta["example_value"] = _plain(value)


def _plain(value: Any) -> Any:
    """In the same memory, so that aliases and writes still show. A tensor subclass keeps its wrappers."""
    if not (is_wrapped(value) and is_plain(whole := of_all_samples(value))):
        return value
    with faking(whole):
        return of_the_first_sample(value).requires_grad_(needs_gradient_at_any_level(value))


def with_tangents(modes: Mapping[fx.Node, Mode], written: set[fx.Node]) -> set[fx.Node]:
    """The nodes that may have one. No example value tells, and unlike a gradient, a tangent ignores `no_grad`."""
    found: set[fx.Node] = set()
    for node in (x for x, mode in modes.items() if mode.forward_ad or calls.name_of(x) == MAKE_DUAL):
        is_source = calls.name_of(node) == MAKE_DUAL or not node.op.startswith("call") or node in written
        inherits = not calls.detaches(node) and not found.isdisjoint(calls.data_inputs(node))
        if (is_source or inherits) and calls.is_differentiable(calls.example(node)):
            found.add(node)
    return found
