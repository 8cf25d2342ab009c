"""Kernels that fail, and the state of torch that is not ours to change."""

import errno
import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite import functional
from attnrewrite.kernels import TILED
from attnrewrite.kernels.cpp import build, run
from attnrewrite.runtime import faults
from tests.helpers import (
    INF,
    TRITON_DEVICE,
    compiled,
    needs_triton,
    padding,
    qkv,
    refusing,
    results,
    scores,
)
from tests.production.programs import MASKED, ON_A_GPU, assert_right, python

RATE = 0.3
KERNEL_NAMES = {"forward": "forward", "backward": "grad", "key_grad": "key_grad", "tile map": "list"}
STAGES = [("cpp", "forward"), ("cpp", "backward")]
STAGES += [pytest.param("triton", x, marks=[needs_triton, *ON_A_GPU]) for x in ("forward", "backward", "tile map")]
EACH_STAGE = pytest.mark.parametrize(("kernel", "stage"), STAGES)


def attention(q, k, v, keep, bias, drop=lambda weights: weights):
    return drop((scores(q, k) + bias).masked_fill(~keep, -INF).softmax(-1)) @ v


def with_dropout(*args):
    return attention(*args, lambda weights: F.dropout(weights, RATE))


def inputs(kernel, shows_weights=False):
    """With the identity for V, the output is the weights."""
    device, keys = TRITON_DEVICE if kernel == "triton" else "cpu", 130
    q, k, v = qkv(20, keys, heads=1, batch=1)
    v = torch.eye(keys)[None, None] if shows_weights else v
    dtype = torch.float16 if device == "cuda" else torch.float32
    q, k, v, bias = (x.to(device, dtype) for x in (q, k, v, torch.randn(20, keys)))
    return [q, k, v, padding([100], keys).to(device), bias]


@pytest.fixture
def breaks(monkeypatch):
    """Makes one stage of a kernel fail. For `cpp`, the backward pass fails only with a learned tensor."""
    formulas = run._formulas

    def breaks(kernel, stage, error=None):
        def build_formulas(spec, slots, learned):
            if bool(learned) == (stage == "backward"):
                raise error or build.BuildError("no way")
            return formulas(spec, slots, learned)

        if kernel == "cpp":
            monkeypatch.setattr(run, "_formulas", build_formulas)
        else:
            refusing(monkeypatch, lambda x: KERNEL_NAMES[stage] in x.function.__name__, error or RuntimeError("no way"))

    return breaks


