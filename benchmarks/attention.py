"""Times attnrewrite beside eager, Inductor and the expert calls, in one run, and checks every answer."""

import argparse
import json
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import attnrewrite
from benchmarks.measure import Step, loop_milliseconds, median_times, race, relative_error
from benchmarks.rivals import Attention
from benchmarks.workloads import WORKLOADS, Workload

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # against eager in the same dtype
OURS, ROUNDS = "attnrewrite", 15
Row = dict[str, Any]


def step(fn: Attention, inputs: list[Tensor], upstream: Tensor | None) -> list[Tensor]:
    out = fn(*inputs)
    leaves = [x for x in inputs if x.is_floating_point()]
    return [out] if upstream is None else [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


def check(steps: dict[str, Step], want: list[Tensor]) -> None:
    for who, run in steps.items():
        if not (error := relative_error(run(), want)) <= TOLERANCES[want[0].dtype]:
            raise SystemExit(f"{who} is wrong by {error:.1e}")


class Heat:
    """The contenders for one workload, in inference or in training. Making it compiles them."""

    def __init__(self, name: str, work: Workload, mode: str, options: dict[str, Any]) -> None:
        self.title, self.device = {"workload": name, "mode": mode}, work.inputs[0].device.type
        inputs = [x.detach().requires_grad_(mode == "train") for x in work.inputs]
        upstream = torch.randn_like(inputs[0]) if mode == "train" else None
        contenders = {
            "eager": work.plain,
            "inductor": torch.compile(work.plain, dynamic=False),
            **work.experts,
            OURS: torch.compile(work.plain, backend="attnrewrite", dynamic=False, options=options),
        }
        self.steps = {who: partial(step, fn, inputs, upstream) for who, fn in contenders.items()}
        self.out_of_the_race: dict[str, str] = {}
        for who in list(contenders)[1:]:
            try:
                self.steps[who]()
            except torch.OutOfMemoryError:  # other jobs hold it, and will have let go by the time of the race
                pass
            except Exception as failure:  # FlexAttention cannot train on the CPU, for one
                if who == OURS:
                    raise
                self._drop(who, type(failure).__name__)
            torch.cuda.empty_cache()

    def _drop(self, who: str, why: str) -> None:
        del self.steps[who]
        self.out_of_the_race[who] = why

    def _times_in_a_loop(self, on_the_device: dict[str, float]) -> dict[str, float]:
        """A rival cannot win if the device alone takes twice as long for it as a loop does for the fastest rival."""
        fastest = min(on_the_device.keys() - {OURS}, key=on_the_device.__getitem__)
        limit = 2 * loop_milliseconds(self.steps[fastest])
        close = {who: run for who, run in self.steps.items() if who in (OURS, fastest) or on_the_device[who] <= limit}
        return race(close, loop_milliseconds, ROUNDS)

    def run(self) -> Row:
        want = self.steps["eager"]()
        with attnrewrite.record() as report:
            errors = {who: relative_error(run(), want) for who, run in self.steps.items()}
        for who, error in errors.items():
            if not error <= TOLERANCES[want[0].dtype]:
                self._drop(who, f"WRONG by {error:.1e}")
        times = median_times(self.steps, self.device, rounds=ROUNDS if self.device == "cuda" else 0)
        in_a_loop = times if self.device == "cpu" else self._times_in_a_loop(times)
        torch.cuda.empty_cache()
        figures = {"speedup": speedup(times), "loop_speedup": speedup(in_a_loop), "ms": times, "loop_ms": in_a_loop}
        return self.title | {"kernel": report.sites[0].kernel, **figures, "out": self.out_of_the_race}


def speedup(times: dict[str, float]) -> float:
    """Over the fastest rival. Zero if our answer was wrong."""
    return min(ms for who, ms in times.items() if who != OURS) / times[OURS] if OURS in times else 0.0


def heats_of(name: str, args: argparse.Namespace) -> list[Heat]:
    torch.compiler.reset()
    torch.manual_seed(0)
    work = WORKLOADS[name](args.device, args.length)
    modes = ["infer"] if args.inference or not work.trains else ["infer", "train"]
    return [Heat(name, work, mode, {"kernel": args.kernel, "frozen_masks": args.frozen_masks}) for mode in modes]


def job(args: argparse.Namespace, all_compiled: Any, turn: Any, name: str) -> list[Row]:
    try:
        heats = heats_of(name, args)
    finally:
        all_compiled.wait()
    with turn:
        return [heat.run() for heat in heats]


def side_by_side(names: list[str], args: argparse.Namespace) -> Iterator[Row]:
    """Each workload compiles in a process of its own. When all are ready, they are timed one by one."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(names), spawn) as pool:
        for rows in pool.map(partial(job, args, manager.Barrier(len(names)), manager.Lock()), names):
            yield from rows


def all_rows(args: argparse.Namespace) -> Iterator[Row]:
    for first in range(0, len(args.only), args.jobs):
        if args.jobs > 1:
            yield from side_by_side(args.only[first : first + args.jobs], args)
        else:
            yield from (heat.run() for heat in heats_of(args.only[first], args))


def describe(row: Row) -> str:
    cells = [f"{who} {ms:.3f}" for who, ms in row["ms"].items()] + [f"{who} ({why})" for who, why in row["out"].items()]
    gains = f"{row['speedup']:5.2f}x {row['loop_speedup']:5.2f}x"
    return f"{row['workload']:17} {row['mode']} {gains} {row['kernel'] or 'none':7} {'  '.join(cells)}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, help="the base sequence length (default: 4096, or 1024 on the CPU)")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--inference", action="store_true", help="skip training")
    parser.add_argument("--kernel", help="pin attnrewrite's kernel")
    parser.add_argument("--frozen-masks", action="store_true", help="read stored masks once, as the rivals do")
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads compile at once")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args(argv)
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    args.length = args.length or (1024 if args.device == "cpu" else 4096)
    machine = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, torch {torch.__version__}, base length {args.length}")
    print("Our speed over the fastest rival's, on the device and in a loop; our kernel; median ms on the device")
    rows = []
    for row in all_rows(args):
        rows.append(row)
        print(describe(row), flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=2))
    if not all(row["speedup"] for row in rows):
        print("attnrewrite gave a wrong answer")
        return 1
    means = [statistics.geometric_mean(row[key] for row in rows) for key in ("speedup", "loop_speedup")]
    print("geometric mean: {:.2f}x on the device, {:.2f}x in a loop".format(*means))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
