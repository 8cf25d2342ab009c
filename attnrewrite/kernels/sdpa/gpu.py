"""PyTorch's cuDNN, flash and memory-efficient kernels, on NVIDIA and AMD GPUs. Their ranks are measured on an H100."""

from __future__ import annotations

import os
from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda, cudnn

from ...compat.fakes import is_traced
from ...compat.symbols import always, guard, hint, is_static
from ...runtime import packages
from ...runtime.provider import Offer, Rank, Refusal, Target, trains
from ...runtime.speeds import Pace, Speed
from ...spec import AttentionSpec, Operands
from ...spec.expr import TRUE
from ..adapters.kernel_pair import ALIGNMENT
from ..adapters.large_scores import CHECKED_BACKWARD, SPLITS, UNREPEATABLE, splits_keys
from ..adapters.limits import beyond_flash_backward, beyond_the_grid, replaced_flash
from ..adapters.score_form import accepted_score_form
from .stock import SdpaCall, Stock, needs_bias
from .training import Trainings, Vendor

aten = torch.ops.aten
LAST_FAULTY_CUDNN = 9_15_00  # PyTorch avoids it too; see its issue 169849
CUDNN_DROPOUT_STEPS = 16  # some of its kernels round the rate to a multiple of 1/16; see PyTorch's PR 174245
TILE = 128  # about the side of a tile in these kernels
MANY_SCORES = 2**24  # below this, the libraries' cheaper launch outweighs a faster kernel
SAFE_BIAS = 40.0  # microseconds for a call with the launches that build its bias and look for NaN
EFFICIENT_WITH_WIDE_HEADS = Speed(Pace(90), Pace(23))
MOSTLY_EMPTY = Offer(Rank.GENERAL, "PyTorch's kernels leave most of a tile empty at these lengths")


