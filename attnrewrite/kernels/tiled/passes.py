"""The forward and the backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...runtime.calls import Call, Gradients
from ...spec import AttentionSpec, masks
from ...spec.algebra import ONE, ZERO, where
from ...spec.derivative import GATE_GRAD, LOGIT_GRAD, gradients
from ...spec.evaluate import Block
from ...spec.expr import BATCH, HEAD, SCORE, TRUE
from ..common import buckets
from .blocks import Draws, block_spans, indices


@dataclass
class _RowBlock:
    """A block of queries with the range of keys that they reach, and its weights, which each pass computes anew."""

    block: Block
    queries: tuple[slice, ...]  # index into q
    keys: tuple[slice, ...]  # index into k and v
    q: Tensor  # with the heads of a group stacked along the rows
    weights: Tensor  # before gate and dropout
    sink_weights: Tensor | None
    drop: Tensor | None  # the factors of dropout
    confined_to: Tensor | None  # the mask, if the zeros that it leaves must not be multiplied by NaN

    def stack(self, x: Tensor) -> Tensor:
        return x.reshape(*self.q.shape[:3], -1)

    def unstack(self, x: Tensor) -> Tensor:
        return x.view(*self.weights.shape[:3], -1)

    def scaled(self, x: Tensor, spec: AttentionSpec) -> Tensor:
        """Applies dropout and the gate."""
        x = x if self.drop is None else x * self.drop
        return x if spec.gate is ONE else x * self.block(where(spec.mask, spec.gate, ZERO))

    def product(self, pairs: Tensor, tokens: Tensor, transposed: bool = False) -> Tensor:
        """`pairs @ tokens`, summed over the keys, or over the queries if `transposed`."""
        pairs = self.stack(pairs)
        plain = (pairs.mT if transposed else pairs) @ tokens
        if self.confined_to is None:
            return plain
        keep = self.stack(self.confined_to.expand_as(self.weights))
        pairs, keep = (x.mT if transposed else x for x in (pairs.where(keep, 0.0), keep.float()))
        meets_nan = keep @ (~tokens.isfinite()).float() > 0
        return torch.where(meets_nan, plain, pairs @ tokens.nan_to_num(0.0, 0.0, 0.0))


def _blocks(call: Call, k: Tensor, confined: bool) -> Iterator[_RowBlock]:
    spec, (q, _, _, sink, tensors, sizes) = call.spec, call.operands
    group = q.size(1) // k.size(1)
    draws = Draws(call)
    block: Block | None = None
    for spans in block_spans(call):
        (b, h, i), keys = indices(spans, group)
        shape = [length for _, length in spans]
        stacked = q[b, h, i].float().reshape(shape[0], shape[1] // group, -1, q.size(3))
        last, block = block, Block(spans, tensors, sizes, q.device)
        if last and last.spans[2] == spans[2] and spec.mask in last.values and not spec.mask.uses(BATCH, HEAD):
            block.values[spec.mask] = last.values[spec.mask]
        weights = block(masks.logit(spec), {SCORE: (stacked @ k[keys].mT).view(shape)})
        if spec.mask is not TRUE:
            weights = torch.where(block(spec.mask), weights, -math.inf if spec.softmax else 0.0)
        sink_weights = None
        if call.lse is not None and call.peak is not None:
            call.peak[b, h, i] = peak = weights.amax(-1)
            call.lse[b, h, i] = torch.where(peak == -math.inf, 0.0, (weights - peak[..., None]).logsumexp(-1))
        elif call.lse is not None:
            call.lse[b, h, i] = weights.logsumexp(-1)
        extra = None if sink is None else sink[b, h, i, None]
        if call.padding:  # shifted first, as a huge fill would swallow the logarithm of the count
            peak = weights.amax(-1, keepdim=True).clamp(min=call.padding.logit)
            weights, extra = weights - peak, call.padding.logit - peak + call.padding.counts[b].log().view(-1, 1, 1, 1)
        if spec.softmax:
            weights, sink_weights = _softmax(weights, extra, spec.zero_nan_rows)
        confined_to = block(spec.mask) if confined else None
        yield _RowBlock(block, (b, h, i), keys, stacked, weights, sink_weights, draws.factors(shape), confined_to)


def _softmax(logits: Tensor, sink: Tensor | None, zero_nan_rows: bool) -> tuple[Tensor, Tensor | None]:
    logits = logits if sink is None else torch.cat([logits, sink], -1)
    weights = logits.softmax(-1)
    broken = weights[..., :1].isnan()
    if not is_free_to_read(logits) or broken.any():
        weights.masked_fill_(broken if zero_nan_rows else logits.amax(-1, keepdim=True) == -math.inf, 0.0)
    return (weights, None) if sink is None else (weights[..., :-1], weights[..., -1])


def forward(call: Call, out: Tensor, confined: bool = False) -> None:
    """If `confined`, what is not finite reaches only the pairs that the mask keeps. That takes thrice the products."""
    if call.spec.jagged:
        return buckets.forward(partial(forward, confined=confined), call, out)
    k, v = call.operands.k.float(), call.operands.v.float()
    with torch.autocast(out.device.type, enabled=False):
        for rows in _blocks(call, k, confined):
            out[rows.queries] = rows.unstack(rows.product(rows.scaled(rows.weights, call.spec), v[rows.keys]))


def backward(call: Call, grad: Tensor, into: Gradients, confined: bool = False) -> None:
    if call.spec.jagged:
        return buckets.backward(partial(backward, confined=confined), call, grad, into)
    spec, k, v = call.spec, call.operands.k.float(), call.operands.v.float()
    dk, dv = k.new_zeros(k.shape), v.new_zeros(v.shape)
    formulas = gradients(spec.score, spec.gate, tuple(into.tensors))
    with torch.autocast(grad.device.type, enabled=False):
        for rows in _blocks(call, k, confined):
            block, dout = rows.block, rows.stack(grad[rows.queries].float())
            dv[rows.keys] += rows.product(rows.scaled(rows.weights, spec), dout, transposed=True)
            dused = rows.unstack(dout @ v[rows.keys].mT)
            dused = dused if rows.confined_to is None else dused.where(rows.confined_to, 0.0)
            dlogit = rows.scaled(dused, spec)
            if spec.softmax:
                delta = (dlogit * rows.weights).sum(-1, keepdim=True)
                delta = delta if call.lse_grad is None else delta - call.lse_grad[rows.queries][..., None]
                dlogit = (dlogit - delta).mul_(rows.weights)
                if into.sink is not None and rows.sink_weights is not None:
                    into.sink[rows.queries] = -delta[..., 0] * rows.sink_weights
            given = {LOGIT_GRAD: dlogit}
            if into.tensors and spec.gate is not ONE:
                given[GATE_GRAD] = rows.weights * (dused if rows.drop is None else dused * rows.drop)
            for leaf, formula in formulas.items():
                share = block(formula, given)
                share = share if spec.mask is TRUE else torch.where(block(spec.mask), share, 0.0)
                if leaf is SCORE:
                    dscores = share.expand_as(dlogit).contiguous()
                    into.q[rows.queries] = rows.unstack(rows.product(dscores, k[rows.keys]))
                    dk[rows.keys] += rows.product(dscores, rows.q, transposed=True)
                elif leaf.op == "dot":
                    block.add_to_factors(into.tensors, leaf, share)
                else:
                    block.scatter_add(into.tensors[leaf.value], leaf, share)
    into.k.copy_(dk)
    into.v.copy_(dv)


def confine_output(call: Call, out: Tensor) -> None:
    """For a spec that `confines_nan`: computes the output again, confined, if some of it is not finite.

    A kernel multiplies whole blocks, and a masked pair's zero weight times a NaN value is NaN. Eager code that copies
    out each query's window never forms that product.
    """
    if _may_have_spread(call, [out]):
        forward(call, out, confined=True)


def confine_gradients(call: Call, grad: Tensor, into: Gradients) -> None:
    """As `confine_output`, for the backward pass."""
    if _may_have_spread(call, into.as_list()):
        for total in into.tensors.values():
            total.zero_()
        backward(call, grad, into, confined=True)


def _may_have_spread(call: Call, results: list[Tensor]) -> bool:
    if not call.spec.confines_nan or not is_free_to_read(results[0]):
        return False
    return not all(math.isfinite(x.sum()) or x.isfinite().all() for x in results)  # a sum is quicker, but can overflow


def is_free_to_read(x: Tensor) -> bool:
    """Whether the host can branch on its values. On an accelerator that would wait for all queued work."""
    return x.is_cpu
