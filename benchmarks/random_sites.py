"""Races random sites under default options against eager and Inductor. It shows whether switching on costs time."""

import argparse
import json
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FunctionType

import torch
import torch.nn.functional as F
from torch import Tensor

import attnrewrite
from benchmarks.attention import OURS, Row, step
from benchmarks.measure import Step, relative_error
from benchmarks.site_races import describe, race_sites

MOST_SCORES = {"cuda": 2**27, "cpu": 2**23}
MOST_FEATURES = {"cuda": 2**26, "cpu": 2**22}  # of the queries, or of the keys with their heads repeated
FLOORS = {torch.float32: 1e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # of the error, beside twice a rival's
MASKS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor | None]] = {
    "none": lambda i, j, lengths: None,
    "causal": lambda i, j, lengths: j <= i,
    "window": lambda i, j, lengths: (i - j).abs() < 128,
    "padding": lambda i, j, lengths: j < lengths,
}
BIASES = "none", "none", "none", "slopes", "shared", "whole", "table"


@dataclass(frozen=True)
class Site:
    batch: int
    heads: int
    group: int
    queries: int
    keys: int
    dim: int
    dtype: torch.dtype
    mask: str
    bias: str
    calls_sdpa: bool
    trains: bool

    @staticmethod
    def draw(seed: int, device: str) -> "Site":
        rng = random.Random(seed)
        while True:
            batch, heads = rng.choice([1, 2, 8, 32, 256]), rng.choice([1, 4, 8, 12, 32])
            keys = rng.choice([2 ** rng.randint(5, 14), int(2 ** rng.uniform(5, 14))])
            queries = rng.choice([keys] * 4 + [1, int(keys ** rng.random())])
            dim = rng.choice([16, 32, 40, 64, 64, 64, 80, 128, 128, 192, 256, 512])
            tokens = batch * heads * keys
            if tokens * queries <= MOST_SCORES[device] and tokens * dim <= MOST_FEATURES[device]:
                break
        dtypes = [torch.bfloat16] * 2 + [torch.float16, torch.float32] if device == "cuda" else [torch.float32]
        kind = rng.choice(dtypes), rng.choice(list(MASKS)), rng.choice(BIASES), rng.random() < 0.25
        group = rng.choice([1, 1, math.gcd(heads, 4)])
        return Site(batch, heads, group, queries, keys, dim, *kind, trains=queries > 1 and rng.random() < 0.5)

    def __str__(self) -> str:
        shape = f"{self.batch}x{self.heads}/{self.group}x{self.queries}x{self.keys}x{self.dim}"
        form, mode = "sdpa" if self.calls_sdpa else "plain", "train" if self.trains else "infer"
        return f"{shape:24} {str(self.dtype).removeprefix('torch.'):8} {self.mask:7} {self.bias:6} {form:5} {mode}"

    def inputs(self, device: str) -> list[Tensor]:
        pairs = self.heads, self.queries, self.keys
        tokens = self.batch, self.heads // self.group, self.keys, self.dim
        learned = {"shared": [pairs], "whole": [(self.batch, *pairs)], "table": [(self.heads, 65)]}.get(self.bias, [])
        shapes = (self.batch, self.heads, self.queries, self.dim), tokens, tokens, *learned
        return [torch.randn(x, device=device, dtype=self.dtype, requires_grad=self.trains) for x in shapes]

    def code(self, device: str) -> Callable[..., Tensor]:
        lengths = torch.randint(self.keys // 4, self.keys + 1, (self.batch, 1, 1, 1), device=device)
        slopes = torch.linspace(-0.2, -0.01, self.heads, device=device).view(-1, 1, 1)

        def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
            j = torch.arange(self.keys, device=device)
            i = j[self.keys - self.queries :, None]
            keep = MASKS[self.mask](i, j, lengths)
            if self.bias == "slopes":
                bias = (slopes * (j - i).abs()).to(q.dtype)
            elif self.bias == "table" and bias is not None:
                bias = bias.float()[:, (j - i).clamp(-32, 32) + 32].to(q.dtype)
            k, v = (x.repeat_interleave(self.group, 1) if self.group > 1 else x for x in (k, v))
            if self.calls_sdpa:
                mask = keep if bias is None else bias if keep is None else torch.where(keep, bias, -math.inf)
                return F.scaled_dot_product_attention(q, k, v, mask)
            scores = q @ k.mT / math.sqrt(self.dim)
            scores = scores if bias is None else scores + bias
            return (scores if keep is None else scores.masked_fill(~keep, -math.inf)).softmax(-1) @ v

        return FunctionType(attention.__code__.replace(), globals(), None, (None,), attention.__closure__)  # unshared


def compiled_steps(site: Site, device: str) -> tuple[dict[str, Step], Row]:
    plain, inputs = site.code(device), site.inputs(device)
    upstream = torch.randn_like(inputs[0]) if site.trains else None
    contenders = {"eager": plain} | {x: torch.compile(plain, backend=x, dynamic=False) for x in ("inductor", OURS)}
    steps: dict[str, Step] = {who: partial(step, fn, inputs, upstream) for who, fn in contenders.items()}
    with attnrewrite.record() as report:
        eager, inductor, ours = (run() for run in steps.values())
    verdict = {"kernel": report.sites[0].kernel, "reason": report.sites[0].reason} if report.sites else {"kernel": None}
    wide = torch.float64 if site.dtype == torch.float32 else torch.float32
    widened = [x.detach().to(wide).requires_grad_(site.trains) for x in inputs]
    exact = step(plain, widened, upstream if upstream is None else upstream.to(wide))
    errors = [relative_error(x, exact) for x in (ours, eager, inductor)]
    torch.cuda.empty_cache()
    return steps, verdict | {"right": errors[0] <= 2 * max(errors[1:]) + FLOORS[site.dtype], "errors": errors}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sites", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first site")
    parser.add_argument("--jobs", type=int, default=1, help="how many sites compile at once")
    parser.add_argument("--floor", type=float, default=0.9, help="fail if a site that is rewritten gains less")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args(argv)
    if min(args.jobs, args.sites) < 1:
        parser.error("--jobs and --sites must be at least 1")
    sites = {seed: Site.draw(seed, args.device) for seed in range(args.first, args.first + args.sites)}
    rows = race_sites(sites, compiled_steps, args.device, args.jobs)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2))
    failed = [x for x in rows if not x["right"] or (x["kernel"] and x["speedup"] < args.floor)]
    mean, rewritten = statistics.geometric_mean(x["speedup"] for x in rows), sum(bool(x["kernel"]) for x in rows)
    print(f"{mean:.2f}x the faster rival (geometric mean); {rewritten} of {len(rows)} rewritten; {len(failed)} fail:")
    print(*map(describe, failed), sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
