"""What the pass must heed in forward mode and under `torch.func`."""

import pytest
import torch

import attnrewrite
from attnrewrite.kernels import tiled
from tests.derivatives import ways
from tests.helpers import INF, check, check_fused, check_left_alone, compiled, grid, qkv, scores
from tests.patterns.algebra import STATES


def detached_bias(q, k, v, bias):
    return (scores(q, k) + (bias * 2).detach() + bias).softmax(-1) @ v


def bias_without_a_gradient(q, k, v, bias):
    with torch.no_grad():
        doubled = bias * 2
    return (scores(q, k) + doubled + bias).softmax(-1) @ v


def detached_scores(q, k, v, bias):
    s = scores(q, k)
    return (s + s.detach() + bias).softmax(-1) @ v


def detached_maximum(q, k, v, bias):
    s = scores(q, k) + bias
    weights = (s - s.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


STOPS = detached_bias, bias_without_a_gradient, detached_scores, detached_maximum


@pytest.mark.parametrize(("way", "train"), [(ways.tangent, False), (ways.tangent, True), (ways.dual, False)])
@pytest.mark.parametrize("fn", STOPS)
def test_a_tangent_stops_at_detach_but_not_at_no_grad(fn, way, train):
    with torch.set_grad_enabled(train):
        (site,) = check(way(fn), *qkv(), torch.randn(24, 24), train=train, fullgraph=True)
    assert site.rewritten == (fn is not detached_scores), site.reason


@pytest.mark.parametrize("fn", [detached_bias, detached_scores])
def test_a_stored_program_keeps_a_detach_under_no_grad(fn):
    class Module(torch.nn.Module):
        @torch.no_grad()
        def forward(self, *args):
            return fn(*args)

    args = *qkv(), torch.randn(24, 24)
    stored = attnrewrite.rewrite(torch.export.export(Module(), args), options={"force": True}).module()
    check(ways.dual(Module()), *args, rewritten=ways.dual(stored), train=False)


def test_two_transforms_share_no_work():
    def fn(q, k, v, keep):
        def attend(q):
            return scores(q, k).masked_fill(~keep, -1e9).softmax(-1) @ v

        return ways.tangent(attend)(q), ways.gradients(attend)(q), attend(q)

    check_fused(fn, *qkv(), torch.rand(24, 24) < 0.5, count=3, compiler="aot_eager", fullgraph=True)


def test_the_statistics_of_rows_are_left_alone():
    def fn(q, k, v):
        return STATES["largest_of_each_head"](scores(q, k), v)

    check_left_alone(ways.tangent(fn), *qkv(), because="no kernel takes the statistics of its rows")


def test_an_input_may_be_edited_before_the_backward_pass():
    """Eager keeps only the sum of the scores and the bias."""

    def gradient(fn):
        q, bias = torch.ones(2, 4, 24, 16, requires_grad=True), torch.arange(24.0).cos()
        out = fn(q, k, v, bias)
        bias.zero_()
        return torch.autograd.grad(out[1].square().sum(), q)

    def fn(q, k, v, bias):
        return ways.tangent(lambda q: (scores(q, k) + bias).softmax(-1) @ v)(q)

    _, k, v = qkv()
    torch.testing.assert_close(gradient(compiled(fn, compiler="aot_eager")), gradient(fn), atol=1e-4, rtol=1e-4)


def window(q, k, v):
    i, j = grid(q, k)
    return scores(q, k).masked_fill((i - j).abs() > 16, -INF).softmax(-1) @ v


def dense(q, k, v):
    return scores(q, k).softmax(-1) @ v


@pytest.mark.parametrize(
    ("fn", "length", "trains", "kernel"),
    [
        (ways.tangent(window), 4096, False, "tiled"),
        (ways.tangent(dense), 4096, False, None),
        (ways.gradients(dense), 2048, False, "cpp"),
        (ways.gradients(dense), 2048, True, None),
        (ways.gradients(dense), 1536, False, None),
        (ways.gradients_of_two_samples(dense), 1536, False, "cpp"),
    ],
    ids=["a band", "no band", "first order", "second order", "too small", "enough samples"],
)
def test_where_a_transformed_site_is_rewritten_on_the_cpu(fn, length, trains, kernel):
    args = [x.requires_grad_(trains) for x in qkv(length, heads=1, batch=1)]
    (site,) = attnrewrite.explain(fn, *args).sites
    assert site.kernel == kernel, site.reason


def test_verify_compares_all_samples(monkeypatch):
    fn = ways.gradients_of_two_samples(dense)
    check_fused(fn, *qkv(), verify=True, train=False, kernel="tiled")
    forward = tiled.passes.forward
    monkeypatch.setattr(tiled.passes, "forward", lambda call, out, confined: (forward(call, out), out[-1].add_(1)))
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match="differs from the original"):
        compiled(lambda *args: ways.for_two_samples(dense)(*args), verify=True, kernel="tiled")(*qkv())


def test_measure_says_that_it_skips_a_transform():
    with attnrewrite.record() as report:
        compiled(ways.tangent(dense), measure=True)(*qkv())
    assert not report.timings and "is not measured" in report.warnings[0]


def test_a_tangent_of_a_tangent_that_depends_on_the_input():
    def fn(q, k, v):
        return ways.tangent(lambda x: torch.func.jvp(lambda y: dense(y, k, v), (x,), (x.cos(),))[1])(q)

    check_fused(fn, *qkv(), fullgraph=True)
