"""The command `doctor --test`."""

import os

import pytest
import torch

from attnrewrite.cli.selftest import cases, sites, worker
from attnrewrite.cli.selftest.cases import Case, Outcome
from attnrewrite.kernels import TILED


@pytest.fixture(autouse=True)
def small_sites(monkeypatch):
    for cached in (cases._program, cases._baseline):
        cached.cache_clear()
    monkeypatch.setattr(cases, "RUNS", 1)
    monkeypatch.setattr(sites, "WINDOW", 20)
    monkeypatch.setattr(sites.Shape, "for_a_cpu", lambda x: sites.Shape(2, 2, 1, min(x.queries, 81), 81, 16))


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(worker, "outcomes", lambda run, every: ((x, run(x)) for x in every if x.device == "cpu"))


@pytest.mark.parametrize("site", sites.SITES)
def test_each_site_is_the_same_as_a_spec_and_in_eager_and_in_sdpa(site):
    assert cases.run(Case("cpu", site, "tiled")).verdict == "ok"
    program, operands = cases._program("cpu", site)
    if program.sdpa:
        torch.testing.assert_close(*(f(*operands[:3], *operands.tensors) for f in (program.sdpa, program.eager)))


def test_it_prints_a_line_for_each_result(run, in_this_process):
    lines = run("doctor", "--test", "--kernel", "tiled", "--kernel", "npu").output.splitlines()
    rows = [x.split() for x in lines if x.startswith("cpu  ")]
    assert [x[2:5] for x in rows] == [["tiled", "fwd+bwd", "ok"]] * 3 and all(x[7][-1] == x[8][-1] == "x" for x in rows)
    assert f"torch: {torch.__version__}" in lines and "Not run here: npu." in lines[-3] and lines[-1] == "PASSED"


def test_a_kernel_that_is_wrong_or_raises_does_not_end_the_run(run, in_this_process, monkeypatch):
    def backward(call, out, stats, grad, into):
        if call.spec.jagged:
            raise RuntimeError("no ptxas")
        right(call, out, stats, grad, into)
        for x in into.tensors.values():
            x.mul_(1.01)

    right = TILED.backward
    monkeypatch.setattr(TILED, "backward", backward)
    output = run("doctor", "--test", "--kernel", "tiled", status=1).output
    assert "RuntimeError: no ptxas" in output and "gradient of the bias" in output
    assert "1 ok, 1 wrong, 1 failed" in output and output.endswith("FAILED: tiled on packed; tiled on learned-bias.\n")


def crash_on_dense(case):
    return os._exit(7) if case.site == "dense" else Outcome("ok")


def test_a_crash_does_not_end_the_run():
    found = [x for _, x in worker.outcomes(crash_on_dense, [Case("cpu", x, "tiled") for x in ("dense", "short")])]
    assert found == [Outcome("FAILED", "the process ended with status 7"), Outcome("ok")]


def test_bad_arguments(refused):
    refused("doctor", "--kernel", "tiled", because="add --test")
    refused("doctor", "--test", "--kernel", "fast", because="unknown kernel 'fast'")
