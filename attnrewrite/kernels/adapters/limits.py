"""Sizes and settings at which NVIDIA's and FlashAttention's kernels fail, though PyTorch's own checks let them through.

A dynamic size gets a guard, so that a call past a limit is compiled again and goes to another kernel.
"""

from __future__ import annotations

from ...compat.sdpa import flash_override
from ...compat.symbols import guard, hint
from ...runtime.provider import Refusal, trains
from ...spec import AttentionSpec, Operands
from ...spec.evaluate import padded_extents

MAX_GRID_AXIS = 65_535  # the batch and the heads each take one of the two short axes of a CUDA grid
MAX_INDEX = 2**31 - 1
ROW_BLOCK, FEATURE_BLOCK = 128, 32  # FlashAttention pads its sum of dQ to multiples of these


def replaced_flash() -> Refusal | None:
    """The overrides raise on dropout, on other GPUs than theirs, and on whatever their package refuses.

    `flash_attn` calls those packages itself, within their limits.
    """
    if name := flash_override():
        return Refusal(f"`activate_flash_attention_impl` has replaced it with {name}, which raises on many calls")
    return None


def beyond_the_grid(spec: AttentionSpec, operands: Operands) -> Refusal | None:
    if all(guard(n <= MAX_GRID_AXIS) for n in padded_extents(spec, operands)[:2]):
        return None
    return Refusal(f"it takes a batch, and a number of heads, of up to {MAX_GRID_AXIS:,}")


def beyond_flash_backward(spec: AttentionSpec, operands: Operands) -> Refusal | None:
    """Its backward pass indexes the sum of dQ with 32 bits. Packed sequences are padded one by one."""
    batch, heads = padded_extents(spec, operands)[:2]
    rows = operands.q.size(0) * operands.q.size(2) + batch * ROW_BLOCK
    features = -(-hint(operands.q.size(3)) // FEATURE_BLOCK) * FEATURE_BLOCK
    if not trains(operands) or guard(rows * heads * features <= MAX_INDEX):
        return None
    return Refusal("its backward pass overflows once the queries, with their padding, have 2^31 elements")
