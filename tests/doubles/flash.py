"""What the versions of FlashAttention share. Tensors are heads-last, and what a kernel would not write is NaN."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from tests.doubles import maths


@dataclass
class Kernel:
    version: int
    scale: float
    causal: bool
    left: int | None
    right: int | None
    packed: tuple = (None, None, None, None)  # cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    cap: float = 0.0
    dropout: float = 0.0
    slopes: torch.Tensor | None = None

    def forward(self, q, k, v):
        self.check(q, k, v)
        out, seed = q.new_full((*q.shape[:-1], v.size(-1)), torch.nan), maths.new_seed() if self.dropout else 0
        lse = torch.full(q.transpose(-2, -3).shape[:-1], torch.nan)
        for n, (rows, keys, logits_of) in enumerate(self._sequences(q, k)):
            parts = _heads_first(q[rows], k[keys], v[keys])
            result, peak, total = maths.forward(*parts, logits_of, self.dropout, seed + n)
            out[rows] = result.masked_fill(peak[..., None] == -torch.inf, 0)[0].transpose(0, 1)
            lse.transpose(-1, -2)[rows] = torch.where(peak == -torch.inf, torch.inf, peak + total.log())[0].T
        return out, lse, torch.tensor([seed, 0])

    def backward(self, grad, q, k, v, out, lse, into=(None, None, None), state=None):
        self.check(q, k, v, grad, out, *(x for x in into if x is not None))
        assert lse.shape == q.transpose(-2, -3).shape[:-1] and lse.is_contiguous() and lse.dtype == torch.float32
        assert grad.shape == out.shape == (*q.shape[:-1], v.size(-1))
        into = [
            (torch.empty_like(x) if y is None else y).fill_(torch.nan) for x, y in zip((q, k, v), into, strict=True)
        ]
        for n, (rows, keys, logits_of) in enumerate(self._sequences(q, k)):
            parts = _heads_first(grad[rows], q[rows], k[keys], v[keys], out[rows])
            peak, seed = lse.transpose(-1, -2)[rows].T[None], int(state[0]) + n if self.dropout else 0
            grads = maths.backward(*parts, peak, torch.ones_like(peak), logits_of, self.dropout, seed)
            for target, part, result in zip(into, (rows, keys, keys), grads, strict=True):
                target[part] = result[0].transpose(0, 1)
        return into

    def check(self, q, k, v, *others):
        assert q.dtype in (torch.float16, torch.bfloat16) and not (self.cap and self.dropout)
        for x in (q, k, v, *others):
            assert x.dtype == q.dtype and x.ndim == (4 if self.packed[0] is None else 3)
            assert x.stride(-1) == 1 and x.size(-1) <= 256
            assert not any(n % 8 for n in (x.storage_offset(), x.size(-1), *x.stride()[:-1]))
        assert q.size(-2) % k.size(-2) == 0 and k.shape[:-1] == v.shape[:-1] and q.size(-1) == k.size(-1)
        assert k.size(-1) == v.size(-1) or (self.version > 2 and (k.size(-1), v.size(-1)) == (192, 128))
        assert self.version == 4 or None not in (self.left, self.right)

    def _sequences(self, q, k):
        cu_q, cu_k, max_q, max_k = self.packed
        if cu_q is None:
            return [(b, b, self._logits_of(b, q.size(0), q.size(1), k.size(1), k.size(1))) for b in range(q.size(0))]
        for offsets, x, longest in ((cu_q, q, max_q), (cu_k, k, max_k)):
            assert offsets.dtype == torch.int32 and offsets.is_contiguous() and offsets.shape == cu_q.shape
            assert (
                offsets[0] >= 0
                and offsets[-1] <= len(x)
                and 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
            )
        assert max_q > 1 or (cu_q.diff() == 1).all()
        spans = enumerate(zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True))
        return [
            (slice(a, b), slice(c, d), self._logits_of(n, len(cu_q) - 1, b - a, d - c, max_k))
            for n, ((a, b), (c, d)) in spans
        ]

    def _logits_of(self, b, batch, queries, keys, longest):
        left, right = (None if n is None or n < 0 else n for n in (self.left, 0 if self.causal else self.right))
        if self.version == 2:  # issue 895 of flash-attention
            left, right = (None if n is None or n >= longest else n for n in (left, right))
            right = longest if right is None and left is not None else right
        keep, bias = maths.band(queries, keys, left, right), 0.0
        if self.slopes is not None:
            assert self.slopes.dtype == torch.float32 and self.slopes.stride(-1) == 1
            assert self.slopes.ndim == 1 or len(self.slopes) == batch
            distance = (torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)).abs()
            bias = -self.slopes.expand(batch, -1)[b, :, None, None] * distance

        def logits_of(products):
            scores, slope = products * self.scale, self.scale
            if self.cap:
                scores = (scores / self.cap).tanh() * self.cap
                slope = slope * (1 - (scores / self.cap) ** 2)
            return (scores + bias).masked_fill(~keep, -torch.inf), slope

        return logits_of


def _heads_first(*tensors):
    return [x.transpose(0, 1)[None] for x in tensors]
