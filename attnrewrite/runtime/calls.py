"""What our two operators hand to a provider."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..files import fingerprint
from ..spec import AttentionSpec, Operands, parse
from .numbers import example_of

FLAGS = "heads_last", "with_lse", "spare", "tunes", "with_peak", "remainders"


class Route(NamedTuple):
    """All of a call that is no tensor or size: what to compute, and with which providers, each given by its key."""

    spec: AttentionSpec
    kernel: str
    fallbacks: tuple[str, ...] = ()  # tried in turn if the kernel fails
    heads_last: bool = False  # the output's order in memory is batch, queries, heads
    with_lse: bool = False
    spare: bool = False  # the output is written twice, and the backward pass reads the copy that the caller never sees
    tunes: bool = False
    with_peak: bool = False  # each row's largest logit too, without a gradient. The logsumexp is then given less that
    rehearsed: tuple[int, ...] = ()  # with dropout, the slots whose gradients the backward pass is tried with
    remainders: bool = False  # of the output, in place of its spare, and of the values' gradient; see `unrounded.py`

    @property
    def has_second_output(self) -> bool:
        return self.spare or self.remainders


@lru_cache(maxsize=1024)
def route_text(route: Route) -> str:
    """Compiled code has the shapes of the results built in. The fingerprint keeps caches from serving old code."""
    notes = *(f"+{name}" for name in FLAGS if getattr(route, name)), *map(str, route.rehearsed), f"+{fingerprint()}"
    return " ".join((route.kernel, *route.fallbacks, *notes, route.spec.text))


@lru_cache(maxsize=1024)
def parse_route(text: str) -> Route:
    kernel, *words = text[: (start := text.index("{"))].split()
    fallbacks, rehearsed = tuple(x for x in words if x[0].isalpha()), tuple(map(int, filter(str.isdecimal, words)))
    flags = {name: f"+{name}" in words for name in FLAGS}
    return Route(parse(text[start:]), kernel, fallbacks, rehearsed=rehearsed, **flags)


class Inputs(NamedTuple):
    """The arguments that both operators start with: those of `Operands`, and two more. A draft has them as buffers."""

    q: Any
    k: Any
    v: Any
    sink: Any
    tensors: list[Any]
    sizes: list[Any]
    summaries: list[Any]  # see `PlannedProvider.summarise`
    seed: Any  # int64[1], if there is dropout

    @property
    def operands(self) -> Operands:
        return Operands(self.q, self.k, self.v, self.sink, self.tensors, self.sizes)


class Upstream(NamedTuple):
    """The further arguments of the backward operator."""

    out: Any  # None unless the provider `keeps_output`
    stats: Any
    grad: Any
    lse_grad: Any
    learned: list[Any]  # the slots of the captured tensors that need a gradient


def split_arguments(arguments: Sequence[Any]) -> tuple[Inputs, Upstream]:
    return Inputs(*arguments[: len(Inputs._fields)]), Upstream(*arguments[len(Inputs._fields) :])


class Results(NamedTuple):
    """Of the forward operator, which returns those that are there."""

    out: Any
    stats: Any  # float32, for the backward pass
    lse: Any  # float32 [batch, heads, queries]
    spare: Any  # a copy of the output, or its remainder
    peak: Any = None  # like `lse`

    @staticmethod
    def from_list(route: Route, results: Sequence[Any]) -> Results:
        out, stats, *more = results
        flags = route.with_lse, route.has_second_output, route.with_peak
        return Results(out, stats, *(more.pop(0) if flag else None for flag in flags))

    def as_list(self) -> list[Any]:
        return [x for x in self if x is not None]


class Padding(NamedTuple):
    """Keys that are not there, but count in a softmax."""

    logit: float
    counts: Tensor  # [batch]


class Call(NamedTuple):
    """For a `FusedProvider`."""

    spec: AttentionSpec
    operands: Operands
    summaries: list[Tensor]
    seed: Tensor | None
    lse: Tensor | None = None  # for the forward pass to fill
    lse_grad: Tensor | None = None
    padding: Padding | None = None  # only from `buckets.py`
    peak: Tensor | None = None  # see `Route.with_peak`


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sink: Tensor | None
    tensors: dict[int, Tensor]  # float32 sums, by slot
    v_remainder: Tensor | None = None

    @staticmethod
    def empty(operands: Operands, learned: Sequence[int], remainder: bool = False) -> Gradients:
        q, k, v, sink, tensors, _ = operands
        sums = {n: torch.zeros_like(tensors[n], dtype=torch.float32) for n in learned}
        dsink = None if sink is None else sink.new_empty(sink.shape)
        return Gradients(
            torch.empty_like(q),
            torch.empty_like(k),
            torch.empty_like(v),
            dsink,
            sums,
            torch.empty_like(v) if remainder else None,
        )

    def as_list(self) -> list[Tensor]:
        return [
            x for x in (self.q, self.k, self.v, self.sink, *self.tensors.values(), self.v_remainder) if x is not None
        ]


def allocate_output(q: Any, k: Any, v: Any, heads_last: bool, paged: bool = False) -> Any:
    fits = q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and k.shape[:3] == v.shape[:3]
    if not fits or not (paged or q.size(0) == k.size(0)) or q.size(1) % k.size(1) or q.size(3) != k.size(3):
        found = [(tuple(map(example_of, x.shape)), x.dtype) for x in (q, k, v)]
        raise ValueError(f"q, k and v do not fit together: {found}")
    (batch, heads, queries, _), dim = q.shape, v.size(3)
    inner = (dim, heads * dim) if heads_last else (queries * dim, dim)
    return q.new_empty_strided((batch, heads, queries, dim), (heads * dim * queries, *inner, 1))
