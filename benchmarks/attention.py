"""Times attnrewrite beside eager, Inductor and the expert calls, in one run, and checks every answer."""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import attnrewrite
from benchmarks.measure import Step, host_milliseconds, median_times, relative_error
from benchmarks.workloads import WORKLOADS, Attention, Workload

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # against eager in the same dtype


def step(fn: Attention, inputs: list[Tensor], upstream: Tensor | None) -> list[Tensor]:
    out = fn(*inputs)
    return [out] if upstream is None else [out.detach(), *torch.autograd.grad(out, inputs, upstream)]


def check(steps: dict[str, Step], want: list[Tensor]) -> None:
    for who, run in steps.items():
        if not (error := relative_error(run(), want)) <= TOLERANCES[want[0].dtype]:
            raise SystemExit(f"{who} is wrong by {error:.1e}")


def compare(work: Workload, train: bool, options: dict[str, Any]) -> dict[str, Any]:
    torch._dynamo.reset()
    inputs = [x.detach().requires_grad_(train) for x in work.inputs]
    upstream = torch.randn_like(inputs[0]) if train else None
    contenders = {
        "eager": work.plain,
        "inductor": torch.compile(work.plain, dynamic=False),
        **work.experts,
        "attnrewrite": torch.compile(work.plain, backend="attnrewrite", dynamic=False, options=options),
    }
    want, steps, out_of_the_race = step(work.plain, inputs, upstream), {}, {}
    with attnrewrite.record() as report:
        for name, fn in contenders.items():
            try:
                error = relative_error(step(fn, inputs, upstream), want)
            except Exception as failure:  # FlexAttention cannot train on the CPU, for one
                if name == "attnrewrite":
                    raise
                out_of_the_race[name] = type(failure).__name__
                continue
            if error <= TOLERANCES[inputs[0].dtype]:
                steps[name] = partial(step, fn, inputs, upstream)
            else:
                out_of_the_race[name] = f"WRONG by {error:.1e}"
    device = inputs[0].device.type
    times = median_times(steps, device)
    host = times if device == "cpu" else {name: host_milliseconds(run, device) for name, run in steps.items()}
    rival = min(time for name, time in times.items() if name != "attnrewrite")
    speedup = rival / times["attnrewrite"] if "attnrewrite" in times else 0.0
    return {"kernel": report.sites[0].kernel, "speedup": speedup, "ms": times, "host_ms": host, "out": out_of_the_race}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, help="the base sequence length (default: 4096, or 1024 on the CPU)")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--inference", action="store_true", help="skip training")
    parser.add_argument("--kernel", help="pin attnrewrite's kernel")
    parser.add_argument("--frozen-masks", action="store_true", help="read stored masks once, as the rivals do")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args(argv)
    length = args.length or (1024 if args.device == "cpu" else 4096)
    machine = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(
        f"{machine}, torch {torch.__version__}, base length {length}; median ms, and our speed over the fastest rival's"
    )
    rows, options = [], {"kernel": args.kernel, "frozen_masks": args.frozen_masks}
    for name in args.only:
        torch.manual_seed(0)
        work = WORKLOADS[name](args.device, length)
        for mode in ["infer"] if args.inference or not work.trains else ["infer", "train"]:
            rows.append(row := {"workload": name, "mode": mode} | compare(work, mode == "train", options))
            cells = [f"{who} {ms:.3f}" for who, ms in row["ms"].items()] + [
                f"{who} ({why})" for who, why in row["out"].items()
            ]
            print(f"{name:17} {mode} {row['speedup']:5.2f}x {row['kernel'] or 'none':7} {'  '.join(cells)}", flush=True)
            if args.json:
                args.json.write_text(json.dumps(rows, indent=2))
    if not all(row["speedup"] for row in rows):
        print("attnrewrite gave a wrong answer")
        return 1
    print(f"geometric mean: {statistics.geometric_mean(row['speedup'] for row in rows):.2f}x")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
