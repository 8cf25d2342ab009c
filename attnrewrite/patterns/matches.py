"""The result of matching: what to compute, and from which nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..capture.dtensors import Place, Take
from ..spec import AttentionSpec, Original
from ..spec.expr import Expr
from ..spec.layout import Rearrangement


@dataclass(frozen=True)
class Wiring:
    """All that the replacement depends on apart from the graph's nodes, so identical layers have equal wirings."""

    spec: AttentionSpec
    sink: Expr | None
    dtype: torch.dtype  # of the queries, keys and values in the kernel
    result_dtype: torch.dtype
    axis_sizes: tuple[Expr, ...]
    inputs: tuple[Rearrangement, ...]  # for queries, keys and values
    result: Rearrangement
    original: Original


@dataclass(frozen=True)
class Match:
    first: fx.Node
    second: fx.Node
    wiring: Wiring
    qkv: tuple[fx.Node, ...]
    tensors: tuple[fx.Node, ...]  # by the slots of the wiring's formulas
    sizes: tuple[Any, ...]  # sympy expressions, likewise
    tail: tuple[fx.Node, ...] = ()  # see `Reading`
    with_copies: Match | None = None  # the same attention on padded or gathered tokens, for kernels that need that
    with_products: Match | None = None  # the same attention, computing the further products that this one loads
    products: frozenset[fx.Node] = frozenset()  # in that one, those products and the nodes that follow from them
    remark: str = ""
    shard: Shard | None = None  # on DTensors, where the wiring describes this rank's part

    @property
    def end(self) -> fx.Node:
        """The node that the replacement stands for."""
        return (self.second, *self.tail)[-1]


@dataclass(frozen=True)
class Shard:
    whole: Match
    takes: tuple[Take, ...]  # for the queries, keys, values and captured tensors
    like: fx.Node  # a DTensor on the mesh
    have: tuple[Place, ...]  # of the result, as the ranks compute it
    want: tuple[Place, ...]  # and as eager leaves it
    number: int  # equal on ranks that compute the same