class _OnGpu(Stock, Vendor):
    def __init__(self) -> None:
        super().__init__()
        self._training = Trainings(self)

    @abstractmethod
    def rank(self, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal: ...

    def runs_on(self, device: str) -> bool:
        return device == "cuda"

    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        q, k, v = qkv = operands[:3]
        if target.is_before_ampere and (self.variant != "efficient" or q.dtype == torch.bfloat16):
            return Refusal("before sm_80 there is only the efficient kernel, and not for bfloat16")
        steps = [n for x in qkv for n in (x.storage_offset(), x.size(3), *x.stride()[:3])]
        aligned = all(guard(n % ALIGNMENT == 0) for n in steps)
        if not aligned or any(hint(n) == 0 for x in qkv for n in x.stride()):
            return Refusal(f"it needs rows that are aligned to {ALIGNMENT} elements and not broadcast")
        if refusal := beyond_the_grid(spec, operands):
            return refusal
        if trains(operands) and q.dtype == torch.float32:
            return Refusal("its float32 gradients on a GPU are far less precise than eager's when logits are large")
        if isinstance(offer := self.rank(operands, target, with_bias), Refusal):
            return offer
        offer = UNREPEATABLE if spec.dropout and trains(operands) else offer
        if target.assumed:
            wide = q.dtype == torch.float32 or max(map(hint, (q.size(3), v.size(3)))) > 256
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
        if out.requires_grad and not is_traced(out):
            out.register_hook(_realigned)
        return out

    def attend(self, call: SdpaCall, target: Target) -> Tensor:
        q, k, v, bias, dropout, causal, scale = call
        if dropout or not trains(Operands(q, k, v, None, [], [])):
            return self.forward(*call)[0]
        return self._training.attend(q, k, v, bias, causal, scale, target)


def _realigned(grad: Tensor | None) -> Tensor | None:
    return grad.clone() if grad is not None and grad.storage_offset() % ALIGNMENT else grad


def _is_large_on_hopper(operands: Operands, target: Target) -> bool:
    batch, heads, queries, keys = map(hint, operands.extents)
    return target.is_hopper and (target.lengths_vary or batch * heads * queries * keys >= MANY_SCORES)


def _has_tiny_tiles(operands: Operands, target: Target) -> bool:
    return _is_large_on_hopper(operands, target) and max(map(hint, operands.extents[2:])) <= TILE // 2


def _expanded(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """With the aligned rows that the kernels need."""
    if bias is None:
        return None
    return F.pad(bias, (0, 16 - bias.size(3) % 16))[..., : bias.size(3)].expand(*q.shape[:3], -1)


def _cudnn_version() -> int:
    """0 if it cannot be used. PyTorch raises for a build that does not fit, and from 9.11 on beside a V100."""
    try:
        return cudnn.version() or 0
    except RuntimeError:
        return 0


def _pytorch_prefers_cudnn(target: Target) -> bool:
    """As its `check_prefer_cudnn_attention` does, at a version without the known fault."""
    major, minor = target.capability or (0, 0)
    is_tuned = major in (9, 10) and (minor in (0, 3) or packages.release(torch.version.cuda or "") >= (13,))
    return is_tuned and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"


class Cudnn(_OnGpu):
    variant = "cudnn"

    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        if spec.dropout * CUDNN_DROPOUT_STEPS % 1:
            return Refusal(f"cuDNN may round the rate of dropout to a multiple of 1/{CUDNN_DROPOUT_STEPS}")
        return super().offer(spec, operands, target, with_bias)

    def rank(self, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        if target.deterministic:
            return Refusal("cuDNN is not deterministic")
        if not target.assumed and _cudnn_version() <= LAST_FAULTY_CUDNN:
            return Refusal("it needs a working cuDNN after 9.15.0, which faults at lengths that are no multiple of 128")
        if trains(operands) and operands.k.size(2) % 128 == 64:  # pytorch issue 196678
            return Refusal("cuDNN's backward pass has a known fault where the key length is 64 modulo 128")
        if target.lengths_vary or not all(is_static(n) for x in operands[:3] for n in x.shape):
            return Offer(Rank.NO_GAIN, "cuDNN builds a plan for each new shape")
        if with_bias or not _pytorch_prefers_cudnn(target):
            return Offer(Rank.NO_GAIN, "cuDNN is not known to win here")
        if _has_tiny_tiles(operands, target):
            return MOSTLY_EMPTY
        return Offer(Rank.VENDOR, "cuDNN is tuned for dense and causal attention on this GPU")

    def speed(self, spec: AttentionSpec, operands: Operands) -> Speed:
        backward = Pace(320, 1.7, microseconds=CHECKED_BACKWARD)
        return Speed(Pace(550, 0.42), backward, splits_keys=hint(operands.q.size(2)) == 1)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        op = aten._scaled_dot_product_cudnn_attention.default
        return op(q, k, v, _expanded(bias, q), True, dropout, causal, scale=scale)

    def backward(self, tensors: list[Tensor], bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, ...]:
        grad, q, k, v, out, lse = tensors
        op, seed = aten._scaled_dot_product_cudnn_attention_backward.default, q.new_empty((), dtype=torch.int64)
        unpacked = None, None, q.size(2), k.size(2)
        return op(
            grad, q, k, v, out, lse[..., None], seed, seed, _expanded(bias, q), *unpacked, 0.0, causal, scale=scale
        )


class Flash(_OnGpu):
    variant = "flash"

    def offer(self, spec: AttentionSpec, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        offer = super().offer(spec, operands, target, with_bias)
        return (
            offer if isinstance(offer, Refusal) else replaced_flash() or beyond_flash_backward(spec, operands) or offer
        )

    def rank(self, operands: Operands, target: Target, with_bias: bool) -> Offer | Refusal:
        if with_bias:
            return Refusal("PyTorch's flash kernel takes no mask or bias")
        if _has_tiny_tiles(operands, target):
            return MOSTLY_EMPTY
        if _is_large_on_hopper(operands, target):
            reason = "PyTorch's flash kernel does not use Hopper's matrix instructions"
            return Offer(Rank.GENERAL, reason, imprecise=splits_keys(operands, always))
        if target.capability and splits_keys(operands):
            return SPLITS
        return Offer(Rank.VENDOR, "PyTorch's flash kernel is tuned for dense and causal attention")

    def speed(self, spec: AttentionSpec, operands: Operands) -> Speed:
        return Speed(Pace(330, 0.8), Pace(200, 2.7, microseconds=CHECKED_BACKWARD))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        return aten._scaled_dot_product_flash_attention.default(q, k, v, dropout, causal, scale=scale)

    def backward(self, tensors: list[Tensor], bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, ...]:
        _, q, k, *_ = tensors
        op, seed = aten._scaled_dot_product_flash_attention_backward.default, q.new_empty(2, dtype=torch.int64)
        return op(*tensors, None, None, q.size(2), k.size(2), 0.0, causal, seed, seed, scale=scale)


class Efficient(_OnGpu):
    variant = "efficient"
    row_multiple = 1 if torch.version.hip else 32

    def rank(self, operands: Operands, target: Target, with_bias: bool) -> Offer:
        wide_single = operands.q.dtype == torch.float32 and hint(operands.q.size(3)) > 128
        rank = Rank.VENDOR if wide_single else Rank.GENERAL
        return Offer(rank, "PyTorch's memory-efficient kernel takes this dtype and head size")

    def speed(self, spec: AttentionSpec, operands: Operands) -> Speed:
        if operands.q.dtype == torch.float32:
            forward, backward = Pace(26), Pace(26)
        elif max(hint(x.size(3)) for x in (operands.q, operands.v)) > 128:
            forward, backward = EFFICIENT_WITH_WIDE_HEADS[:2]
        else:
            forward, backward = Pace(140, 1.5), Pace(110, 5.0, microseconds=CHECKED_BACKWARD)
        if needs_bias(spec, accepted_score_form(spec)):
            forward = forward._replace(microseconds=SAFE_BIAS)
        return Speed(forward, backward)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        op = aten._scaled_dot_product_efficient_attention.default
        return op(q, *_repeated(q, k, v), _expanded(bias, q), True, dropout, causal, scale=scale)

    def backward(self, tensors: list[Tensor], bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, ...]:
        grad, q, k, v, out, lse = tensors
        op, seed = aten._scaled_dot_product_efficient_attention_backward.default, q.new_empty((), dtype=torch.int64)
        out, wanted = out.transpose(1, 2).contiguous().transpose(1, 2), [True, True, True, False]  # as it wrote it
        given = grad, q, *_repeated(q, k, v), _expanded(bias, q), out, lse, seed, seed
        dq, dk, dv, _ = op(*given, 0.0, wanted, causal, scale=scale)
        return dq, *(x if x.size(1) == k.size(1) else x.unflatten(1, (k.size(1), -1)).sum(2) for x in (dk, dv))


def _repeated(q: Tensor, *shared: Tensor) -> list[Tensor]:
    return [x if x.size(1) == q.size(1) else x.repeat_interleave(q.size(1) // x.size(1), 1) for x in shared]
