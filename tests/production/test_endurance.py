"""A short run of `benchmarks/endurance.py`, and the faults that it must notice."""

import mmap

import pytest

from attnrewrite.kernels.cpp import build, run
from benchmarks import endurance
from tests.helpers import compiled
from tests.production.programs import DEVICES, OURS

pytestmark = pytest.mark.skipif(not endurance.STATM.exists(), reason="reads its memory from /proc")
SHORT = "--steps", "8", "--seeds", "2", "--calls", "60", "--compiler", "eager"


@DEVICES
def test_a_short_run(device, monkeypatch, capsys):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", OURS[device])
    assert endurance.main(["--device", device, *SHORT]) == 0
    assert "0 recompiles, 0 kernel builds" in capsys.readouterr().out


def test_it_notices_a_wrong_kernel_that_leaks(monkeypatch, capsys):
    def wrong_and_leaking(call, out, stats):
        forward(call, out, stats)
        out.mul_(30)
        leaked.append(mmap.mmap(-1, 2**21))  # a tensor could reuse memory that earlier tests have freed
        leaked[-1].write(bytes(2**21))

    forward, leaked = run.forward, []
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cpp")
    monkeypatch.setattr(run, "forward", wrong_and_leaking)
    assert endurance.main(["--device", "cpu", *SHORT]) == 1
    assert "FAILED: the loss leaves eager's; an answer is wrong; host memory grows" in capsys.readouterr().out


def test_it_notices_recompiles_and_builds(monkeypatch):
    def uncached(*arguments):
        run._formulas.cache_clear()
        build._outcome.cache_clear()
        return forward(*arguments)

    forward = run.forward
    monkeypatch.setattr(run, "forward", uncached)
    monkeypatch.setitem(endurance.LENGTHS, "cpu", range(129, 192))
    faults = endurance.serving("cpu", 2, lambda fn: compiled(fn, dynamic=False))
    assert [x for x in faults if faults[x]] == ["Dynamo recompiles", "kernels are built after the warm-up"]
