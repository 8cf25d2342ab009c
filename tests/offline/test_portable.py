"""A portable program has eager's gradients in filled and cleaned rows, or keeps its attention."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.helpers import INF, check, grid, padding, qkv, scores
from tests.offline.models import Wrapped
from tests.offline.test_rewrite import reloaded, rewritten


def portable(fn, args, count=1):
    result, sites = rewritten(torch.export.export(Wrapped(fn), args), count=count, portable=True)
    return reloaded(result).module(), sites


def later(q, k):
    i, j = grid(q, k)
    return j > i


def added(q, k, v, keep):
    return (scores(q, k) + ~keep * -3e38).softmax(-1) @ v


def padded():
    return *qkv(), padding([0, 9], 24)


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v, keep: scores(q, k).masked_fill(~keep, -1e9).softmax(-1) @ v,
        lambda q, k, v, keep: scores(q, k).masked_fill(~keep, -INF).softmax(-1).nan_to_num(0.0) @ v,
        lambda q, k, v, keep: (scores(q, k) + later(q, k) * -1e9).softmax(-1) @ v,
    ],
)
def test_rows_without_keys(fn):
    check(fn, *padded(), rewritten=portable(fn, padded())[0])


@pytest.mark.parametrize("fn", [added, lambda q, k, v, keep: (scores(q, k) + ~later(q, k) * -1e9).softmax(-1) @ v])
def test_a_mask_that_may_be_added_to_a_whole_row_is_left_alone(fn):
    module, (site,) = portable(fn, padded(), count=0)
    assert "wrong gradients" in site.reason
    check(fn, *padded(), rewritten=module, wide=False)


def test_without_gradients_it_is_rewritten():
    fn = torch.no_grad()(added)
    check(fn, *padded(), rewritten=portable(fn, padded())[0])


MASKS = {
    "none": lambda q, k: scores(q, k),
    "causal": lambda q, k: scores(q, k).masked_fill(later(q, k), -INF),
    "bias": lambda q, k: scores(q, k).masked_fill(later(q, k).mT, -INF),
}


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize("mask", MASKS)
def test_rows_of_nan_that_are_cleaned_up(mask, backend):
    def f(q, k, v):
        return MASKS[mask](q, k).softmax(-1).nan_to_num(0.0) @ v

    q, k, v = qkv()
    module, _ = portable(f, (q, k, v))
    q[0, 0, 3] = k[1, 2, 12] = torch.nan
    with sdpa_kernel(backend):
        check(f, q, k, v, rewritten=module)
