"""Further products in the portable kernels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite.kernels.triton.biases import joined_products
from tests.helpers import TRITON_DEVICE, check_fused, compiled, needs_triton, noting_passes, results
from tests.patterns.products import CASES, DIM, causally, computed, shifted, tokens

pytestmark = needs_triton


def run(name, n, dtype, **options):
    build, count = CASES[name]
    fn, args = build(n)
    args = [x.to(TRITON_DEVICE, dtype if x.is_floating_point() else x.dtype) for x in args]
    with noting_passes() as passes:
        assert computed(check_fused(fn, *args, kernel="triton", **options)) == count
    return {x.problem.which: x.choice.scheme.name for x in passes}


@pytest.mark.parametrize("name", CASES)
def test_half_precision(name):
    run(name, 70, torch.float16)


@pytest.mark.parametrize("name", ["grouped", "disentangled"])
def test_float32(name):
    run(name, 40, torch.float32)


@pytest.mark.parametrize("name", ["latent", "grouped_decoding", "decoding_by_head"])
def test_few_queries_split_the_keys(name):
    assert run(name, 70, torch.float16, train=False) == {"forward": "split"}


def test_lengths_that_vary():
    run("transformer_xl", 70, torch.float16, dynamic=True)


@pytest.mark.parametrize("learned", [3, 4])
def test_one_factor_alone_may_be_learned(learned):
    fn, args = CASES["grouped"][0](40)

    def one_learns(*args):
        return fn(*(x if n == learned else x.detach() for n, x in enumerate(args)))

    assert computed(check_fused(one_learns, *(x.to(TRITON_DEVICE) for x in args), kernel="triton")) == 1


def test_dropout_draws_alike_in_both_passes():
    """With the identity for values, the output shows which weights were kept."""

    def fn(q, k, v, table, keep=None):
        weights = ((q @ k.mT + shifted(q @ table.mT)) / 8).softmax(-1)
        return (F.dropout(weights, 0.5) if keep is None else weights * keep * 2) @ v

    q, k, _ = tokens(40)
    args = [x.to(TRITON_DEVICE) for x in (q, k, torch.eye(40).repeat(*q.shape[:2], 1, 1), torch.randn(79, DIM))]
    with attnrewrite.record() as report:
        got = results(compiled(fn, kernel="triton"), args, train=True)
    assert computed(report.sites[0]) == 1
    torch.testing.assert_close(got, results(partial(fn, keep=got[0] != 0), args, train=True), atol=1e-4, rtol=1e-4)


def test_a_nan_at_a_masked_distance_has_no_effect():
    def fn(q, k, v, table):
        return causally(q, k, v, shifted(q @ table.mT))

    table = torch.randn(2 * 70 - 1, DIM).index_fill(0, torch.arange(70, 139), torch.nan)
    args = [x.to(TRITON_DEVICE, torch.float16) for x in (*tokens(70), table)]
    assert computed(check_fused(fn, *args, train=False, kernel="triton")) == 1


@pytest.mark.parametrize(
    ("logits", "joined"),
    [
        (lambda s, bias: (s + bias) / 8, True),
        (lambda s, bias: (bias / 8 + 1 + s / 8).tanh(), True),
        (lambda s, bias: s / 8 + bias / 4, False),
        (lambda s, bias: (s + bias) / 8 + bias.tanh(), False),
        (lambda s, bias: (s + bias) / 8 + s.tanh(), False),
    ],
)
def test_many_queries_join_an_aligned_product(logits, joined, monkeypatch):
    def fn(q, k, v, a, c):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return logits(q @ k.mT, a @ c.mT).softmax(-1) @ v

    monkeypatch.setattr(joined_products, "MIN_QUERIES", 70)
    args = [x.to(TRITON_DEVICE) for x in CASES["grouped"][0](70)[1]]
    with noting_passes() as passes:
        assert computed(check_fused(fn, *args, kernel="triton")) == 1
    assert {x.problem.dims[0] for x in passes} == {DIM + 20 * joined}
