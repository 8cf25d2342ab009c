"""Calls SDPA's kernels as ordinary operators in the graph, so that PyTorch differentiates and compiles them."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat.symbols import hint
from ...runtime.provider import Offer, Provider, Rank, Refusal, Target, trains
from ...spec import AttentionSpec, Operands
from ...spec.expr import TRUE
from ..adapters import dense_bias
from ..adapters.bands import is_top_left_causal
from ..adapters.score_form import ScoreForm, accepted_score_form, read_softmax_form, with_nan_zeroed


class SdpaCall(NamedTuple):
    """In the order of SDPA's parameters."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    dropout: float
    causal: bool
    scale: float

    @property
    def is_grouped(self) -> bool:
        return bool(self.q.size(1) != self.k.size(1))


def checkpoint_refusal(operands: Operands, target: Target) -> Refusal | None:
    """SDPA's operators are tagged as random, and torch 2.13 fails on those in some checkpoints."""
    if target.checkpointed and not trains(operands):
        return Refusal("torch cannot compile its kernels inside a checkpoint that needs no gradient")
    if target.checkpointed and target.on_mesh and "2.12" <= torch.__version__ < "2.14":
        return Refusal("this torch cannot compile its kernels inside a checkpoint, in a graph with DTensors")
    return None


def needs_bias(spec: AttentionSpec, form: ScoreForm) -> bool:
    return not form.is_plain or not (spec.mask is TRUE or is_top_left_causal(spec.mask))