def warned_once(fn, args, kernel, instead="tiled", cause="no way"):
    """The results of the call that meets the fault, and of the next one."""
    with pytest.warns(UserWarning) as caught:
        outcomes = [results(fn, args, True) for _ in range(2)]
    (warning,) = (str(x.message) for x in caught if "attnrewrite" in str(x.message))
    assert f"`{kernel}` fails, so `{instead}` runs in its place" in warning and cause in warning
    return outcomes


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_the_report_names_the_kernel_that_ran(stage, breaks, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_REPORT", str(file := tmp_path / "report.json"))
    breaks("cpp", stage)
    fn = compiled(attention, strict=False, kernel=["cpp", "tiled"], compiler="aot_eager")
    with attnrewrite.record() as report:
        warned_once(fn, inputs("cpp"), "cpp")
    with attnrewrite.record() as cached:
        results(fn, inputs("cpp"), True)
    assert attnrewrite.Report.from_json(file.read_text()) == report == cached
    torch._dynamo.reset()
    with attnrewrite.record() as compiled_again:
        results(fn, inputs("cpp"), True)
    (site,) = report.sites
    assert site.kernel == "tiled" and "no way" in site.alternatives["cpp"] and compiled_again.sites == [site]
    assert site.bytes_avoided == 0  # one block of `tiled` holds all these scores


def test_the_report_names_the_kernel_that_ran_a_direct_call(breaks, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cpp,tiled")
    breaks("cpp", "forward")
    with attnrewrite.record() as report, pytest.warns(UserWarning, match="runs in its place"):
        attnrewrite.functional.attention(*qkv(), window=(3, 0))
    assert [x.kernel for x in report.fused] == ["tiled"]


@EACH_STAGE
def test_the_next_kernel_stands_in_for_all_layers(kernel, stage, breaks):
    def layers(q, *rest):
        return attention(attention(q, *rest), *rest)

    breaks(kernel, stage)
    args, compiler = inputs(kernel), "inductor" if kernel == "cpp" or ON_A_GPU else "aot_eager"
    for got in warned_once(compiled(layers, kernel=kernel, compiler=compiler, strict=False), args, kernel):
        assert_right(got, layers, args)


@EACH_STAGE
def test_both_passes_of_a_stand_in_drop_the_same_weights(kernel, stage, breaks):
    breaks(kernel, stage)
    args = inputs(kernel, shows_weights=True)
    compiler = "inductor" if stage == "backward" and (kernel == "cpp" or ON_A_GPU) else "aot_eager"
    outcomes = warned_once(compiled(with_dropout, kernel=kernel, compiler=compiler, strict=False), args, kernel)
    for got in outcomes:
        kept = got[0] != 0
        assert abs(kept[..., :100].float().mean() - (1 - RATE)) < 0.05
        assert_right(got, partial(attention, drop=lambda weights, kept=kept: weights * kept / (1 - RATE)), args)
    assert not torch.equal(outcomes[0][0], outcomes[1][0])


def test_a_stand_in_keeps_its_draws_if_another_thread_draws_meanwhile(breaks, monkeypatch):
    def results_after_a_draw(*arguments):
        torch.rand(next(counts))
        return type(TILED).results(TILED, *arguments)

    breaks("cpp", "forward")
    counts, args = iter(range(1, 9)), inputs("cpp", shows_weights=True)
    monkeypatch.setitem(vars(TILED), "results", results_after_a_draw)
    got, _ = warned_once(compiled(with_dropout, kernel="cpp", strict=False), args, "cpp")
    assert_right(got, partial(attention, drop=lambda weights: weights * (got[0] != 0) / (1 - RATE)), args)


@EACH_STAGE
def test_strict_raises(kernel, stage, breaks):
    breaks(kernel, stage)
    with pytest.raises(RuntimeError, match="no way"):
        results(compiled(attention, kernel=kernel), inputs(kernel), True)


@pytest.mark.parametrize("stage", [pytest.param(x, marks=[needs_triton, *ON_A_GPU]) for x in ("forward", "key_grad")])
def test_a_pass_with_no_tile_that_fits_in_shared_memory(stage, breaks):
    breaks("triton", stage, faults.Rejected("too much shared memory"))
    args, plain = inputs("triton")[:4], MASKED["padding"]
    fn = compiled(plain, kernel=["triton", "math"], strict=False)
    for got in warned_once(fn, args, "triton", "sdpa/math", "no tile"):
        assert_right(got, plain, args)


def test_a_direct_call_in_inference_mode(breaks, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cpp")
    args = qkv()
    want = functional.attention(*args, causal=True, return_lse=True)
    breaks("cpp", "forward")
    with pytest.warns(UserWarning, match="`cpp` fails"), torch.inference_mode():
        torch.testing.assert_close(functional.attention(*(x + 0 for x in args), causal=True, return_lse=True), want)


def refusal_of_the_allocator():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.int8)
    return caught.value


@EACH_STAGE
def test_a_lack_of_memory_is_no_fault(kernel, stage, breaks, monkeypatch):
    args, fn = inputs(kernel), compiled(attention, kernel=kernel, strict=False)
    errors = [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")]
    for error in errors + [MemoryError(), refusal_of_the_allocator()] * (kernel == "cpp"):
        breaks(kernel, stage, error)
        with pytest.raises(type(error)) as caught:
            results(fn, args, True)
        assert caught.value is error
    monkeypatch.undo()
    assert_right(results(fn, args, True), attention, args)  # with no stand-in, as its warning would fail the test


def test_a_compiler_that_cannot_start_for_lack_of_memory_is_tried_again(monkeypatch):
    outcomes = [OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), "built"]

    def load_or_build(source, command):
        if isinstance(outcome := outcomes.pop(0), OSError):
            raise outcome
        return outcome

    monkeypatch.setattr(build, "_load_or_build", load_or_build)
    with pytest.raises(OSError):
        build.library("// no real source")
    assert build.library("// no real source") == "built"


def test_importing_compiling_and_failing_leave_torch_as_it_was():
    assert python("-m", "tests.production.global_state").split() == ["import", "compile", "explain", "fail", "raise"]
