"""Compiles many sites side by side, and then times them one at a time."""

import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from benchmarks.attention import Row, speedup
from benchmarks.measure import Step, median_times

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
    barrier.wait()
    with turn:
        for title, steps, verdict in ready:
            times = median_times(steps, device, rounds=7 if device == "cuda" else 15)
            rows.append(title | {"speedup": speedup(times), "ms": times, **verdict})
            print(describe(rows[-1]), flush=True)
        torch.cuda.empty_cache()
    barrier.wait()
    return rows


def describe(row: Row) -> str:
    times = "  ".join(f"{who} {ms:.3f}" for who, ms in row["ms"].items()) or row["reason"][:200]
    outcome = f"{row['speedup']:5.2f}x" if row["right"] else "WRONG "
    return f"{row['seed']:4} {row['site']} {outcome} {row['kernel'] or 'none':7} {times}"
