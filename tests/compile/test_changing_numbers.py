"""Numbers that kernels have built in must not use up Dynamo's compilations, where Inductor would not."""

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from tests.helpers import grid, padding, qkv

KEEP = padding([20, 9], 24)
WITH_A_FLOAT = {
    "temperature": lambda q, k, v, x: (q @ k.mT / x).softmax(-1) @ v,
    "scaled queries": lambda q, k, v, x: ((q * x) @ k.mT / 16).softmax(-1) @ v,
    "slope": lambda q, k, v, x: (q @ k.mT / 4 - torch.sub(*grid(q, k)).abs().float() * x).softmax(-1) @ v,
    "sdpa": lambda q, k, v, x: F.scaled_dot_product_attention(q / x, k, v, KEEP),
}


def whole(fn, dynamic=None):
    options = {"compiler": "aot_eager", "force": True, "strict": True}
    return torch.compile(fn, backend="attnrewrite", fullgraph=True, dynamic=dynamic, options=options)


def dense(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


@pytest.mark.parametrize(("name", "dynamic"), [*((name, None) for name in WITH_A_FLOAT), ("temperature", True)])
def test_a_float_that_changes_in_each_call(name, dynamic):
    fn, args = whole(WITH_A_FLOAT[name], dynamic), qkv()
    with attnrewrite.record() as report:
        for x in (5 - step / 7 for step in range(12)):
            torch.testing.assert_close(fn(*args, x), WITH_A_FLOAT[name](*args, x), atol=1e-4, rtol=1e-4)
    assert [site.rewritten for site in report.sites] == [True] * 5


def test_a_float_that_stays_is_built_in_however_often_the_frame_is_compiled():
    fn = whole(lambda q, k, v, x, name: WITH_A_FLOAT["temperature"](q, k, v, x) * len(name), dynamic=True)
    with attnrewrite.record() as report:
        for name in "abcdef":
            fn(*qkv(), 4.0, name)
    assert len(report.sites) == 6 and len({(site.kernel, site.formula) for site in report.sites}) == 1


def test_many_head_sizes():
    fn = whole(dense)
    with attnrewrite.record() as report:
        for args in (qkv(dim=dim) for dim in range(8, 96, 8)):
            torch.testing.assert_close(fn(*args), dense(*args), atol=1e-4, rtol=1e-4)
    assert [site.rewritten for site in report.sites] == [True] * 6 + [False]


def test_a_head_size_that_is_marked_dynamic():
    args = qkv()
    for x in args:
        torch._dynamo.mark_dynamic(x, 3)
    with attnrewrite.record() as report:
        torch.testing.assert_close(whole(dense)(*args), dense(*args))
    assert "must stay dynamic" in report.sites[0].reason
