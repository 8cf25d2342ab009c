"""The thread state that each node of a graph runs under."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from ..compat.autograd import in_forward_ad
from ..compat.nodes import (
    ENTER_AUTOCAST,
    ENTER_INFERENCE,
    ENTERS_TRANSFORM,
    EXIT_AUTOCAST,
    EXIT_DUAL_LEVEL,
    EXIT_INFERENCE,
    EXITS_TRANSFORM,
    MAKE_DUAL,
    SET_GRAD_ENABLED,
    SET_SDPA_BACKENDS,
    narrows_sdpa,
)
from ..compat.symbols import hint
from ..compat.trees import tree_leaves
from . import dtensors
from .calls import example, graphs_of, name_of

SDPA_FLAGS = [getattr(torch.backends.cuda, f"{x}_sdp_enabled") for x in ("flash", "mem_efficient", "math", "cudnn")]


def sdpa_is_free() -> bool:
    return all(flag() for flag in SDPA_FLAGS)


def takes_inner_gradients(module: fx.GraphModule) -> bool:
    """Whether it calls `autograd.grad` for more than the plain gradients of its inputs.

    A fused call skips tensors such as `q * scale`, which would then get no gradient, and it has no double backward.
    """
    for graph in graphs_of(module):
        for node in graph.find_nodes(op="call_function", target=torch.autograd.grad):
            named = inspect.signature(torch.autograd.grad).bind(*node.args, **node.kwargs).arguments
            if named.get("create_graph") or any(x.op != "placeholder" for x in tree_leaves(named["inputs"])):
                return True
    return False


class Transform(NamedTuple):
    """A region of `torch.func`."""

    kind: str  # vmap, grad or jvp
    first_node: str  # tells it from others, as their tensors must not meet
    samples: int  # of a vmap, in the example


@dataclass(frozen=True)
class Mode:
    grad: bool
    forward_ad: bool
    checkpointed: bool = False
    autocasts: tuple[tuple[Any, ...], ...] = ()  # arguments of the regions opened in the graph, outermost first
    sdpa_chosen: bool = False  # by the user, with `sdpa_kernel`
    transforms: tuple[Transform, ...] = ()  # that are open, outermost first
    trains: bool = False  # whether an output of the whole graph needs a gradient
    on_mesh: bool = False  # whether the whole graph has any DTensor
    inner_gradients: bool = False  # whether the whole graph `takes_inner_gradients`

    @staticmethod
    def current(module: fx.GraphModule) -> Mode:
        grad, forward_ad = torch.is_grad_enabled(), in_forward_ad()
        on_mesh, inner_gradients = dtensors.occur_in(module), takes_inner_gradients(module)
        trains = any(getattr(example(x), "requires_grad", False) for x in tree_leaves(module.graph.output_node().args))
        mode = Mode(grad, forward_ad, sdpa_chosen=not sdpa_is_free(), trains=trains)
        return replace(mode, on_mesh=on_mesh, inner_gradients=inner_gradients)

    def inside(self, operator: fx.Node) -> Mode:
        """The mode in the body of a higher-order operator that runs in this one."""
        if name_of(operator) == "wrap_with_set_grad_enabled":
            return replace(self, grad=bool(operator.args[0]))
        if name_of(operator) == "wrap_with_autocast":
            return replace(self, autocasts=(*self.autocasts, tuple(operator.args[:4])))
        return replace(self, checkpointed=self.checkpointed or "checkpoint" in str(operator.target))

    @property
    def transformed(self) -> bool:
        return self.forward_ad or bool(self.transforms)

    @property
    def differentiated(self) -> bool:
        """In forward mode, or more than once. The backward pass of the whole graph counts beside a `grad`."""
        reverse = sum(x.kind == "grad" for x in self.transforms)
        return self.forward_ad or (reverse > 0 and reverse + self.trains > 1)

    @property
    def samples(self) -> int:
        return math.prod(x.samples for x in self.transforms)

    def may_autocast(self, device: torch.device) -> bool:
        """By a region in the graph, or by one around it."""
        return bool(self.autocasts) or torch.is_autocast_enabled(device.type)

    @contextlib.contextmanager
    def autocasting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for arguments in self.autocasts:
                stack.enter_context(torch.autocast(*arguments))
            yield


def body_of(module: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    """The graph that a node names for a higher-order operator."""
    body = getattr(module, str(node.target), None) if node.op == "get_attr" else None
    return body if isinstance(body, fx.GraphModule) else None


def modes_of(graph: fx.Graph, mode: Mode) -> dict[fx.Node, Mode]:
    """The mode of every node, in a graph that starts in `mode`."""
    modes: dict[fx.Node, Mode] = {}
    for node in graph.nodes:
        modes[node] = mode
        if node.target is SET_GRAD_ENABLED:
            mode = replace(mode, grad=bool(node.args[0]))
        elif node.target is ENTER_INFERENCE:
            mode = replace(mode, grad=not node.args[0])
        elif node.target is EXIT_INFERENCE:
            mode = replace(mode, grad=modes[node.args[0]].grad)
        elif node.target is ENTER_AUTOCAST:
            mode = replace(mode, autocasts=(*mode.autocasts, tuple(node.args)))
        elif node.target is EXIT_AUTOCAST:
            mode = replace(mode, autocasts=mode.autocasts[:-1])
        elif name_of(node) == SET_SDPA_BACKENDS:
            mode = replace(mode, sdpa_chosen=narrows_sdpa(node))
        elif kind := ENTERS_TRANSFORM.get(name_of(node)):
            samples = hint(example(node.args[0])) if kind == "vmap" else 1
            mode = replace(mode, transforms=(*mode.transforms, Transform(kind, node.name, samples or 1)))
        elif name_of(node) in EXITS_TRANSFORM:
            mode = replace(mode, transforms=mode.transforms[:-1])
        elif name_of(node) in (MAKE_DUAL, EXIT_DUAL_LEVEL):
            mode = replace(mode, forward_ad=name_of(node) == MAKE_DUAL)
    return modes
