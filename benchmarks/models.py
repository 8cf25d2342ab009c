"""Times whole models: plain attention under Inductor, SDPA under Inductor, and plain attention under attnrewrite."""

import argparse
import json
import multiprocessing
import os
import queue
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnrewrite
from benchmarks.measure import Step, host_milliseconds, median_times, relative_error
from benchmarks.model_zoo import MODELS, SDPA_DIFFERS

RIVALS = ("naive", "sdpa")
CONTENDERS = ("attnrewrite", *RIVALS)
# For the output and each matrix's gradient, against the naive path. In bfloat16, T5 on SDPA is off by 4%.
TOLERANCES = {"cpu": 1e-3, "cuda": 0.1}
Result = dict[str, Any]


class Job(NamedTuple):
    model: str
    mode: str
    contender: str


steps: dict[Job, Step] = {}  # compiled in this process, and not yet timed


def with_loss(model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    out = model(**inputs)[0]
    return out.detach(), F.mse_loss(out.float(), out.detach().float().roll(1, 1))


def infer(forward: Callable[..., Tensor], model: nn.Module, inputs: dict[str, Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return [forward(model, inputs)]


def train(forward: Callable[..., Any], model: nn.Module, inputs: dict[str, Tensor]) -> list[Tensor]:
    out, loss = forward(model, inputs)
    return [out, *(x for x in torch.autograd.grad(loss, list(model.parameters())) if x.ndim > 1)]


def sample(x: Tensor) -> list[float]:
    """Enough of a result to compare it in another process."""
    at = torch.randint(x.numel(), (8192,), generator=torch.Generator().manual_seed(0))
    return x.flatten()[at.to(x.device)].tolist()


def prepare(job: Job, args: argparse.Namespace) -> Result:
    torch.manual_seed(0)  # gives every contender the same weights and inputs
    model, inputs = MODELS[job.model]("sdpa" if job.contender == "sdpa" else "eager", args.shrink)
    dtype, training = torch.float32 if args.device == "cpu" else torch.bfloat16, job.mode == "train"
    model.to(args.device, dtype).train(training)
    inputs = {name: x.to(args.device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    how: dict[str, Any] = {"backend": args.compiler}
    if job.contender == "attnrewrite":
        how = {"backend": "attnrewrite", "options": {"compiler": args.compiler, "force": args.device == "cpu"}}
    forward = torch.compile(with_loss if training else lambda model, inputs: model(**inputs)[0], dynamic=False, **how)
    steps[job] = partial(train if training else infer, forward, model, inputs)
    with attnrewrite.record() as report, torch._dynamo.config.patch(recompile_limit=64):  # all models share `forward`
        samples = [sample(x) for x in steps[job]()]
    torch.cuda.empty_cache()
    left = [str(site) for site in report.sites if not site.rewritten]
    return {"samples": samples, "kernels": [site.kernel for site in report.sites], "notes": left + report.warnings}


def measure(job: Job, device: str) -> Result:
    step = steps.pop(job)
    with torch.compiler.set_stance("fail_on_recompile"):  # past the limit, Dynamo would quietly run it eagerly
        host = host_milliseconds(step, device)
        times = median_times({"ms": step}, device, lead_ms=5 + 2 * host, rounds=11)
    torch.cuda.empty_cache()
    return times | {"host_ms": host}


def attempt(worker: Executor, fn: Callable[..., Result], *args: Any) -> Result:
    try:
        return worker.submit(fn, *args).result()
    except Exception as failure:
        traceback.print_exception(failure, limit=-3)
        return {"failure": f"{type(failure).__name__}: {' '.join(str(failure).split())[:200]}"}


def new_worker(args: argparse.Namespace) -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) if args.warm else ThreadPoolExecutor(1)


def prepare_all(jobs: list[Job], args: argparse.Namespace) -> dict[Job, tuple[Executor, Result]]:
    """Each step stays in the worker that compiled it, so nothing is traced twice."""
    start, idle = time.monotonic(), queue.SimpleQueue[Executor]()
    for _ in range(args.warm or 1):
        idle.put(new_worker(args))

    def run(job: Job) -> tuple[Executor, Result]:
        worker, began = idle.get(), time.monotonic() - start
        result = attempt(worker, prepare, job, args) if began < args.deadline else {"failure": "past the deadline"}
        idle.put(new_worker(args) if "failure" in result else worker)  # a CUDA error outlasts the call that made it
        outcome = result.get("failure", "compiled")
        sys.stderr.write(f"{began:3.0f} to {time.monotonic() - start:3.0f} s  {' '.join(job)}: {outcome}\n")
        return worker, result

    with ThreadPoolExecutor(args.warm or 1) as threads:
        return dict(zip(jobs, threads.map(run, jobs), strict=True))


def compare(model: str, mode: str, prepared: dict[Job, tuple[Executor, Result]], device: str) -> Result:
    results = {}
    for who in CONTENDERS:
        worker, result = prepared[job := Job(model, mode, who)]
        results[who] = result if "failure" in result else result | attempt(worker, measure, job, device)
    ms, host_ms, failures, samples = (
        {who: result[key] for who, result in results.items() if key in result}
        for key in ("ms", "host_ms", "failure", "samples")
    )
    notes = results["attnrewrite"].get("notes", []) + [f"{who} failed: {why}" for who, why in failures.items()]
    if model in SDPA_DIFFERS:
        samples.pop("sdpa", None)
        notes.append(f"{SDPA_DIFFERS[model]}, so it computes another function and is not checked")
    want = samples.pop("naive", None)
    errors = {who: relative_error(torch.tensor(got), torch.tensor(want)) for who, got in samples.items() if want}
    wrong = [who for who, error in errors.items() if not error <= TOLERANCES[device]]
    gains = {who: ms[who] / ms["attnrewrite"] for who in RIVALS if who in ms and "attnrewrite" in ms}
    return {
        "workload": model,
        "mode": mode,
        "speedup": min(gains.values(), default=0.0),
        "gains": gains,
        "ms": ms,
        "host_ms": host_ms,
        "errors": errors,
        "kernels": results["attnrewrite"].get("kernels", []),
        "notes": notes + [f"{who} is WRONG by {errors[who]:.1e}" for who in wrong],
        "ok": not (wrong or failures),
    }


def describe(row: Result) -> str:
    kernels = [x for x in row["kernels"] if x]
    cells = [
        f"{row['workload']:6} {row['mode']}  {len(kernels)}/{len(row['kernels'])} {'+'.join(sorted(set(kernels))):11}",
        *(f"{who} {ms:.3f} (host {row['host_ms'][who]:.1f})" for who, ms in row["ms"].items()),
        *(f"{gain:.2f}x over {who}" for who, gain in row["gains"].items()),
        *(f"{who} off by {error:.1e}" for who, error in row["errors"].items()),
    ]
    return "\n    ".join(["  ".join(cells), *row["notes"]])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--inference", action="store_true", help="skip training")
    parser.add_argument("--shrink", type=int, choices=[1, 2, 4, 8, 16, 32], default=1, help="divide the sizes by this")
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor", help="eager is for a dry run")
    parser.add_argument("--warm", type=int, default=0, metavar="N", help="first compile everything, in N processes")
    parser.add_argument("--deadline", type=float, default=float("inf"), help="with --warm: start none after this, in s")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args(argv)
    if args.warm:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a process for every core
    machine = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, torch {torch.__version__}; rewritten sites, median ms, gains and errors", flush=True)
    cases = [(model, mode) for mode in (["infer"] if args.inference else ["train", "infer"]) for model in args.only]
    rows = []
    for group in [cases] if args.warm else [[case] for case in cases]:
        prepared = prepare_all([Job(*case, who) for case in group for who in CONTENDERS], args)
        for case in group:
            rows.append(compare(*case, prepared, args.device))
            print(describe(rows[-1]), flush=True)
            if args.json:
                args.json.write_text(json.dumps(rows, indent=2))
    for mode in dict.fromkeys(mode for _, mode in cases):
        for who in RIVALS:
            if gains := [row["gains"][who] for row in rows if row["mode"] == mode and who in row["gains"]]:
                mean = statistics.geometric_mean(gains)
                print(f"{mode}: geometric mean of {len(gains)} over {who}: {mean:.2f}x", flush=True)
    return 0 if all(row["ok"] for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
