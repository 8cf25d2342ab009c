"""Packed `functional.attention` on a GPU, beside PyTorch's own flash kernel for sequences of different lengths."""

import argparse
import statistics
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnrewrite.functional import attention
from benchmarks.attention import check, step
from benchmarks.measure import Step, host_milliseconds, median_times, pinned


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
        flash = torch.ops.aten._flash_attention_forward
        return flash(*qkv, cu_q, cu_k, *longest, 0.0, batch.causal, False, **window)[0]

    upstream = torch.randn_like(qkv[0]) if train else None
    ours = partial(step, partial(attention, causal=batch.causal, window=(batch.left, -1), **packing), qkv, upstream)
    steps = {"built-in": partial(step, built_in, qkv, upstream), "ours": ours}
    return steps | {kernel: partial(pinned, kernel, ours) for kernel in kernels}


def compare(name: str, train: bool, kernels: list[str]) -> float:
    steps = steps_of(BATCHES[name], train, kernels)
    check(steps, steps["built-in"]())
    times = median_times(steps, "cuda")
    host = {who: host_milliseconds(run, "cuda", rounds=15) for who, run in steps.items()}
    cells = "  ".join(f"{who} {ms:.3f} ms (host {host[who]:.2f})" for who, ms in times.items())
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
