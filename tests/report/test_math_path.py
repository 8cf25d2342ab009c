"""Calls of SDPA that PyTorch runs on its math path are not fused already."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import attnrewrite
from tests.helpers import check, check_fused, compiled, padding, qkv

sdpa = F.scaled_dot_product_attention


def narrow(q, k, v):
    return sdpa(q, k, v[..., :8], is_causal=True)


def operators_of(fn, *args):
    with torch.profiler.profile() as profile:
        fn(*args)
    return {event.name for event in profile.events()}


CALLS = {
    "plain": (sdpa, False),
    "masked": (lambda *xs: sdpa(*xs, padding([9, 24], 24)), False),
    "grouped": (lambda q, k, v: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True), False),
    "dropout": (lambda *xs: sdpa(*xs, dropout_p=0.1), True),
    "three axes": (lambda *xs: sdpa(*(x[0] for x in xs)), torch.__version__ < "2.14"),
    "narrow values": (narrow, True),
    "strided features": (lambda *xs: sdpa(*(x[..., ::2] for x in xs)), True),
    "learned bias": (lambda q, k, v: sdpa(q, k, v, q[0, 0, :, :1] + k[0, 0, :, 0]), True),
    "in a checkpoint": (lambda *xs: checkpoint(narrow, *xs, use_reentrant=False), True),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_report_agrees_with_the_profiler(name):
    (fn, stores), args = CALLS[name], [x.requires_grad_() for x in qkv()]
    assert ("aten::_scaled_dot_product_attention_math" in operators_of(fn, *args)) == stores
    with attnrewrite.record() as report:
        (rewritten := compiled(lambda *xs: fn(*xs), kernel="tiled"))(*args)
    assert len(report.sites + report.fused) == 1 and not report.unseen
    assert ["math path" in x.reason and x.rewritten for x in report.sites].count(True) == stores
    assert "aten::_scaled_dot_product_attention_math" not in operators_of(rewritten, *args)


def test_it_is_fused_unasked_and_counts_its_scores():
    site = check_fused(lambda *xs: sdpa(*xs, is_causal=True), *qkv(256, value_dim=8), force=False, dynamic=True)
    assert site.mask == "causal" and site.bytes_avoided > 0


def test_rows_without_keys_stay_zero():
    def fn(q, k, v, keep):
        return sdpa(q, k, v, keep)

    check_fused(fn, *qkv(value_dim=8), padding([0, 7], 24), kernel="tiled")


def test_a_chosen_math_path_is_missed():
    def choosing(*xs):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(*xs)

    def choosing_flash(*xs):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return sdpa(*xs)

    with sdpa_kernel(SDPBackend.MATH):
        around = check(lambda *xs: sdpa(*xs), *qkv())
    for (site,) in around, check(choosing, *qkv()):
        assert site.missed and "math path" in site.reason and "sdpa_kernel" in site.reason
    assert check(choosing_flash, *qkv()) == []


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_an_encoder_layer_in_training(dropout):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout, batch_first=True)
    with attnrewrite.record() as report:
        compiled(layer, kernel="tiled", verify=True)(qkv()[0][0])
    assert ([x.rewritten for x in report.sites], len(report.fused)) == (([True], 0) if dropout else ([], 1))


def test_a_layer_that_cannot_be_traced():
    layer = nn.MultiheadAttention(16, 2)
    report = attnrewrite.explain(lambda x: layer(x, x, x)[0], TwoTensor(qkv()[0][0], qkv()[0][0]))
    assert [x.cause for x in report.unseen] == ["opaque"] and not report.fused


def test_a_layer_under_vmap_is_a_site():
    layer = nn.MultiheadAttention(16, 2)
    report = attnrewrite.explain(torch.func.vmap(lambda x: layer(x, x, x)[0]), qkv()[0][0])
    assert len(report.sites) == 1 and not report.unseen


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outside_a_graph(mode):
    with mode():
        report = attnrewrite.explain(torch.compiler.disable(narrow), *qkv())
    assert [x.cause for x in report.unseen] == ["disabled"] and not report.fused
