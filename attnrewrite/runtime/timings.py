"""Times candidates on a GPU, and keeps the times on disk.

An entry is one JSON file, named by a digest of its question and replaced whole. So writers never wait for each other,
and a damaged or unreadable entry costs only its own timing.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import math
import os
import statistics
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..compat import cuda
from ..files import CACHE_VARIABLE, cache_folder, fingerprint, write_text
from . import faults, packages

log = logging.getLogger("attnrewrite")
FORMAT = 1
ROUNDS = 7
CACHE_BYTES = 2**27  # more than any GPU's L2 cache
LEAD_CYCLES = 4_000_000  # for the host to queue a call before it starts
Step = Callable[[], object]
_known: dict[Path, dict[str, float]] = {}  # with those that could not be stored


def folder() -> Path:
    return cache_folder() / f"timings-{FORMAT}"


def fastest(question: Mapping[str, Any], candidates: Mapping[str, Callable[[], Step]], device: torch.device) -> str:
    """A candidate gives a step that is ready to be timed. One that raises is out; if all do, the first is named."""
    question = {**question, "machine": _machine(device)}
    path = folder() / f"{hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()[:32]}.json"
    times = _known.get(path) or _read(path)
    if not times.keys() >= candidates.keys():
        times = times | _measure(candidates, device)
        if all(map(math.isfinite, times.values())):  # a failure may pass, as when memory is short
            _write(path, {"format": FORMAT, "question": question, "ms": times})
    _known[path] = times
    log.debug("times for %s: %s", question, times)
    return min(candidates, key=times.__getitem__)


def _machine(device: torch.device) -> list[str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    name += os.environ.get("TRITON_OVERRIDE_ARCH", "")
    return [name, str(torch.__version__), ".".join(map(str, packages.version("triton"))), fingerprint()]


def _write(path: Path, entry: Mapping[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(entry, indent=1))
    except OSError as error:
        _warn(path.parent, error.strerror)


@cache
def _warn(where: Path, cause: str) -> None:
    log.warning("cannot keep timings in %s (%s); set %s to another folder", where, cause, CACHE_VARIABLE)


def _read(path: Path) -> dict[str, float]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        entry = json.loads(path.read_bytes())
        if entry["format"] == FORMAT:
            return {name: ms for name, ms in entry["ms"].items() if type(ms) is float and 0 < ms < math.inf}
    return {}


def _measure(candidates: Mapping[str, Callable[[], Step]], device: torch.device) -> dict[str, float]:
    steps = {}
    for name, prepare in candidates.items():
        try:
            steps[name] = prepare()
        except Exception as error:
            log.debug("the candidate %s fails: %s", name, error)
    try:
        rounds = [{name: milliseconds(step, device) for name, step in steps.items()} for _ in range(ROUNDS)]
    except Exception as error:
        if not faults.is_out_of_memory(error):
            raise
        return dict.fromkeys(candidates, math.inf)
    return {name: statistics.median(x[name] for x in rounds) if name in steps else math.inf for name in candidates}


def milliseconds(step: Step, device: torch.device) -> float:
    with torch.cuda.device(device):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.zeros(CACHE_BYTES, dtype=torch.int8, device=device)
        cuda.sleep(LEAD_CYCLES)
        begin.record()
        step()
        end.record()
        end.synchronize()
        return float(begin.elapsed_time(end))
