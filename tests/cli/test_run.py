"""The command `run`, which replaces its process, and so is tested from outside."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import attnrewrite
from attnrewrite.cli import routing

ROOT = str(Path(attnrewrite.__file__).parents[1])
TRAINING = """
import os, sys
assert "torch" not in sys.modules
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch import compile
assert torch.get_num_threads() == 1

def attention(x):
    return (x @ x.mT).softmax(-1) @ x

class Layer(torch.nn.Module):
    def forward(self, x):
        return attention(x)

@compile(backend="eager")
def decorated(x):
    return attention(x)

x, layer = torch.randn(2, 8, 4), Layer()
layer.compile(backend="aot_eager", mode="reduce-overhead")
foreign = torch.compile(attention, backend=lambda graph, inputs: graph)
for compiled in (decorated, layer, foreign):
    torch.testing.assert_close(compiled(x), attention(x))
print("trained")
sys.exit(3)
"""


@pytest.fixture
def python(tmp_path):
    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join((ROOT, str(tmp_path / "site")))}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, input="typed")

    return python


def test_compile_calls_go_through_us(python, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    done = python("-m", "attnrewrite", "run", "--force", "--report", "r.json", "train.py")
    assert (done.returncode, done.stdout) == (3, "trained\n"), done.stderr
    assert "2 of 2 attention sites rewritten" in done.stderr and "<lambda> keeps its own backend" in done.stderr
    assert len(json.loads((tmp_path / "r.json").read_text())["sites"]) == 2


@pytest.mark.parametrize("start", [["jobs/job.py"], ["-m", "jobs.job"]])
@pytest.mark.parametrize("end", ["", "raise KeyError('lost')", f"os.kill(os.getpid(), {signal.SIGTERM:d})"])
def test_a_script_sees_and_ends_as_under_python(python, tmp_path, start, end):
    for folder in ("jobs", "site"):
        (tmp_path / folder).mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWN = 'kept'")
    facts = "__name__, sys.argv, sys.path, sys.modules['__main__'].__file__, input(), sitecustomize.OWN"
    (tmp_path / "jobs/job.py").write_text(f"import os, sitecustomize, sys\nprint({facts}, flush=True)\n{end}")
    arguments = [*start, "--help", "-m", "--", "two words", "--report", "x"]
    want, got = python(*arguments), python("-m", "attnrewrite", "run", *arguments)
    assert "kept" in want.stdout and (got.returncode, got.stdout) == (want.returncode, want.stdout)
    assert got.stderr.startswith(want.stderr) and ("never called torch.compile" in got.stderr) == (got.returncode >= 0)


@pytest.mark.parametrize("named", [{}, {"backend": "inductor"}, {"backend": "attnrewrite"}])
def test_inductor_keeps_its_mode_and_options(monkeypatch, named):
    def backend(graph, inputs, **given):
        return given

    backend.reset = None
    monkeypatch.setattr(routing, "backend", backend)
    monkeypatch.setattr(routing, "_report", attnrewrite.Report)
    monkeypatch.setattr(routing, "_backend", routing._backend.__wrapped__)
    monkeypatch.setenv(routing.OPTIONS, '{"force": true}')
    routed = routing.route(named | {"mode": "max-autotune", "dynamic": True})
    assert (routed["mode"], routed["dynamic"]) == ("max-autotune", True)
    passed = routed["backend"](None, [], mode="max-autotune", options={"triton.cudagraphs": True})
    assert passed == {"mode": "max-autotune", "options": {"triton.cudagraphs": True, "force": True}}


def test_bad_arguments(refused):
    Path("train.py").write_text("")
    refused("run", "missing.py", because="missing.py does not exist")
    refused("run", "--kernel", "fast", "train.py", because="unknown kernel 'fast'")
    refused("run", "--report", "train.py", "train.py", because="named twice")
    refused("run", "--report", "-", "train.py", because="name a file")
