"""Time and memory of a training step of a plain causal window on the CPU, as the sequence grows. For Linux."""

import argparse
import re
from functools import partial
from pathlib import Path

import torch

from benchmarks.attention import step
from benchmarks.measure import Step, median_times
from benchmarks.workloads import inputs, plain_with


def training(length: int, heads: int, window: int, compiler: str = "inductor") -> Step:
    plain = plain_with(lambda i, j: (j <= i) & (i - j < window))
    qkv = [x.requires_grad_() for x in inputs("cpu", 1, heads, length, 64)]
    fn = torch.compile(plain, backend="attnrewrite", dynamic=False, options={"compiler": compiler})
    return partial(step, fn, qkv, torch.randn_like(qkv[0]))


def extra_mib(run: Step) -> float:
    """How far the process grows, compiling included. Torch's profiler would miss what `cpp` allocates itself."""

    def mib(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    before = mib("VmRSS")
    run()
    return mib("VmHWM") - before


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=65536)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--window", type=int, default=512)
    args = parser.parse_args(argv)
    steps = {f"{n:,} tokens": training(n, args.heads, args.window) for n in (args.length, args.length // 10)}
    long, short = steps
    print(f"{long}: {extra_mib(steps[long]):.0f} MiB beyond the inputs, with the results")
    steps[short]()
    times = median_times(steps, "cpu")
    print(", ".join(f"{name}: {ms:.0f} ms" for name, ms in times.items()), f"({times[long] / times[short]:.1f} times)")


if __name__ == "__main__":
    main()
