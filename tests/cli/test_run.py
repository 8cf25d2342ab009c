"""The command `run`, which replaces its process, and so is tested from outside."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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
DIRECT_CALLS = """
import os, torch
from attnrewrite.functional import attention
os.environ["ATTNREWRITE_KERNEL"] = "tiled"
x = torch.randn(1, 1, 8, 4)
if not (child := os.fork()):
    attention(x, x, x)
    os._exit(0)
os.waitpid(child, 0)
attention(x, x, x)
print(child)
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
    done = python("-m", "attnrewrite", "run", "--force", "--precision=8bit", "--report", "r.json", "train.py")
    assert (done.returncode, done.stdout) == (3, "trained\n"), done.stderr
    assert "not in 8 bits" in (tmp_path / "r.json").read_text()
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
    monkeypatch.setattr(routing, "COMMAND_OPTIONS", {"force": True})
    routed = routing.route(named | {"mode": "max-autotune", "dynamic": True})
    assert (routed["mode"], routed["dynamic"]) == ("max-autotune", True)
    passed = routed["backend"](None, [], mode="max-autotune", options={"triton.cudagraphs": True})
    assert passed == {"mode": "max-autotune", "options": {"triton.cudagraphs": True, "force": True}}


def test_a_compiled_model_can_be_pickled():
    layer, x = torch.nn.Linear(2, 2), torch.randn(3, 2)
    assert pickle.loads(pickle.dumps(torch.compile(layer, **routing.route({})))).weight.equal(layer.weight)
    loaded = pickle.loads(pickle.dumps(torch.compile(layer, **routing.route({"backend": "eager"}))))
    with attnrewrite.record() as report:
        assert loaded(x).equal(layer(x))
    assert report.graphs == 1


@pytest.mark.skipif(not hasattr(torch.compiler, "set_default_backend"), reason="this torch has no such setting")
def test_a_default_backend_counts_as_named():
    def mine(graph, inputs):
        return graph

    try:
        torch.compiler.set_default_backend(mine)
        with attnrewrite.record() as report:
            assert routing.route({}) == {}
        assert report.warnings == ["a torch.compile call that asks for mine keeps its own backend"]
        assert routing.route({"backend": "inductor"})["backend"].compiler is None
        torch.compiler.set_default_backend("aot_eager")
        assert routing.route({})["backend"].compiler == "aot_eager"
    finally:
        torch.compiler.set_default_backend(None)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the script forks")
def test_direct_calls_are_reported_and_each_process_has_its_file(python, tmp_path):
    (tmp_path / "job.py").write_text(DIRECT_CALLS)
    done = python("-m", "attnrewrite", "run", "--report", "r.json", "job.py")
    assert done.returncode == 0 and "already fused" in done.stderr and "never called" not in done.stderr, done.stderr
    sources = {x.name: [call["source"] for call in json.loads(x.read_text())["fused"]] for x in tmp_path.glob("r.*")}
    lines = {name: [x.rpartition(":")[2] for x in found] for name, found in sources.items()}
    assert lines == {"r.json": ["10"], f"r.pid{done.stdout.strip()}.json": ["7"]}


def test_the_earlier_report_goes_and_no_other_file(python, tmp_path):
    others = {"job.py", "r.txt", "r.rank1.json", "r.pid7.json"}
    for name in {"r.json"} | others:
        (tmp_path / name).write_text("")
    assert python("-m", "attnrewrite", "run", "--report", "r.json", "job.py").returncode == 0
    assert {x.name for x in tmp_path.iterdir() if x.is_file()} == others


def test_bad_arguments(refused):
    Path("train.py").write_text("")
    refused("run", "missing.py", because="missing.py does not exist")
    refused("run", "--kernel", "fast", "train.py", because="unknown kernel 'fast'")
    refused("run", "--report", "train.py", "train.py", because="named twice")
    refused("run", "--report", "-", "train.py", because="name a file")
