"""Makes a double backward through a compiled graph with fused attention raise.

AOTAutograd has none, but says so only if a tensor that it saved needs a gradient. If it saved only intermediates,
its gradients come back as constants, and a gradient penalty that is added to a loss silently counts for nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ..capture.calls import example, graphs_of
from ..compat.autograd import compiled_backward_nodes
from ..compat.dynamo import eager_unless_inlined
from ..runtime.library import refuse_double_backward, refuse_tangents


def trains_fused_attention(module: fx.GraphModule, rewritten: bool) -> bool:
    """Besides rewritten sites, there are those of stored programs and the calls of `functional`."""
    nodes = [x for graph in graphs_of(module) for x in graph.nodes]
    homes = (f"{getattr(x.target, '__module__', '')}." for x in nodes)
    fused = rewritten or any("attnrewrite." in home for home in homes)
    return fused and any(getattr(example(x), "requires_grad", False) for x in nodes)


def refusing_double_backward(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        inputs = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
        if computed := [x for x in inputs if not x.is_leaf]:  # the graph keeps the leaves alive anyway
            inputs = [*(x for x in inputs if x.is_leaf), _Anchor.apply(*computed)]
        outputs = compiled(*args)
        for node in compiled_backward_nodes(outputs if isinstance(outputs, tuple | list) else [outputs]):
            node.register_hook(partial(_mark_gradients, inputs))
        return outputs

    return run


class _Anchor(torch.autograd.Function):
    """An empty tensor that depends on the given ones, and keeps none of them alive."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor | None) -> Tensor:
        return torch.empty(0, device="cpu")

    backward = staticmethod(refuse_double_backward)


class _FirstOrderOnly(torch.autograd.Function):
    """Hands on a gradient, as a function of the tensors that it truly depends on."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, anchor: Tensor) -> Tensor:
        return gradient.detach()

    backward = staticmethod(refuse_double_backward)


@eager_unless_inlined
def _mark_gradients(
    inputs: list[Tensor], gradients: Sequence[Tensor | None], upstream: Any
) -> tuple[Tensor | None, ...] | None:
    """`create_graph=True` alone stays legal: only differentiating these gradients raises."""
    refuse_tangents(upstream)
    if not torch.is_grad_enabled():
        return None
    anchor = _Anchor.apply(*inputs, *upstream)
    return tuple(None if x is None else _FirstOrderOnly.apply(x, anchor) for x in gradients)
