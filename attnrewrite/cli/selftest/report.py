"""Chooses the cases, and prints their outcomes as plain text that can be pasted into an issue."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from ...kernels import PROVIDERS, TRITON
from ...kernels.triton.architectures import architecture_of
from ...runtime.first_run.trials import unproven
from ..diagnosis import facts
from . import cases, worker
from .cases import Case, Outcome, name_of
from .sites import BASIC, ONLY_ON, SITES

COLUMNS = "{:<7} {:<13} {:<13} {:<8} {:<8} {:>6} {:>9} {:>8} {:>8}  {}"
HEADER = "device", "site", "kernel", "passes", "result", "error", "ms", "vs eager", "vs SDPA", "schemes or cause"
LEGEND = "An error of 1 is the most that the numerical contract allows. Over 1x is faster than eager or SDPA."


def try_kernels(kernels: Sequence[str], echo: Callable[[str], object]) -> bool:
    """Whether some result came, and all were right. Without `kernels`, all are tested."""
    start, devices = time.monotonic(), _devices()
    for name, value in facts().items():
        echo(f"{name}: {value}")
    if machine := unproven(devices[0]):
        echo(f"We have not run on {machine}, so each new kernel is also checked at its first call.")
    echo(f"\n{LEGEND}\n\n{COLUMNS.format(*HEADER)}")
    results = {}
    for case, outcome in worker.outcomes(cases.run, _cases(devices, kernels)):
        if outcome:
            results[case] = outcome
            echo(_line(case, outcome))
    echo("")
    ran = {case.kernel for case in results}
    if idle := [x for x in _names(kernels) if x not in ran]:
        echo(f"Not run here: {', '.join(idle)}. `attnrewrite doctor` says what they need.")
    if missed := _missed_schemes(devices[0], results):
        echo(f"No site reached these schemes of triton: {', '.join(missed)}.")
    counts = Counter(x.verdict for x in results.values())
    bad = [f"{case.kernel} on {case.site}" for case, x in results.items() if x.verdict in ("WRONG", "FAILED")]
    tally = ", ".join(f"{counts[x]} {x.lower()}" for x in ("ok", "WRONG", "FAILED", "skipped"))  # type: ignore[index]
    echo(f"{tally}, in {time.monotonic() - start:.0f} s.")
    echo(f"FAILED: {'; '.join(bad)}." if bad else "PASSED" if counts["ok"] else "FAILED: no kernel has run.")
    return bool(counts["ok"] and not bad)


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return [*([torch.device(accelerator.type, 0)] if accelerator else []), torch.device("cpu")]


def _names(kernels: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name_of(x) for x in PROVIDERS if not kernels or {x.name, x.variant} & set(kernels)))


def _cases(devices: Sequence[torch.device], kernels: Sequence[str]) -> list[Case]:
    """Unless kernels are named, Triton's interpreter is left out, and a CPU beside a GPU gets only a few sites."""

    def is_wanted(device: torch.device, site: str, name: str) -> bool:
        is_slow = device.type == "cpu" and (name == TRITON.name or (device != devices[0] and site not in BASIC))
        return site in ONLY_ON.get(name, SITES) and (bool(kernels) or not is_slow)

    every = ((device, site, name) for device in devices for site in SITES for name in _names(kernels))
    return [Case(str(device), site, name) for device, site, name in every if is_wanted(device, site, name)]


def _line(case: Case, outcome: Outcome) -> str:
    passes, error = ("", "") if outcome.error is None else ("fwd" + "+bwd" * outcome.trains, f"{outcome.error:.2f}")
    times = ["", "", ""]
    if outcome.times:
        ours, *others = outcome.times
        times = [f"{ours:.3f}", *(f"{x / ours:.2f}x" if x else "-" for x in others)]
    note = "; ".join(filter(None, (", ".join(outcome.schemes), outcome.note)))
    return COLUMNS.format(*case, passes, outcome.verdict, error, *times, note).rstrip()


def _missed_schemes(device: torch.device, results: dict[Case, Outcome]) -> list[str]:
    if not (reached := {name for x in results.values() for name in x.schemes}):
        return []
    architecture = architecture_of(device)
    return [x.name for x in (*architecture.schemes, *architecture.wide_schemes) if x.name not in reached]
