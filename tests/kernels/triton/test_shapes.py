"""Seeded mixes of head sizes, lengths, layouts and masks: the GPU compiler's faults depend on all of them."""

import random

import pytest
import torch

from attnrewrite.kernels.triton import architectures, scheme
from attnrewrite.runtime.gpus import Gpu
from tests.helpers import INF, TRITON_DEVICE, check_fused, grid, needs_triton, qkv

DIMS = [1, 7, 8, 16, 20, 24, 32, 40, 48, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256]
LENGTHS = [2, 17, 49, 64, 130, 256, 333, 1024, 1500]
DTYPES = [torch.bfloat16, torch.float16, torch.bfloat16, torch.float32]
LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    lambda x: x.mT.contiguous().mT,
    lambda x: torch.nn.functional.pad(x, (3, 5))[..., 3:-5],
    lambda x: x[:1].expand_as(x),
]
MASKS = [
    lambda s, i, j, keep, bias: s,
    lambda s, i, j, keep, bias: s.masked_fill(j > i, -INF),
    lambda s, i, j, keep, bias: s.masked_fill((i - j).abs() > 150, -1e4),
    lambda s, i, j, keep, bias: s.masked_fill(~keep & (j > 0), -INF),
    lambda s, i, j, keep, bias: s + (~keep).to(s.dtype) * -3e4,
    lambda s, i, j, keep, bias: s + bias,
]


def check_mix(seed, dtype, lengths, monkeypatch, masks=MASKS, dims=DIMS, kernel="triton", thresholds=(0, INF)):
    draw = random.Random(seed)
    n, m, dim, group = draw.choice(lengths), draw.choice(lengths), draw.choice(dims), draw.choice([1, 2])
    mask, layout, value_dim = draw.choice(masks), draw.choice(LAYOUTS), draw.choice([dim, dim, draw.choice(dims)])
    monkeypatch.setattr(scheme, "MIN_SCORES_FOR_TMA", draw.choice(thresholds))
    if TRITON_DEVICE == "cpu":
        monkeypatch.setattr(architectures, "gpu_of", lambda device: Gpu("sm_90", 2**18))

    def f(q, k, v, keep, bias):
        q, k, v = layout(q), *(layout(x).repeat_interleave(group, 1) for x in (k, v))
        return mask(q @ k.mT * dim**-0.5, *grid(q, k), keep, bias).softmax(-1) @ v

    keep = (torch.rand(2, 1, n // 90 + 1, m // 90 + 1) < 0.6).repeat_interleave(90, 2).repeat_interleave(90, 3)
    q, k, v = qkv(n, m, dim, heads=2, kv_heads=2 // group, value_dim=value_dim)
    floats = [x.to(TRITON_DEVICE, dtype) for x in (q, k, v, torch.randn(2, n, m))]
    check_fused(f, *floats[:3], keep[..., :n, :m].to(TRITON_DEVICE), floats[3], kernel=kernel, compiler="aot_eager")


@needs_triton
@pytest.mark.parametrize("seed", range(10))
def test_a_few_mixes(seed, monkeypatch):
    check_mix(seed, torch.float16, [2, 33, 130], monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_many_mixes(seed, monkeypatch):
    check_mix(seed, DTYPES[seed % 4], LENGTHS, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_mixes_that_library_kernels_take(seed, monkeypatch):
    check_mix(seed, DTYPES[seed % 4], LENGTHS, monkeypatch, MASKS[:2], [8, 32, 64, 72, 128, 256], ["sdpa", "triton"])
