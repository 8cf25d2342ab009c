"""Asks PyTorch which kernels stand behind `scaled_dot_product_attention`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, _registry

from .dispatch import without_dispatch_modes
from .dynamo import recompile_unless_none
from .symbols import hint


def flash_override() -> str | None:
    """What `activate_flash_attention_impl` has put behind PyTorch's flash operators, such as "FA4".

    If nothing, a graph that is being compiled is compiled again once something is.
    """
    if (name := _registry.current_flash_attention_impl()) is None:
        recompile_unless_none(_registry, "_FLASH_ATTENTION_ACTIVE")
    return name


def chooses_math_on_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    """The tensors may be fake, and get no guard. PyTorch answers only for real ones, so it gets one row of each."""

    def layout_of(x: Tensor) -> tuple[list[int], int, bool]:
        return [hint(n) for n in x.shape], hint(x.stride(-1)) if x.ndim else 1, x.requires_grad

    def stand_in(shape: list[int], step: int, requires_grad: bool) -> Tensor:
        strides = [0] * (len(shape) - 1) + [min(step, 2)] * bool(shape)
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", requires_grad=requires_grad)

    layouts, dtype = [layout_of(x) for x in (query, key, value, attn_mask) if x is not None], query.dtype
    rate = hint(dropout_p) or 0.0
    with without_dispatch_modes():
        q, k, v, *mask = (stand_in(*x) for x in layouts)
        choice = torch._fused_sdp_choice(q, k, v, mask[0] if mask else None, rate, enable_gqa=bool(enable_gqa))
    return choice == SDPBackend.MATH.value
