"""Runs two exported programs on the same inputs, for the command `verify`."""

from __future__ import annotations

import math
import statistics
import time
from typing import Any, NamedTuple

import torch
from rich.console import Group
from rich.table import Table
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from ..compat.trees import tree_leaves, tree_map_only
from ..compile.verify import FLOORS
from ..report.sites import bytes_in_words
from ..report.table import plain
from .memory import peak_bytes

FINEST = 1e-9  # the tolerance in float64
RUNS, SECONDS = 9, 5.0  # timing stops at either


class Run(NamedTuple):
    outputs: list[Any]
    state: list[Any]  # the inputs and buffers after one call
    seconds: float
    peak: int
    tolerance: float  # for the coarsest dtype that it computes in


@torch.no_grad()
def measure(program: ExportedProgram, inputs: Any, device: str | None) -> Run:
    if device:
        torch.empty(0, device=device)  # fails clearly if there is none
        program, inputs = move_to_device_pass(program, device), tree_map_only(Tensor, lambda x: x.to(device), inputs)
    module, (args, kwargs) = program.module(), tree_map_only(Tensor, Tensor.clone, inputs)
    torch.manual_seed(0)
    results = module(*args, **kwargs), (args, kwargs, [x for _, x in sorted(module.named_buffers())])
    outputs, state = (tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), tree_leaves(part)) for part in results)
    values = [x for node in program.graph.nodes for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]
    place = next((x.device for x in values if x.device.type != "cpu"), torch.device("cpu"))

    def step() -> float:
        start = time.perf_counter()
        module(*args, **kwargs)
        if place.type != "cpu":
            torch.accelerator.synchronize(place)
        return time.perf_counter() - start

    times = [step()]
    while len(times) < RUNS and sum(times) < SECONDS:
        times.append(step())
    tolerance = max([FINEST, *(FLOORS.get(x.dtype, 0.0) for x in values)])
    return Run(outputs, state, statistics.median(times), peak_bytes(step, place), tolerance)


def _error(want: Any, got: Any) -> tuple[float, float]:
    """Relative, and the largest; wherever the original is finite. An infinity must stay one."""
    if not isinstance(want, Tensor) or not isinstance(got, Tensor):
        return (0.0, 0.0) if type(want) is type(got) and want == got else (math.inf, math.inf)
    if (want.shape, want.dtype) != (got.shape, got.dtype) or not want[want.isinf()].equal(got[want.isinf()]):
        return math.inf, math.inf
    finite, wide = want.isfinite(), torch.promote_types(want.dtype, torch.float64)
    difference, size = (got[finite].to(wide) - want[finite].to(wide)).abs(), want[finite].to(wide).norm().item()
    if not difference.any():
        return 0.0, 0.0
    return difference.norm().item() / size if size else math.inf, difference.max().item()


def compare(original: Run, rewritten: Run, tolerance: float | None) -> tuple[Group, bool]:
    tolerance = original.tolerance if tolerance is None else tolerance
    errors = Table("output", "shape", "relative error", "largest error", box=None, pad_edge=False)
    agree = len(original.outputs) == len(rewritten.outputs)
    for n, (want, got) in enumerate(zip(original.outputs, rewritten.outputs, strict=False)):
        relative, largest = _error(want, got)
        shape = str(list(want.shape)) if isinstance(want, Tensor) else type(want).__name__
        errors.add_row(
            str(n), plain(shape), plain(f"{relative:.1e}", "" if relative <= tolerance else "red"), f"{largest:.1e}"
        )
        agree &= relative <= tolerance
    if original.state:
        pairs = zip(original.state, rewritten.state, strict=False)
        relative, largest = max((_error(*pair) for pair in pairs), key=lambda x: (math.isnan(x[0]), x), default=(0, 0))
        errors.add_row("inputs, buffers", "", f"{relative:.1e}", f"{largest:.1e}")
        agree &= relative <= tolerance and len(original.state) == len(rewritten.state)
    costs = Table("", "original", "rewritten", "gain", box=None, pad_edge=False)
    times = (f"{1e3 * x.seconds:.2f} ms" for x in (original, rewritten))
    costs.add_row("time", *times, f"{original.seconds / rewritten.seconds:.2f}x")
    peaks = (bytes_in_words(x.peak) for x in (original, rewritten))
    costs.add_row("peak memory", *peaks, f"{original.peak / rewritten.peak:.2f}x" if rewritten.peak else "")
    verdict = plain(f"The outputs agree within {tolerance:g}.", "green")
    if not agree:
        hint = "Are they the same model, exported in evaluation mode? Dropout draws differently once fused."
        verdict = plain(f"The outputs differ in number, or by more than {tolerance:g}. {hint}", "red")
    if all(isinstance(x, Tensor) and x.numel() and x.isnan().all() for x in original.outputs):
        verdict = plain("The original gives only NaN, which shows nothing. Export it with other inputs.", "red")
        agree = False
    return Group(errors, "", costs, "", verdict), agree
