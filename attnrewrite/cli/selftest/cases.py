"""Runs one kernel on one site, holds it to the numerical contract, and times it."""

from __future__ import annotations

import math
import statistics
import time
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...kernels import PROVIDERS, TRITON, Provider, Target
from ...kernels.triton import choosing
from ...planning.options import Options
from ...planning.planner import plan
from ...runtime import faults, timings
from ...runtime.first_run.verdicts import WrongResult
from ...spec import Operands
from .sites import SITES, Function, Program, operands_of

FLOORS = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # the contract's allowance for rounding
RESULTS = "output", "gradient of q", "gradient of k", "gradient of v", "gradient of the bias"
RUNS, SECONDS = 7, 0.3  # timing stops at either


class Case(NamedTuple):
    device: str
    site: str
    kernel: str


class Outcome(NamedTuple):
    verdict: Literal["ok", "WRONG", "FAILED", "skipped"]
    note: str = ""
    trains: bool = False
    error: float | None = None  # the largest of all results, as a share of what the contract allows
    times: tuple[float, float, float | None] | None = None  # of the kernel, eager and SDPA, in milliseconds
    schemes: tuple[str, ...] = ()


class _Baseline(NamedTuple):
    eager: list[Tensor]
    exact: list[Tensor]
    times: tuple[float, float | None]


def run(case: Case) -> Outcome | None:
    """None if the kernel does not take the site. A warning that another kernel stands in counts as a failure."""
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "attnrewrite")
            return _run(case)
    except WrongResult as error:
        return Outcome("WRONG", str(error))
    except Exception as error:
        verdict: Literal["skipped", "FAILED"] = "skipped" if faults.is_out_of_memory(error) else "FAILED"
        return Outcome(verdict, f"{type(error).__name__}: {faults.cause_of(error)}")


def _run(case: Case) -> Outcome | None:
    (program, operands), target = _program(case.device, case.site), Target.of(torch.device(case.device))
    options, provider = Options(kernel=(case.kernel,), exclude=_others(case.kernel), strict=True), None
    for trains in (True, False) if SITES[case.site].trains else (False,):
        q, k, v, *tensors = _leaves(operands, trains)
        if provider := plan(program.spec, Operands(q, k, v, None, tensors, []), target, options).provider:
            break
    if not provider or name_of(provider) != case.kernel:
        return None

    def fused(q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> Tensor:
        return provider.call(program.spec, Operands(q, k, v, None, list(tensors), []), target, False)

    baseline, step = _baseline(case.device, case.site, trains), _step(fused, operands, trains)
    choosing.latest_schemes.clear()
    errors = dict(zip(RESULTS, map(_error, step(), baseline.eager, baseline.exact), strict=False))
    schemes = tuple(dict.fromkeys(choosing.latest_schemes)) if provider is TRITON else ()
    if wrong := [name for name, error in errors.items() if error > 1]:
        return Outcome("WRONG", ", ".join(wrong), trains, max(errors.values()), None, schemes)
    return Outcome("ok", "", trains, max(errors.values()), (_time(step, operands.q.device), *baseline.times), schemes)


def name_of(provider: Provider) -> str:
    """PyTorch's copy of FlashAttention is a variant of two kernels, and keeps its name only as one of `sdpa`."""
    return (
        provider.name
        if (provider.name, provider.variant) == ("flash_attn", "flash")
        else provider.variant or provider.name
    )


def _others(kernel: str) -> tuple[str, ...]:
    own = {name for x in PROVIDERS if name_of(x) == kernel for name in (x.name, x.variant)}
    return tuple(dict.fromkeys(name_of(x) for x in PROVIDERS if name_of(x) not in own))


@lru_cache(maxsize=1)
def _program(place: str, name: str) -> tuple[Program, Operands]:
    site, device = SITES[name], torch.device(place)
    shape, dtype = (site.shape.for_a_cpu(), torch.float32) if device.type == "cpu" else (site.shape, site.dtype)
    if dtype == torch.bfloat16 and Target.of(device).is_before_ampere:
        dtype = torch.float16
    torch.manual_seed(0)
    program = site.make(shape, device)
    return program, operands_of(program, shape, dtype, device)


@lru_cache(maxsize=1)
def _baseline(place: str, name: str, trains: bool) -> _Baseline:
    (program, operands), device = _program(place, name), torch.device(place)
    wide = torch.float64 if operands.q.dtype == torch.float32 else torch.float32
    exact, eager = _step(program.eager, operands, trains, wide)(), _step(program.eager, operands, trains)
    sdpa = _time(_step(program.sdpa, operands, trains), device) if program.sdpa else None
    return _Baseline(eager(), exact, (_time(eager, device), sdpa))


def _leaves(operands: Operands, trains: bool, dtype: torch.dtype | None = None) -> list[Tensor]:
    tensors = *operands[:3], *operands.tensors
    return [x.detach().to(dtype or x.dtype).requires_grad_(trains) if x.is_floating_point() else x for x in tensors]


def _step(
    function: Function, operands: Operands, trains: bool, dtype: torch.dtype | None = None
) -> Callable[[], list[Tensor]]:
    """It gives the output, and then the gradients."""
    grad = operands.q.flip(2, 3).to(dtype or operands.q.dtype)
    return partial(_results, function, _leaves(operands, trains, dtype), grad)


def _results(function: Function, leaves: list[Tensor], grad: Tensor) -> list[Tensor]:
    out, learned = function(*leaves), [x for x in leaves if x.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, learned, grad) if learned else ())]


def _error(got: Tensor, eager: Tensor, exact: Tensor) -> float:
    if (got.shape, got.dtype) != (eager.shape, eager.dtype) or not got.isfinite().all():
        return math.inf
    error, own_error = (float((x - exact).norm()) for x in (got, eager))
    return error / (2 * own_error + FLOORS[got.dtype] * float(exact.norm()))


def _time(step: Callable[[], object], device: torch.device) -> float:
    """The median, in milliseconds."""

    def once() -> float:
        if device.type == "cuda":
            return timings.milliseconds(step, device)
        start = time.perf_counter()
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return 1e3 * (time.perf_counter() - start)

    once()
    times = [once()]
    while len(times) < RUNS and sum(times) < 1e3 * SECONDS:
        times.append(once())
    return statistics.median(times)
