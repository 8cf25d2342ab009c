"""Times candidate tiles for each pass of the Triton kernel, beside the chosen one. A time is the whole operator's."""

import argparse
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from attnrewrite.kernels.triton.choosing import PlanMaker
from attnrewrite.kernels.triton.shapes import Tile
from attnrewrite.runtime.bindings import bind
from attnrewrite.runtime.faults import Rejected
from benchmarks.attention import step
from benchmarks.measure import median_times
from benchmarks.workloads import WORKLOADS, Workload


def tile(text: str) -> Tile:
    return Tile(*map(int, text.split(",")))


def recorded_operators(work: Workload) -> list[tuple[Any, ...]]:
    """The maker of each operator in one training step, followed by its arguments."""
    torch._dynamo.reset()
    bind.cache_clear()
    inputs = [x.requires_grad_(work.trains) for x in work.inputs]
    options = {"kernel": "triton", "compiler": "eager", "strict": True}
    with mock.patch.object(PlanMaker, "best", autospec=True, side_effect=PlanMaker.best) as spy:
        upstream = torch.randn_like(inputs[0]) if work.trains else None
        step(torch.compile(work.plain, backend="attnrewrite", options=options), inputs, upstream)
    return [call.args for call in spy.call_args_list]


def time_tiles(name: str, maker: PlanMaker, arguments: list[Any], extra: list[Tile]) -> None:
    maker = PlanMaker(replace(maker.route, tunes=True), maker.describe)
    for problem, chosen, _, candidates in maker.plan(arguments, {})[1]:
        plans = {}
        more = [
            chosen._replace(tile=chosen.tile._replace(**dict(zip(Tile._fields, x[:4], strict=False)))) for x in extra
        ]
        for candidate in candidates + more:
            with suppress(Rejected):
                plan, _ = maker.plan(arguments, {problem.which: candidate})
                plans[f"{candidate}{' (chosen)' * (candidate == chosen)}"] = partial(plan, *arguments)
        times = median_times(plans, "cuda")
        for label in sorted(times, key=times.__getitem__):
            print(f"{name:17} {problem.which:10} {times[label]:.3f}  {label}", flush=True)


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
        for maker, arguments, _ in recorded_operators(WORKLOADS[name]("cuda", args.length)):
            time_tiles(name, maker, arguments, args.tiles)


if __name__ == "__main__":
    main()
