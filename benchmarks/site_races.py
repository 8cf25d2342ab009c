"""Compiles many sites side by side, and then times them one at a time."""

import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import FunctionType
from typing import Any

import torch

import attnrewrite
from benchmarks.attention import OURS, TOLERANCES, Row, speedup, step
from benchmarks.measure import Step, median_times, relative_error

Prepare = Callable[[Any, str], tuple[dict[str, Step], Row]]  # from a site and a device, its contenders and its verdict


def race_sites(sites: Mapping[int, object], prepare: Prepare, device: str, jobs: int) -> list[Row]:
    """`sites` are by their seeds."""
    spawn, shares = multiprocessing.get_context("spawn"), [list(sites.items())[n::jobs] for n in range(jobs)]
    with spawn.Manager() as manager, ProcessPoolExecutor(jobs, spawn) as pool:
        work = partial(_job, prepare, device, manager.Barrier(jobs), manager.Lock())
        return [row for rows in pool.map(work, shares) for row in rows]


def _job(prepare: Prepare, device: str, barrier: Any, turn: Any, sites: list[tuple[int, object]]) -> list[Row]:
    """Nothing is timed while another job compiles or cleans up."""
    ready, rows = [], []
    for seed, site in sites:
        title = {"seed": seed, "site": str(site)}
        try:
            ready.append((title, *prepare(site, device)))
        except Exception as error:
            rows.append(title | {"speedup": 1.0, "ms": {}, "kernel": None, "right": False, "reason": repr(error)})
            print(describe(rows[-1]), flush=True)
    barrier.wait()
    with turn:
        for title, steps, verdict in ready:
            times = median_times(steps, device, rounds=7 if device == "cuda" else 15)
            rows.append(title | {"speedup": speedup(times), "ms": times, **verdict})
            print(describe(rows[-1]), flush=True)
        torch.cuda.empty_cache()
    barrier.wait()
    return rows


def contenders(
    functions: Mapping[str, Callable[..., torch.Tensor]], inputs: list[torch.Tensor], trains: bool
) -> tuple[dict[str, Step], Row]:
    """For a `Prepare`. Ours is checked against the first of the functions."""
    inputs = [x.requires_grad_(trains and x.is_floating_point()) for x in inputs]
    first = next(iter(functions.values()))
    upstream = torch.randn_like(first(*inputs)) if trains else None
    steps: dict[str, Step] = {who: partial(step, fn, inputs, upstream) for who, fn in functions.items()}
    with attnrewrite.record() as report:
        got = steps[OURS]()
    want, *_ = [run() for run in steps.values()]
    kernel = report.sites[0].kernel if report.sites else None
    return steps, {"kernel": kernel, "right": relative_error(got, want) <= TOLERANCES[got[0].dtype]}


def compiled_apart(fn: Any, **arguments: Any) -> Any:
    """With a copy of the code, so that other sites neither share its graphs nor use up its compilations."""
    own = FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
    return torch.compile(own, dynamic=False, **arguments)


def describe(row: Row) -> str:
    times = "  ".join(f"{who} {ms:.3f}" for who, ms in row["ms"].items()) or row["reason"][:200]
    outcome = f"{row['speedup']:5.2f}x" if row["right"] else "WRONG "
    return f"{row['seed']:4} {row['site']} {outcome} {row['kernel'] or 'none':7} {times}"
