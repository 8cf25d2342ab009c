"""Trains a small language model whose attention is a sliding window, written as a mask on all scores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnrewrite

VOCABULARY, WIDTH, HEADS = 64, 128, 2


class Block(nn.Module):
    def __init__(self, window: int) -> None:
        super().__init__()
        self.window, self.norm = window, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        at = torch.arange(x.size(1), device=x.device)
        behind = at[:, None] - at
        scores = (q @ k.mT / q.size(-1) ** 0.5).masked_fill((behind < 0) | (behind >= self.window), float("-inf"))
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def main(
    length: int = 4096, window: int = 128, steps: int = 20, options: dict[str, Any] | None = None
) -> tuple[attnrewrite.Report, list[float]]:
    """The text repeats a short random phrase, which the window is wide enough to learn from."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = nn.Embedding(VOCABULARY, WIDTH), Block(window), Block(window), nn.Linear(WIDTH, VOCABULARY)
    model = nn.Sequential(*layers).to(device)
    compiled = torch.compile(model, backend="attnrewrite", options=options)
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    text = torch.randint(VOCABULARY, (1, window // 2), device=device)[:, torch.arange(length + 1) % (window // 2)]
    with attnrewrite.record() as report:
        for _ in range(steps):
            loss = F.cross_entropy(compiled(text[:, :-1]).mT, text[:, 1:])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    print(f"{report}\nloss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {steps} steps")
    return report, losses


if __name__ == "__main__":
    main()
