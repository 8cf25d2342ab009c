"""Times the Triton kernel beside cuDNN on dense and causal attention, which gives the schemes' `beats_cudnn`."""

import argparse
import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnrewrite import functional
from benchmarks.attention import check, step
from benchmarks.measure import median_times, pinned

HEADS, TOKENS = 16, 8192


def on_cudnn(*tokens: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tokens), is_causal=causal).transpose(1, 2)


def gain(head: str, causal: bool, train: bool, length: int) -> float:
    dim, _, value_dim = head.partition("/")
    shapes = [(max(2, TOKENS // length), length, HEADS, int(n)) for n in (dim, value_dim or dim) for _ in range(2)]
    *inputs, upstream = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    arguments = [x.requires_grad_(train) for x in inputs], upstream if train else None
    ours, theirs = (partial(step, partial(x, causal=causal), *arguments) for x in (functional.attention, on_cudnn))
    steps = {"triton": partial(pinned, "triton", ours), "cudnn": theirs}
    check(steps, steps["cudnn"]())
    times = median_times(steps, "cuda", rounds=11)
    return times["cudnn"] / times["triton"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 1024, 2456, 4096, 6144])
    parser.add_argument("--heads", nargs="+", default=["64", "128"], help="sizes; 192/128 is for keys and for values")
    parser.add_argument("--inference", action="store_true", help="skip training")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("cuDNN needs a GPU")
    print(f"{torch.cuda.get_device_name()}; our speed over cuDNN's at the lengths {args.lengths}")
    for head, causal, train in itertools.product(args.heads, (False, True), {False, not args.inference}):
        cells = "  ".join(f"{gain(head, causal, train, n):.2f}x" for n in args.lengths)
        print(f"{head:7} {'causal' if causal else 'dense':6} {'train' if train else 'infer'}  {cells}", flush=True)


if __name__ == "__main__":
    main()
