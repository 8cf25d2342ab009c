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


def graphs_for(fn, calls, dynamic):
    """How many graphs the calls take, and their sites."""
    graphs = []
    options = {"compiler": lambda graph, _: graphs.append(graph) or graph, "force": True, "strict": True}
    compiled = torch.compile(fn, backend="attnrewrite", fullgraph=True, dynamic=dynamic, options=options)
    with attnrewrite.record() as report:
        for args in calls:
            torch.testing.assert_close(compiled(*args), fn(*args), atol=1e-4, rtol=1e-4)
    return len(graphs), report.sites


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("fn", [dense, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, KEEP)])
@pytest.mark.parametrize("which", ["dim", "value_dim"])
def test_a_head_size_that_varies_is_built_in_until_compilations_run_short(fn, dynamic, which):
    calls = [qkv(**{"value_dim": 8, which: n}) for n in range(32, 128, 8)]
    count, sites = graphs_for(fn, calls, dynamic)
    assert count < len(calls) and all(site.rewritten for site in sites[:4]) and "must stay dynamic" in sites[-1].reason


def test_attention_between_channels_takes_one_graph():
    def channels(image):
        x = F.normalize(image.flatten(2), dim=-1)
        return dense(x, x, x)

    count, (site,) = graphs_for(channels, [(torch.randn(2, 24, n, n + 1),) for n in range(30, 36)], dynamic=True)
    assert count == 1 and "the scores are small" in site.reason


def test_wide_heads_are_fused_once_there_are_enough_keys():
    _, sites = graphs_for(dense, [[x / 4 for x in qkv(n, dim=320)] for n in (20, 30, 200)], dynamic=True)
    assert [site.rewritten for site in sites] == [False, True]


def test_a_graph_without_a_match_gets_no_guard():
    def with_weights(q, k, v, temperature):
        weights = (q @ k.mT / temperature).softmax(-1)
        return weights @ v, weights.cumsum(-1) @ v

    calls = [(*qkv(dim=n), n / 7) for n in range(32, 72, 8)]
    count, sites = graphs_for(with_weights, calls, dynamic=True)
    assert count == 1 and sites and not any(site.rewritten for site in sites)


def test_a_head_size_that_is_marked_dynamic():
    args = qkv()
    for x in args:
        torch._dynamo.mark_dynamic(x, 3)
    with attnrewrite.record() as report:
        torch.testing.assert_close(whole(dense)(*args), dense(*args))
    assert "must stay dynamic" in report.sites[0].reason
