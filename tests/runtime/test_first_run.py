"""On a GPU that we have never run on, a wrong kernel is caught at its first call, and a right one is kept."""

import logging
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite import functional
from attnrewrite.kernels import PROVIDERS
from attnrewrite.kernels.csr import edge_chunks, edge_first_run, edges
from attnrewrite.kernels.csr import first_run as csr_first_run
from attnrewrite.kernels.csr import provider as csr
from attnrewrite.kernels.scan import fused
from attnrewrite.runtime.calls import Results, Route
from attnrewrite.runtime.first_run import checks, trials
from attnrewrite.runtime.first_run.sample import Site
from attnrewrite.runtime.first_run.verdicts import WrongResult
from attnrewrite.runtime.gpus import Gpu
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec.expr import SCORE
from tests import doubles
from tests.helpers import TRITON_DEVICE, check, check_fused, compiled, needs_triton, planting, qkv, results, scores
from tests.jagged.programs import offsets_of
from tests.kernels.cases import added

pytestmark = [needs_triton, pytest.mark.filterwarnings("error:attnrewrite")]
on_a_cpu = pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="it treats the CPU as a GPU")


@pytest.fixture(autouse=True)
def unknown_gpu(monkeypatch):
    monkeypatch.setattr(trials, "gpu_of", lambda device: Gpu("sm_80", 0))
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")


@pytest.fixture
def verdicts(monkeypatch):
    """Of the checks that have run: whether each could tell that its kernel is right."""
    found, judge = [], checks.judge
    monkeypatch.setattr(checks, "judge", lambda *arguments: found.append(judge(*arguments)) or found[-1])
    return found


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def direct(*args, **options):
    return functional.attention(*(x.transpose(1, 2) for x in args), scale=0.25, **options).transpose(1, 2)


def small(n=40, m=None, **shape):
    return [x.to(TRITON_DEVICE) for x in qkv(n, m, **{"heads": 2, "batch": 1} | shape)]


def scale_result(n, factor=1.1):
    return lambda results: results[n].mul_(factor)


def test_a_right_kernel_is_checked_once_for_all_lengths(verdicts):
    args, state = small(48), torch.get_rng_state()
    for _ in range(2):
        check(plain, *args, rewritten=direct)
    assert verdicts == [True, True] and torch.equal(state, torch.get_rng_state())
    for n in (30, 34):
        check(plain, *small(n), rewritten=direct)
    before = len(verdicts)
    check(plain, *small(37), rewritten=direct)
    assert all(verdicts) and len(verdicts) == before


@pytest.mark.parametrize(
    ("which", "spoil", "message"),
    [
        ("forward", scale_result(0), "its output differs"),
        ("forward", lambda results: results[0][-1, -1, -1].zero_(), "its output differs"),
        ("forward", lambda results: results[0][0, 0, 0, 0].fill_(math.nan), "its output is not finite"),
        ("backward", scale_result(0), "gradient of the queries differs"),
        ("backward", lambda results: results[1][:, :, -2:].zero_(), "gradient of the keys differs"),
        ("backward", lambda results: results[0][0, 1, 49].fill_(1.0), "gradient of the queries differs"),
        ("backward", scale_result(3), "gradient of a learned tensor differs"),
    ],
    ids=["output", "last row", "nan", "queries", "last keys", "row outside the sample", "bias"],
)
def test_a_wrong_kernel_gives_way(which, spoil, message):
    with planting(which, spoil), pytest.warns(UserWarning, match=f"`tiled` runs in its place.*{message}.*on sm_80"):
        site = check_fused(added, *small(150, 20), torch.randn(20, device=TRITON_DEVICE), kernel="triton", strict=False)
    assert site.kernel == "tiled" and "stands in for `triton`" in site.reason


def test_under_strict_every_call_raises():
    fused_call, args = compiled(plain, kernel="triton"), small()
    with planting("forward", scale_result(0)):
        for _ in range(2):
            with pytest.raises(WrongResult, match="its output differs"):
                fused_call(*args)


