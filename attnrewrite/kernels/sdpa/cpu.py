"""PyTorch's CPU flash kernel.

It takes a mask only as an added bias, and saves one logsumexp for each row. That differs from eager in a row that is
masked everywhere, where a masked key or bias is NaN, and in the gradients of large scores. The logsumexp shows all
three at no cost, and `tiled` then computes the call again.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.calls import Call, Gradients
from ...runtime.fused import FusedProvider
from ...runtime.provider import Offer, Rank, Refusal, Target, learned_slots, trains
from ...spec import AttentionSpec, Operands, masks
from ...spec import algebra as al
from ...spec.evaluate import Block
from ...spec.expr import KEY, QUERY, TRUE, Expr, const, find
from .. import tiled
from ..adapters.dense_bias import float32_bytes, is_too_large
from ..adapters.score_form import accepted_score_form, read_softmax_form
from ..common import processor
from .stock import checkpoint_refusal

aten = torch.ops.aten
LOWEST = const(torch.finfo(torch.float32).min)
# Beyond these, the rounding of the logsumexp shows in the gradients.
PRECISE_LOGSUMEXP = {torch.float32: 256.0, torch.float16: 1e3, torch.bfloat16: 1e3}


@dataclass(frozen=True)
class _FlashForm:
    """`softmax(scale * q . k + bias)`, which is the spec in every row whose logsumexp exceeds `floor`."""

    scale: float
    causal: bool
    bias: Expr
    floor: float


@lru_cache(maxsize=1024)
def _flash_form(spec: AttentionSpec) -> _FlashForm:
    form, (band, rest) = accepted_score_form(spec), masks.split_band(spec.mask)
    causal = band == masks.Band(high=const(0))
    keep = al.and_(rest if causal else spec.mask, form.keep)
    fill, bias = max(form.fill, masks.HIGHEST_FILL if spec.fill_dtype else -math.inf), form.bias
    floor = -PRECISE_LOGSUMEXP[torch.float32] if _is_added_in_steps(bias, spec.score) else -math.inf
    if causal and bias.uses(QUERY) and bias.uses(KEY):  # the kernel adds it above the diagonal too, where it may be NaN
        bias = al.where(al.le(KEY, QUERY), bias, al.ZERO)
    if keep is TRUE and fill == -math.inf:
        return _FlashForm(form.scale, causal, bias, floor)
    bias = al.where(keep, al.apply("maximum", bias, LOWEST), LOWEST)
    return _FlashForm(form.scale, causal, bias, max(floor, max(masks.VOID / 2, fill) + masks.UNDERFLOW))


def _is_added_in_steps(bias: Expr, score: Expr) -> bool:
    """As in `scores + bias + mask`. Summed first, the terms round otherwise in a row that the mask fills everywhere."""
    return bias is not al.ZERO and not any(bias in x.args for x in find("add", score))


class CpuFlash(FusedProvider):
    name, variant = "sdpa", "flash"
    statistics = 1

    def runs_on(self, device: str) -> bool:
        return device == "cpu"

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if isinstance(refusal := read_softmax_form(spec, operands), Refusal):
            return refusal
        if spec.dropout or learned_slots(operands):
            return Refusal("its CPU kernel has no dropout and no gradient for a bias")
        if (form := _flash_form(spec)).bias is al.ZERO:
            rank = Rank.VENDOR if processor.favours_sdpa(operands, form.causal) else Rank.GENERAL
            return Offer(rank, "PyTorch's CPU flash kernel covers dense and causal attention", form.causal)
        if is_too_large(form.bias, operands):
            return Offer(Rank.NO_GAIN, "PyTorch's CPU flash kernel would need the mask as a bias of over 2 GiB")
        no_gain = processor.too_tiny(spec, operands) or processor.lone_queries(operands)
        return no_gain or Offer(Rank.GENERAL, "PyTorch's CPU flash kernel takes the mask as a bias")

    def held_bytes(self, spec: AttentionSpec, operands: Operands) -> int:
        return 0 if (bias := _flash_form(spec).bias) is al.ZERO else float32_bytes(bias, operands)

    def confines_nan(self, spec: AttentionSpec) -> bool:
        return True

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        form = _flash_form(spec)
        needs_no_check = form.bias is al.ZERO and not (spec.zero_nan_rows or spec.confines_nan or trains(operands))
        if needs_no_check and not checkpoint_refusal(operands, target):
            return _flash(operands, form, [])[0]
        return super().call(spec, operands, target, heads_last)

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        if (form := _flash_form(spec)).bias is al.ZERO:
            return []
        bias = Block.whole(operands.extents, operands.tensors, operands.sizes, operands.q.device)(form.bias)
        return [bias.expand(-1, -1, -1, operands.k.size(2)).contiguous()]

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        form = _flash_form(call.spec)
        result, lse = _flash(call.operands, form, call.summaries)
        inexact = not (lse > form.floor).all()
        stats[:, :, 0] = torch.inf if inexact else lse  # infinity sends the backward pass to `tiled` too
        if inexact:
            tiled.forward(call, out)
        else:
            out.copy_(result)
        tiled.confine_output(call, out)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        form, lse = _flash_form(call.spec), stats[:, :, 0]
        if not (lse.abs() <= PRECISE_LOGSUMEXP[out.dtype]).all():
            return tiled.TILED.backward(call, out, stats, grad, into)
        padded = _padded(grad, *call.operands[:3], out)
        options = {"attn_mask": call.summaries[0] if call.summaries else None, "scale": form.scale}
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(*padded, lse, 0.0, form.causal, **options)
        for target, result in zip(into[:3], grads, strict=True):
            target.copy_(result[..., : target.size(3)])
        tiled.confine_gradients(call, grad, into)


def _flash(operands: Operands, form: _FlashForm, bias: list[Tensor]) -> tuple[Tensor, Tensor]:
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
