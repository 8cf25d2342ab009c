"""The real NATTEN package as the judge of what a neighbourhood is."""

import math
import random

import pytest
import torch


def natten_call(rank):
    return getattr(pytest.importorskip("natten"), f"na{rank}d")


def natten_mask(shape, **settings):
    """Which keys each query sees, read off NATTEN's weights. On the CPU it has no backward pass to compare with."""
    tokens = math.prod(shape)
    width = max(32, 1 << (tokens - 1).bit_length())
    zeros, one_hot = torch.zeros(1, *shape, 1, width), torch.eye(tokens, width).view(1, *shape, 1, width)
    return natten_call(len(shape))(zeros, zeros, one_hot, **settings).reshape(tokens, width)[:, :tokens] > 0


def masked_attention(q, k, v, keep, scale=None):
    """Heads-last, with the logsumexp."""
    shape, group = q.shape, q.size(-2) // k.size(-2)
    q, k, v = (x.flatten(1, -3).transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    logits = (q @ k.mT * (scale or q.size(-1) ** -0.5)).masked_fill(~keep.to(q.device), -math.inf)
    lse = logits.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)
    return (logits.softmax(-1) @ v).transpose(1, 2).reshape(*shape[:-1], -1), lse.transpose(1, 2).reshape(shape[:-1])


def draw(seed):
    """A grid of up to 400 tokens, and NATTEN's arguments for it."""
    rng, rank = random.Random(seed), seed % 3 + 1
    shape = tuple(rng.randint(*{1: (130, 300), 2: (9, 20), 3: (4, 7)}[rank]) for _ in range(rank))
    dilation = tuple(rng.choice([1, 1, 2, 3][: 2 + (n >= 4) + (n >= 6)]) for n in shape)
    size = tuple(rng.randint(2, min(n // d, 40 // rank**2 + 1)) for n, d in zip(shape, dilation, strict=True))
    stride = tuple(rng.choice([1, rng.randint(1, n)]) for n in size)
    causal = tuple(rng.random() < 0.3 for _ in shape)
    return shape, {"kernel_size": size, "stride": stride, "dilation": dilation, "is_causal": causal}
