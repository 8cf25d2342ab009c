"""Packed `functional.attention` on a GPU, beside PyTorch's own flash kernel for sequences of different lengths."""

import argparse
import os
import statistics
import time
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from attnrewrite.functional import attention
from benchmarks.attention import TOLERANCES, step
from benchmarks.measure import Step, median_times, relative_error


class Batch(NamedTuple):
    """Lengths are uniform between a sixteenth of `longest` and all of it."""

    sequences: int
    longest: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = True
    left: int = -1
    fewer_queries: int = 1  # a sequence has this many keys for each query


BATCHES = {
    "encoder": Batch(128, 512, 16, 16, 64, causal=False),
    "short": Batch(512, 128, 12, 12, 64, causal=False),
    "causal": Batch(32, 2048, 16, 16, 64),
    "grouped": Batch(16, 4096, 32, 8, 128),
    "long": Batch(4, 16384, 16, 16, 128),
    "window": Batch(8, 8192, 32, 8, 128, left=1023),
    "chunked_prefill": Batch(16, 8192, 32, 8, 128, fewer_queries=8),
}


def pinned(kernel: str, run: Step) -> object:
    with mock.patch.dict(os.environ, ATTNREWRITE_KERNEL=kernel):
        return run()


def steps_of(batch: Batch, train: bool, kernels: list[str]) -> dict[str, Step]:
    draws = torch.rand(batch.sequences, generator=torch.Generator().manual_seed(0))
    keys = (batch.longest / 16 * (1 + 15 * draws)).int()
    queries = keys // batch.fewer_queries
    cu_q, cu_k = (F.pad(x.cumsum(0), (1, 0)).int().cuda() for x in (queries, keys))
    cu_k, longest = cu_q if batch.fewer_queries == 1 else cu_k, (int(queries.max()), int(keys.max()))
    shapes = (queries.sum(), batch.heads), *[(keys.sum(), batch.kv_heads)] * 2
    qkv = [torch.randn(*x, batch.dim, device="cuda", dtype=torch.bfloat16, requires_grad=train) for x in shapes]
    packing = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": longest[0], "max_seqlen_k": longest[1]}

    def built_in(*qkv: Tensor) -> Tensor:
        window = {"window_size_left": batch.left, "window_size_right": 0 if batch.causal else -1}
        return torch.ops.aten._flash_attention_forward(*qkv, cu_q, cu_k, *longest, 0.0, batch.causal, False, **window)[
            0
        ]

    upstream = torch.randn_like(qkv[0]) if train else None
    ours = partial(step, partial(attention, causal=batch.causal, window=(batch.left, -1), **packing), qkv, upstream)
    steps = {"built-in": partial(step, built_in, qkv, upstream), "ours": ours}
    return steps | {kernel: partial(pinned, kernel, ours) for kernel in kernels}


def host_ms(run: Step) -> float:
    times = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def compare(name: str, train: bool, kernels: list[str]) -> float:
    steps = steps_of(BATCHES[name], train, kernels)
    want = steps["built-in"]()
    for who, run in steps.items():
        if not (error := relative_error(run(), want)) <= TOLERANCES[torch.bfloat16]:
            raise SystemExit(f"{who} is wrong by {error:.1e}")
    times = median_times(steps, "cuda")
    cells = "  ".join(f"{who} {ms:.3f} ms (host {host_ms(steps[who]):.2f})" for who, ms in times.items())
    print(f"{name:16} {'train' if train else 'infer'} {times['built-in'] / times['ours']:.2f}x  {cells}", flush=True)
    return times["built-in"] / times["ours"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--kernels", nargs="+", default=[], help="also time these, pinned")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    for train in (False, True):
        ratios = [compare(name, train, args.kernels) for name in args.only]
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
