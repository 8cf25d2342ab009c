"""Plain attention code, each beside the calls that an expert would write instead."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import rivals
from benchmarks.rivals import Attention, Rivals, flash_4, flex, sdpa


@dataclass
class Workload:
    inputs: tuple[Tensor, ...]
    plain: Attention
    experts: Rivals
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


def draw(device: str, count: int, low: int, high: int) -> Tensor:
    """Integers from `low` to `high`, the same on every device."""
    return torch.randint(low, high + 1, (count,), generator=torch.Generator().manual_seed(0)).to(device)


def past(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def dense(device: str, length: int) -> Workload:
    qkv = inputs(device, 2, 16, length, 128)
    return Workload(qkv, lambda q, k, v: scores(q, k).softmax(-1) @ v, sdpa(device) | flash_4(qkv[0]))


def causal_rivals(q: Tensor) -> Rivals:
    return sdpa(q.device.type, is_causal=True) | flex(q, past) | flash_4(q, causal=True)


def causal(device: str, length: int) -> Workload:
    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).masked_fill(distance(q) < 0, -math.inf).softmax(-1) @ v

    qkv = inputs(device, 2, 16, length, 128)
    return Workload(qkv, plain, causal_rivals(qkv[0]))


def causal_buffer(device: str, length: int) -> Workload:
    """The triangle is a stored tensor, which we have to read on every call."""
    qkv = inputs(device, 8, 12, length // 2, 64)
    triangle = (distance(qkv[0]) >= 0).float()

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).masked_fill(triangle == 0, -math.inf).softmax(-1) @ v

    return Workload(qkv, plain, causal_rivals(qkv[0]))


def padded_gqa(device: str, length: int) -> Workload:
    qkv = inputs(device, 4, 32, length // 2, 128, kv_heads=8)
    lengths = draw(device, 4, length // 8, length // 2)
    keep = (distance(qkv[0]) >= 0) & (torch.arange(length // 2, device=device) < lengths.view(4, 1, 1, 1))
    mask = (~keep).to(qkv[0].dtype) * torch.finfo(qkv[0].dtype).min

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = (scores(q, k.repeat_interleave(4, 1)) + mask).softmax(-1, dtype=torch.float32)
        return weights.to(v.dtype) @ v.repeat_interleave(4, 1)

    padded_flex = flex(qkv[0], lambda b, h, i, j: (j <= i) & (j < lengths[b]), batch=4, enable_gqa=True)
    return Workload(qkv, plain, sdpa(device, attn_mask=mask, enable_gqa=True) | padded_flex)


def sliding_window(device: str, length: int) -> Workload:
    qkv, window = inputs(device, 1, 16, 2 * length, 128), length // 4
    work = masked(qkv, lambda i, j: (j <= i) & (i - j < window))
    work.experts |= flash_4(qkv[0], causal=True, window_size=(window - 1, 0))
    return work


def softcap(device: str, length: int) -> Workload:
    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (50 * torch.tanh(scores(q, k) / 50)).masked_fill(distance(q) < 0, -math.inf).softmax(-1) @ v

    qkv = inputs(device, 2, 16, length, 128)
    capped_flex = flex(qkv[0], past, score_mod=lambda s, b, h, i, j: 50 * torch.tanh(s / 50))
    return Workload(qkv, plain, capped_flex | flash_4(qkv[0], causal=True, softcap=50.0))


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
    """Twelve causal documents in one sequence."""
    starts = draw(device, 11, 1, 2 * length - 1).sort().values
    ids = torch.bucketize(torch.arange(2 * length, device=device), starts)
    work = masked(inputs(device, 1, 16, 2 * length, 128), lambda i, j: (ids[i] == ids[j]) & (j <= i))
    work.experts |= rivals.flash_4_on_documents(work.inputs[0], ids.bincount())
    return work


def block_causal_sdpa(device: str, length: int) -> Workload:
    """Eight frames after four special tokens. The model already calls SDPA."""

    def keep(i: Tensor, j: Tensor) -> Tensor:
        return (i < 4) | (j < 4) | ((j - 4) // (length // 4) <= (i - 4) // (length // 4))

    work = masked(inputs(device, 1, 16, 2 * length + 4, 64), keep)
    work.plain = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, keep(*positions(q)))
    work.experts |= sdpa(device, attn_mask=keep(*positions(work.inputs[0])))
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


def neighborhood(qkv: tuple[Tensor, ...], grid: tuple[int, ...], window: tuple[int, ...], box_side: int) -> Workload:
    work = masked(qkv, in_window(grid, window))
    work.experts |= rivals.tuned_flex(qkv[0], in_window(grid, window), grid, box_side)
    return work


def neighborhood_2d(device: str, length: int) -> Workload:
    side = math.isqrt(9 * length // 4)
    return neighborhood(inputs(device, 1, 16, side**2, 64), (side, side), (13, 13), box_side=8)


def neighborhood_3d(device: str, length: int) -> Workload:
    side = max(9, math.isqrt(length // 4))
    return neighborhood(inputs(device, 1, 8, 12 * side**2, 128), (12, side, side), (5, 9, 9), box_side=4)


def block_sparse(device: str, length: int) -> Workload:
    """A stored mask of 64-token blocks: a band, the first column, and 4% of the others."""

    def in_layout(i: Tensor, j: Tensor) -> Tensor:
        return layout[i // 64, j // 64]

    block = torch.arange(2 * length // 64)
    chosen = torch.rand(len(block), len(block), generator=torch.Generator().manual_seed(0)) < 0.04
    layout = (chosen | ((block[:, None] - block).abs() < 2) | (block == 0)).to(device)
    keep = layout.repeat_interleave(64, 0).repeat_interleave(64, 1)
    work = masked(inputs(device, 1, 16, len(keep), 64), in_layout)
    work.plain = lambda q, k, v: scores(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v
    work.experts |= rivals.tuned_flex(work.inputs[0], in_layout, [len(keep)], 64)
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

    experts = rivals.flex_with_sinks(qkv[0], lambda b, h, i, j: keep(i, j))
    experts |= flash_4(qkv[0], causal=True, window_size=(127, 0))
    return Workload((*qkv, qkv[0].new_empty(32).normal_()), plain, experts)


def biased(qkv: tuple[Tensor, ...]) -> Workload:
    """The batch shares a learned bias for every head, query and key."""
    _, heads, length, _ = qkv[0].shape
    bias = qkv[0].new_empty(1, heads, length, length).normal_()
    experts = sdpa(bias.device.type, attn_mask=None)
    return Workload((*qkv, bias), lambda q, k, v, bias: (scores(q, k) + bias).softmax(-1) @ v, experts)


def learned_bias(device: str, length: int) -> Workload:
    work = biased(inputs(device, 16, 12, length // 4, 64))
    work.experts |= rivals.flex_with_bias(work.inputs[0])
    return work


def image_windows(device: str, length: int) -> Workload:
    """`length` windows of 7 x 7 patches."""
    return biased(inputs(device, length, 4, 49, 32))


def decode(device: str, length: int) -> Workload:
    """One query for each sequence, whose static cache is between an eighth full and full."""
    q, (_, k, v) = inputs(device, 16, 32, 1, 128)[0], inputs(device, 16, 8, 2 * length, 128)
    filled = draw(device, 16, length // 4, 2 * length)
    keep = torch.arange(2 * length, device=device) < filled.view(16, 1, 1, 1)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = scores(q, k.repeat_interleave(4, 1)).masked_fill(~keep, -math.inf).softmax(-1)
        return weights @ v.repeat_interleave(4, 1)

    experts = sdpa(device, attn_mask=keep, enable_gqa=True) | flash_4(q, seqused_k=filled.int(), num_splits=0)
    experts |= flex(q, lambda b, h, i, j: j < filled[b], keys=2 * length, batch=16, enable_gqa=True)
    return Workload((q, k, v), plain, experts, trains=False)


def plain_hstu(limit: int, offsets: Tensor, targets: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Pads jagged histories to `limit`, attends and unpads. The last `targets` items of each see only the history."""
    lengths, at, token = offsets.diff(), torch.arange(limit, device=q.device), torch.arange(len(q), device=q.device)
    rows, real = (offsets[:-1, None] + at).clamp(max=len(q) - 1), at < lengths[:, None]
    q, k, v = (x[rows] * real[..., None, None] for x in (q, k, v))
    ids = torch.minimum(at, (lengths - targets)[:, None])
    keep = (ids[:, None] < ids[..., None]) | (at == at[:, None])
    weights = F.silu(torch.einsum("bihd,bjhd->bhij", q, k) * q.size(-1) ** -0.5) / limit * keep[:, None]
    owner = torch.searchsorted(offsets, token, right=True) - 1
    return torch.einsum("bhij,bjhd->bihd", weights, v)[owner, token - offsets[owner]]


def hstu(device: str, length: int) -> Workload:
    lengths = draw(device, 32, length // 32, length // 2)
    batch = length // 2, F.pad(lengths.cumsum(0), (1, 0)), torch.full_like(lengths, 10)
    qkv = tuple(x[0] for x in inputs(device, 1, int(lengths.sum()), 4, 128))
    return Workload(qkv, partial(plain_hstu, *batch), rivals.meta_hstu(*batch))


WORKLOADS = {x.__name__: x for x in (dense, causal, causal_buffer, padded_gqa, sliding_window, softcap, alibi)}
WORKLOADS |= {x.__name__: x for x in (documents, block_causal_sdpa, neighborhood_2d, neighborhood_3d, block_sparse)}
WORKLOADS |= {x.__name__: x for x in (sinks, learned_bias, image_windows, decode, hstu)}
