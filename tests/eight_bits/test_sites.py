"""Which sites run in 8 bits, how they are judged, and what the report says."""

import json
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnrewrite
from attnrewrite import functional
from attnrewrite.planning.eight_bits import judging
from tests.eight_bits.checks import check_in_eight_bits, error_of, in_eight_bits, noting_doubts, tokens
from tests.eight_bits.test_kernels import dense
from tests.helpers import check, check_fused, compiled, needs_triton, refusing, scores

pytestmark = needs_triton


def cancelling(q, k, v):
    """Pairs of equal keys whose values nearly cancel, so that the rounding of the values is all that remains."""
    return q, k[:, :, ::2].repeat_interleave(2, 2), torch.stack([v[:, :, ::2], 0.02 - v[:, :, ::2]], 3).flatten(2, 3)


def test_they_are_never_the_default():
    with noting_doubts() as doubts, attnrewrite.record() as report:
        check_fused(dense, *tokens(20), train=False, kernel="triton")
    assert not doubts and not report.precisions


def test_the_report_gives_the_measured_error():
    args = tokens(40)
    with attnrewrite.record() as report:
        got = in_eight_bits(dense)(*args)
    ((site,), (entry,)), half = (report.sites, report.precisions), compiled(dense, kernel="triton")(*args).float()
    assert entry.error == pytest.approx(max(error_of(got[:, n], half[:, n]) for n in range(2)), rel=0.01)
    assert (entry.source, entry.bound, entry.objection) == (site.source, 0.08, None)
    assert all(f"runs in 8 bits; error {entry.error:.1%}" in x for x in (str(report), report.to_html()))
    assert attnrewrite.Report.from_json(report.to_json()).precisions == [entry]
    without = {key: x for key, x in json.loads(report.to_json()).items() if key != "precisions"}
    assert attnrewrite.Report.from_json(json.dumps(without)).precisions == []


@pytest.mark.parametrize("good_calls", [0, 1])
def test_an_error_past_the_bound_is_final(good_calls):
    good, rewritten = tokens(20), in_eight_bits(dense)
    for _ in range(good_calls):
        check_in_eight_bits(dense, good, rewritten)
    with attnrewrite.record() as report, noting_doubts() as doubts:
        for args in (cancelling(*good), good):
            check(dense, *args, train=False, rewritten=rewritten)
    (entry,) = report.precisions
    assert len(doubts) == 1 and entry.error > entry.bound and "past the bound" in entry.objection


def test_most_calls_measure_nothing(monkeypatch):
    monkeypatch.setattr(judging, "FIRST_ATTENTIONS", 1)
    monkeypatch.setattr(judging, "PERIOD", 5)
    args, rewritten = tokens(20, heads=1), in_eight_bits(dense)
    with mock.patch.object(judging, "worst_error", wraps=judging.worst_error) as measure:
        outputs = [rewritten(*args) for _ in range(7)]
    assert measure.call_count == 3 and all(torch.equal(x, outputs[0]) for x in outputs)


def test_each_layer_that_shares_a_graph_is_measured():
    good, layer = tokens(20, heads=1), in_eight_bits(dense)
    for _ in range(3):
        layer(*good)
    check(dense, *cancelling(*good), train=False, rewritten=layer)


def test_a_new_graph_is_judged_anew():
    good = tokens(20, heads=1)
    for args, objects in ((cancelling(*good), True), (good, False)):
        torch.compiler.reset()
        with attnrewrite.record() as report:
            in_eight_bits(dense)(*args)
        assert bool(report.precisions[0].objection) == objects


def test_each_line_of_a_compiled_function_has_its_own_verdict(monkeypatch):
    def two(good, bad):
        first = functional.attention(*good, precision="8bit")
        return first, functional.attention(*bad, precision="8bit")

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    good = tokens(20, heads=1)
    args = [[x.transpose(1, 2) for x in given] for given in (good, cancelling(*good))]
    with attnrewrite.record() as report:
        torch.compile(two, backend="aot_eager", fullgraph=True)(*args)
    lines = [f"{__file__}:{two.__code__.co_firstlineno + n}" for n in (1, 2)]
    assert [(x.source, x.objection is None) for x in report.precisions] == [(lines[0], True), (lines[1], False)]


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_trains_in_half_precision():
    rewritten = in_eight_bits(dense)
    check(dense, *tokens(20, heads=1), rewritten=lambda *x: checkpoint(rewritten, *x, use_reentrant=True), train=False)


