"""The call in the style of xformers, against plain code."""

from functools import partial

import pytest
import torch
from torch import nn

from attnrewrite.functional.xformers import scaled_dot_product_attention
from tests.functional.reference import assert_like
from tests.helpers import INF

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
MASKS = {
    "none": lambda: None,
    "boolean": lambda: kept(20, 30),
    "boolean for each head": lambda: kept(6, 20, 30),
    "padding": lambda: kept(6, 1, 30),
    "added and repeated": lambda: torch.randn(2, 20, 30).masked_fill(~kept(20, 30), -INF),
    "COO": lambda: kept(20, 30).to_sparse(),
    "COO for each head": lambda: kept(6, 20, 30).to_sparse(),
    "CSR": lambda: kept(20, 30).to_sparse_csr(),
    "sparse and added": lambda: (torch.randn(20, 30) * kept(20, 30)).to_sparse(),
}


def kept(*shape):
    return (torch.rand(shape) < 0.2).index_fill(-1, torch.tensor(4), True)


def tokens(**options):
    return [torch.randn(6, n, 16, **options) for n in (20, 30, 30)]


def plain(q, k, v, att_mask):
    s = q @ k.mT / q.size(2) ** 0.5
    if att_mask is not None:
        mask = att_mask.to_dense()
        mask = mask.repeat(len(s) // len(mask), 1, 1) if mask.ndim == 3 else mask
        s = s.masked_fill(~mask, -INF) if mask.dtype == torch.bool else s + mask
    return s.softmax(-1) @ v


@pytest.mark.parametrize("name", MASKS)
def test_outputs_and_gradients(name):
    mask = MASKS[name]()
    assert_like(partial(scaled_dot_product_attention, att_mask=mask), partial(plain, att_mask=mask), tokens())


@pytest.mark.parametrize("name", ["boolean", "CSR"])
def test_under_compile(name):
    mask, ours = (
        MASKS[name](),
        torch.compile(scaled_dot_product_attention, backend="aot_eager", fullgraph=name != "CSR"),
    )
    assert_like(partial(ours, att_mask=mask), partial(plain, att_mask=mask), tokens())


def test_a_sparse_mask_computes_in_float32():
    args, mask = tokens(dtype=torch.bfloat16), MASKS["COO"]()
    with torch.autocast("cpu"):
        got = scaled_dot_product_attention(*args, mask)
    torch.testing.assert_close(got, plain(*(x.float() for x in args), mask))


@pytest.mark.parametrize("name", ["none", "CSR"])
def test_dropout_follows_its_module(name):
    args, dropout = [*tokens()[:2], torch.eye(30).expand(6, -1, -1), MASKS[name]()], nn.Dropout(0.25)
    dropped, want = scaled_dot_product_attention(*args, dropout), plain(*args)
    assert abs((dropped > 0).sum() / (want > 0).sum() - 0.75) < 0.05
    torch.testing.assert_close(dropped, want * (dropped > 0) / 0.75)
    torch.testing.assert_close(scaled_dot_product_attention(*args, dropout.eval()), want)


def test_bad_arguments():
    q, k, v = tokens()
    for args, message in [
        ((q[None], k, v, None), r"q must be \[batch \* heads, length, dim\]"),
        ((q, k[:3], v[:3], None), "differ in their first dimension"),
        ((q, k, v, kept(4, 20, 30)), "does not fit scores"),
        ((q, k, v, kept(20, 31)), "does not fit scores"),
        ((q, k, v, kept(20, 30).long()), "boolean or floating-point, not torch.int64"),
        ((q, k, v, object()), "must be a tensor or None"),
        ((q, k, v, None, nn.Dropout1d()), "must be a torch.nn.Dropout"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            scaled_dot_product_attention(*args)
