"""Code that copies out windows of keys never multiplies by a token outside them, so no NaN may come from there."""

import pytest
import torch

import attnrewrite
from tests.helpers import assert_within_contract, compiled, results

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
WIDTH = 33


def windows(q, k, v):
    keys, values = (x.unfold(2, WIDTH, 1) for x in (k, v))
    weights = (torch.einsum("bhnd,bhndw->bhnw", q[:, :, WIDTH - 1 :], keys) / 8).softmax(-1)
    return torch.einsum("bhnw,bhndw->bhnd", weights, values)


@pytest.mark.parametrize(("length", "dim"), [(300, 32), (4200, 64)], ids=["plain", "hopper"])
def test_a_nan_stays_in_the_windows_that_hold_it(length, dim):
    fused, clean = compiled(windows, compiler="inductor"), torch.randn(3, 2, 2, length, dim, device="cuda").bfloat16()
    for operand in (0, 1, 2, None):
        args = clean.clone()
        if operand is not None:
            args[operand, 0, 0, 130, 3] = torch.nan
        with attnrewrite.record() as report:
            got = results(fused, list(args), True)
        eager, exact = (results(windows, list(args), True, dtype) for dtype in (None, torch.float32))
        assert [site.kernel for site in report.sites] == ["triton"]
        assert all(torch.equal(ours.isnan(), theirs.isnan()) for ours, theirs in zip(got, eager, strict=True))
        assert_within_contract(*([x.nan_to_num(0.0) for x in xs] for xs in (got, eager, exact)))
