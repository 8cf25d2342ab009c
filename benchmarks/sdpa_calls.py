"""Races `triton` against random SDPA calls without a mask: cross-attention, and training with grouped heads."""

import argparse
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.attention import OURS, Row
from benchmarks.measure import Step
from benchmarks.site_races import compiled_apart, contenders, race_sites

SCORES, MOST_FEATURES = range(2**26, 2**31), 2**25


@dataclass(frozen=True)
class Call:
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool
    trains: bool

    def __str__(self) -> str:
        shape = f"{self.batch}x{self.heads}/{self.key_heads}x{self.queries}x{self.keys}x{self.dim}"
        return f"{shape:26} {'causal' if self.causal else 'dense':6} {'train' if self.trains else 'infer'}"

    @classmethod
    def draw(cls, seed: int) -> "Call":
        rng = random.Random(seed)

        def length(fewest: int) -> int:
            exponent = rng.uniform(math.log2(fewest), 14)
            return 2 ** round(exponent) if rng.random() < 0.6 else int(2**exponent)

        dim, batch = rng.choice([64, 64, 64, 128, 128, 128, 80, 96, 256]), 2 ** rng.randrange(6)
        if rng.random() < 0.5:
            heads, key_heads = rng.choice([(32, 8), (32, 4), (16, 8), (16, 2), (14, 2), (8, 4), (8, 1)])
            call = cls(batch, heads, key_heads, n := length(512), n, dim, rng.random() < 0.75, trains=True)
        else:
            heads = rng.choice([8, 12, 16, 24])
            call = cls(batch, heads, heads, length(128), length(64), dim, False, trains=rng.random() < 0.5)
        fits = batch * heads * max(call.queries, call.keys) * dim <= MOST_FEATURES
        is_new = call.queries != call.keys or call.key_heads < heads
        return (
            call
            if fits and is_new and batch * heads * call.queries * call.keys in SCORES
            else cls.draw(rng.getrandbits(64))
        )


def compiled_steps(call: Call, device: str) -> tuple[dict[str, Step], Row]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        grouped = call.key_heads < call.heads
        return F.scaled_dot_product_attention(*heads_first, is_causal=call.causal, enable_gqa=grouped).transpose(1, 2)

    shapes = [(call.queries, call.heads), (call.keys, call.key_heads), (call.keys, call.key_heads)]
    inputs = [torch.randn(call.batch, *x, call.dim, device=device).bfloat16() for x in shapes]
    ours = compiled_apart(attend, backend=OURS, options={"kernel": "triton", "force": True})
    ready = contenders({"sdpa": attend, OURS: ours}, inputs, call.trains)
    torch.cuda.empty_cache()
    return ready


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=128)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first call")
    parser.add_argument("--jobs", type=int, default=16, help="how many calls compile at once")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    calls = {seed: Call.draw(seed) for seed in range(args.first, args.first + args.calls)}
    rows = race_sites(calls, compiled_steps, "cuda", args.jobs)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
