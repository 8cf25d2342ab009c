"""PyTorch's cuDNN, flash and memory-efficient kernels, for dense and top-left causal attention."""

from __future__ import annotations

import torch
from torch.backends import cuda

from .. import private
from ..spec import Operands
from .provider import Offer, Rank, Refusal, Target, trains

aten = torch.ops.aten
STRENGTHS = {
    "cudnn": "cuDNN is tuned for dense and causal attention on this GPU",
    "flash": "PyTorch's flash kernel is tuned for dense and causal attention",
    "efficient": "PyTorch's memory-efficient kernel takes this dtype and head size",
}
TILE = 128  # about the side of a tile in these kernels
MANY_SCORES = 2**24  # below this, the libraries' cheaper launch outweighs a faster kernel


def offer(backend: str, operands: Operands, target: Target) -> Offer:
    """The exceptions are measured on an H100."""
    batch, heads, queries, keys = map(private.hint, operands.extents)
    if backend == "efficient":
        wide_single = operands.q.dtype == torch.float32 and private.hint(operands.q.size(3)) > 128
        return Offer(Rank.VENDOR if wide_single else Rank.GENERAL, STRENGTHS[backend])
    if batch * heads * queries * keys >= MANY_SCORES and target.capability and target.capability[0] == 9:
        if max(queries, keys) <= TILE // 2:
            return Offer(Rank.GENERAL, "PyTorch's kernels leave most of a tile empty at these lengths")
        if backend == "flash" and queries > TILE:  # with fewer, it wins by splitting the keys
            return Offer(Rank.GENERAL, "PyTorch's flash kernel does not use Hopper's matrix instructions")
    return Offer(Rank.VENDOR, STRENGTHS[backend])


def choose_backend(operands: Operands, causal: bool, dropout: float, target: Target) -> str | Refusal:
    q, k, v = qkv = operands[:3]
    steps = [private.hint(n) for x in qkv for n in (x.storage_offset(), x.size(3), *x.stride()[:3])]
    if any(n % 8 for n in steps) or any(private.hint(n) == 0 for x in qkv for n in x.stride()):
        return Refusal("its GPU kernels need rows that are aligned to 8 elements and not broadcast")
    train = trains(operands)
    if train and q.dtype == torch.float32:
        return Refusal("its float32 gradients on a GPU are far less precise than eager's when logits are large")
    params = cuda.SDPAParams(q, k, v, None, dropout, causal, q.size(1) != k.size(1))
    static = all(private.is_static(n) for x in qkv for n in x.shape)  # cuDNN builds a plan for each new shape
    risky_tail = static and k.size(2) % 128 == 64 and train  # pytorch issue 196678
    hopper = target.capability is not None and target.capability >= (9, 0)
    if hopper and static and not risky_tail and not target.deterministic and cuda.can_use_cudnn_attention(params):
        return "cudnn"
    if cuda.can_use_flash_attention(params):
        return "flash"
    if cuda.can_use_efficient_attention(params):
        return "efficient"
    return Refusal("none of cuDNN, flash and efficient takes these shapes, or they are switched off")


def call(backend: str, operands: Operands, scale: float, causal: bool, dropout: float) -> torch.Tensor:
    q, k, v = operands[:3]
    if backend == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)[0]
    op = (
        aten._scaled_dot_product_cudnn_attention if backend == "cudnn" else aten._scaled_dot_product_efficient_attention
    )
    return op(q, k, v, None, True, dropout, causal, scale=scale)[0]
