"""Compiles a small GPT with plainly written attention, and compares it with eager and Inductor. Run by `make demo`."""

import math
from functools import partial

import torch
from torch import Tensor, nn

import attnrewrite
from benchmarks.measure import median_times, peak_mib, relative_error


class Block(nn.Module):
    def __init__(self, width: int, heads: int, window: int | None) -> None:
        super().__init__()
        self.heads, self.window = heads, window
        self.norm, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        at = torch.arange(x.size(1), device=x.device)
        hidden = at > at[:, None]
        if self.window:
            hidden = hidden | (at[:, None] - at >= self.window)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def main(length: int = 4096) -> None:
    device, dtype, width = ("cuda", torch.bfloat16, 1024) if torch.cuda.is_available() else ("cpu", torch.float32, 256)
    torch.manual_seed(0)
    model = nn.Sequential(Block(width, width // 64, window=256), Block(width, width // 64, window=None)).to(
        device, dtype
    )
    x = torch.randn(1, length, width, device=device, dtype=dtype)
    print(f"One windowed and one causal layer of width {width}, {length} tokens, {dtype} on {device}. Compiling...")

    with torch.no_grad():
        compiled = torch.compile(model, backend="attnrewrite")
        with attnrewrite.record() as report:
            compiled(x)
        contenders = {"eager": model, "Inductor": torch.compile(model), "attnrewrite": compiled}
        steps = {name: partial(fn, x) for name, fn in contenders.items()}
        steps["Inductor"]()
        times = median_times(steps, device)
        rows = {name: (times[name], peak_mib(step, device), step()) for name, step in steps.items()}
        exact = model.to(wide := torch.float64 if dtype == torch.float32 else torch.float32)(x.to(wide))

    print(f"\n{report}\n\n{'':12}{'time, ms':>10}{'memory, MiB':>14}{'error':>10}")
    for name, (time, memory, out) in rows.items():
        print(f"{name:12}{time:10.1f}{memory:14.0f}{relative_error([out], [exact]):10.1e}")
    gains = " and ".join(f"{times[name] / times['attnrewrite']:.1f}x {name}'s" for name in ("eager", "Inductor"))
    print(f"\n{gains} speed. The error is relative, against {wide}.")


if __name__ == "__main__":
    main()
