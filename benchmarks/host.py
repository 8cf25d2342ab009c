"""The host's time for a warm call on a GPU: compiled, beside a compiled SDPA call, and direct, with changing lengths.

It fails if a compiled call takes over 1.25 times as long as SDPA's, or a direct one over 60 microseconds.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import attnrewrite
from attnrewrite import functional
from benchmarks.measure import Step, race

BATCH, HEADS, LENGTH, DIM = 4, 16, 1024, 64
MAX_RATIO, MAX_DIRECT = 1.25, 60
CALLS, ROUNDS = 20, 31  # so few calls in a row never fill the GPU's queue


def distances(q: Tensor) -> Tensor:
    at = torch.arange(q.size(2), device=q.device)
    return at[:, None] - at


# Each gives the pairs to keep, from the queries and a padding mask.
MASKS: dict[str, Callable[[Tensor, Tensor], Tensor | None]] = {
    "dense": lambda q, keep: None,
    "causal": lambda q, keep: distances(q) >= 0,
    "window": lambda q, keep: distances(q).abs() < 128,
    "padded": lambda q, keep: keep,
    "padded causal": lambda q, keep: keep & (distances(q) >= 0),
}


def plain(name: str, q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    scores, mask = q @ k.mT / math.sqrt(DIM), MASKS[name](q, keep)
    return (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(-1) @ v


def with_sdpa(name: str, q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    mask = None if name == "causal" else MASKS[name](q, keep)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=name == "causal")


def microseconds(steps: Mapping[str, Step]) -> dict[str, float]:
    def until_it_returns(step: Step) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            step()
        return 1e6 * (time.perf_counter() - start) / CALLS

    return race(steps, until_it_returns, ROUNDS)


def random_tokens(*shape: int) -> list[Tensor]:
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def compiled_ratio(name: str, train: bool) -> float:
    def step(fn: Callable[..., Tensor]) -> object:
        out = fn(*qkv, keep)
        return torch.autograd.grad(out, qkv, upstream) if train else out

    torch.compiler.reset()
    qkv = [x.requires_grad_(train) for x in random_tokens(BATCH, HEADS, LENGTH, DIM)]
    keep = torch.arange(LENGTH, device="cuda") < torch.randint(LENGTH // 2, LENGTH, (BATCH, 1, 1, 1), device="cuda")
    upstream = torch.randn_like(qkv[0])
    ours = torch.compile(lambda *given: plain(name, *given), backend="attnrewrite")
    theirs = torch.compile(lambda *given: with_sdpa(name, *given))
    with torch.set_grad_enabled(train):
        with attnrewrite.record() as report:
            step(ours)
        times = microseconds({"ours": partial(step, ours), "sdpa": partial(step, theirs)})
    label, ratio = f"{name}, {'training' if train else 'inference'}", times["ours"] / times["sdpa"]
    print(
        f"{label:25} {times['ours']:4.0f} us on {report.sites[0].kernel:7} SDPA {times['sdpa']:4.0f} us  {ratio:.2f}x"
    )
    return ratio


def direct_times() -> dict[str, float]:
    def each_time(call: Callable[[int], Step]) -> Step:
        steps = itertools.cycle([call(n) for n in range(300, 300 + CALLS * ROUNDS)])
        return lambda: next(steps)()

    def batched(length: int, **options: object) -> Step:
        return partial(functional.attention, *(x[:, :length] for x in tokens), **options)

    def decoding(keys: int) -> Step:
        return partial(functional.attention, tokens[0][:, :1], tokens[1][:, :keys], tokens[2][:, :keys], causal=True)

    def packed(length: int) -> Step:
        offsets = torch.tensor([0, length // 3, length], device="cuda", dtype=torch.int32)
        options = {"causal": True, "cu_seqlens_q": offsets, "max_seqlen_q": length - length // 3}
        return partial(functional.attention, *(x[0, :length] for x in tokens), **options)

    tokens = random_tokens(2, LENGTH, 8, DIM)
    steps = {
        "causal, one length": batched(512, causal=True),
        "causal, new lengths": each_time(partial(batched, causal=True)),
        "window, new lengths": each_time(partial(batched, window=(128, 0))),
        "decoding, new lengths": each_time(decoding),
        "packed, new lengths": each_time(packed),
    }
    for name, taken in (times := microseconds(steps)).items():
        print(f"direct {name:24} {taken:4.0f} us")
    return times


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*MASKS, "direct"], default=[*MASKS, "direct"])
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    ratios = [compiled_ratio(name, train) for name in MASKS if name in args.only for train in (False, True)]
    times = direct_times().values() if "direct" in args.only else []
    return int(max(ratios, default=0) > MAX_RATIO or max(times, default=0) > MAX_DIRECT)


if __name__ == "__main__":
    raise SystemExit(main())
