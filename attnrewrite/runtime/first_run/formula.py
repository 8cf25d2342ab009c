"""The plain formula and its gradients for one piece of a call, from PyTorch's operators alone.

Products and sums are float64, which no setting of TF32 affects. Steps on the scores are float32, as in a spec.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec import masks
from ...spec.algebra import ZERO, where
from ...spec.derivative import GATE_GRAD, LOGIT_GRAD, gradients
from ...spec.evaluate import Block, padded_extents
from ...spec.expr import SCORE, Expr
from .sample import Piece, Site
from .verdicts import largest

KEY_CHUNK = 8192  # keys that are widened at a time
APPROXIMATED = "tanh", "sigmoid"  # which a kernel may compute no better than eager rounds them


class Precision(NamedTuple):
    """Of the plain formula. A float32 product keeps only some `bits` of its operands."""

    dtype: torch.dtype = torch.float64
    bits: int = 0

    @staticmethod
    def of_eager(dtype: torch.dtype) -> Precision:
        """Without TF32, 18 bits stand for any order in which the terms may be added."""
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Precision(dtype, 0 if dtype != torch.float32 else 10 if tf32 else 18)

    @property
    def largest_logit(self) -> float:
        """Beyond it, the order of a sum may decide which key wins, and two right results differ."""
        return {10: 2.0**6, 18: 2.0**10}.get(self.bits, 2.0**12)

    def stored(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).to(x.dtype)

    def operand(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        return ((x.view(torch.int32) & -(1 << 23 - self.bits)).view(torch.float32) if self.bits else x).double()

    def product(self, x: Tensor, y: Tensor) -> Tensor:
        return self.stored(self.operand(x) @ self.operand(y))

    def for_each_key(self, rows: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat([self.product(rows, x.mT) for x in tokens.split(KEY_CHUNK)], 1)

    def over_keys(self, pairs: Tensor, tokens: Tensor) -> Tensor:
        chunks = zip(pairs.split(KEY_CHUNK, 1), tokens.split(KEY_CHUNK), strict=True)
        return self.stored(torch.stack([self.operand(x) @ self.operand(y) for x, y in chunks]).sum(0))


EXACT = Precision()


class _Positions(Block):
    """An index that is out of range behind the mask must not end the process, so all are clamped."""

    rounded: Callable[[Tensor], Tensor]

    def _compute(self, x: Expr) -> Tensor:
        return self.rounded(super()._compute(x)) if x.op in APPROXIMATED else super()._compute(x)

    def _product(self, product: Expr) -> Tensor:
        return self.rounded(super()._product(product))

    def _index(self, load: Expr) -> tuple[Tensor, ...]:
        return tuple(self(x).clamp(-n, n - 1) for x, n in zip(load.args, self.tensors[load.value].shape, strict=True))

    def as_stored(self, load: Expr) -> Tensor:
        view = self._view(tensor := self.tensors[load.value], load)
        return tensor[self._index(load)] if view is None else view

    def scatter_add(self, total: Tensor, load: Expr, grad: Tensor) -> None:
        if self._view(total, load) is not None:
            return super().scatter_add(total, load, grad)
        index = torch.broadcast_tensors(*self._index(load))
        total.index_put_(index, grad.sum_to_size(index[0].shape), accumulate=True)


class Slopes(NamedTuple):
    """Gradients for each pair, by the score and by each load or further product that is learned."""

    shares: dict[Expr, Tensor]
    of_sink: Tensor | None


class Rows:
    """The forward pass of a piece. Matrices are `[rows, keys]`. What is not finite behind the mask has no effect."""

    def __init__(self, site: Site, piece: Piece, precision: Precision) -> None:
        spec, (q, _, _, sink, tensors, sizes) = site.spec, site.operands
        self.site, self.piece, self.precision = site, piece, precision
        spans = (piece.b, 1), (piece.h, 1), (piece.first, piece.rows), (0, piece.keys)
        self.block = _Positions(spans, tensors, sizes, q.device)
        self.block.rounded = precision.stored
        q, k, v = site.rows_of(q, piece), *self._keys_and_values()
        self.scores = precision.for_each_key(q, k)
        self.q, self.k, self.v = (x if math.isfinite(largest(x)) else x.nan_to_num(0, 0, 0) for x in (q, k, v))
        self.block.values[SCORE] = self.scores.float()[None, None]
        self.keep = self._matrix(spec.mask) & site.listed(piece) if site.listed else self._matrix(spec.mask)
        logits = self._matrix(masks.logit(spec)).double().where(self.keep, -math.inf if spec.softmax else 0.0)
        self.weights, self.lse = logits, logits.logsumexp(1)
        self.sink_weights: Tensor | None = None
        self.is_plain = logits.isfinite().all(1)
        if spec.softmax:
            self._normalise(logits, None if sink is None else site.rows_of(sink, piece))
        self.drop = site.draws(piece) if site.draws else 1.0
        self.factors = self._matrix(where(spec.mask, spec.gate, ZERO)) * self.drop
        self.used = self.weights * self.factors
        self.out = precision.over_keys(self.used, self.v)
        self.is_plain &= self.out.isfinite().all(1)

    def _matrix(self, x: Expr) -> Tensor:
        return self.block(x).expand(1, 1, self.piece.rows, self.piece.keys)[0, 0]

    def _keys_and_values(self) -> list[Tensor]:
        site, pools = self.site, self.site.operands[1:3]
        if not site.spec.pages:
            return [site.keys_of(x, self.piece) for x in pools]
        page, place = (self._matrix(x)[0] for x in site.spec.pages[:2])
        return [x[page % x.size(0), site.key_head(self.piece), place % x.size(2)] for x in pools]

    def _normalise(self, logits: Tensor, sink: Tensor | None) -> None:
        spec, extras = self.site.spec, [] if sink is None else [sink[:, None].double()]
        if spec.jagged and spec.jagged.padding is not None:
            lacking = padded_extents(spec, self.site.operands)[3] - self.piece.keys
            extras += [torch.full_like(logits[:, :1], spec.jagged.padding + math.log(lacking))] if lacking else []
        peak = (logits := torch.cat([logits, *extras], 1)).amax(1)
        weights = logits.softmax(1).where(peak[:, None] != -math.inf, 0.0)
        self.is_plain = (peak.abs() <= self.precision.largest_logit) | (peak == -math.inf)
        self.weights = weights[:, : self.piece.keys]
        self.sink_weights = None if sink is None else weights[:, self.piece.keys]

    def restrict(self, rows: Tensor) -> None:
        """Leaves out all other rows, as if they had no key."""
        self.keep = self.keep & rows[:, None]
        self.weights, self.factors, self.used = (x.where(self.keep, 0) for x in (self.weights, self.factors, self.used))
        self.out = self.out.where(rows[:, None], 0.0)
        self.sink_weights = None if self.sink_weights is None else self.sink_weights.where(rows, 0.0)

    def backward(self, grad: Tensor, lse_grad: Tensor, learned: Sequence[int]) -> Slopes:
        of_used = self.precision.for_each_key(grad, self.v).where(self.keep, 0.0)
        of_logits, of_sink = of_used * self.factors, None
        if self.site.spec.softmax:
            delta = (of_logits * self.weights).sum(1) - lse_grad
            of_logits = self.weights * (of_logits - delta[:, None])
            of_sink = None if self.sink_weights is None else -delta * self.sink_weights
        of_gate = self.weights * of_used * self.drop
        return Slopes(self.shares(self.precision.stored(of_logits), of_gate, learned), of_sink)

    def shares(self, of_logits: Tensor, of_gate: Tensor, learned: Sequence[int]) -> dict[Expr, Tensor]:
        spec, before = self.site.spec, dict(self.block.values)
        self.block.values |= {LOGIT_GRAD: of_logits[None, None], GATE_GRAD: of_gate[None, None]}
        formulas = gradients(spec.score, spec.gate, tuple(learned))
        shares = {leaf: self._matrix(x).double().where(self.keep, 0.0) for leaf, x in formulas.items()}
        self.block.values = before
        return shares
