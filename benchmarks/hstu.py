"""Plain HSTU code on a GPU, beside the Triton kernel of meta-recsys/generative-recommenders if that is importable."""

import argparse
import importlib.util
import statistics
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.attention import check, step
from benchmarks.measure import median_times, peak_mib
from benchmarks.workloads import Attention

BATCH, HEADS, DIM, TARGETS = 32, 4, 128, 10


def plain(limit: int, offsets: Tensor, targets: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    lengths, at, token = offsets.diff(), torch.arange(limit, device=q.device), torch.arange(len(q), device=q.device)
    rows, real = (offsets[:-1, None] + at).clamp(max=len(q) - 1), at < lengths[:, None]
    q, k, v = (x[rows] * real[..., None, None] for x in (q, k, v))
    ids = torch.minimum(at, (lengths - targets)[:, None])
    keep = (ids[:, None] < ids[..., None]) | (at == at[:, None])
    weights = F.silu(torch.einsum("bihd,bjhd->bhij", q, k) * DIM**-0.5) / limit * keep[:, None]
    owner = torch.searchsorted(offsets, token, right=True) - 1
    return torch.einsum("bhij,bjhd->bihd", weights, v)[owner, token - offsets[owner]]


def one_by_one(limit: int, offsets: Tensor, targets: Tensor, *qkv: Tensor) -> Tensor:
    """The reference. The padded batch would not fit in memory."""
    sequences = zip(targets, *(x.split(offsets.diff().tolist()) for x in qkv), strict=True)
    return torch.cat(
        [plain(len(q), offsets.new_tensor([0, len(q)]), n, q, k, v) * (len(q) / limit) for n, q, k, v in sequences]
    )


def rival(limit: int, offsets: Tensor, targets: Tensor) -> dict[str, Attention]:
    if not importlib.util.find_spec("generative_recommenders"):
        return {}
    common = importlib.import_module("generative_recommenders.common")
    common.set_use_runtime_max_seq_len(True)  # tunes it for each length
    module = importlib.import_module("generative_recommenders.ops.triton.triton_hstu_attention")
    tuner, kernel = module._hstu_attn_bwd, module.triton_hstu_mha
    tuner.configs = [x for x in tuner.configs if x.kwargs["UNROLL"] != 4]  # an illegal memory access on Triton 3.6
    return {"meta": lambda *qkv: kernel(limit, DIM**-0.5, *qkv, offsets, num_targets=targets, sort_by_length=True)}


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
    ours = partial(torch.compile(plain, backend="attnrewrite", dynamic=False), limit, offsets, targets)
    steps = {
        who: partial(step, fn, qkv, upstream) for who, fn in ({"ours": ours} | rival(limit, offsets, targets)).items()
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
