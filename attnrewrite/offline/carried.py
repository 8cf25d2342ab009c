"""Stands for a site until AOTInductor traces it, and then turns into launches of our Triton kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from ..capture import calls
from ..kernels import Target
from ..kernels.triton.carried import forward
from ..runtime.calls import allocate_output
from ..runtime.library import LIBRARY
from ..spec import AttentionSpec, Operands, parse
from .stored import in_outline, outline_only

LIBRARY.define(
    "carried_attention(Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor[] tensors, SymInt[] sizes, str spec, "
    "bool heads_last) -> Tensor"
)


def _run(*arguments: Any) -> Tensor:
    operands, (text, heads_last) = Operands(*arguments[:6]), arguments[6:]
    if outline_only.get():
        return allocate_output(*operands[:3], heads_last)
    with torch.no_grad():
        return forward.attend(parse(text), operands, heads_last)


LIBRARY.impl("carried_attention", _run, "CompositeImplicitAutograd")
OPERATOR = torch.ops.attnrewrite.carried_attention.default


def checks_offsets(module: fx.GraphModule) -> bool:
    """Whether it carries a kernel for jagged sequences."""
    nodes = (x for graph in calls.graphs_of(module) for x in graph.nodes if x.target is OPERATOR)
    return any(parse(calls.arguments(x)["spec"]).jagged for x in nodes)


class Carried:
    """An `Implementation`. A package has no backward pass, so nothing needs a copy."""

    takes_snapshots = True
    writes_a_spare_output = False
    reads_half_sinks = False

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        return False

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        with in_outline():
            return OPERATOR(*operands, spec.text, heads_last)
