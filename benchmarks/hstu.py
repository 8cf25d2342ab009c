"""Plain HSTU code on a GPU, beside the Triton kernel of meta-recsys/generative-recommenders if that is importable."""

import argparse
import statistics
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.attention import check, step
from benchmarks.measure import median_times, peak_mib
from benchmarks.rivals import meta_hstu
from benchmarks.workloads import plain_hstu

BATCH, HEADS, DIM, TARGETS = 32, 4, 128, 10


def one_by_one(limit: int, offsets: Tensor, targets: Tensor, *qkv: Tensor) -> Tensor:
    """The reference. The padded batch would not fit in memory."""
    sequences = zip(targets, *(x.split(offsets.diff().tolist()) for x in qkv), strict=True)
    return torch.cat(
        [plain_hstu(len(q), offsets.new_tensor([0, len(q)]), n, q, k, v) * (len(q) / limit) for n, q, k, v in sequences]
    )


def batch(limit: int, heavy_tailed: bool, device: str) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Lengths lie between a sixteenth of the limit and the limit, uniformly or by a Pareto law with exponent 1."""
    draws = torch.rand(BATCH, generator=torch.Generator().manual_seed(0))
    lengths = (limit / 16 * (1 / draws if heavy_tailed else 1 + 15 * draws)).clamp(max=limit).long().to(device)
    qkv = [torch.randn(int(lengths.sum()), HEADS, DIM, device=device, dtype=torch.bfloat16) for _ in range(3)]
    return F.pad(lengths.cumsum(0), (1, 0)), torch.full_like(lengths, TARGETS), qkv


def compare(limit: int, heavy_tailed: bool, train: bool, device: str) -> float | None:
    torch._dynamo.reset()
    offsets, targets, qkv = batch(limit, heavy_tailed, device)
    qkv, upstream = [x.requires_grad_(train) for x in qkv], torch.randn_like(qkv[0]) if train else None
    ours = partial(torch.compile(plain_hstu, backend="attnrewrite", dynamic=False), limit, offsets, targets)
    steps = {
        who: partial(step, fn, qkv, upstream)
        for who, fn in ({"ours": ours} | meta_hstu(limit, offsets, targets)).items()
    }
    want = step(partial(one_by_one, limit, offsets, targets), qkv, upstream)
    check(steps, want)
    times, extra = median_times(steps, device), peak_mib(steps["ours"], device) - sum(x.nbytes for x in want) / 2**20
    flops = 2 * HEADS * DIM * (3.5 if train else 1) * int((offsets.diff() * (offsets.diff() + 1)).sum())
    cells = "  ".join(f"{who} {ms:.3f} ms ({flops / ms / 1e9:.0f} TFLOP/s)" for who, ms in times.items())
    kind, mode = "heavy-tailed" if heavy_tailed else "uniform", "train" if train else "infer"
    print(
        f"{limit:5} {kind:12} {mode}  {cells}  {extra:.1f} MiB beyond the results, {len(qkv[0]):,} tokens", flush=True
    )
    return times["meta"] / times["ours"] if "meta" in times else None


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limits", nargs="+", type=int, default=[512, 2048, 8192], help="values of max_seq_len")
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for train in (False, True):
        ratios = [compare(limit, heavy, train, device) for limit in args.limits for heavy in (False, True)]
        if all(ratios):
            print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
