"""Times `functional.sparse_attention` on listed pairs and on tiles, beside masked SDPA, over random masks.

`compiled` is plain code on the CSR kernel, with the mask frozen.
"""

import argparse
from functools import cache, partial
from unittest import mock

import torch

from attnrewrite.functional import sparse_attention
from attnrewrite.kernels.csr import provider
from attnrewrite.planning import dispatch
from benchmarks.attention import check, step
from benchmarks.measure import median_times
from benchmarks.rivals import Attention, sdpa
from benchmarks.workloads import inputs, plain_with


def with_crossover(crossover: float, mask: torch.Tensor) -> Attention:
    remembered = cache(dispatch.remembered.__wrapped__)  # or each contender would get the first one's kernel

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with (
            mock.patch.dict(provider.CROSSOVER, {q.device.type: crossover}),
            mock.patch.object(dispatch, "remembered", remembered),
        ):
            return sparse_attention(q, k, v, mask)

    return call


def plain_on(keep: torch.Tensor) -> Attention:
    return plain_with(lambda i, j: keep)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, help="default: 16384, or 4096 on the CPU")
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--densities", nargs="+", type=float, default=[0.005, 0.01, 0.02, 0.04])
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    length = args.length or (4096 if device == "cpu" else 16384)
    for density in args.densities:
        keep = (torch.rand(length, length, device=device) < density).fill_diagonal_(True)
        mask = keep.to_sparse_csr()
        contenders = sdpa(device, attn_mask=keep) | {"tiles": with_crossover(0, mask), "csr": with_crossover(1, mask)}
        plain = plain_on(keep)
        for mode in ("infer", "train"):
            qkv = [x.requires_grad_(mode == "train") for x in inputs(device, 1, args.heads, length, args.dim)]
            upstream = torch.randn_like(qkv[0]) if mode == "train" else None
            torch._dynamo.reset()
            options = {"kernel": "csr", "frozen_masks": True}
            contenders["compiled"] = torch.compile(plain, backend="attnrewrite", dynamic=False, options=options)
            steps = {name: partial(step, fn, qkv, upstream) for name, fn in contenders.items()}
            check(steps, next(iter(steps.values()))())
            times = median_times(steps, device)
            gain = min(ms for name, ms in times.items() if name not in ("tiles", "csr", "compiled")) / times["csr"]
            cells = "  ".join(f"{name} {ms:.3f}" for name, ms in times.items())
            print(f"{density:6.1%} {mode} csr {gain:5.2f}x SDPA  {cells}", flush=True)


if __name__ == "__main__":
    main()
