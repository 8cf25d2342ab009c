"""The CSR kernel on the CPU: PyTorch's sampled product and weighted gather, one head at a time, in float32."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.calls import Call, Gradients
from ...spec import masks
from ...spec.pairs import Pairs


class _Pattern:
    """The pairs of one matrix. A vector of `values` has one number for each."""

    def __init__(self, offsets: Tensor, columns: Tensor, width: int) -> None:
        self.offsets, self.columns, self.width = offsets - offsets[0], columns[offsets[0] : offsets[-1]].long(), width
        self.rows = torch.repeat_interleave(self.offsets.diff())
        with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
            zeros, shape = torch.zeros(len(self.columns)), (len(offsets) - 1, width)
            self._sparse = torch.sparse_csr_tensor(self.offsets, self.columns, zeros.float(), shape)

    def sample(self, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
        return torch.sparse.sampled_addmm(self._sparse, left, right.mT, beta=0.0, alpha=scale).values()

    def over_rows(self, values: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(values, reduction, offsets=self.offsets, unsafe=True).index_select(0, self.rows)

    def times(self, values: Tensor, matrix: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, matrix, self.offsets[:-1], mode="sum", per_sample_weights=values)

    def transposed_times(self, values: Tensor, matrix: Tensor) -> Tensor:
        order, rows, starts = self._by_column
        return F.embedding_bag(rows, matrix, starts, mode="sum", per_sample_weights=values.index_select(0, order))

    @cached_property
    def _by_column(self) -> tuple[Tensor, Tensor, Tensor]:
        columns, order = self.columns.sort(stable=True)
        return order, self.rows[order], torch.searchsorted(columns, torch.arange(self.width))


def _heads(call: Call, pairs: Pairs) -> Iterator[tuple[int, int, _Pattern, list[Tensor], Tensor, Tensor | float]]:
    """For each batch and head: its pattern, its q, k and v, its weights and their dropout factors."""
    (q, k, v), spec, last, pattern = call.operands[:3], call.spec, None, None
    generator = None if call.seed is None else torch.Generator().manual_seed(int(call.seed))
    for b, h in product(range(q.size(0)), range(q.size(1))):
        if pattern is None or last != (b % pairs.offsets.size(0), h % pairs.offsets.size(1)):
            last = b % pairs.offsets.size(0), h % pairs.offsets.size(1)
            pattern = _Pattern(pairs.offsets[last], pairs.columns, k.size(2))
        kv_head = h * k.size(1) // q.size(1)
        qkv = [x.detach().float().contiguous() for x in (q[b, h], k[b, kv_head], v[b, kv_head])]
        logits = pattern.sample(qkv[0], qkv[1], masks.plain_scale(spec) or 1.0)
        weights = (logits - pattern.over_rows(logits, "max")).exp_()
        weights /= pattern.over_rows(weights, "sum")
        keep = 1 - spec.dropout
        drop = torch.empty_like(weights).bernoulli_(keep, generator=generator) / keep if generator else 1.0
        yield b, h, pattern, qkv, weights, drop


def forward(call: Call, pairs: Pairs, out: Tensor) -> None:
    with torch.autocast("cpu", enabled=False):
        for b, h, pattern, (_, _, v), weights, drop in _heads(call, pairs):
            out[b, h] = pattern.times(weights * drop, v)


def backward(call: Call, pairs: Pairs, grad: Tensor, into: Gradients) -> None:
    dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in into[1:3])
    with torch.autocast("cpu", enabled=False):
        for b, h, pattern, (q, k, v), weights, drop in _heads(call, pairs):
            dout, kv_head = grad[b, h].float().contiguous(), h * dk.size(1) // grad.size(1)
            dweights = pattern.sample(dout, v) * drop
            dscores = (dweights - pattern.over_rows(weights * dweights, "sum")) * weights
            dscores *= masks.plain_scale(call.spec) or 1.0
            into.q[b, h] = pattern.times(dscores, k)
            dk[b, kv_head] += pattern.transposed_times(dscores, q)
            dv[b, kv_head] += pattern.transposed_times(weights * drop, dout)
    into.k.copy_(dk)
    into.v.copy_(dv)
