"""Times tiles of the portable kernels on a Hopper GPU that stands in for an older one. A time is the whole operator's.

    TRITON_OVERRIDE_ARCH=sm80 python -m benchmarks.portable_tiles

Each tile is timed three times: as it runs here, and with only as many programs on a multiprocessor as fit the 164 KB
of an A100, or the 100 KB of an L4 or an RTX card.
"""

import argparse
import json
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from attnrewrite.kernels.triton import launch
from attnrewrite.kernels.triton.architectures import AMPERE
from attnrewrite.kernels.triton.choosing import PlanMaker
from attnrewrite.kernels.triton.portable.one_pass import PlainOnePass
from attnrewrite.kernels.triton.portable.schemes import Plain
from attnrewrite.kernels.triton.problem import Problem
from attnrewrite.kernels.triton.scheme import Choice
from attnrewrite.kernels.triton.shapes import CELL, Tile
from attnrewrite.runtime.faults import Rejected
from benchmarks.measure import median_times, relative_error
from benchmarks.tiles import recorded_operators
from benchmarks.workloads import WORKLOADS, Workload, inputs, plain_with

HERE, ROOMS = 228, (228, 164, 100)  # KB of a multiprocessor, of which each program leaves one to the driver
# Rows, steps, warps and stages. "r" deals rows to warps, "c" caps the registers, and "m" reads no marks.
CANDIDATES = {
    64: {
        "forward": "128,64,4,3c 128,64,4,2c 128,32,4,3 128,128,4,2c 64,64,4,3 64,64,4,2 64,64,2,2c 64,64,2,3c",
        "query_grad": "128,32,4,3c 128,64,4,2c 128,64,8,3 64,64,4,3 64,64,4,2 64,32,4,3 64,32,2,3c",
        "key_grad": "128,32,4,3c 128,32,4,3cm 128,64,8,3cm 64,32,4,3 64,32,4,3m 64,64,4,2cm 64,64,4,3c 64,32,2,3cm",
        "all_grads": "128,32,4,2c 128,32,4,3c 128,64,4,2c 128,64,8,2c 64,64,4,2c 64,32,4,3c",
    },
    128: {
        "forward": "128,64,4,2c 128,32,4,3c 128,64,8,3 128,128,8,2c 64,64,4,2rc 64,64,4,3rc 64,32,4,3r 64,32,2,3rc",
        "query_grad": "128,32,4,2c 128,32,8,3 128,64,8,2c 64,64,4,2c 64,64,4,2rc 64,32,4,3r 64,32,2,2rc",
        "key_grad": "128,32,8,3cm 128,64,8,2cm 64,32,4,3c 64,32,4,3cm 64,32,4,3rcm 64,64,4,2cm 32,64,4,2cm",
        "all_grads": "128,32,8,2c 128,64,8,2c 64,32,4,2rc 64,32,4,2c 64,64,4,2c",
    },
    256: {
        "forward": "128,32,8,2rc 128,64,8,2rc 64,32,4,2rc 64,64,4,2rc 64,32,4,2c",
        "query_grad": "128,32,8,2rc 64,32,4,2rc 64,32,4,2c 64,64,8,2c 64,16,4,3rc",
        "key_grad": "64,32,8,2cm 64,64,8,2cm 32,32,4,2cm 32,32,8,2cm 32,64,8,2cm",
        "all_grads": "64,32,8,2c 32,32,4,2c",
    },
}


class OnePassAnywhere(PlainOnePass):
    def tile(self, problem: Problem) -> Tile | None:
        takes = problem.which == "all_grads" and not (problem.spec.jagged or problem.sums) and problem.widths[0] >= 64
        return Tile(64, 32, 4, 2, registers=255) if takes else None


WITH_ONE_PASS = AMPERE._replace(schemes=(OnePassAnywhere(), *AMPERE.schemes))


