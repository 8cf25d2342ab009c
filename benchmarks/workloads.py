"""Plain attention code, each beside the calls that an expert would write instead."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

Attention = Callable[..., Tensor]  # of q, k, v and any learned tensors


@dataclass
class Workload:
    inputs: tuple[Tensor, ...]
    plain: Attention
    experts: dict[str, Attention]
    trains: bool = True


def inputs(device: str, batch: int, heads: int, length: int, dim: int, kv_heads: int = 0) -> tuple[Tensor, ...]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    counts = heads, kv_heads or heads, kv_heads or heads
    return tuple(torch.randn(batch, n, length, dim, device=device, dtype=dtype) for n in counts)


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / math.sqrt(q.size(-1))


def positions(q: Tensor) -> tuple[Tensor, Tensor]:
    at = torch.arange(q.size(2), device=q.device)
    return at[:, None], at[None, :]


def distance(q: Tensor) -> Tensor:
    """How far each key lies behind each query."""
    return torch.sub(*positions(q))


def sdpa(device: str, **options: Any) -> dict[str, Attention]:
    """With `attn_mask=None`, each call brings its own mask."""
    has_mask, fixed = "attn_mask" in options, options.pop("attn_mask", None)

    def using(backend: SDPBackend) -> Attention:
        def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = fixed) -> Tensor:
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(q, k, v, mask, **options)

        return call

    names = ["flash"] if device == "cpu" else ["cudnn", "efficient" if has_mask else "flash"]
    return {name: using(getattr(SDPBackend, f"{name.upper()}_ATTENTION")) for name in names}


def flex(q: Tensor, keep: Callable[..., Tensor], keys: int = 0, **options: Any) -> dict[str, Attention]:
    """Its block mask is built here, outside the timed region."""
    blocks = create_block_mask(keep, q.size(0), None, q.size(2), keys or q.size(2), device=q.device)
    return {"flex": torch.compile(lambda q, k, v: flex_attention(q, k, v, block_mask=blocks, **options), dynamic=False)}


def past(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def dense(device: str, length: int) -> Workload:
    return Workload(inputs(device, 2, 16, length, 128), lambda q, k, v: scores(q, k).softmax(-1) @ v, sdpa(device))


def causal(device: str, length: int) -> Workload:
    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).masked_fill(distance(q) < 0, -math.inf).softmax(-1) @ v

    qkv = inputs(device, 2, 16, length, 128)
    return Workload(qkv, plain, sdpa(device, is_causal=True) | flex(qkv[0], past))


def causal_buffer(device: str, length: int) -> Workload:
    """The triangle is a stored tensor, which we have to read on every call."""
    qkv = inputs(device, 8, 12, length // 2, 64)
    triangle = (distance(qkv[0]) >= 0).float()

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).masked_fill(triangle == 0, -math.inf).softmax(-1) @ v

    return Workload(qkv, plain, sdpa(device, is_causal=True) | flex(qkv[0], past))


def padded_gqa(device: str, length: int) -> Workload:
    qkv = inputs(device, 4, 32, length // 2, 128, kv_heads=8)
    lengths = torch.tensor([2, 3, 5, 8], device=device) * length // 16
    keep = (distance(qkv[0]) >= 0) & (torch.arange(length // 2, device=device) < lengths.view(4, 1, 1, 1))
    mask = (~keep).to(qkv[0].dtype) * torch.finfo(qkv[0].dtype).min

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = (scores(q, k.repeat_interleave(4, 1)) + mask).softmax(-1, dtype=torch.float32)
        return weights.to(v.dtype) @ v.repeat_interleave(4, 1)

    padded_flex = flex(qkv[0], lambda b, h, i, j: (j <= i) & (j < lengths[b]), enable_gqa=True)
    return Workload(qkv, plain, sdpa(device, attn_mask=mask, enable_gqa=True) | padded_flex)


def sliding_window(device: str, length: int) -> Workload:
    qkv, window = inputs(device, 1, 16, 2 * length, 128), length // 4

    def keep(behind: Tensor) -> Tensor:
        return (behind >= 0) & (behind < window)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).masked_fill(~keep(distance(q)), -math.inf).softmax(-1) @ v

    return Workload(
        qkv, plain, sdpa(device, attn_mask=keep(distance(qkv[0]))) | flex(qkv[0], lambda b, h, i, j: keep(i - j))
    )


def softcap(device: str, length: int) -> Workload:
    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (50 * torch.tanh(scores(q, k) / 50)).masked_fill(distance(q) < 0, -math.inf).softmax(-1) @ v

    qkv = inputs(device, 2, 16, length, 128)
    return Workload(qkv, plain, flex(qkv[0], past, score_mod=lambda s, b, h, i, j: 50 * torch.tanh(s / 50)))


def alibi(device: str, length: int) -> Workload:
    qkv, slopes = inputs(device, 2, 16, length, 128), 0.5 ** (torch.arange(1, 17, device=device) / 2)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        biased = scores(q, k) - slopes.view(-1, 1, 1) * distance(q)
        return biased.masked_fill(distance(q) < 0, -math.inf).softmax(-1).to(v.dtype) @ v

    return Workload(qkv, plain, flex(qkv[0], past, score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j)))


def plain_with(keep: Callable[[Tensor, Tensor], Tensor]) -> Attention:
    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).masked_fill(~keep(*positions(q)), -math.inf).softmax(-1) @ v

    return plain


def masked(qkv: tuple[Tensor, ...], keep: Callable[[Tensor, Tensor], Tensor]) -> Workload:
    return Workload(qkv, plain_with(keep), flex(qkv[0], lambda b, h, i, j: keep(i, j)))


def documents(device: str, length: int) -> Workload:
    ids = (torch.rand(2 * length, device=device) < 6 / length).cumsum(0)
    return masked(inputs(device, 1, 16, 2 * length, 128), lambda i, j: (ids[i] == ids[j]) & (j <= i))


def block_causal_sdpa(device: str, length: int) -> Workload:
    """Eight frames after four special tokens. The model already calls SDPA."""

    def keep(i: Tensor, j: Tensor) -> Tensor:
        return (i < 4) | (j < 4) | ((j - 4) // (length // 4) <= (i - 4) // (length // 4))

    work = masked(inputs(device, 1, 16, 2 * length + 4, 64), keep)
    work.plain = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, keep(*positions(q)))
    return work


def in_window(shape: tuple[int, ...], window: tuple[int, ...]) -> Callable[[Tensor, Tensor], Tensor]:
    """A neighbourhood, which shifts inwards at the borders."""

    def keep(i: Tensor, j: Tensor) -> Tensor:
        inside = i >= 0
        for size, width in zip(shape[::-1], window[::-1], strict=True):
            first = (i % size - width // 2).clamp(0, size - width)
            inside, i, j = inside & (first <= j % size) & (j % size < first + width), i // size, j // size
        return inside

    return keep


def neighborhood_2d(device: str, length: int) -> Workload:
    side = math.isqrt(9 * length // 4)
    return masked(inputs(device, 1, 16, side**2, 64), in_window((side, side), (13, 13)))


def neighborhood_3d(device: str, length: int) -> Workload:
    side = max(9, math.isqrt(length // 4))
    return masked(inputs(device, 1, 8, 12 * side**2, 128), in_window((12, side, side), (5, 9, 9)))


def block_sparse(device: str, length: int) -> Workload:
    """A stored mask of 64-token blocks: a band, the first column, and 4% of the others."""
    block = torch.arange(2 * length // 64, device=device)
    layout = (torch.rand(len(block), len(block), device=device) < 0.04) | ((block[:, None] - block).abs() < 2)
    layout[:, 0] = True
    keep = layout.repeat_interleave(64, 0).repeat_interleave(64, 1)
    work = masked(inputs(device, 1, 16, len(keep), 64), lambda i, j: layout[i // 64, j // 64])
    work.plain = lambda q, k, v: scores(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v
    return work


def sinks(device: str, length: int) -> Workload:
    """A window of 128, in which a learned logit for each head takes a share of the weight."""
    qkv = inputs(device, 1, 32, length, 64, kv_heads=4)

    def keep(i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (j > i - 128)

    def plain(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        near = scores(q, k.repeat_interleave(8, 1)).masked_fill(~keep(*positions(q)), -math.inf)
        weights = torch.cat([near, sink[:, None, None].expand(*q.shape[:3], 1)], -1).softmax(-1)
        return weights[..., :length] @ v.repeat_interleave(8, 1)

    def rescaled(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        out, aux = flex_attention(q, k, v, block_mask=blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return (out * (aux.lse - sink[:, None]).sigmoid().unsqueeze(-1)).type_as(out)

    blocks = create_block_mask(lambda b, h, i, j: keep(i, j), None, None, length, length, device=device)
    return Workload((*qkv, qkv[0].new_empty(32).normal_()), plain, {"flex": torch.compile(rescaled, dynamic=False)})


def biased(qkv: tuple[Tensor, ...]) -> Workload:
    """The batch shares a learned bias for every head, query and key."""
    _, heads, length, _ = qkv[0].shape
    bias = qkv[0].new_empty(1, heads, length, length).normal_()
    experts = sdpa(bias.device.type, attn_mask=None)
    return Workload((*qkv, bias), lambda q, k, v, bias: (scores(q, k) + bias).softmax(-1) @ v, experts)


def learned_bias(device: str, length: int) -> Workload:
    def with_flex(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return flex_attention(q, k, v, score_mod=lambda s, b, h, i, j: s + bias[0, h, i, j])

    work = biased(inputs(device, 16, 12, length // 4, 64))
    work.experts["flex"] = torch.compile(with_flex, dynamic=False)
    return work


def image_windows(device: str, length: int) -> Workload:
    """`length` windows of 7 x 7 patches."""
    return biased(inputs(device, length, 4, 49, 32))


def decode(device: str, length: int) -> Workload:
    """One query for each sequence, whose static cache is between an eighth full and full."""
    q, (_, k, v) = inputs(device, 16, 32, 1, 128)[0], inputs(device, 16, 8, 2 * length, 128)
    filled = torch.linspace(length // 4, 2 * length, 16, device=device).long()
    keep = torch.arange(2 * length, device=device) < filled.view(16, 1, 1, 1)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = scores(q, k.repeat_interleave(4, 1)).masked_fill(~keep, -math.inf).softmax(-1)
        return weights @ v.repeat_interleave(4, 1)

    cached_flex = flex(q, lambda b, h, i, j: j < filled[b], keys=2 * length, enable_gqa=True)
    return Workload((q, k, v), plain, sdpa(device, attn_mask=keep, enable_gqa=True) | cached_flex, trains=False)


WORKLOADS = {x.__name__: x for x in (dense, causal, causal_buffer, padded_gqa, sliding_window, softcap, alibi)}
WORKLOADS |= {x.__name__: x for x in (documents, block_causal_sdpa, neighborhood_2d, neighborhood_3d, block_sparse)}
WORKLOADS |= {x.__name__: x for x in (sinks, learned_bias, image_windows, decode)}
