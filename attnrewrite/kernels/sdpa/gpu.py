"""PyTorch's cuDNN, flash and memory-efficient kernels, on NVIDIA and AMD GPUs. Their ranks are measured on an H100."""

from __future__ import annotations

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda, cudnn

from ...compat import private
from ...runtime.provider import Offer, Rank, Refusal, Target, trains
from ...spec import AttentionSpec, Operands
from ...spec.expr import TRUE
from ..adapters.kernel_pair import ALIGNMENT
from ..adapters.limits import beyond_flash_backward, beyond_the_grid
from ..triton.choice import MIN_SCORES_FOR_DESCRIPTORS
from ..triton.codegen.build import has_gluon
from .stock import Stock

aten = torch.ops.aten
LAST_FAULTY_CUDNN = 9_15_00  # PyTorch avoids it too; see its issue 169849
TILE = 128  # about the side of a tile in these kernels
MANY_SCORES = 2**24  # below this, the libraries' cheaper launch outweighs a faster kernel
MOSTLY_EMPTY = Offer(Rank.GENERAL, "PyTorch's kernels leave most of a tile empty at these lengths")
OUTRUN = Offer(Rank.GENERAL, "cuDNN is slower than the generated kernel at these lengths")


class _OnGpu(Stock):
    @abstractmethod
    def rank(self, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal: ...

    def runs_on(self, device: str) -> bool:
        return device == "cuda"

    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        q, k, v = qkv = operands[:3]
        steps = [n for x in qkv for n in (x.storage_offset(), x.size(3), *x.stride()[:3])]
        aligned = all(private.guard(n % ALIGNMENT == 0) for n in steps)
        if not aligned or any(private.hint(n) == 0 for x in qkv for n in x.stride()):
            return Refusal(f"it needs rows that are aligned to {ALIGNMENT} elements and not broadcast")
        if refusal := beyond_the_grid(spec, operands):
            return refusal
        if trains(operands) and q.dtype == torch.float32:
            return Refusal("its float32 gradients on a GPU are far less precise than eager's when logits are large")
        if isinstance(offer := self.rank(operands, target, with_bias), Refusal):
            return offer
        if target.assumed:
            wide = q.dtype == torch.float32 or max(map(private.hint, (q.size(3), v.size(3)))) > 256
            return (
                Refusal("it takes half precision and head sizes of up to 256")
                if wide and self.variant != "efficient"
                else offer
            )
        if self.variant == "efficient":  # it gets the heads repeated
            k, v = (x[:, :1].expand(-1, q.size(1), -1, -1) for x in (k, v))
        causal = not with_bias and spec.mask is not TRUE
        params = cuda.SDPAParams(q, k, v, None, spec.dropout, causal, bool(q.size(1) != k.size(1)))
        if not getattr(cuda, f"can_use_{self.variant}_attention")(params):
            return Refusal("PyTorch does not offer it for this GPU, dtype and shape, or it is switched off")
        return offer

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        """At an odd address, these kernels crash or read wrong numbers. That goes for the output's gradient too."""
        if target.any_address:
            q, k, v = (x.clone() for x in operands[:3])
            out = super().call(spec, operands._replace(q=q, k=k, v=v), target, heads_last)
            return out * 1 if out.requires_grad else out  # the product's gradient is a new tensor
        out = super().call(spec, operands, target, heads_last)
        if out.requires_grad and not private.is_traced(out):
            out.register_hook(_realigned)
        return out


def _realigned(grad: Tensor | None) -> Tensor | None:
    return grad.clone() if grad is not None and grad.storage_offset() % ALIGNMENT else grad


def _is_large_on_hopper(operands: Operands, target: Target) -> bool:
    batch, heads, queries, keys = map(private.hint, operands.extents)
    return target.is_hopper and batch * heads * queries * keys >= MANY_SCORES


def _has_tiny_tiles(operands: Operands, target: Target) -> bool:
    return _is_large_on_hopper(operands, target) and max(map(private.hint, operands.extents[2:])) <= TILE // 2


def _is_outrun(spec: AttentionSpec, operands: Operands) -> bool:
    """Whether our Hopper kernels beat cuDNN on this dense or causal site. `python -m benchmarks.lengths` shows it."""
    (q, k, v), (batch, heads, queries, keys) = operands[:3], map(private.hint, operands.extents)
    dims, causal = {private.hint(x.size(3)) for x in (q, v)}, spec.mask is not TRUE
    large = batch * heads * queries * keys >= MIN_SCORES_FOR_DESCRIPTORS
    if not large or spec.dropout or dims not in ({64}, {128}) or queries != keys:
        return False
    if trains(operands):
        return private.hint(k.size(1)) == heads and keys <= (4096 if causal else 1024)
    return causal and keys >= 2048


def _expanded(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """With the aligned rows that the kernels need."""
    if bias is None:
        return None
    return F.pad(bias, (0, 16 - bias.size(3) % 16))[..., : bias.size(3)].expand(*q.shape[:3], -1)


class Cudnn(_OnGpu):
    variant = "cudnn"

    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        offer = super().offer(spec, operands, target, with_bias)
        first = isinstance(offer, Offer) and offer.rank is Rank.VENDOR and target.is_hopper and not target.assumed
        return OUTRUN if first and _is_outrun(spec, operands) and has_gluon() else offer

    def rank(self, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        if target.deterministic:
            return Refusal("cuDNN is not deterministic")
        if not target.assumed and (cudnn.version() or 0) <= LAST_FAULTY_CUDNN:
            return Refusal("cuDNN up to 9.15.0 has a known fault at lengths that are no multiple of 128")
        if trains(operands) and operands.k.size(2) % 128 == 64:  # pytorch issue 196678
            return Refusal("cuDNN's backward pass has a known fault where the key length is 64 modulo 128")
        if not all(private.is_static(n) for x in operands[:3] for n in x.shape):
            return Offer(Rank.NO_GAIN, "cuDNN builds a plan for each new shape")
        if with_bias or (target.capability or (0, 0))[0] not in (9, 10):
            return Offer(Rank.NO_GAIN, "cuDNN is not known to win here")
        if _has_tiny_tiles(operands, target):
            return MOSTLY_EMPTY
        return Offer(Rank.VENDOR, "cuDNN is tuned for dense and causal attention on this GPU")

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float
    ) -> Tensor:
        op = aten._scaled_dot_product_cudnn_attention
        return op(q, k, v, _expanded(bias, q), True, dropout, causal, scale=scale)[0]


class Flash(_OnGpu):
    variant = "flash"

    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        offer = super().offer(spec, operands, target, with_bias)
        return offer if isinstance(offer, Refusal) else beyond_flash_backward(spec, operands) or offer

    def rank(self, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        if with_bias:
            return Refusal("PyTorch's flash kernel takes no mask or bias")
        if _has_tiny_tiles(operands, target):
            return MOSTLY_EMPTY
        if _is_large_on_hopper(operands, target) and private.hint(operands.q.size(2)) > TILE:  # else it splits the keys
            return Offer(Rank.GENERAL, "PyTorch's flash kernel does not use Hopper's matrix instructions")
        return Offer(Rank.VENDOR, "PyTorch's flash kernel is tuned for dense and causal attention")

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float
    ) -> Tensor:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)[0]


class Efficient(_OnGpu):
    variant = "efficient"

    def rank(self, operands: Operands, target: Target, with_bias: bool) -> Offer:
        wide_single = operands.q.dtype == torch.float32 and private.hint(operands.q.size(3)) > 128
        rank = Rank.VENDOR if wide_single else Rank.GENERAL
        return Offer(rank, "PyTorch's memory-efficient kernel takes this dtype and head size")

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float
    ) -> Tensor:
        if q.size(1) != k.size(1):
            k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
        op = aten._scaled_dot_product_efficient_attention
        return op(q, k, v, _expanded(bias, q), True, dropout, causal, scale=scale)[0]
