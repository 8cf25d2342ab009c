"""Hands a graph to Inductor with its attention patterns off.

Those patterns match look-alikes wrongly, and have no switch of their own. Each of them contains `aten.exp`, so for the
time that they run we spell that operator `prims.exp`. That touches this graph alone, and no global state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from ..capture.calls import example
from ..compat.inductor import CustomGraphPass, inductor_with_hooks, picks_an_npu_backend
from ..files import fingerprint
from ..kernels import Target
from ..rewriting.exposure import drop_needless_snapshots
from ..runtime import packages
from .own_operators import build_kernels, fold_tile_maps, register_cheaper_calls

EXP, DISGUISE = torch.ops.aten.exp.default, torch.ops.prims.exp.default


class _Respell(CustomGraphPass):
    """Runs beside the passes that the user set on the same hook, which see the usual spelling."""

    def __init__(self, old: Any, new: Any, theirs: Any) -> None:
        self.old, self.new = old, new
        self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []

    def __call__(self, graph: fx.Graph) -> None:
        before = *self.theirs, self._respell
        after = self._respell, drop_needless_snapshots, *self.theirs, fold_tile_maps, build_kernels
        for step in before if self.old is EXP else after:
            step(graph)

    def _respell(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=self.old):
            with graph.inserting_after(node):
                twin = graph.call_function(self.new, node.args, node.kwargs)
            node.replace_all_uses_with(twin, propagate_meta=True)
            graph.erase_node(node)

    def uuid(self) -> str | None:
        """Part of Inductor's cache keys, so that code from another release, or with its patterns on, is not reused."""
        theirs = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self.theirs]
        return f"attnrewrite {fingerprint()} {self.old} as {self.new} {theirs}" if all(theirs) else None


def can_compile(graph: fx.GraphModule) -> bool:
    """On an NPU it needs Ascend's Triton, unless the user has picked another of torch_npu's code generators."""
    devices = {x.device for x in map(example, graph.graph.nodes) if isinstance(x, torch.Tensor)}
    if all(Target.of(device).device != "npu" for device in devices):
        return True
    return picks_an_npu_backend() or packages.version("triton-ascend") > (0,)


def compiler(mode: str | None, options: Mapping[str, Any]) -> Callable[..., Any]:
    register_cheaper_calls()
    return inductor_with_hooks(mode, options, partial(_Respell, EXP, DISGUISE), partial(_Respell, DISGUISE, EXP))
