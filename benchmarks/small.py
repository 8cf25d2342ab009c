"""Times the CPU's kernels beside Inductor on small sites, where the cost of a call decides."""

import argparse
import math
from functools import partial

import torch
from torch import Tensor

from benchmarks.attention import step
from benchmarks.measure import median_times
from benchmarks.workloads import plain_with, scores

SHAPES = [(4, 32, 32), (8, 64, 64), (4, 128, 128), (12, 128, 128), (8, 256, 256), (16, 256, 256)]
SHAPES += [(12, 1, 1024), (32, 1, 1024), (64, 1, 4096)]


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scores(q, k).softmax(-1) @ v


def padded(q: Tensor, k: Tensor, v: Tensor, padding: Tensor) -> Tensor:
    return scores(q, k).masked_fill(padding, -math.inf).softmax(-1) @ v


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", action="store_true")
    train = parser.parse_args(argv).train
    for heads, queries, keys in SHAPES:
        qkv = [torch.randn(1, heads, n, 64, requires_grad=train) for n in (queries, keys, keys)]
        upstream, padding = torch.randn_like(qkv[0]) if train else None, torch.arange(keys) >= 0.9 * keys
        plains = {"dense": dense, "padded": partial(padded, padding=padding)}
        if queries == keys:
            plains["causal"] = plain_with(lambda i, j: j <= i)
        for name, plain in plains.items():
            torch._dynamo.reset()
            contenders = {"inductor": torch.compile(plain)}
            for kernel in ("sdpa", "cpp"):
                contenders[kernel] = torch.compile(plain, backend="attnrewrite", options={"kernel": kernel})
            steps = {who: partial(step, fn, qkv, upstream) for who, fn in contenders.items()}
            cells = "  ".join(f"{who} {ms:.3f}" for who, ms in median_times(steps, "cpu", rounds=101).items())
            print(
                f"{heads:2} x {queries:3} x {keys:4} = {heads * queries * keys:7,} scores {name:7}{cells}", flush=True
            )


if __name__ == "__main__":
    main()