def causal_with(dim: int, device: str, length: int) -> Workload:
    return Workload(inputs(device, 2, 2048 // dim, length, dim), plain_with(torch.ge), {})


SITES = WORKLOADS | {f"causal_{dim}": partial(causal_with, dim) for dim in (64, 256)}


def choice_of(text: str, chosen: Choice) -> Choice:
    tile = Tile(*map(int, text.rstrip("rcm").split(",")), registers=255 * ("c" in text), by_rows="r" in text)
    return chosen._replace(tile=tile._replace(reads_marks="m" not in text))


@contextmanager
def crowded(room: int) -> Iterator[None]:
    """Programs ask for so much shared memory that as few run together as in that many KB."""

    def load(compiled: Any, gpu: int) -> Any:
        if not (residents := room * 1024 // (compiled.metadata.shared + 1024)):
            raise Rejected("it does not fit")
        shared = max(compiled.metadata.shared, (HERE // (residents + 1)) * 1024 * (room < HERE and residents < 8))
        with mock.patch.object(compiled, "metadata", compiled.metadata._replace(shared=shared)):
            return really_load(compiled, gpu)

    really_load = launch._load
    with mock.patch.object(launch, "_load", load), mock.patch.dict(launch._loaded, clear=True):
        yield


def plans_of(maker: PlanMaker, arguments: list[Any]) -> dict[tuple[str, str, int], Any]:
    plans = {}
    for in_one_pass in (False, True):
        with mock.patch.object(PlanMaker, "architecture", return_value=WITH_ONE_PASS if in_one_pass else AMPERE):
            for problem, chosen, *_ in maker.plan(arguments, {})[1]:
                texts = CANDIDATES[max(*problem.widths, 64)].get(problem.which, "").split()
                if not isinstance(chosen.scheme, Plain | PlainOnePass):
                    texts = []
                choices = {"chosen": chosen} | {text: choice_of(text, chosen) for text in texts}
                for (text, choice), room in ((x, room) for x in choices.items() for room in ROOMS):
                    if choice.tile.own > CELL and problem.tiling.mapped:
                        continue
                    with crowded(room):
                        try:
                            plan, _ = maker.plan(arguments, {problem.which: choice})
                            plans[problem.which, text, room] = partial(plan, *arguments)
                        except Rejected:
                            pass
    return plans


def job(length: int, all_compiled: Any, turn: Any, name: str) -> list[dict[str, Any]]:
    try:
        operators = [plans_of(*x[:2]) for x in recorded_operators(SITES[name]("cuda", length))]
    finally:
        all_compiled.wait()
    rows = []
    with turn:
        for plans in operators:
            want = next(iter(plans.values()))()
            count = 3 if len(want) > 2 else 1  # the gradients, or the output
            for key, ms in median_times(plans, "cuda", lead_ms=0.2, rounds=5).items():
                for stale in plans[key]():  # or a tile that leaves rows out could find right values in their place
                    stale.fill_(torch.nan)
                del stale
                error = relative_error(plans[key]()[:count], want[:count])
                rows.append(dict(zip(("pass", "tile", "room"), key, strict=True), site=name, ms=ms, error=error))
    return rows


def show(rows: list[dict[str, Any]]) -> None:
    lines: dict[tuple[str, str, str], str] = {}
    for row in rows:
        key, wrong = (row["site"], row["pass"], row["tile"]), "" if row["error"] < 0.02 else " WRONG"
        lines[key] = f"{lines.get(key, '')}  {row['room']}: {row['ms']:.3f}{wrong}"
    for key, times in lines.items():
        print("{:17} {:10} {:14}".format(*key), times, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(SITES), default=[x for x in SITES if x != "dense"])
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args, spawn, rows = parser.parse_args(), multiprocessing.get_context("spawn"), []
    if not torch.cuda.is_available():
        parser.error("timing tiles needs a GPU")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(args.only), spawn) as pool:
        work = partial(job, args.length, manager.Barrier(len(args.only)), manager.Lock())
        for name, done in {name: pool.submit(work, name) for name in args.only}.items():
            if error := done.exception():
                print(f"{name} fails: {error!r}")
                continue
            show(done.result())
            rows += done.result()
            if args.json:
                args.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
