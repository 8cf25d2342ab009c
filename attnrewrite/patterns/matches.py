"""The result of matching: what to compute, and from which nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from ..capture.dtensors import Place, Take
from ..spec import AttentionSpec, Original
from ..spec.algebra import ONE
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
    unrounded: bool = False  # if so, the values stay float32; see `Operands.unrounded`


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
    in_half: Match | None = None  # the same float32 results, from products in half precision
    products: frozenset[fx.Node] = frozenset()  # in that one, those products and the nodes that follow from them
    remark: str = ""
    shard: Shard | None = None  # on DTensors, where the wiring describes this rank's part
    state: State | None = None  # if statistics of the rows are needed too
    siblings: tuple[Match, ...] = ()  # the sites of a loop that it joins. Its result then has a first axis for those
    place: fx.Node | None = None  # the call goes ahead of this node, if that is not the second product
    peak_has_gradient: bool = False  # in its state

    @property
    def call_count(self) -> int:
        """Statistics of other logits take a call each, and so does the gradient of a peak."""
        return sum(1 + x.peak_has_gradient for x in (self, *(self.state.further_calls if self.state else ())))

    @property
    def site(self) -> fx.Node:
        return self.place or self.second

    @property
    def end(self) -> fx.Node:
        """The node that the replacement stands for."""
        return (self.second, *self.tail)[-1]


@dataclass(frozen=True)
class RowFormula:
    """How one number for each row follows from a call's state; see `forms/states.py`."""

    kind: Literal["values", "sum", "max", "logsumexp"]  # for "values", it multiplies the output
    shift: Expr | None = None  # None if the weights are a softmax already
    factor: Expr = ONE
    gain: float = 1.0  # of the logits whose maximum is wanted, over those of the call
    zeroes: bool = False  # whether a mask follows the exponential, so that a row without keys is never NaN
    detached: bool = False
    cancels: bool = False  # for a maximum whose gradient is proven to be zero
    rounding: float = 0.0  # the `eps` of the dtype in which eager holds the maximum or logsumexp
    axis_sizes: tuple[Expr, ...] = ()
    layout: Rearrangement = Rearrangement((), ())  # noqa: RUF009, as it is frozen

    @property
    def needs_the_largest_key(self) -> bool:
        """Which then gets the gradient of the maximum."""
        return self.kind == "max" and not (self.detached or self.cancels)


@dataclass(frozen=True)
class Reduction:
    node: fx.Node  # the second product, or a statistic
    row: RowFormula
    tensors: tuple[fx.Node, ...]  # by the slots of the row's formulas
    sizes: tuple[Any, ...]
    call: int  # 0 is the site's own


@dataclass(frozen=True)
class State:
    further_calls: tuple[Match, ...]  # for statistics of other logits than those of the weights
    reductions: tuple[Reduction, ...]  # the second product first


@dataclass(frozen=True)
class Shard:
    whole: Match
    takes: tuple[Take, ...]  # for the queries, keys, values and captured tensors
    like: fx.Node  # a DTensor on the mesh
    have: tuple[Place, ...]  # of the result, as the ranks compute it
    want: tuple[Place, ...]  # and as eager leaves it
    number: int  # equal on ranks that compute the same
