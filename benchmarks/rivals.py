"""The calls that an expert would write, by name. One that needs a package or a GPU is left out without it.

They take `[batch, heads, tokens, features]`. Block masks and offsets are built here, outside the timed region.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from benchmarks import older_gpus

if older_gpus.stands_in():
    older_gpus.hold_rivals_back()

Attention = Callable[..., Tensor]  # of q, k, v and any learned tensors
Rivals = dict[str, Attention]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def has_flash_4(q: Tensor) -> bool:
    return q.is_cuda and not older_gpus.stands_in() and bool(find_spec("flash_attn") and find_spec("flash_attn.cute"))


def sdpa(device: str, **options: Any) -> Rivals:
    """With `attn_mask=None`, each call brings its own mask."""
    has_mask, fixed = "attn_mask" in options, options.pop("attn_mask", None)

    def using(backend: SDPBackend) -> Attention:
        def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = fixed) -> Tensor:
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(q, k, v, mask, **options)

        return call

    on_a_gpu = [*["cudnn"] * (not older_gpus.stands_in()), "efficient", *["flash"] * (not has_mask)]
    names = ["flash"] if device == "cpu" else on_a_gpu
    return {name: using(getattr(SDPBackend, f"{name.upper()}_ATTENTION")) for name in names}


def on_flex_backends(q: Tensor, call: Attention) -> Rivals:
    """`call` passes its keywords on to FlexAttention."""
    rivals = {"flex": lambda *inputs: call(*inputs)}
    if has_flash_4(q):
        rivals["flex_on_fa4"] = lambda *inputs: call(*inputs, kernel_options={"BACKEND": "FLASH"})
    return {name: torch.compile(fn, dynamic=False) for name, fn in rivals.items()}


def flex(q: Tensor, keep: MaskMod, keys: int = 0, batch: int | None = None, **options: Any) -> Rivals:
    """`batch` is for a mask that differs between sequences."""
    blocks = create_block_mask(keep, batch, None, q.size(2), keys or q.size(2), device=q.device)
    return on_flex_backends(q, lambda *qkv, **backend: flex_attention(*qkv, block_mask=blocks, **options, **backend))


def flex_with_bias(q: Tensor) -> Rivals:
    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, **backend: Any) -> Tensor:
        return flex_attention(q, k, v, score_mod=lambda s, b, h, i, j: s + bias[0, h, i, j], **backend)

    return on_flex_backends(q, call)


def flex_with_sinks(q: Tensor, keep: MaskMod) -> Rivals:
    def call(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        out, aux = flex_attention(q, k, v, block_mask=blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return (out * (aux.lse - sink[:, None]).sigmoid().unsqueeze(-1)).type_as(out)

    blocks = create_block_mask(keep, None, None, q.size(2), q.size(2), device=q.device)
    return {"flex": torch.compile(call, dynamic=False)}


def into_boxes(x: Tensor, grid: Sequence[int], box: Sequence[int]) -> Tensor:
    """Reorders the tokens of a grid, on axis 2, so that those of each box are adjacent."""
    digits = [n for size, side in zip(grid, box, strict=True) for n in (size // side, side)]
    outer = tuple(range(2, 2 + len(digits), 2))
    return x.unflatten(2, digits).movedim(outer, tuple(range(2, 2 + len(grid)))).flatten(2, -2)


def out_of_boxes(x: Tensor, grid: Sequence[int], box: Sequence[int]) -> Tensor:
    digits = [*(size // side for size, side in zip(grid, box, strict=True)), *box]
    outer = tuple(range(2, 2 + len(digits), 2))
    return x.unflatten(2, digits).movedim(tuple(range(2, 2 + len(grid))), outer).flatten(2, -2)


def tuned_flex(q: Tensor, keep: Callable[[Tensor, Tensor], Tensor], grid: Sequence[int], side: int) -> Rivals:
    """Autotuned, with blocks of 64 tokens that are boxes of the grid, as far as `side` divides its axes."""
    if not q.is_cuda:
        return {}

    def call(*qkv: Tensor) -> Tensor:
        return out_of_boxes(flex_attention(*(into_boxes(x, grid, box) for x in qkv), block_mask=blocks), grid, box)

    box, length = [math.gcd(size, side) for size in grid], q.size(2)
    token = into_boxes(torch.arange(length, device=q.device).view(1, 1, -1, 1), grid, box).flatten()
    blocks = create_block_mask(lambda b, h, i, j: keep(token[i], token[j]), None, None, length, length, q.device, 64)
    return {"tuned_flex": torch.compile(call, dynamic=False, mode="max-autotune-no-cudagraphs")}


def flash_4(q: Tensor, **options: Any) -> Rivals:
    """FlashAttention 4. A fourth input is the sinks. `seqused_k` counts each sequence's keys."""

    def call(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None = None) -> Tensor:
        from flash_attn import cute

        attend = cute.flash_attn_varlen_func if "seqused_k" in options else cute.flash_attn_func
        return attend(*(x.transpose(1, 2) for x in (q, k, v)), learnable_sink=sink, **options)[0].transpose(1, 2)

    return {"fa4": call} if has_flash_4(q) else {}


def flash_4_on_documents(q: Tensor, lengths: Tensor) -> Rivals:
    """For causal documents that are packed into one sequence."""

    def call(*qkv: Tensor) -> Tensor:
        from flash_attn.cute import flash_attn_varlen_func

        packing = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
        out = flash_attn_varlen_func(*(x.squeeze(0).transpose(0, 1) for x in qkv), causal=True, **packing)[0]
        return out.transpose(0, 1).unsqueeze(0)

    starts, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    return {"fa4": call} if has_flash_4(q) else {}


def meta_hstu(limit: int, offsets: Tensor, targets: Tensor) -> Rivals:
    """The Triton kernel of meta-recsys/generative-recommenders. It takes `[tokens, heads, features]`."""
    if not (offsets.is_cuda and find_spec("generative_recommenders")):
        return {}

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scale = q.size(-1) ** -0.5
        return module.triton_hstu_mha(limit, scale, q, k, v, offsets, num_targets=targets, sort_by_length=True)

    importlib.import_module("generative_recommenders.common").set_use_runtime_max_seq_len(True)  # tunes for each limit
    module = importlib.import_module("generative_recommenders.ops.triton.triton_hstu_attention")
    tuner = module._hstu_attn_bwd
    tuner.configs = [x for x in tuner.configs if x.kwargs["UNROLL"] != 4]  # an illegal memory access on Triton 3.6
    return {"meta": call}
