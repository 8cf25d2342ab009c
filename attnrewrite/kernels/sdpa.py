"""PyTorch's own fused kernels.

They take a mask only as an added bias, and keep one logsumexp a row. That differs from eager in rows without
an ordinary key, and where a masked key is NaN. On the CPU the logsumexp shows such rows at no cost, and the
call is redone by the tiled kernel. On a GPU that look would stall the host, so masks go elsewhere.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import private
from ..spec import AttentionSpec, Operands, masks
from ..spec import algebra as al
from ..spec.evaluate import Block
from ..spec.expr import SCORE, TRUE, Expr, const
from ..spec.pairs import extents_of
from . import sdpa_cuda, tiled
from .fused import Call, FusedProvider, Gradients
from .provider import Offer, Rank, Refusal, Target, learned_slots, trains

aten = torch.ops.aten
LOWEST = const(torch.finfo(torch.float32).min)
MAX_BIAS = 2**29  # elements
PRECISE_LOGSUMEXP = 1e3  # beyond this, its rounding shows in the gradients


@dataclass(frozen=True)
class _Form:
    """`softmax(scale * q . k + bias)`, which is the spec in every row whose logsumexp exceeds `floor`."""

    scale: float
    causal: bool
    bias: Expr
    floor: float | None


@lru_cache(maxsize=1024)
def _form(spec: AttentionSpec) -> _Form | None:
    band, rest = masks.split_band(spec.mask)
    causal = band == masks.Band(high=const(0))
    keep, score, fill = _strip_fills(spec.score)
    keep, fill = al.and_(rest if causal else spec.mask, keep), max(fill, masks.FAINT if spec.fill_dtype else -math.inf)
    core, bias = masks.split_bias(score)
    scale, product = masks.factor(core)
    if product is not SCORE or keep.uses(SCORE):
        return None
    if keep is TRUE and fill == -math.inf:
        return _Form(scale, causal, bias, None)
    bias = al.where(keep, al.apply("maximum", bias, LOWEST), LOWEST)
    return _Form(scale, causal, bias, max(masks.VOID / 2, fill) + masks.UNDERFLOW)


def _strip_fills(x: Expr) -> tuple[Expr, Expr, float]:
    """Where no fill replaces the score, the score there, and the highest fill."""
    if x.op in ("where", "maximum", "clamp_min") and masks.is_fill(x.args[-1]):
        cond, inner = x.args[:2] if x.op == "where" else (TRUE, x.args[0])
        keep, score, fill = _strip_fills(inner)
        return al.and_(cond, keep), score, max(fill, x.args[-1].value)
    core, bias = masks.split_bias(x)
    if bias is not al.ZERO and core.op == "where":
        keep, score, fill = _strip_fills(core)
        if fill <= masks.VOID:
            return keep, al.add(score, bias), fill
    return TRUE, x, -math.inf


class Sdpa(FusedProvider):
    name = "sdpa"
    statistics = 1

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        form = _form(spec)
        if not spec.softmax or operands.sink is not None or spec.gate is not al.ONE:
            return Refusal("it computes a plain softmax, without sinks or gates")
        if form is None:
            return Refusal("it takes only a fixed positive scale and an added bias on the scores")
        if target.device == "cpu":
            if spec.dropout or learned_slots(operands):
                return Refusal("its CPU kernel has no dropout and no gradient for a bias")
            if form.bias is al.ZERO:
                return Offer(Rank.VENDOR, "PyTorch's CPU flash kernel covers dense and causal attention", form.causal)
            if math.prod(map(private.hint, extents_of(form.bias, operands.extents))) > MAX_BIAS:
                return Offer(Rank.NO_GAIN, "PyTorch's CPU flash kernel would need the mask as a bias of over 2 GiB")
            return Offer(Rank.GENERAL, "PyTorch's CPU flash kernel takes the mask as a bias")
        if target.device != "cuda":
            return Refusal(f"it has no fused kernel that is known to meet the contract on {target.device}")
        if form.bias is not al.ZERO or spec.zero_nan_rows:
            return Refusal("with a mask or bias, its GPU kernels differ from eager on fully masked rows and NaN keys")
        if _is_idle_checkpoint(operands, target):
            return Refusal("torch cannot compile its GPU kernels inside a checkpoint that needs no gradient")
        backend = sdpa_cuda.choose_backend(operands, form.causal, spec.dropout, target)
        if isinstance(backend, Refusal):
            return backend
        return replace(sdpa_cuda.offer(backend, operands, target), skips=form.causal)

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        form = _form(spec)
        assert form is not None
        if target.device == "cuda":
            backend = sdpa_cuda.choose_backend(operands, form.causal, spec.dropout, target)
            assert isinstance(backend, str)
            return sdpa_cuda.call(backend, operands, form.scale, form.causal, spec.dropout)
        if form.bias is al.ZERO and not spec.zero_nan_rows and not _is_idle_checkpoint(operands, target):
            return _flash(operands, form, [])[0]
        return super().call(spec, operands, target, heads_last)

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        form = _form(spec)
        assert form is not None
        bias = Block.whole(operands.extents, operands.tensors, operands.sizes, operands.q.device)(form.bias)
        return [bias.expand(-1, -1, -1, operands.k.size(2)).contiguous()]

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        form = _form(call.spec)
        assert form is not None
        result, lse = _flash(call.operands, form, call.summaries)
        inexact = (call.spec.zero_nan_rows and lse.isnan().any()) or (form.floor and not (lse > form.floor).all())
        stats[:, :, 0] = torch.inf if inexact else lse
        if inexact:
            tiled.forward(call, out)
        else:
            out.copy_(result)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        form, lse = _form(call.spec), stats[:, :, 0]
        assert form is not None
        if not (lse.abs() <= PRECISE_LOGSUMEXP).all():
            return tiled.backward(call, grad, into)
        padded = _padded(grad, *call.operands[:3], out)
        options = {"attn_mask": call.summaries[0], "scale": form.scale}
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(*padded, lse, 0.0, form.causal, **options)
        for target, result in zip(into[:3], grads, strict=True):
            target.copy_(result[..., : target.size(3)])


def _is_idle_checkpoint(operands: Operands, target: Target) -> bool:
    """SDPA's operators are tagged as random, and torch 2.13 rejects those in a checkpoint of an inference graph."""
    return target.checkpointed and not trains(operands)


def _flash(operands: Operands, form: _Form, bias: list[Tensor]) -> tuple[Tensor, Tensor]:
    options = {"attn_mask": bias[0] if bias else None, "scale": form.scale}
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*_padded(*operands[:3]), 0.0, form.causal, **options)
    return out if out.size(3) == operands.v.size(3) else out[..., : operands.v.size(3)], lse


def _padded(*tensors: Tensor) -> list[Tensor]:
    """The CPU kernel wants one head size, and rows that lie together and apart from each other in memory."""
    dim = max(x.size(3) for x in tensors)
    tensors = tuple(F.pad(x, (0, dim - x.size(3))) if x.size(3) < dim else x for x in tensors)
    return [
        x if x.stride(3) == 1 and x.stride(2) >= dim else x.clone(memory_format=torch.contiguous_format)
        for x in tensors
    ]
