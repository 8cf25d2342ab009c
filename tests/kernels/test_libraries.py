"""The providers that call NATTEN and FlexAttention."""

import sys

import pytest
import torch

from attnrewrite.kernels.natten import Natten
from tests.helpers import check_fused, check_left_alone, qkv
from tests.kernels.cases import build, masked_by, near

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def shifted_on_an_image(i, j):
    top, left = (i // 9 - 1).clamp(0, 4), (i % 9 - 2).clamp(0, 4)
    return (j // 9 >= top) & (j // 9 < top + 3) & (j % 9 >= left) & (j % 9 < left + 5)


def dilated_and_causal(i, j):
    return (j <= i) & (i - j < 12) & ((i - j) % 3 == 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keep", [shifted_on_an_image, dilated_and_causal])
def test_natten(keep, device):
    pytest.importorskip("natten")
    args = [x.to(device) for x in qkv(63, dim=32)]
    site = check_fused(masked_by(keep), *args, kernel="natten", train=device == "cuda", compiler="aot_eager")
    assert site.kernel == "natten"


@pytest.mark.parametrize("keep", [lambda i, j: (i - j).abs() <= 2, near((7, 9), (1, 2))])
def test_a_band_that_is_cut_off_at_the_border_is_no_neighbourhood(keep):
    check_left_alone(masked_by(keep), *qkv(63, dim=32), kernel="natten", train=False, because="shifts inwards")


def test_natten_says_what_it_lacks(monkeypatch):
    natten, fn = pytest.importorskip("natten"), masked_by(shifted_on_an_image)

    def refuses(because, dim=32, train=False):
        torch._dynamo.reset()
        check_left_alone(fn, *qkv(63, dim=dim), kernel="natten", train=train, because=because)

    refuses("no backward pass on the CPU", train=True)
    refuses("a power of two", dim=24)
    monkeypatch.setattr(natten, "__version__", "0.17.5+torch260")
    refuses("0.21.7 or later, not 0.17.5")
    monkeypatch.setitem(sys.modules, "natten", None)
    refuses("needs the package natten")


def test_the_backward_pass_of_a_library_runs_its_autograd(monkeypatch):
    def attend(self, call, q, k, v):
        return masked_by(shifted_on_an_image)(q, k, v)

    pytest.importorskip("natten")
    monkeypatch.setattr(Natten, "attend", attend)
    monkeypatch.setattr("attnrewrite.kernels.natten.trains", lambda operands: False)
    check_fused(masked_by(shifted_on_an_image), *qkv(63, dim=32), kernel="natten", compiler="aot_eager")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["cap", "documents", "grouped_heads"])
def test_flex(name, device):
    fn, args = build(name, torch.float32 if device == "cpu" else torch.bfloat16, device)
    assert check_fused(fn, *args, kernel="flex", train=device == "cuda", compiler="aot_eager").kernel == "flex"


@pytest.mark.parametrize(("name", "because"), [("sinks", "without sinks"), ("causal", "no backward pass on the CPU")])
def test_flex_refuses(name, because):
    fn, args = build(name)
    check_left_alone(fn, *args, kernel="flex", because=because)
