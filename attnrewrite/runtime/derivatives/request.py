"""What the operator for derivatives is asked, and what it gives.

Let `f(x)` be an attention, as a function of its *variables*: q, k, v, the sink and the captured tensors. Differentiate
it along n *directions*, one after the other, and call the result `p`. With one direction, that is the tangent of
forward mode. The operator gives:

    value     f(x)
    pushed    p, if there are directions
    pulled    the gradients of `sum(upstream * p)` for the `wanted` variables

So without directions, `pulled` is the ordinary backward pass. With one, it is the double backward. Any derivative of
these results is a sum of such results again; see `rules.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...spec import AttentionSpec, Operands
from ..calls import Route, allocate_output

Q, K, V, SINK, FIRST_CAPTURED = range(5)  # the numbers of the variables
Direction = Mapping[int, Any]  # a tensor for each variable that moves, by its number


class Request(NamedTuple):
    route: Route
    variables: Sequence[Any]  # the sink may be None
    sizes: Sequence[Any]
    seed: Any
    directions: Sequence[Direction] = ()
    upstream: Sequence[Any] = (None, None)  # for the output and the logsumexp; None stands for zeros
    wanted: Sequence[int] = ()

    @staticmethod
    def of(route: Route, operands: Operands, seed: Tensor | None) -> Request:
        return Request(route, [*operands[:FIRST_CAPTURED], *operands.tensors], operands.sizes, seed)

    @property
    def spec(self) -> AttentionSpec:
        return self.route.spec

    @property
    def operands(self) -> Operands:
        q, k, v, sink, *tensors = self.variables
        return Operands(q, k, v, sink, tensors, list(self.sizes))

    @property
    def learned(self) -> list[int]:
        """The slots of the captured tensors that are wanted."""
        return [n - FIRST_CAPTURED for n in self.wanted if n >= FIRST_CAPTURED]

    @property
    def differentiable(self) -> list[Any]:
        """The variables, `upstream` and the tensors of the directions."""
        return [*self.variables, *self.upstream, *(x for direction in self.directions for x in direction.values())]

    @property
    def numbers(self) -> list[int]:
        """For each of `differentiable`, the variable whose first three axes it has."""
        return [*range(len(self.variables)), Q, Q, *(n for direction in self.directions for n in direction)]

    def holding(self, items: Iterable[Any]) -> Request:
        """With these in the places of `differentiable`. They may be anything, such as the tangents of those."""
        take = iter(items).__next__
        variables, upstream = [take() for _ in self.variables], [take() for _ in self.upstream]
        directions = [{n: take() for n in direction} for direction in self.directions]
        return self._replace(variables=variables, upstream=upstream, directions=directions)

    def without_direction(self, place: int) -> list[Direction]:
        return [x for n, x in enumerate(self.directions) if n != place]


class Derived(NamedTuple):
    value: Sequence[Any]  # the output, and the logsumexp if the route has it
    pushed: Sequence[Any]  # likewise; empty without directions
    pulled: Mapping[int, Any]

    @staticmethod
    def from_list(request: Request, results: Sequence[Any]) -> Derived:
        count = 1 + request.route.with_lse
        end = 2 * count if request.directions else count
        return Derived(results[:count], results[count:end], dict(zip(request.wanted, results[end:], strict=True)))

    @staticmethod
    def empty(request: Request) -> Derived:
        def output_and_lse() -> list[Tensor]:
            out = allocate_output(*request.variables[:SINK], request.route.heads_last)  # type: ignore[call-arg]
            return [out, out.new_empty(out.shape[:3], dtype=torch.float32)] if request.route.with_lse else [out]

        pulled = {n: torch.empty_like(request.variables[n]) for n in request.wanted}
        return Derived(output_and_lse(), output_and_lse() if request.directions else [], pulled)

    def as_list(self) -> list[Any]:
        return [*self.value, *self.pushed, *self.pulled.values()]


Derive = Callable[[Request], Derived]
