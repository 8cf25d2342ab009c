"""The portable backward pass of five products."""

from unittest import mock

import pytest
import torch

from attnrewrite.kernels.triton import architectures
from attnrewrite.kernels.triton.portable import one_pass
from attnrewrite.runtime.gpus import Gpu
from tests.helpers import INF, TRITON_DEVICE, check_fused, grid, needs_triton, noting_passes, qkv, scores
from tests.kernels.triton.test_schemes import with_sink

pytestmark = [needs_triton, pytest.mark.filterwarnings("error:attnrewrite")]


@pytest.fixture
def schemes(monkeypatch):
    monkeypatch.setattr(architectures, "gpu_of", lambda device: Gpu("sm_89", 99 * 1024))
    with mock.patch.object(one_pass, "_pays", return_value=True), noting_passes() as passes:
        yield lambda: {x.choice.scheme.name for x in passes if x.problem.which != "forward"}


def tokens(*lengths, **shape):
    return [x.to(TRITON_DEVICE, torch.float16) for x in qkv(*lengths, **{"dim": 128, "batch": 1, "heads": 2} | shape)]


def in_a_window(q, k, v):
    i, j = grid(q, k)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    return (scores(q, k) / 4).masked_fill((j > i + 30) | (i - j > 170), -INF).softmax(-1) @ v


def test_grouped_heads_in_a_window(schemes):
    check_fused(in_a_window, *tokens(300, 270, kv_heads=1, dim=120), kernel="triton")
    assert schemes() == {"plain_one_pass"}


def test_rows_past_the_last_key_add_nothing(schemes):
    """Their score is zero, so beside scores far below that, their weight is infinite."""
    q, k, v = tokens(70, 150, heads=1)
    q[..., 0], k[..., 0] = 32, -32
    check_fused(lambda q, k, v: scores(q, k).softmax(-1) @ v, q, k, v, kernel="triton")
    assert schemes() == {"plain_one_pass"}


def test_a_sink(schemes):
    sink = torch.randn(2).to(TRITON_DEVICE, torch.float16)
    check_fused(lambda q, k, v, x: with_sink(q, k, v, torch.ge(*grid(q, k)), x), *tokens(130), sink, kernel="triton")
    assert schemes() == {"plain_one_pass"}


def test_deterministic_mode_takes_two_passes(schemes):
    torch.use_deterministic_algorithms(True)
    try:
        check_fused(in_a_window, *tokens(70, heads=1), kernel="triton")
    finally:
        torch.use_deterministic_algorithms(False)
    assert schemes() == {"plain"}


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_gradient_without_aligned_rows_takes_two_passes(channels_first, schemes):
    q, k, v = tokens(70, heads=1, dim=128 if channels_first else 100)
    check_fused(in_a_window, q.mT.contiguous().mT if channels_first else q, k, v, kernel="triton")
    assert schemes() == {"plain"}
