"""A difference of softmaxes in half precision, which cancels what the values or the gradients have in common."""

import pytest
import torch

import attnrewrite
from attnrewrite.kernels.triton import TRITON
from tests.helpers import (
    INF,
    TRITON_DEVICE,
    assert_within_contract,
    check,
    compiled,
    grid,
    needs_triton,
    noting_passes,
    qkv,
)


def differential(q, k, v, gain):
    i, j = grid(q, k)
    scores = (q @ k.mT * 0.25 / q.size(3) ** 0.5).masked_fill(j > i + 300, -INF)
    first, second = scores.float().softmax(-1).to(scores.dtype).unflatten(1, (-1, 2)).unbind(2)
    return (first - gain * second) @ v


def arguments(dtype, device, n=150, m=None, dim=16):
    q, k, _ = qkv(n, m, dim, batch=1)
    v = torch.randn(1, 2, m or n, 2 * dim) + 3
    return [x.to(device, dtype) for x in (q, k, v, torch.tensor([0.97, 1.0])[:, None, None])]


def with_a_uniform_gradient(fn, args, dtype=None):
    args = [x.detach().to(dtype or x.dtype).requires_grad_() for x in args]
    out = fn(*args)
    return [out.detach(), *torch.autograd.grad(out, args, torch.full_like(out, 1.3125))]


def check_cancelling(fn, args, **options):
    with attnrewrite.record() as report:
        got = with_a_uniform_gradient(compiled(fn, **options), args)
    exact = with_a_uniform_gradient(differential, args, torch.float64)
    assert_within_contract(got, with_a_uniform_gradient(fn, args), exact)
    assert [site.rewritten for site in report.sites] == [True, True]
    return report.sites


def under_autocast(q, k, v, gain):
    with torch.autocast(q.device.type, torch.float16):
        return differential(q, k, v, gain)


@needs_triton
@pytest.mark.parametrize(("n", "m", "scheme"), [(150, 150, "plain"), (40, 40, "pooled"), (20, 300, "split")])
def test_triton_multiplies_in_half_precision(n, m, scheme):
    with noting_passes() as passes:
        check_cancelling(differential, arguments(torch.float16, TRITON_DEVICE, n, m), kernel="triton")
    assert all(x.problem.half for x in passes) and passes[0].choice.scheme.name == scheme


@needs_triton
def test_triton_under_autocast():
    with noting_passes() as passes:
        check_cancelling(under_autocast, arguments(torch.float32, TRITON_DEVICE), kernel="triton", compiler="aot_eager")
    assert all(x.problem.half for x in passes)


@needs_triton
def test_another_kernel_stands_in(monkeypatch):
    def fail(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(type(TRITON), "_forward", fail)
    with pytest.warns(UserWarning, match="no compiler"):
        check_cancelling(differential, arguments(torch.float16, TRITON_DEVICE), kernel="triton", strict=False)


@pytest.mark.parametrize("kernel", ["cpp", "sdpa", "tiled"])
@pytest.mark.parametrize(("fn", "dtype"), [(differential, torch.bfloat16), (under_autocast, torch.float32)])
def test_other_kernels_run_in_float32(fn, dtype, kernel):
    check_cancelling(fn, arguments(dtype, "cpu"), kernel=kernel, compiler="aot_eager")


def test_autocast_goes_on_afterwards():
    def layers(q, k, v, gain):
        with torch.autocast("cpu", torch.bfloat16, enabled=q.dtype != torch.float64):
            return differential(q, k, v, gain).to(v.dtype) @ v[:, :, :32]

    assert all(site.rewritten for site in check(layers, *arguments(torch.float32, "cpu"), compiler="inductor"))


def test_a_stored_program_under_autocast_stays():
    class Layer(torch.nn.Module):
        def forward(self, *args):
            return under_autocast(*args)

    args = tuple(arguments(torch.float32, "cpu"))
    stored = attnrewrite.rewrite(torch.export.export(Layer(), args), options={"force": True})
    assert torch.equal(stored.module()(*args), Layer()(*args))
