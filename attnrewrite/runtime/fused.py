"""The operator pair behind every provider that brings its own forward and backward pass.

It exists twice. A captured graph replays launches, and so would freeze a value that a pass reads on the host. Such
calls go through the second pair, whose tag makes Inductor leave it out of CUDA and NPU graphs.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from ..spec import AttentionSpec, Operands, parse
from . import faults, replay
from .calls import Call, Gradients, Route, parse_route
from .derivatives import refuse_double_backward, register_backward
from .provider import Provider, Target, provider_of
from .seeds import draw_seed


class FusedProvider(Provider):
    draws_a_seed = True
    statistics: int  # how many float32 numbers the forward pass leaves for each row
    row_multiple = 1  # their rows are padded to a multiple of this
    replays = False  # whether its passes meet the terms of `replay.py`

    def new_statistics(self, q: Tensor) -> Tensor:
        rows = (q.size(2) + self.row_multiple - 1) // self.row_multiple * self.row_multiple
        return q.new_empty((*q.shape[:2], self.statistics, rows), dtype=torch.float32)

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        """Work that stays in the graph ahead of the kernel, where layers with the same mask share it."""
        return []

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        """Whether the host may read values from the device, such as offsets or a seed, after the first call."""
        return self.runs_on("cuda") or self.runs_on("npu")

    @abstractmethod
    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        """Fills `out` and `stats`."""

    @abstractmethod
    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        """Fills `into`, whose `tensors` start at zero. Unless it `keeps_output`, `out` has only the right shape."""

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        return self.run(spec, operands, target, heads_last)[0]

    def results(
        self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool, with_lse: bool
    ) -> list[Tensor]:
        if with_lse:
            return self.run(spec, operands, target, heads_last, with_lse)[:3:2]
        return [self.call(spec, operands, target, heads_last)]

    def run(
        self,
        spec: AttentionSpec,
        operands: Operands,
        target: Target,
        heads_last: bool,
        with_lse: bool = False,
        summaries: list[Tensor] | None = None,
    ) -> list[Tensor]:
        """The output and the statistics; then, each on request, the rows' logsumexp and a spare output."""
        seed = draw_seed(operands.q.device, target) if spec.dropout else None
        if summaries is None:
            constants = [x.detach() if x.requires_grad else x for x in operands.tensors]
            summaries = self.summarise(spec, operands._replace(k=operands.k.detach(), tensors=constants))
        learned = tuple(n for n, x in enumerate(operands.tensors) if spec.dropout and x.requires_grad)
        route = Route(self.key, target.fallbacks, target.tunes, learned, target.output_may_change).text
        operator = UNCAPTURED if self.reads_on_host(spec) else CAPTURABLE
        return operator(*operands, summaries, seed, spec.text, route, heads_last, with_lse)


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor[] tensors, SymInt[] sizes, "
    "Tensor[] summaries, Tensor? seed, str spec, str route"
)
LIBRARY: torch.library.Library = torch.library.Library("attnrewrite", "DEF")
_FORWARD_SCHEMA = f"({_ARGUMENTS}, bool heads_last, bool with_lse) -> Tensor[]"
_BACKWARD_SCHEMA = (
    f"({_ARGUMENTS}, Tensor? out, Tensor stats, Tensor grad, Tensor? lse_grad, int[] learned) -> Tensor[]"
)


@lru_cache(maxsize=1024)
def _provider(route: str) -> FusedProvider:
    return cast(FusedProvider, provider_of(parse_route(route).kernel))


def _replays(*arguments: Any) -> bool:
    return _provider(arguments[9]).replays and arguments[0].is_cuda


def _unpack(arguments: Sequence[Any]) -> tuple[FusedProvider, Call]:
    *operands, summaries, seed, spec, route = arguments[:10]
    return _provider(route), Call(parse(spec), Operands(*operands), summaries, seed, parse_route(route))


def allocate_output(q: Tensor, k: Tensor, v: Tensor, heads_last: bool) -> Tensor:
    fits = q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and k.shape[:3] == v.shape[:3]
    if not fits or q.size(0) != k.size(0) or q.size(1) % k.size(1) or q.size(3) != k.size(3):
        raise ValueError(f"q, k and v do not fit together: {[(tuple(x.shape), x.dtype) for x in (q, k, v)]}")
    (batch, heads, queries, _), dim = q.shape, v.size(3)
    strides = (
        (queries * heads * dim, dim, heads * dim, 1) if heads_last else (heads * queries * dim, queries * dim, dim, 1)
    )
    return q.new_empty_strided((batch, heads, queries, dim), strides)


