"""The work on a formula or a graph grows with its size, however much of it is shared. Calls are counted, not timed."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import attnrewrite
from attnrewrite.compile import backend
from attnrewrite.functional import mask_mods
from attnrewrite.rewriting.rewriter import rewrite_graphs
from tests.functional.test_attention import compare, tensors
from tests.helpers import INF, check_fused, check_left_alone, compiled, grid, qkv, scores

PACKAGE = str(Path(attnrewrite.__file__).parent)


def calls_in(work, most=3_000_000):
    """How many of the package's functions it calls. It fails early if that explodes."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)
        if count > most:
            pytest.fail("the work explodes")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def repeated(step, count, x):
    for n in range(count):
        x = step(x, n)
    return x


ON_SCORES = {
    "buckets": lambda s, n, d, bias: torch.where(d.abs() == n, s + bias[n], s),
    "sums": lambda s, n, d, bias: (s + s) * 0.5,
    "fills": lambda s, n, d, bias: torch.where(d == n + 1, s.masked_fill(d % 2 == 0, -INF), s),
    "maxima": lambda s, n, d, bias: torch.maximum(s, s * 0.5),
}


@pytest.mark.parametrize("name", ON_SCORES)
def test_a_long_chain_on_the_scores_is_fused(name):
    def layer(q, k, v, bias):
        i, j = grid(q, k)
        return repeated(partial(ON_SCORES[name], d=i - j, bias=bias), 40, scores(q, k)).softmax(-1) @ v

    calls_in(lambda: check_fused(layer, *qkv(), torch.randn(40), kernel="cpp" if name == "buckets" else "tiled"))


def test_a_chain_that_no_kernel_takes_is_left_alone():
    def layer(q, k, v):
        return repeated(lambda s, n: s.tanh(), 400, scores(q, k)).softmax(-1) @ v

    check_left_alone(layer, *qkv(), because="more steps on the scores")


def nested(step, count):
    return lambda b, h, i, j: (repeated(step, count, i - j) % 3 > 0) | (i == j)


def chained(step, count):
    return lambda b, h, i, j: repeated(partial(step, i, j), count, i == j) | (i == j)


MASKS = {
    "wheres": nested(lambda d, n: torch.where(d > n + 3, d - 1, d), 30),
    "folds": lambda b, h, i, j: repeated(lambda d, n: (d - 2).abs(), 30, i - j) < 2,
    "distances": lambda b, h, i, j: sum((i - j + n).abs() for n in range(30)) < 400,
    "squares": nested(lambda d, n: d * d % 1009, 30),
    "parity": chained(lambda i, j, keep, n: keep ^ (i - j > n), 30),
    "choices": chained(lambda i, j, keep, n: torch.where(i + j > n, ~keep, keep & (j != n)), 30),
    "spans": chained(lambda i, j, keep, n: keep | ((i // 2 == n) & (j >= n)), 150),
    "stored: spans": chained(lambda i, j, keep, n: keep | ((i // 2 == n) & (j >= n)), 500),
    "stored: wheres": nested(lambda d, n: torch.where(d > n + 3, d - 1, d), 300),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_long_mask_mod(name, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cpp" if name in ("wheres", "parity") else "tiled")
    if not name.startswith("stored"):
        monkeypatch.setattr(mask_mods, "stored", None)
    calls_in(lambda: compare(tensors([1, 24]), mask_mod=MASKS[name]))


def test_nested_steps_of_a_mask_mod_stay_out_of_the_compiled_graph():
    def compiler(module, inputs):
        assert not any("where" in str(node.target) for node in module.graph.nodes)
        return make_boxed_func(module)

    wrap = partial(torch.compile, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)
    compare(tensors([1, 24]), wrap, mask_mod=MASKS["wheres"])


@pytest.mark.parametrize("name", ["wheres", "folds", "parity", "stored: wheres"])
def test_a_long_mask_in_compiled_code(name):
    def layer(q, k, v):
        return scores(q, k).masked_fill(~MASKS[name](0, 0, *grid(q, k)), -INF).softmax(-1).nan_to_num() @ v

    calls_in(lambda: check_fused(layer, *qkv(), kernel="tiled"))


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_layer_costs_the_pass_the_same(dynamic, monkeypatch):
    def model(x, weights, added):
        i, j = grid(x, x)
        mask = added.cumsum(-1)
        mask.masked_fill_(i < j, -INF)
        for weight in weights:
            s = scores(x * weight, x) + mask[:, :, :, : x.size(2)]
            x = s.masked_fill(i - j > 9, -INF).softmax(-1) @ x
        return x

    def counted(*args, **kwargs):
        sites = []
        counts.append(calls_in(lambda: sites.extend(rewrite_graphs(*args, **kwargs))))
        assert all(site.rewritten for site in sites)
        return sites

    counts = []
    monkeypatch.setattr(backend, "rewrite_graphs", counted)
    for layers in (2, 2, 6, 18):  # the first fills the caches
        torch._dynamo.reset()
        weights = [torch.tensor(0.5) for _ in range(layers)]
        compiled(model, dynamic, kernel="sdpa")(qkv()[0], weights, torch.randn(2, 1, 24, 24))
    assert (counts[3] - counts[2]) / 12 < 1.02 * (counts[2] - counts[1]) / 4
