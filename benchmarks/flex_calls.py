"""Times calls of `flex_attention` as they are and as we replace them, on a GPU, to find where replacing pays."""

import argparse
import itertools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.attention import OURS
from benchmarks.site_races import compiled_apart, contenders, race_sites

SHAPES = [(4, 16, 1024, 64), (2, 16, 4096, 128), (1, 16, 8192, 64)]  # batch, heads, length, head size
MODS = {  # of the scores and of the mask
    "causal": (None, lambda b, h, i, j: j <= i),
    "window": (None, lambda b, h, i, j: (j <= i) & (i - j < 256)),
    "documents": (None, lambda b, h, i, j: (j <= i) & (i // 700 == j // 700)),
    "scattered blocks": (None, lambda b, h, i, j: (i // 128 * 5 + j // 128) % 8 == 0),
    "cap": (lambda s, b, h, i, j: 30 * torch.tanh(s / 30), None),
    "alibi": (lambda s, b, h, i, j: s + torch.exp2(-(h + 1) / 2) * (j - i), lambda b, h, i, j: j <= i),
    "distance in a window": (lambda s, b, h, i, j: s - (i - j).abs() / 64, lambda b, h, i, j: (i - j).abs() < 128),
}


def prepare(site, device):
    name, shape, mode = site
    score_mod, mask_mod = MODS[name]
    blocks = mask_mod and create_block_mask(mask_mod, None, None, shape[2], shape[2], device=device)

    def call(q, k, v):
        return flex_attention(q, k, v, score_mod, blocks)

    both = {"flex": compiled_apart(call), OURS: compiled_apart(call, backend=OURS, options={"force": True})}
    return contenders(both, [torch.randn(shape, device=device).bfloat16() for _ in range(3)], mode == "train")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODS, default=list(MODS))
    parser.add_argument("--jobs", type=int, default=16, help="how many calls compile at once")
    args = parser.parse_args()
    race_sites(dict(enumerate(itertools.product(args.only, SHAPES, ("infer", "train")))), prepare, "cuda", args.jobs)


if __name__ == "__main__":
    main()