@pytest.mark.parametrize(
    ("gpu", "release", "checked"),
    [("sm_90", "3.6.0", False), (None, "3.7.0", False), ("sm_90", "3.7.1", True), ("gfx942", "3.6.0", True)],
)
def test_nothing_is_checked_where_we_have_run(gpu, release, checked, verdicts, monkeypatch):
    monkeypatch.setattr(trials, "gpu_of", lambda device: gpu and Gpu(gpu, 0))
    monkeypatch.setattr("triton.__version__", release)
    with mock.patch.object(trials.Trial, "__init__", autospec=True, side_effect=trials.Trial.__init__) as made:
        check(plain, *small(), rewritten=direct)
    assert made.called == checked and len(verdicts) == 2 * checked


@pytest.mark.parametrize("fill", [0.0, 1.0, math.nan, 1e5])
def test_a_warm_up_that_shows_nothing_does_not_count(fill, verdicts):
    args = small()
    with planting("forward", lambda results: results[0].copy_(results[0].roll(1, 2))):
        direct(*(torch.full_like(x, fill).requires_grad_() for x in args))
        assert verdicts == [False]
        with pytest.warns(UserWarning, match="its output differs"):
            check(plain, *args, rewritten=direct)


@pytest.mark.parametrize("loss", [lambda x: (x * 0).sum(), torch.sum], ids=["zero", "broadcast"])
def test_the_backward_pass_is_checked_whatever_gradient_comes(loss):
    args = [x.requires_grad_() for x in small()]
    with planting("backward", scale_result(2)), pytest.warns(UserWarning, match="gradient of the values differs"):
        got = torch.autograd.grad(loss(direct(*args)), args)
    torch.testing.assert_close(got, torch.autograd.grad(loss(plain(*args)), args), atol=1e-4, rtol=1e-4)


def test_tries_are_bounded_and_the_bare_plan_then_runs(caplog):
    def plan():
        return []

    check_call = mock.Mock(return_value=False)
    plans = trials.TriedPlans(lambda *_: trials.on_trial(plan, ["kernel"], torch.device("cpu"), check_call))
    for _ in range(5000):
        plans()
    assert check_call.call_count == len(trials.TRIES) < 20 and plans.plans == [plan] and not trials.passed
    assert [x.levelno for x in caplog.records if x.levelno > logging.INFO] == [logging.WARNING]


@pytest.mark.parametrize("obstacle", ["capture", "memory"])
def test_a_check_that_cannot_run_waits_for_the_next_call(obstacle):
    args = small()
    capturing = mock.patch.object(trials, "is_capturing", return_value=True)
    short = mock.patch.object(checks, "pieces_of", side_effect=torch.OutOfMemoryError)
    with planting("forward", scale_result(0)):
        with capturing if obstacle == "capture" else short:
            results(direct, args, True)
        with pytest.warns(UserWarning, match="its output differs"):
            check(plain, *args, rewritten=direct)


def test_dropout_is_checked_with_the_same_draws(verdicts):
    results(lambda *args: direct(*args, dropout_p=0.3), small(20, batch=2), True)
    assert verdicts and all(verdicts)


def test_a_wrong_backward_pass_shows_before_its_dropout_is_used():
    args = [x.requires_grad_() for x in small()]
    with planting("backward", scale_result(0)):
        direct(*(x * 0 for x in args), dropout_p=0.3)
        with pytest.warns(UserWarning, match="gradient of the queries"), attnrewrite.record() as report:
            out = direct(*args, dropout_p=0.3)
        (of_values,) = torch.autograd.grad(out, args[2], out)
    assert "tiled" in str(report)
    torch.testing.assert_close((of_values * args[2]).sum(), out.square().sum())  # as the output is linear in them


def test_packed_sequences_with_a_logsumexp(verdicts):
    tokens, offsets = [x[0].transpose(0, 1) for x in small(50, heads=1)], offsets_of([0, 40, 1, 9, 0]).to(TRITON_DEVICE)
    options = {"causal": True, "cu_seqlens_q": offsets, "max_seqlen_q": 40, "return_lse": True}
    results(lambda *args: functional.attention(*args, **options), tokens, True)
    assert verdicts == [True, True]