def test_a_few_rows_in_doubt_count_as_their_blocks():
    doubts = torch.zeros(1, 2, 128)
    doubts[0, 0, 5], doubts[0, 1, 100:] = 1, torch.nan  # past the last query
    assert judging._redone(doubts, 100) == 0.25


def test_each_site_has_its_own_verdict():
    def two(q, k, v):
        first = scores(q, k).softmax(-1) @ v
        q, k, v = cancelling(-q, k, v)
        return first, scores(q, k).softmax(-1) @ v

    with attnrewrite.record() as report:
        in_eight_bits(two)(*tokens(20))
    assert [x.objection is None for x in report.precisions] == [True, False]


@pytest.mark.parametrize(
    ("fn", "shape", "train", "because"),
    [
        (dense, {}, True, "they are for inference"),
        (dense, {"dtype": torch.float32}, False, "float16 or bfloat16"),
        (dense, {"dim": 32}, False, "head sizes from 33 to 128"),
        (lambda q, k, v: scores(q, k).sigmoid() @ v, {}, False, "without a softmax"),
    ],
)
def test_other_sites_stay_exact_and_say_why(fn, shape, train, because):
    site = check_fused(fn, *tokens(20, heads=1, **shape), train=train, kernel="triton", precision="8bit")
    assert "not in 8 bits" in site.reason and because in site.reason


@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_kernel_that_fails_leaves_the_site_in_half_precision(good_calls, monkeypatch):
    """A second length needs a new plan, in a call that measures nothing."""

    def attend(*args):
        return functional.attention(*(x.transpose(1, 2) for x in args), scale=0.25, precision="8bit").transpose(1, 2)

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton,tiled")
    monkeypatch.setattr(judging, "FIRST_ATTENTIONS", 1)
    for _ in range(good_calls):
        attend(*tokens(20))
    refusing(monkeypatch, lambda launch: "TileScales" in launch.arguments, RuntimeError("no float8 here"))
    with pytest.warns(UserWarning, match="no float8 here"), attnrewrite.record() as report:
        check(dense, *tokens(32), train=False, rewritten=attend)
    assert "their kernel failed" in report.precisions[0].objection


@pytest.mark.parametrize("shortage", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")])
def test_a_lack_of_memory_in_measuring_costs_only_that_measurement(shortage):
    args, rewritten = tokens(20, heads=1), in_eight_bits(dense)
    with mock.patch.object(judging, "_plans_of", side_effect=shortage), attnrewrite.record() as report:
        check(dense, *args, train=False, rewritten=rewritten)
    assert "memory ran out" in report.precisions[0].objection
    check_in_eight_bits(dense, args, rewritten)


def test_under_inductor_with_verify():
    check_in_eight_bits(
        lambda q, k, v: dense(q, k, v).transpose(1, 2) * 2, tokens(20), compiler="inductor", verify=True
    )


def test_the_direct_calls(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    args = [x.transpose(1, 2) for x in tokens(48)]

    def on_a_grid(*args, precision=None):
        return functional.neighborhood_attention(*(x.unflatten(1, (6, 8)) for x in args), 5, precision=precision)

    check_in_eight_bits(functional.attention, args, lambda *x: functional.attention(*x, precision="8bit"))
    check_in_eight_bits(on_a_grid, args, lambda *x: on_a_grid(*x, precision="8bit"))


def test_a_direct_call_that_cannot_use_them_says_why():
    args = tokens(20, dtype=torch.float32)
    with attnrewrite.record() as report:
        assert torch.equal(functional.attention(*args, precision="8bit"), functional.attention(*args))
    assert "float16 or bfloat16" in report.precisions[0].objection


@pytest.mark.parametrize("precision", ["fp8", 8, True])
def test_other_precisions_are_refused(precision):
    args = tokens(20)
    with pytest.raises(Exception, match="'precision' must be '8bit' or None"):
        compiled(dense, precision=precision)(*args)
    with pytest.raises(ValueError, match="precision must be '8bit' or None"):
        functional.attention(*args, precision=precision)
