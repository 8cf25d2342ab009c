"""The option `measure`. No test here asserts on speed."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import attnrewrite
from attnrewrite import Report
from attnrewrite.capture.calls import name_of
from tests.helpers import INF, check, compiled, padding, qkv, scores
from tests.jagged import programs as jagged
from tests.offline.conftest import refused, run  # noqa: F401
from tests.patterns.algebra import STATES
from tests.report.models import layers


@pytest.mark.parametrize("trains", [False, True])
def test_each_group_is_timed_as_written_and_as_rewritten(trains):
    graphs, model, x = [], layers(), qkv()[0]

    def noting(graph, inputs):
        graphs.append({name_of(node) for node in graph.graph.nodes})
        return graph

    fn = compiled(model, measure=True, compiler=noting, kernel="tiled")
    with torch.set_grad_enabled(trains), attnrewrite.record() as report:
        torch.testing.assert_close([fn(x), fn(x)], [model(x)] * 2)
    assert [(t.modules, t.count, t.shape) for t in report.timings] == [
        ("model[*]", 2, (2, 4, 24, 24)),
        ("model[2]", 1, (2, 4, 24, 24)),
    ]
    assert all(t.before_ms > 0 < t.after_ms and (t.with_backward, t.device) == (trains, "cpu") for t in report.timings)
    _, before, after, *_ = graphs
    assert {"arange", "matmul", "softmax"} <= before and "attention" in after and "softmax" not in after
    assert "linear" not in before | after and all(p.grad is None for p in model.parameters())
    assert (
        Report.from_json(report.to_json()) == report and "ms before" in str(report) and "Measured" in report.to_html()
    )
    with torch.set_grad_enabled(trains), attnrewrite.record() as again:
        fn(x)
    assert again == report


def in_place(q, k, v):
    s, hidden = scores(q, k), torch.ones(24, 24, dtype=torch.bool)
    hidden.triu_(1)
    s.masked_fill_(hidden, -INF)
    return s.softmax(-1) @ v


FORMS = {
    "in place": (in_place, qkv),
    "checkpoint": (lambda *xs: checkpoint(in_place, *xs, use_reentrant=False), qkv),
    "sdpa": (lambda *xs: F.scaled_dot_product_attention(*xs), lambda: (*qkv(), padding([9, 20], 24))),
    "state": (lambda q, k, v: STATES["z_loss"](scores(q, k), v), qkv),
    "restated": (lambda q, k, v: (e := scores(q, k).exp()) @ v / e.sum(-1, keepdim=True), qkv),
    "loop": (lambda q, k, v: torch.cat([scores(x, k).softmax(-1) @ v for x in q.split(8, 2)], 2), qkv),
    "jagged": (jagged.around(lambda s, _: F.silu(s), 24), lambda: (*jagged.tokens(9), jagged.offsets_of([2, 7]))),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms(name):
    fn, arguments = FORMS[name]
    with attnrewrite.record() as report:
        check(fn, *arguments(), measure=True, kernel="tiled", wide=False, dynamic=name == "sdpa")
    (timing,) = report.timings
    assert timing.with_backward and timing.count == 1 and not report.warnings


def test_it_leaves_no_trace_on_inputs_or_random_numbers():
    def fn(q, k, v, count):
        count.add_(1)
        return F.dropout(scores(q, k).softmax(-1), 0.5) @ v

    args, outcomes = qkv(), []
    for measure in (False, True):
        torch.manual_seed(1)
        out = compiled(fn, measure=measure, kernel="tiled", compiler="aot_eager")(*args, count := torch.zeros(()))
        outcomes.append((out, count, torch.rand(3)))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_memory_that_runs_out_ends_only_the_measurement(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("attnrewrite.compile.measuring._milliseconds", exhausted)
    with attnrewrite.record() as report:
        check(in_place, *qkv(), measure=True)
    assert not report.timings and "memory ran out" in report.warnings[0]


@pytest.mark.parametrize("where", ["_milliseconds", "excerpts_of"])
def test_any_other_failure_warns_unless_strict(where, monkeypatch):
    def broken(*_):
        raise ValueError("a fault")

    monkeypatch.setattr(f"attnrewrite.compile.measuring.{where}", broken)
    with attnrewrite.record() as report:
        check(in_place, *qkv(), measure=True, strict=False, kernel="tiled")
    (warning,) = report.warnings
    assert not report.timings and "failed (ValueError: a fault)" in warning
    with pytest.raises(Exception, match="a fault"):
        compiled(in_place, measure=True, kernel="tiled")(*qkv())


@pytest.mark.parametrize("train", [False, True])
def test_a_branch_that_is_not_taken(train):
    def gated(q, k, v):
        return F.silu(scores(q, k)) @ v

    def fn(q, k, v):
        return torch.cond(q.sum() > 1e9, gated, lambda q, k, v: scores(q, k).softmax(-1) @ v, (q, k, v))

    args = [x.requires_grad_(train) for x in qkv()]
    with attnrewrite.record() as report:
        out = compiled(fn, measure=True, verify=True, kernel="tiled")(*args)
    torch.testing.assert_close(out, scores(*args[:2]).softmax(-1) @ args[2])
    (warning,), (timing,), (untaken, taken) = report.warnings, report.timings, report.sites
    assert untaken.source in warning and "did not reach" in warning and timing.source == taken.source


SAVING_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default, torch.ops.aten.mm.default])


@pytest.mark.parametrize("context", [noop_context_fn, SAVING_PRODUCTS], ids=["whole", "selective"])
@pytest.mark.parametrize("option", ["measure", "verify"])
def test_a_checkpoint_around_the_graph_sees_no_extra_run(option, context):
    def fn(q, k, v):
        return in_place(q, k, v) @ v.mT

    block = compiled(fn, kernel="tiled", compiler="aot_eager", **{option: True})
    with attnrewrite.record() as report:
        (site,) = check(fn, *qkv(), rewritten=partial(checkpoint, block, use_reentrant=False, context_fn=context))
    assert site.rewritten and len(report.timings) == (option == "measure") and not report.warnings


def test_the_flag(run, refused):  # noqa: F811
    command = "explain", "tests.report.models:layers", "--input", "2x4x24x16", "--kernel", "tiled"
    assert [x["count"] for x in json.loads(run(*command, "--measure", "--json").stdout)["timings"]] == [2, 1]
    assert "ms before" in run(*command, "--measure").output and "ms before" not in run(*command).output
    refused("explain", "model.pt2", "--measure", because="does not run")
