"""Long runs: training must follow eager's loss, and serving must neither grow nor compile once it is warm."""

import argparse
import gc
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.utils import counters

import attnrewrite
from benchmarks.measure import kernel_builds, relative_error

WIDTH, HEADS, LAYERS, BYTES = 128, 2, 2, 256
BATCHES = {"cpu": (4, 64), "cuda": (32, 256)}  # sequences, and their length
LENGTHS = {"cpu": range(129, 321), "cuda": range(129, 1025)}
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
GROWTH_MIB = {"host": 64, "device": 1}  # the host keeps a bounded number of prepared launches
WARM_UP_STEP = 64
CHECK_EVERY = 50
STATM = Path("/proc/self/statm")
Compiler = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def attention(q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None = None) -> Tensor:
    at = torch.arange(q.size(2), device=q.device)
    hidden = at > at[:, None]
    if documents is not None:
        hidden = hidden | (documents[:, None, :, None] != documents[:, None, None])
    return (q @ k.mT / q.size(3) ** 0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(BYTES, WIDTH), nn.Parameter(torch.randn(length, WIDTH))
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        return self.layers(self.tokens(text) + self.places)


def loss_curve(seed: int, batches: Tensor, compiler: Compiler) -> Tensor:
    """The seed sets only the first weights, so the spread between seeds holds no noise from other batches."""
    torch.manual_seed(seed)
    model, losses = GPT(batches.size(2) - 1).to(batches.device), []
    run, optimiser = compiler(model), torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            logits = run(batch[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def training(device: str, steps: int, seeds: int, compiler: Compiler) -> dict[str, bool]:
    text = torch.tensor(list("".join(topics.values()).encode()))
    sequences, length = BATCHES[device]
    starts = torch.randint(len(text) - length, (steps, sequences, 1), generator=torch.Generator().manual_seed(0))
    batches = text[starts + torch.arange(length + 1)].to(device)
    eager = torch.stack([loss_curve(seed, batches, lambda model: model) for seed in range(seeds)])
    with attnrewrite.record() as report:
        ours = torch.stack([loss_curve(seed, batches, compiler) for seed in range(seeds)])
    gap, spread = float((ours - eager).abs().max()), float((eager.amax(0) - eager.amin(0)).max())
    print(f"training: {steps} steps with {seeds} seeds, on {_kernels(report)}")
    print(f"  loss: {eager[:, 0].mean():.4f} at first; {eager[:, -1].mean():.4f} eager, {ours[:, -1].mean():.4f} ours")
    print(f"  largest gap to eager: {gap:.2g}; largest spread between seeds: {spread:.2g}", flush=True)
    return {
        "a layer was not rewritten": sum(site.rewritten for site in report.sites) < LAYERS,
        "the loss does not fall": not (ours[:, -1] < ours[:, 0]).all(),
        "the loss leaves eager's": not gap < spread,
    }


def request(length: int, device: str) -> list[Tensor]:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v = (torch.randn(3, HEADS, length, WIDTH // HEADS, device=device, dtype=dtype) for _ in range(3))
    return [q, k, v, (torch.rand(3, length, device=device) < 4 / length).cumsum(1)]


def is_right(fn: Callable[..., Tensor], inputs: list[Tensor]) -> bool:
    want = attention(*(x.float() for x in inputs[:3]), inputs[3])
    return relative_error([fn(*inputs)], [want]) < TOLERANCES[inputs[0].dtype]


def memory_mib(device: str) -> dict[str, float]:
    gc.collect()
    host = {"host": int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20}
    return host | ({"device": torch.cuda.memory_allocated() / 2**20} if device == "cuda" else {})


@torch.no_grad()
def serving(device: str, calls: int, compiler: Compiler) -> dict[str, bool]:
    """The warm-up meets each kind of length: multiples of 16, others whose mask rows are aligned, and the rest."""
    fn, lengths, draws = compiler(attention), LENGTHS[device], random.Random(0)
    with attnrewrite.record() as report, kernel_builds(device) as first:
        warm_up = [n for n in reversed(lengths) if n % WARM_UP_STEP < 3]
        wrong = sum(not is_right(fn, request(n, device)) for n in warm_up)
    graphs, before = counters["stats"]["unique_graphs"], memory_mib(device)
    with kernel_builds(device) as later:
        for call in range(calls):
            if call % CHECK_EVERY:
                fn(*request(draws.choice(lengths), device))
            else:
                wrong += not is_right(fn, request(draws.choice(lengths), device))
    recompiles, after = counters["stats"]["unique_graphs"] - graphs, memory_mib(device)
    print(
        f"serving: {calls} calls with new masks and lengths from {lengths[0]} to {lengths[-1]}, on {_kernels(report)}"
    )
    print(f"  warm-up: {len(warm_up)} calls, {first['needed']} kernel builds")
    print(f"  after it: {recompiles} recompiles, {later['needed']} kernel builds")
    for name in before:
        print(f"  {name} memory: {before[name]:.1f} MiB at the start, {after[name]:.1f} MiB at the end")
    return {
        "the attention was not rewritten": not any(site.rewritten for site in report.sites),
        "an answer is wrong": wrong > 0,
        "Dynamo recompiles": recompiles > 0,
        "kernels are built after the warm-up": later["needed"] > 0,
        **{f"{name} memory grows": after[name] - before[name] > GROWTH_MIB[name] for name in before},
    }


def _kernels(report: attnrewrite.Report) -> str:
    return ", ".join(sorted({site.kernel or "no kernel" for site in report.sites}))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(BATCHES), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=5000)
    parser.add_argument("--compiler", default="inductor")
    args = parser.parse_args(argv)
    if min(args.steps, args.seeds, args.calls) < 2:
        parser.error("it takes at least two steps, seeds and calls")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU")

    def compiler(dynamic: bool) -> Compiler:
        options = {"compiler": args.compiler, "strict": True, "force": True}
        return lambda fn: torch.compile(fn, backend="attnrewrite", fullgraph=True, dynamic=dynamic, options=options)

    faults = training(args.device, args.steps, args.seeds, compiler(dynamic=False))
    faults |= serving(args.device, args.calls, compiler(dynamic=True))
    found = [fault for fault, holds in faults.items() if holds]
    print(f"FAILED: {'; '.join(found)}" if found else "passed")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
