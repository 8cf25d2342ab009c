"""Trains a MeanFlow model, which turns noise into a signal in one step. Its target needs a Jacobian-vector product.

The method is that of Geng and others, "Mean Flows for One-step Generative Modeling" (2025).
"""

from typing import Any

import torch
from torch import Tensor, nn

import attnrewrite

WIDTH, HEADS, WINDOW = 64, 2, 32


class MeanVelocity(nn.Module):
    """Of a noisy signal `[batch, tokens]`, on its way from the time `end` back to the time `start`."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.randn(tokens, WIDTH))
        self.embed, self.qkv = nn.Linear(3, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, 1))

    def forward(self, signal: Tensor, start: Tensor, end: Tensor) -> Tensor:
        x = self.embed(torch.stack([signal, start.expand_as(signal), end.expand_as(signal)], -1)) + self.places
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        at = torch.arange(x.size(1), device=x.device)
        scores = (q @ k.transpose(2, 3) / q.size(3) ** 0.5).masked_fill((at[:, None] - at).abs() > WINDOW, -torch.inf)
        return self.head(x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))[..., 0]


def loss_of(model: MeanVelocity, clean: Tensor, noise: Tensor, start: Tensor, end: Tensor) -> Tensor:
    velocity = noise - clean
    direction = velocity, torch.zeros_like(start), torch.ones_like(end)
    mean, change = torch.func.jvp(model, (clean + end * velocity, start, end), direction)
    return (mean - (velocity - (end - start) * change).detach()).square().mean()


def main(
    tokens: int = 1024, steps: int = 300, options: dict[str, Any] | None = None
) -> tuple[attnrewrite.Report, float]:
    """Gives the report, and how far a generated signal is from the wave that the model learns."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, wave = (
        MeanVelocity(tokens).to(device),
        torch.linspace(0, 4 * torch.pi, tokens).sin().repeat(16, 1).to(device),
    )
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    compiled = torch.compile(loss_of, backend="attnrewrite", options=options, fullgraph=True)
    with attnrewrite.record() as report:
        for _ in range(steps):
            start, end = torch.rand(len(wave), 2, device=device).aminmax(dim=1, keepdim=True)
            compiled(model, wave, torch.randn_like(wave), start, end).backward()
            optimiser.step()
            optimiser.zero_grad()
    noise = torch.randn_like(wave)
    generated = noise - model(noise, wave.new_zeros(1, 1), wave.new_ones(1, 1))
    error = (generated - wave).square().mean().sqrt().item()
    print(f"{report}\na signal that is generated in one step is off by {error:.2f}")
    return report, error


if __name__ == "__main__":
    main()
