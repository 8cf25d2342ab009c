"""Times candidate tiles for each pass of the Triton kernel, beside the one that `choice.py` picks."""

import argparse
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from attnrewrite.kernels.triton import choice
from attnrewrite.kernels.triton.passes import Launcher
from attnrewrite.kernels.triton.shapes import Tile
from benchmarks.attention import step
from benchmarks.measure import median_times
from benchmarks.workloads import WORKLOADS, Workload


def tile(text: str) -> Tile:
    return Tile(*map(int, text.split(",")))


def recorded_passes(work: Workload) -> list[tuple[Any, ...]]:
    """Each pass of one training step, followed by its arguments."""
    torch._dynamo.reset()
    inputs = [x.requires_grad_(work.trains) for x in work.inputs]
    options = {"kernel": "triton", "compiler": "eager", "strict": True}
    with mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as spy:
        upstream = torch.randn_like(inputs[0]) if work.trains else None
        step(torch.compile(work.plain, backend="attnrewrite", options=options), inputs, upstream)
    return [call.args for call in spy.call_args_list]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument(
        "--tiles", nargs="+", type=tile, default=[], metavar="OWN,OTHER,WARPS,STAGES", help="more to try"
    )
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("timing tiles needs a GPU")
    for name in args.only:
        for current, *arguments in recorded_passes(WORKLOADS[name]("cuda", args.length)):
            problem, passes = current.problem, {}
            extra = [current.tile._replace(**dict(zip(Tile._fields, x[:4], strict=False))) for x in args.tiles]
            for candidate in choice.candidates(problem, current.tile) + extra:
                with suppress(OutOfResources):
                    trial = partial(Launcher(problem, candidate), *arguments)
                    trial()
                    passes[f"{candidate}{' (chosen)' * (candidate == current.tile)}"] = trial
            times = median_times(passes, "cuda")
            for label in sorted(times, key=times.__getitem__):
                print(f"{name:17} {problem.which:10} {times[label]:.3f}  {label}", flush=True)


if __name__ == "__main__":
    main()