class Stock(Provider):
    """One of PyTorch's own kernels. It cannot check a result and redo it, so it makes its inputs safe beforehand."""

    name = "sdpa"
    may_be_unfused = False  # PyTorch's math kernel adds even a causal mask, which does not hide a NaN

    @property
    def key(self) -> str:
        return f"sdpa/{self.variant or 'public'}"

    @abstractmethod
    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        """This kernel's own conditions and rank, for a spec that SDPA can express."""

    @abstractmethod
    def attend(self, call: SdpaCall, target: Target) -> Tensor: ...

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if isinstance(form := read_softmax_form(spec, operands), Refusal):
            return form
        if refusal := dense_bias.refusal(spec, form, operands):
            return refusal
        if dense_bias.may_add_fills(form) and trains(operands):
            return Refusal("its gradients differ from eager's in a row that an added mask fills everywhere")
        if spec.dropout and target.shard is not None:
            return Refusal("its dropout would draw alike for every shard")
        if refusal := checkpoint_refusal(operands, target):
            return refusal
        if isinstance(offer := self.offer(spec, operands, target, needs_bias(spec, form)), Refusal):
            return offer
        if not needs_bias(spec, form):
            return replace(offer, skips=spec.mask is not TRUE)
        if dense_bias.is_too_large(dense_bias.logit_without_score(spec), operands):
            return Offer(Rank.NO_GAIN, "it would need the mask as a bias of over 2 GiB")
        return Offer(max(offer.rank, Rank.GENERAL), f"{offer.reason}, with the mask as a bias")

    def held_bytes(self, spec: AttentionSpec, operands: Operands) -> int:
        if spec.jagged or not needs_bias(spec, accepted_score_form(spec)):
            return 0
        return dense_bias.float32_bytes(dense_bias.logit_without_score(spec), operands)

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        form, (q, k, v) = accepted_score_form(spec), operands[:3]
        causal = spec.mask is not TRUE
        if needs_bias(spec, form):
            return with_nan_zeroed(spec, self._with_bias(spec, form, operands, target))
        if self.may_be_unfused and (causal or spec.zero_nan_rows):
            return with_nan_zeroed(spec, self._without_nan_inputs(spec, form, operands, target))
        return with_nan_zeroed(spec, self.attend(SdpaCall(q, k, v, None, spec.dropout, causal, form.scale), target))

    def _with_bias(self, spec: AttentionSpec, form: ScoreForm, operands: Operands, target: Target) -> Tensor:
        """Adding -inf does not hide a key that is NaN. So we zero such keys, and set the rows that see them to NaN."""
        (q, k, v), dense = operands[:3], dense_bias.build_dense_bias(spec, form, operands)
        blind = dense_bias.rows_that_ignore_their_query(spec, form, dense.peak, dense.filled, q, k)
        broken = _not_finite(k)
        bias = dense.bias.masked_fill(dense.hidden, -math.inf).type_as(q)
        seen = bias != -math.inf
        broken_by_head = broken[..., 0].repeat_interleave(q.size(1) // k.size(1), 1).to(q.dtype)
        spoilt = (torch.einsum("bhij,bhj->bhi", seen.to(q.dtype), broken_by_head)[..., None] > 0) & ~blind
        if spec.zero_nan_rows:  # these rows must not reach the kernel as NaN, or they would spoil all gradients
            spoilt = spoilt | (_not_finite(q) & ~dense.filled) | ~(dense.peak < math.inf)
            blind, bias = blind | spoilt, bias.masked_fill(~(dense.peak < math.inf), 0.0)
        unused = ~(seen & ~dense.filled).any((1, 2), keepdim=True).mT  # a finite key could overflow, too
        q, k = q.masked_fill(blind, 0.0), k.masked_fill(broken | unused, 0.0)
        out = self.attend(SdpaCall(q, k, v, bias, spec.dropout, False, form.scale), target)
        return out.masked_fill(spoilt, math.nan).masked_fill(dense.empty, 0.0)

    def _without_nan_inputs(self, spec: AttentionSpec, form: ScoreForm, operands: Operands, target: Target) -> Tensor:
        """Treats NaN keys as `_with_bias` does, for dense and causal attention without a bias."""
        (q, k, v), causal = operands[:3], spec.mask is not TRUE
        broken_queries, broken = _not_finite(q), _not_finite(k)
        queries, keys = (torch.arange(x.size(2), device=x.device)[:, None] for x in (q, k))
        first_broken = torch.where(broken, keys if causal else 0, torch.iinfo(keys.dtype).max).amin(2, keepdim=True)
        spoilt = broken_queries | (queries >= first_broken.repeat_interleave(q.size(1) // k.size(1), 1))
        q, k = q.masked_fill(broken_queries, 0.0), k.masked_fill(broken, 0.0)
        out = self.attend(SdpaCall(q, k, v, None, spec.dropout, causal, form.scale), target)
        return out.masked_fill(spoilt, math.nan)


def _not_finite(tokens: Tensor) -> Tensor:
    return ~tokens.detach().isfinite().all(-1, keepdim=True)


class Public(Stock):
    """For devices whose kernels only PyTorch knows, such as XPU and MPS."""

    may_be_unfused = True

    def runs_on(self, device: str) -> bool:
        return device not in ("cpu", "cuda", "npu")

    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer:
        return Offer(Rank.VENDOR, f"PyTorch picks its kernel for {target.device}")

    def attend(self, call: SdpaCall, target: Target) -> Tensor:
        q, k, v, bias, dropout, causal, scale = call
        return F.scaled_dot_product_attention(q, k, v, bias, dropout, causal, scale=scale, enable_gqa=call.is_grouped)


class Math(Stock):
    variant = "math"
    only_by_name = True
    may_be_unfused = True

    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer:
        return Offer(Rank.NO_GAIN, "PyTorch's math kernel holds the whole score matrix")

    def held_bytes(self, spec: AttentionSpec, operands: Operands) -> int:
        return 4 * math.prod(map(hint, operands.extents))

    def attend(self, call: SdpaCall, target: Target) -> Tensor:
        *positional, scale = call
        unfused = torch.ops.aten._scaled_dot_product_attention_math
        return unfused(*positional, scale=scale, enable_gqa=call.is_grouped)[0]
