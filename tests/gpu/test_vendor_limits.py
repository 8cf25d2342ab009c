"""Inputs that eager takes, and that cuDNN or PyTorch's flash kernel would crash on or misread."""

import pytest
import torch

import attnrewrite
from attnrewrite import functional
from tests.helpers import assert_within_contract, check, compiled

pytestmark = pytest.mark.gpu
SHAPE = 6, 4, 128, 64


def dense(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def direct(q, k, v):
    return functional.attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def at_offset(offset, shape=SHAPE):
    return torch.randn(torch.Size(shape).numel() + offset, device="cuda").bfloat16()[offset:].view(shape)


def assert_right_in_place(rewritten, plain, args, upstream):
    """`check` would copy the tensors, and so align them."""

    def run(fn, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in args]
        out = fn(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(dtype))

    assert_within_contract(run(rewritten, torch.bfloat16), run(plain, torch.bfloat16), run(plain, torch.float32))


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "heads"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_axis_that_outgrows_the_grid(axis, dynamic):
    rewritten = compiled(dense, dynamic, compiler="inductor")
    for count in (300, 65_600):
        args = torch.randn(3, count, 2, 4, 64, device="cuda").half().transpose(1, 1 + axis).contiguous()
        assert all(site.rewritten for site in check(dense, *args, rewritten=rewritten))
    check(dense, *args, rewritten=direct)


@pytest.mark.parametrize("compiler", ["inductor", "aot_eager", "eager", None])
def test_inputs_and_gradients_at_odd_offsets(compiler, monkeypatch):
    if not compiler:
        monkeypatch.setenv("ATTNREWRITE_KERNEL", "sdpa triton")
    rewritten = compiled(dense, compiler=compiler, kernel=("sdpa", "triton")) if compiler else direct
    with attnrewrite.record() as report:
        for inputs, gradient in [(0, 0), (0, 0), (1, 0), (0, 3), (5, 1)]:
            assert_right_in_place(rewritten, dense, [at_offset(inputs) for _ in range(3)], at_offset(gradient))
    assert not compiler or report.sites[0].kernel == "sdpa"


def test_an_offset_that_is_dynamic():
    def sliced(qkv, skipped):
        return dense(*qkv[..., skipped.size(0) :][..., :64])

    rewritten, qkv = compiled(sliced, True, compiler="inductor"), at_offset(0, (3, *SHAPE[:3], 96))
    for offset in (8, 16, 3):
        assert_right_in_place(
            lambda x, n=offset: rewritten(x, torch.empty(n)),
            lambda x, n=offset: sliced(x, torch.empty(n)),
            [qkv],
            at_offset(0),
        )
