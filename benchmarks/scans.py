"""Times attention without a normaliser on `scan`, on `triton` and as written, on a GPU, to find where a scan pays."""

import argparse
import itertools

import torch

from benchmarks.attention import OURS
from benchmarks.site_races import compiled_apart, contenders, race_sites

SHAPES = [  # batch, heads, length, head size
    (16, 16, 512, 64),
    (8, 16, 1024, 128),
    (1, 8, 2048, 64),
    (4, 16, 2048, 64),
    (2, 16, 4096, 128),
    (2, 8, 4096, 256),
    (1, 2, 16384, 128),
]


def retention(q, k, v):
    rate = -(2.0 ** -torch.linspace(5, 9, q.size(1), device=q.device))[:, None, None]
    distance = (place := torch.arange(q.size(2), device=q.device))[:, None] - place
    decay = torch.where(distance >= 0, (rate * distance).exp(), 0).to(q.dtype)
    return (q @ k.mT / q.size(3) * decay) @ v


def linear(q, k, v):
    return (q @ k.mT / q.size(3)).tril() @ v


def gated(q, k, v):
    """The decay needs a gradient, so in training the scan is made of PyTorch's operators."""
    level = -(k[..., 0].float().sigmoid() / 64).cumsum(-1)
    place = torch.arange(q.size(2), device=q.device)
    decay = (level[..., None] - level[..., None, :]).masked_fill(place[:, None] < place, -torch.inf).exp()
    return (q @ k.mT / q.size(3) * decay.to(q.dtype)) @ v


def unmasked(q, k, v):
    return (q @ k.mT / q.size(3)) @ v


FORMS = {x.__name__: x for x in (retention, linear, gated, unmasked)}


def prepare(site, device):
    name, shape, mode, dtype = site
    pinned = {"triton": "triton", OURS: "scan"}
    both = {who: compiled_apart(FORMS[name], backend=OURS, options={"kernel": x}) for who, x in pinned.items()}
    both = {"inductor": compiled_apart(FORMS[name])} | both
    inputs = [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for _ in range(3)]
    return contenders(both, inputs, mode == "train")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--modes", nargs="+", choices=("infer", "train"), default=["infer", "train"])
    parser.add_argument("--jobs", type=int, default=16, help="how many sites compile at once")
    args = parser.parse_args()
    sites = itertools.product(args.only, SHAPES, args.modes, [args.dtype])
    race_sites(dict(enumerate(sites)), prepare, "cuda", args.jobs)


if __name__ == "__main__":
    main()
