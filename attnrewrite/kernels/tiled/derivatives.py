"""Derivatives of any order. The output is a sum over blocks of rows, so autograd differentiates one block at a time.

It takes reverse mode alone, as the caller may hold PyTorch's only level of forward mode. Start from the number
`sum(upstream * f(x))`. For each direction, take its gradient, and the scalar product of that with the direction. The
last number's gradient is `pulled` with respect to the variables, and `pushed` with respect to `upstream`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.calls import Call
from ...runtime.derivatives.request import FIRST_CAPTURED, SINK, Derived, K, Q, Request, V
from ...spec import masks
from ...spec.algebra import ONE, ZERO, where
from ...spec.evaluate import Block, Span
from ...spec.expr import FEATURE, SCORE, TRUE, Expr, find
from ...spec.products import factor_slots
from ..common import buckets
from .blocks import Draws, Index, block_spans, indices


class _Part(NamedTuple):
    """What a block reads of a variable."""

    number: int
    of: Callable[[Tensor], Tensor]  # takes it from a tensor of the variable's shape
    add_to: Callable[[Tensor, Tensor], object]  # the transpose of that
    load: Expr | None = None


def derive(request: Request, into: Derived) -> None:
    call = Call(request.spec, request.operands, [], request.seed)
    sums = {n: torch.zeros_like(x, dtype=torch.float32) for n, x in into.pulled.items()}
    if request.spec.jagged:
        buckets.derive(_by_blocks, call, request, into._replace(pulled=sums))
    else:
        _by_blocks(call, request, into._replace(pulled=sums))
    for n, total in sums.items():
        into.pulled[n].copy_(total)


def _by_blocks(call: Call, request: Request, into: Derived) -> None:
    """It adds to `into.pulled`. The variables are those of the call."""
    (q, k, *_), draws = call.operands, Draws(call)
    variables = Request.of(request.route, call.operands, None).variables
    varying = set(request.wanted).union(*request.directions)
    for spans in block_spans(call):
        rows, keys = indices(spans, q.size(1) // k.size(1))
        parts = _parts(call, spans, rows, keys, varying)
        leaves = [x.of(variables[x.number]).float().detach().requires_grad_(x.number in varying) for x in parts]
        with torch.enable_grad():
            value = _attend(call, spans, parts, leaves, draws.factors([n for _, n in spans]))[: len(into.value)]
            given = zip(value, request.upstream, strict=False)
            upstream = [(torch.zeros_like(x) if y is None else y[rows].float()).requires_grad_() for x, y in given]
            outputs, factors = value, upstream
            for direction in request.directions:
                moving = [n for n, x in enumerate(parts) if x.number in direction]
                outputs = _gradients(outputs, factors, [leaves[n] for n in moving], True)
                factors = [parts[n].of(direction[parts[n].number]).float() for n in moving]
        wanted = [n for n, x in enumerate(parts) if x.number in request.wanted]
        found = _gradients(outputs, factors, [*upstream, *(leaves[n] for n in wanted)], False)
        for whole, x in zip([*into.value, *into.pushed], [*value, *found[: len(value)]], strict=True):
            whole[rows] = x
        for n, grad in zip(wanted, found[len(value) :], strict=True):
            parts[n].add_to(into.pulled[parts[n].number], grad)


def _gradients(outputs: Sequence[Tensor], factors: Sequence[Tensor], leaves: list[Tensor], again: bool) -> list[Tensor]:
    """Those of the scalar product of the first two."""
    pairs = [(x, factor) for x, factor in zip(outputs, factors, strict=True) if x.requires_grad]
    if not (pairs and leaves):
        return list(map(torch.zeros_like, leaves))
    outputs, factors = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, leaves, factors, create_graph=again, materialize_grads=True))


def _parts(call: Call, spans: Sequence[Span], rows: Index, keys: Index, varying: set[int]) -> list[_Part]:
    """A captured tensor has one for each load, so that no block pays for all of a large bias."""

    def indexed(number: int, index: tuple[slice, ...]) -> _Part:
        return _Part(number, lambda x: x[index], lambda total, grad: total[index].add_(grad))

    def loaded(load: Expr, x: Tensor) -> Tensor:
        other = Block(spans, [x if n == load.value else y for n, y in enumerate(tensors)], sizes, x.device)
        return other(load, {index: block(index) for index in load.args if find("load", index)})

    def add_where_loaded(load: Expr, total: Tensor, grad: Tensor) -> None:
        block.add_where_loaded(total, load, grad)

    (q, _, _, sink, tensors, sizes), spec = call.operands, call.spec
    block = Block(spans, tensors, sizes, q.device)
    parts = [indexed(Q, rows), indexed(K, keys), indexed(V, keys), *[indexed(SINK, rows)] * (sink is not None)]
    parts += [indexed(n, ()) for slot in sorted(factor_slots(spec.score)) if (n := FIRST_CAPTURED + slot) in varying]
    for load in find("load", spec.score, spec.gate):
        if (number := FIRST_CAPTURED + load.value) in varying and not load.uses(FEATURE):
            parts.append(_Part(number, partial(loaded, load), partial(add_where_loaded, load), load))
    return parts


def _attend(
    call: Call, spans: Sequence[Span], parts: list[_Part], leaves: list[Tensor], drop: Tensor | None
) -> list[Tensor]:
    """The block's output and, for a softmax, its logsumexp."""
    spec, shape = call.spec, [length for _, length in spans]
    whole = {part.number: x for part, x in zip(parts, leaves, strict=True) if not part.load}
    tensors = [whole.get(number, x) for number, x in enumerate(call.operands.tensors, FIRST_CAPTURED)]
    block, (q, k, v) = Block(spans, tensors, call.operands.sizes, leaves[0].device), leaves[:SINK]
    block.values |= {part.load: x for part, x in zip(parts, leaves, strict=True) if part.load}

    def masked(x: Tensor, fill: float) -> Tensor:
        return x if spec.mask is TRUE else torch.where(block(spec.mask), x, fill)

    scores = (q.reshape(*k.shape[:2], -1, q.size(3)) @ k.mT).view(shape)
    scores = scores if masks.factor(spec.score)[1] is SCORE else masked(scores, 0.0)  # which stops a masked NaN
    weights = masked(block(masks.logit(spec), {SCORE: scores}).expand(shape), -math.inf if spec.softmax else 0.0)
    weights, *lse = _softmax(call, spans, weights, whole.get(SINK)) if spec.softmax else [weights]
    weights = weights if drop is None else weights * drop
    weights = weights if spec.gate is ONE else weights * block(where(spec.mask, spec.gate, ZERO))
    return [(weights.reshape(*k.shape[:2], -1, shape[3]) @ v).view(*shape[:3], -1), *lse]


