"""Times the Triton kernel beside cuDNN on dense and causal attention, which gives the rule in `kernels/sdpa/gpu.py`."""

import argparse
import itertools
from functools import partial

import torch

from attnrewrite import functional
from benchmarks.attention import check, step
from benchmarks.measure import median_times, pinned

HEADS, TOKENS = 16, 8192


def gain(dim: int, causal: bool, train: bool, length: int) -> float:
    shape = max(2, TOKENS // length), HEADS, length, dim
    *inputs, upstream = (torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for _ in range(4))
    arguments = [x.requires_grad_(train) for x in inputs], upstream if train else None
    run = partial(step, partial(functional.attention, causal=causal), *arguments)
    steps = {name: partial(pinned, name, run) for name in ("triton", "cudnn")}
    check(steps, steps["cudnn"]())
    times = median_times(steps, "cuda", rounds=11)
    return times["cudnn"] / times["triton"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 1024, 2456, 4096, 6144])
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("cuDNN needs a GPU")
    print(f"{torch.cuda.get_device_name()}; our speed over cuDNN's at the lengths {args.lengths}")
    for dim, causal, train in itertools.product((64, 128), (False, True), (False, True)):
        cells = "  ".join(f"{gain(dim, causal, train, n):.2f}x" for n in args.lengths)
        print(f"{dim:3} {'causal' if causal else 'dense':6} {'train' if train else 'infer'}  {cells}", flush=True)


if __name__ == "__main__":
    main()
