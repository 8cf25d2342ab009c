"""Tangents, their backward pass and the double backward, against eager on the cases of the ordinary kernels."""

import pytest
import torch

from tests.derivatives import ways
from tests.helpers import INF, TRITON_DEVICE, check_fused, compiled, grid, needs_triton, padding, scores
from tests.jagged import programs
from tests.kernels.cases import CASES, build, masked_by, small

WITHIN_TRITON = sorted(CASES.keys() - {"head_sizes_256_256"})


def check_tangent(fn, args, kernel, **options):
    """The gradients that `check_fused` compares are those of the tangent too."""
    assert check_fused(ways.tangent(fn), *args, kernel=kernel, fullgraph=True, **options).kernel == kernel


def check_double_backward(fn, args, kernel):
    ours = ways.gradients_with_a_graph(compiled(fn, kernel=kernel))
    assert check_fused(ways.gradients_with_a_graph(fn), *args, rewritten=ours).kernel == kernel


@pytest.mark.parametrize("name", CASES)
def test_tiled(name, monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.tiled.blocks.BLOCK_ELEMENTS", {"cpu": 2**14})
    check_tangent(*build(name), "tiled")


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("causal", "sdpa"), ("learned_buckets", "cpp"), ("sinks", "cpp"), ("very_negative_logits", "tiled")],
)
def test_another_kernels_backward_pass_is_differentiated_by_tiled(name, kernel):
    check_double_backward(*build(name), kernel)


@needs_triton
@pytest.mark.thinned(len(WITHIN_TRITON))
@pytest.mark.parametrize("name", ["dense", *(x for x in WITHIN_TRITON if x != "dense")])
def test_triton_on_every_case(name):
    check_tangent(*build(name, device=TRITON_DEVICE), "triton")


def everything(q, k, v, bias, gate, sink):
    i, j = grid(q, k)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    s = (torch.tanh(scores(q, k)) * 3 + bias).masked_fill(j > i + 9, -INF)
    return torch.cat([s, sink.view(1, -1, 1, 1).expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1] * gate @ v


def with_a_large_common_part():
    q, k, v = small(70, heads=1)
    q[..., 0], k[..., 0] = 10.0, -4800.0
    return masked_by(lambda i, j: j <= i), (q * 0.1, k * 0.1, v)


def packed():
    def weigh(s, offsets):
        return s.masked_fill(~programs.is_real(offsets, 80)[:, None, None], -INF).softmax(-1)

    return programs.around(weigh, 80), (*programs.tokens(100, heads=1), programs.offsets_of([70, 1, 29]))


FEATURES = {
    "everything": lambda: (
        everything,
        (*small(40, 70, kv_heads=1), torch.randn(40, 70), torch.randn(70), torch.randn(2)),
    ),
    "a bias of zeros": lambda: (CASES["learned_bias"]()[0], (*small(64, 192, heads=1), torch.zeros(64, 192))),
    "rows that are filled": lambda: (
        masked_by(lambda i, j, keep: keep, fill=-3e4),
        (*small(20, 140, batch=2, heads=1), padding([70, 0], 140)),
    ),
    "no softmax": lambda: (CASES["silu_without_softmax"]()[0], small(70, heads=1)),
    "a large common part": with_a_large_common_part,
    "packed": packed,
}


@pytest.mark.parametrize("kernel", ["tiled", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("name", FEATURES)
def test_double_backward(name, kernel):
    """It runs all three kernels for tangents."""
    fn, args = FEATURES[name]()
    check_double_backward(fn, [x.to(TRITON_DEVICE) for x in args], kernel)


@needs_triton
def test_a_row_whose_weight_is_on_one_key():
    """Eager's tangent is then that of one value, however large those of the scores are."""
    q, k, v = (x.to(TRITON_DEVICE, torch.half) for x in small(70, heads=1))
    check_tangent(masked_by(lambda i, j: j <= i), (q * 40, k * 40, v), "triton", train=False)


@needs_triton
@pytest.mark.parametrize("moving", range(3), ids="qkv".__getitem__)
def test_one_tensor_has_a_tangent_in_half_precision(moving):
    def fn(*args):
        def of_one(x):
            return masked_by(lambda i, j: j <= i)(*args[:moving], x, *args[moving + 1 :])

        return ways.tangent(of_one)(args[moving])

    check_fused(fn, *(x.to(TRITON_DEVICE, torch.half) for x in small(40, heads=1)), kernel="triton")