def _softmax(call: Call, spans: Sequence[Span], logits: Tensor, sink: Tensor | None) -> list[Tensor]:
    """Also the logsumexp. In a row without keys, all derivatives of both are zero.

    The peak keeps its derivatives. They cancel, and take with them what a row's tangents have in common.
    """
    extra, count = None if sink is None else sink[..., None], 1.0
    if call.padding:
        extra = logits.new_tensor(call.padding.logit)
        count = call.padding.counts.narrow(0, *spans[0]).view(-1, 1, 1, 1)  # type: ignore[assignment]
    peak = logits.max(-1, keepdim=True).values
    peak = peak if extra is None else torch.where(extra > peak, extra, peak)
    if call.spec.zero_nan_rows:
        broken = ~(peak < math.inf)
        logits, peak = logits.masked_fill(broken, -math.inf), peak.masked_fill(broken, -math.inf)
    shift = peak.masked_fill(peak == -math.inf, 0.0)
    weights = (logits - shift).exp()
    total = weights.sum(-1, keepdim=True)
    total = total if extra is None else total + count * (extra - shift).exp()
    empty = total == 0
    total = total.masked_fill(empty, 1.0)
    return [weights * total.reciprocal(), (shift + total.log()).masked_fill(empty, -math.inf)[..., 0]]
