"""Time and memory of a plain 3-D window as the video grows. Eager could not hold the longer ones' masks."""

import argparse
from functools import partial

import torch

from benchmarks.attention import step
from benchmarks.measure import median_times, peak_mib
from benchmarks.workloads import in_window, inputs, plain_with


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", nargs="+", type=int, default=[6, 60, 600])
    parser.add_argument("--side", nargs=2, type=int, default=[30, 52], metavar=("HEIGHT", "WIDTH"))
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for frames in args.frames:
        shape = (frames, *args.side)
        for mode in ("infer", "train"):
            torch._dynamo.reset()
            qkv = [x.requires_grad_(mode == "train") for x in inputs(device, 1, 8, torch.Size(shape).numel(), 128)]
            fn = torch.compile(plain_with(in_window(shape, (5, 9, 9))), backend="attnrewrite", dynamic=False)
            run = partial(step, fn, qkv, torch.randn_like(qkv[0]) if mode == "train" else None)
            extra = peak_mib(run, device) - qkv[0].nbytes * (4 if mode == "train" else 1) / 2**20
            ms = median_times({mode: run}, device)[mode]
            print(
                f"{qkv[0].size(2):9,} tokens {mode} {ms:8.3f} ms, {extra:.0f} MiB beyond inputs and results", flush=True
            )


if __name__ == "__main__":
    main()