def test_a_shortcut_is_checked_too():
    args = small()
    with planting("shortcut", scale_result(0)):
        direct(*map(torch.zeros_like, args))
        with pytest.warns(UserWarning, match="its output differs") as caught:
            for _ in range(3):
                check(plain, *args, rewritten=direct, train=False)
    assert any("the shortcut to `triton` fails" in str(x.message) for x in caught)


def test_a_long_call_needs_little_memory():
    q, k, v = (torch.randn(1, 1, 100_000, 16) for _ in range(3))
    site, out = Site(AttentionSpec(SCORE), Operands(q, k, v, None, [], [])), torch.zeros_like(q)
    pieces = checks.pieces_of(site)
    assert sum(x.rows * x.keys for x in pieces) <= 2**22 and max(x.first + x.rows for x in pieces) == 100_000
    for piece in pieces:
        site.rows_of(out, piece).copy_((site.rows_of(q, piece) @ k[0, 0].mT).softmax(-1) @ v[0, 0])
    assert checks.check_forward(site, Route(site.spec, "triton"), Results(out, None, None, None))


@on_a_cpu
@pytest.mark.parametrize("which", [None, "run_forward", "run_backward"])
def test_flash_attn(which, verdicts, monkeypatch):
    doubles.device_for("flash_attn_3", False, monkeypatch)
    provider = next(x for x in PROVIDERS if x.variant == "flash_attn_3")
    if which:
        right = getattr(provider, which)
        monkeypatch.setattr(provider, which, lambda *args: [(found := right(*args))[0] * 1.2, *found[1:]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        site = check_fused(plain, *(x.bfloat16() for x in small()), kernel="flash_attn_3", strict=False)
    assert (site.kernel == "tiled") == bool(which) == any("differs" in str(x.message) for x in caught)
    assert which or verdicts == [True, True]


@on_a_cpu
@pytest.mark.parametrize("which", [None, "forward", "backward"])
def test_csr_on_a_list_of_pairs(which, verdicts, monkeypatch):
    def spoiled(*args):
        right(*args)
        (args[-1].q if which == "backward" else args[-2]).mul_(1.1)

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "csr")
    monkeypatch.setattr(csr_first_run, "wrong_kinds", wrong := set())
    monkeypatch.setattr(csr, "_on_triton", lambda device: not wrong)
    keep, args = (torch.rand(4, 12) < 0.5) | (torch.arange(12) < 2), small(4, 12)
    if not which:
        results(lambda *x: functional.sparse_attention(*x, keep.to_sparse(), dropout_p=0.3), args, True)
        assert verdicts == [True, True]
        return
    right = getattr(csr.csr_gpu, which)
    monkeypatch.setattr(csr.csr_gpu, which, spoiled)
    with pytest.warns(UserWarning, match="its code for the CPU runs in its place"):
        check(
            lambda *x: F.scaled_dot_product_attention(*x, keep),
            *args,
            rewritten=lambda *x: functional.sparse_attention(*x, keep.to_sparse()),
        )


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_scan(is_wrong, monkeypatch):
    monkeypatch.setattr(fused, "runs_on", lambda device: True)
    monkeypatch.setattr(fused, "_failed", set())
    with (
        planting("scan", lambda out: is_wrong and out[:, :, -3:].zero_()),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        check_fused(lambda q, k, v: scores(q, k).tril() @ v, *(x.half() for x in small(130)), kernel="scan")
    assert any("differs" in str(x.message) for x in caught) == is_wrong != bool(trials.passed)


@pytest.mark.parametrize("name", ["dots", "sums"])
def test_the_products_over_edges(name):
    def spoiled(*args):
        right(*args)
        args[-1][-1] = 0

    right, far, (near_rows, far_rows) = getattr(edge_chunks, name), torch.randn(9, 2, 4), torch.randint(9, (2, 40))
    x, lists = torch.randn((9, 2, 4) if name == "dots" else (40, 2)), edges.listed(near_rows, 9)
    want, got = torch.empty(2, *((40, 2) if name == "dots" else (9, 2, 4)))
    edge_first_run.run(name, right, x, far, lists, far_rows, want)
    assert trials.passed
    with pytest.warns(UserWarning, match="the Triton kernel for edges fails"):
        edge_first_run.run(name, spoiled, x, far, lists, far_rows, got)
    assert torch.equal(got, want)
