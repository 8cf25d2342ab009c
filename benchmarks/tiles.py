"""Times candidate tiles for each pass of the Triton kernel, beside the one in `kernels/triton/shapes.py`."""

import argparse
from functools import partial
from typing import Any
from unittest import mock

import torch

from attnrewrite.kernels.triton.passes import Prepared
from attnrewrite.kernels.triton.shapes import CELL, Tile
from benchmarks.attention import step
from benchmarks.measure import median_times
from benchmarks.workloads import WORKLOADS, Workload

CANDIDATES = ["64,64,4,3,2", "64,64,4,2,2", "64,32,4,3,3", "128,64,8,3,2", "128,128,8,2,2"]


def tile(text: str) -> Tile:
    return Tile(*map(int, text.split(",")))


def recorded_passes(work: Workload) -> list[tuple[Any, ...]]:
    """Each pass of one training step, followed by its arguments."""
    torch._dynamo.reset()
    inputs = [x.requires_grad_() for x in work.inputs]
    options = {"kernel": "triton", "compiler": "eager", "strict": True}
    with mock.patch.object(Prepared, "__call__", autospec=True, side_effect=Prepared.__call__) as spy:
        step(torch.compile(work.plain, backend="attnrewrite", options=options), inputs, torch.randn_like(inputs[0]))
    return [call.args for call in spy.call_args_list]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument(
        "--tiles", nargs="+", type=tile, default=list(map(tile, CANDIDATES)), metavar=",".join(Tile._fields)
    )
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("timing tiles needs a GPU")
    for name in args.only:
        for current, *arguments in recorded_passes(WORKLOADS[name]("cuda", args.length)):
            passes = {"current": current}
            for candidate in args.tiles:
                if current.signature.listings is None or max(candidate.own, candidate.other) <= CELL:
                    trial = Prepared(current.signature, candidate)
                    trial(*arguments)  # compiles, and shrinks the tile if it does not fit
                    passes[",".join(map(str, trial.tile))] = trial
            times = median_times({label: partial(x, *arguments) for label, x in passes.items()}, "cuda")
            cells = "  ".join(f"{label} {times[label]:.3f}" for label in sorted(times, key=times.__getitem__))
            print(f"{name:15} {current.signature.which:10} {cells}", flush=True)


if __name__ == "__main__":
    main()