def _allocate_outputs(*arguments: Any) -> list[Tensor]:
    (q, k, v), provider = arguments[:3], _provider(arguments[9])
    out, stats = allocate_output(q, k, v, arguments[10]), provider.new_statistics(q)
    lse = [stats.new_empty(q.shape[:3])] if arguments[11] else []
    spare = [allocate_output(q, k, v, arguments[10])] if parse_route(arguments[9]).spare else []
    return [out, stats, *lse, *spare]


def _attention(*arguments: Any) -> list[Tensor]:
    provider, call = _unpack(arguments)
    results = _allocate_outputs(*arguments)
    lse, spare = results[2] if arguments[11] else None, results[-1] if call.route.spare else None
    faults.forward(provider, call._replace(lse=lse, spare=spare), *results[:2])
    return results


def _attention_backward(*arguments: Any) -> list[Tensor]:
    provider, call = _unpack(arguments)
    out, stats, grad, lse_grad, learned = arguments[10:]
    grads = Gradients.empty(call.operands, learned)
    faults.backward(provider, call._replace(lse_grad=lse_grad), grad if out is None else out, stats, grad, grads)
    return grads.as_list()


def _allocate_gradients(*arguments: Any) -> list[Tensor]:
    return Gradients.empty(Operands(*arguments[:6]), arguments[-1]).as_list()


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    q, k, v, sink, tensors, ctx.sizes, summaries, seed, ctx.spec, ctx.route, _, ctx.with_lse = inputs
    ctx.captured = len(tensors)
    ctx.learned = [n for n, x in enumerate(tensors) if x.requires_grad]
    spare = output[-1:] if parse_route(ctx.route).spare else []
    ctx.mark_non_differentiable(output[1], *spare)
    keeps_output = _provider(ctx.route).keeps_output(parse(ctx.spec), Operands(*inputs[:6]))
    out = (spare or output)[0] if keeps_output else None
    ctx.save_for_backward(q, k, v, sink, seed, out, output[1], *tensors, *summaries)


def _differentiate(backward: Callable[..., list[Tensor]], ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    upstream = grads[0], grads[2] if ctx.with_lse else None
    q, k, v, sink, seed, out, stats, *rest = ctx.saved_tensors
    tensors, summaries = rest[: ctx.captured], rest[ctx.captured :]
    dq, dk, dv, *more = backward(
        q, k, v, sink, tensors, ctx.sizes, summaries, seed, ctx.spec, ctx.route, out, stats, *upstream, ctx.learned
    )
    dsink = None if sink is None else more.pop(0)
    dtensors = [more.pop(0).to(x.dtype) if n in ctx.learned else None for n, x in enumerate(tensors)]
    dsizes = None if ctx.sizes else list[None]()  # autograd takes an empty list for one of tensors
    return dq, dk, dv, dsink, dtensors, dsizes, [None] * len(summaries), None, None, None, None, None


def _define_pair(name: str, *tags: torch.Tag) -> Callable[..., list[Tensor]]:
    """Gives the forward operator."""
    for operator, schema, run, allocate in (
        (name, _FORWARD_SCHEMA, _attention, _allocate_outputs),
        (f"{name}_backward", _BACKWARD_SCHEMA, _attention_backward, _allocate_gradients),
    ):
        LIBRARY.define(operator + schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
        replay.implement(LIBRARY, operator, run, _replays)
        torch.library.register_fake(f"attnrewrite::{operator}", allocate, lib=LIBRARY)
    backward = getattr(torch.ops.attnrewrite, f"{name}_backward")
    register_backward(LIBRARY, name, partial(_differentiate, backward), _save)
    register_backward(LIBRARY, f"{name}_backward", refuse_double_backward)
    return getattr(torch.ops.attnrewrite, name)


CAPTURABLE = _define_pair("attention")
UNCAPTURED = _define_pair("attention_uncaptured", torch.Tag.cudagraph_unsafe)
