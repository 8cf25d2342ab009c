"""Heads that are wider than a tile. `tests/gpu/test_wide_heads.py` has Hopper's kernel for them."""

import pytest
import torch

from attnrewrite.kernels.triton.portable import wide
from tests.helpers import TRITON_DEVICE, check, check_fused, check_left_alone, compiled, needs_triton, qkv
from tests.kernels import cases

pytestmark = needs_triton
NAMES = [
    "causal_from_the_last_key",
    "window_that_misses_the_first_and_last_queries",
    "grouped_heads",
    "rows_without_keys",
    "finite_fill_on_empty_rows",
    "added_fill_that_scores_overcome",
    "learned_bias",
    "gate_after_the_softmax",
    "sinks",
    "silu_without_softmax",
]


def with_heads(monkeypatch, dim, value_dim):
    """The cases keep the size of their scores."""

    def widened(*lengths, **shape):
        q, k, v = qkv(*lengths, **shape | {"dim": dim, "value_dim": value_dim})
        return q * (16 / dim) ** 0.5, k, v

    monkeypatch.setattr(cases, "qkv", widened)


@pytest.mark.parametrize("name", NAMES)
def test_cases(name, monkeypatch):
    dim, value_dim = [(260, 264), (320, 20), (16, 300)][NAMES.index(name) % 3]
    with_heads(monkeypatch, dim, value_dim)
    monkeypatch.setattr(wide, "CHUNK", 128)
    fn, args = cases.build(name, torch.float16, TRITON_DEVICE)
    check_fused(fn, *args, kernel="triton")


def test_float32_channels_first_and_several_chunks(monkeypatch):
    monkeypatch.setattr(wide, "CHUNK", 64)
    q, k, v = (torch.randn(1, 272, n, device=TRITON_DEVICE) for n in (30, 150, 150))
    check_fused(lambda q, k, v: v @ (k.mT @ q / 16).softmax(1), q, k, v, kernel="triton")


def test_lengths_that_vary(monkeypatch):
    monkeypatch.setattr(wide, "CHUNK", 128)
    f = cases.masked_by(lambda i, j: j <= i + 100)
    rewritten, kernels = compiled(f, dynamic=True, kernel="triton"), set()
    for n, m in (40, 120), (70, 140), (9, 260):
        args = [x.to(TRITON_DEVICE, torch.float16) / 2 for x in qkv(n, m, dim=264, heads=1, batch=1)]
        kernels |= {site.kernel for site in check(f, *args, rewritten=rewritten)}
    assert kernels == {"triton"}


def test_a_learned_scale_is_refused(monkeypatch):
    with_heads(monkeypatch, 264, 264)
    fn, args = cases.build("learned_temperature", torch.float16, TRITON_DEVICE)
    check_left_alone(fn, *args, kernel="triton", because="over 256, it takes no learned scale")
