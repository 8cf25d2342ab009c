"""What our two operators hand to a provider."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..files import fingerprint
from ..spec import AttentionSpec, Operands


class Route(NamedTuple):
    """Which providers run a call, each by its key. See `Target`."""

    kernel: str
    fallbacks: tuple[str, ...] = ()
    tunes: bool = False
    learned: tuple[int, ...] = ()  # with dropout, the slots whose gradients the backward pass is rehearsed with
    spare: bool = False  # see `Call.spare`

    @property
    def text(self) -> str:
        """Compiled code has the shapes of the results built in. The fingerprint keeps caches from serving old code."""
        notes = *["+tuned"] * self.tunes, *["+spare"] * self.spare, *map(str, self.learned), f"+{fingerprint()}"
        return " ".join((self.kernel, *self.fallbacks, *notes))


@lru_cache(maxsize=1024)
def parse_route(text: str) -> Route:
    kernel, *words = text.split(" ")
    fallbacks, learned = (x for x in words if x[:1].isalpha()), map(int, filter(str.isdecimal, words))
    return Route(kernel, tuple(fallbacks), "+tuned" in words, tuple(learned), "+spare" in words)


class Padding(NamedTuple):
    """Keys that are not there, but count in a softmax."""

    logit: float
    counts: Tensor  # [batch]


class Call(NamedTuple):
    spec: AttentionSpec
    operands: Operands
    summaries: list[Tensor]  # see `FusedProvider.summarise`
    seed: Tensor | None  # int64[1], if there is dropout
    route: Route = Route("")
    lse: Tensor | None = None  # float32 [batch, heads, queries], for the forward pass to fill
    lse_grad: Tensor | None = None
    padding: Padding | None = None  # only from `buckets.py`
    spare: Tensor | None = None  # for the forward pass to fill like the output; the backward pass reads this one


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sink: Tensor | None
    tensors: dict[int, Tensor]  # float32 sums, by slot

    @staticmethod
    def empty(operands: Operands, learned: list[int]) -> Gradients:
        q, k, v, sink, tensors, _ = operands
        sums = {n: torch.zeros_like(tensors[n], dtype=torch.float32) for n in learned}
        dsink = None if sink is None else sink.new_empty(sink.shape)
        return Gradients(torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), dsink, sums)

    def as_list(self) -> list[Tensor]:
        return [x for x in (*self[:4], *self.tensors.values()) if x is not None]
