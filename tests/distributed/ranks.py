"""Runs a module's cases in real processes. One start serves them all, as it takes longer than any case."""

import faulthandler
import importlib
import json
import os
import subprocess
import sys
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PATIENCE = 60  # seconds that a rank waits for the others
HUNG = 240  # seconds after which a case ends its process


def cases_of(module):
    return {name[5:]: x for name, x in vars(module).items() if name.startswith("case_")}


class GlooWithOneWorker(dist.ProcessGroupGloo):
    """Gloo's two workers store the name of their last collective without a lock, and at times free it twice."""

    def __init__(self, store, rank, size, timeout, **_):
        options = self._Options()
        options._threads, options._timeout, options._devices = 1, timeout, [self.create_device(interface="lo")]
        super().__init__(store, rank, size, options)


def run(module, ranks, folder, names=()):
    """What went wrong in each case; an empty text where nothing did."""
    command = [sys.executable, "-X", "faulthandler", "-m", __name__, module.__name__, str(folder), str(ranks)]
    root, logs, workers = Path(__file__).parents[2], [folder / f"{rank}.log" for rank in range(ranks)], []
    for rank, path in enumerate(logs):
        with path.open("w") as log:
            workers.append(subprocess.Popen([*command, str(rank), *names], cwd=root, stdout=log, stderr=log))
    while None in (codes := [x.poll() for x in workers]) and not any(codes):
        time.sleep(0.1)
    for worker in workers:  # once a rank has died, the others could only wait for it
        worker.kill()
        worker.wait()
    assert not any(codes), "".join(
        f"rank {rank} ended with {code}:\n{logs[rank].read_text()[-8000:]}" for rank, code in enumerate(codes) if code
    )
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: "".join(x[name] for x in results) for name in results[0]}


def tests_for(name, ranks):
    """A fixture that runs the module's cases, and a test for each."""
    module = sys.modules[name]

    @pytest.fixture(scope="module")
    def failures(tmp_path_factory):
        return run(module, ranks, tmp_path_factory.mktemp("ranks"))

    @pytest.mark.parametrize("case", cases_of(module))
    def test_case(case, failures):
        assert not failures[case], failures[case]

    return failures, test_case


def main(module, folder, ranks, rank, *names):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "attnrewrite")
    dist.distributed_c10d.ProcessGroupGloo = GlooWithOneWorker  # for the groups of meshes too
    module = importlib.import_module(module)
    backend = getattr(module, "BACKEND", "gloo")
    dist.init_process_group(
        backend, f"file://{folder}/store", timedelta(seconds=PATIENCE), world_size=int(ranks), rank=int(rank)
    )
    results = {}
    for name, case in cases_of(module).items():
        if names and name not in names:
            continue
        print("rank", rank, name, flush=True)
        faulthandler.dump_traceback_later(HUNG, exit=True)
        torch._dynamo.reset()
        torch.manual_seed(0)
        try:
            case()
            results[name] = ""
        except Exception:
            results[name] = f"rank {rank}: {traceback.format_exc()}"
            print(results[name], flush=True)
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    while len(list(Path(folder).glob("*.json"))) < int(ranks):  # a rank that left could cut off another's last read
        time.sleep(0.05)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
