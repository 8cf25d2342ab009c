"""Time, memory and error, measured alike on the CPU and on a GPU."""

import contextlib
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from attnrewrite.cli.memory import peak_bytes
from attnrewrite.kernels.cpp import build

Step = Callable[[], object]


def pinned(kernel: str, step: Step) -> object:
    with mock.patch.dict(os.environ, ATTNREWRITE_KERNEL=kernel):
        return step()


def milliseconds(step: Step, device: str, lead_ms: float = 5) -> float:
    if device == "cpu":
        start = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - start)
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.zeros(2**28, dtype=torch.int8, device=device)  # pushes the inputs out of the L2 cache
    torch.cuda._sleep(int(2e6 * lead_ms))  # lets the host run ahead, as it does inside a model
    begin.record()
    step()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end)


def host_milliseconds(step: Step, device: str, rounds: int = 5) -> float:
    """How long a call takes to return, with the device idle at its start."""
    times = []
    for _ in range(rounds):
        times.append(milliseconds(step, "cpu"))
        if device == "cuda":
            torch.cuda.synchronize()
    return statistics.median(times)


def loop_milliseconds(step: Step, calls: int = 10) -> float:
    """What a user's own timing loop shows on a GPU: the slower of the host and the device."""
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / calls


def race(steps: Mapping[str, Step], timer: Callable[[Step], float], rounds: int) -> dict[str, float]:
    """Median times. The steps take turns in a shuffled order, so that a drifting clock favours none."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for round_ in range(rounds):
        for name in random.Random(round_).sample(list(steps), len(steps)):
            samples[name].append(timer(steps[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def median_times(steps: Mapping[str, Step], device: str, lead_ms: float = 5, rounds: int = 0) -> dict[str, float]:
    """On a GPU, of the device alone."""
    return race(steps, lambda step: milliseconds(step, device, lead_ms), rounds or (7 if device == "cpu" else 25))


def peak_mib(step: Step, device: str) -> float:
    return peak_bytes(step, torch.device(device)) / 2**20


def relative_error(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(got, want, strict=True)]
    return torch.stack(errors).max().item()


@contextlib.contextmanager
def kernel_builds(device: str) -> Iterator[Counter[str]]:
    """Counts our kernels that are `needed` anew in this process, and those among them that are `compiled`."""
    counts, find, run = Counter[str](), build._load_or_build, build._run

    def on_triton(*, src: Any, cache_hit: bool, **_: object) -> None:
        if src.fn.__module__.startswith("attnrewrite_"):
            counts.update(needed=1, compiled=int(not cache_hit))

    with contextlib.ExitStack() as stack:
        if device == "cuda":
            import triton

            stack.enter_context(mock.patch.object(triton.knobs.compilation, "listener", on_triton))
        spies = {
            "_load_or_build": lambda *args: counts.update(needed=1) or find(*args),
            "_run": lambda command, *rest: counts.update(compiled=command.count("-o")) or run(command, *rest),
        }
        stack.enter_context(mock.patch.multiple(build, **spies))
        yield counts
