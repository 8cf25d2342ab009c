"""Trains a small HSTU ranker on jagged user histories. Its attention pads them, takes SiLU of all scores and unpads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnrewrite

GENRES, ITEMS, WIDTH, HEADS, CANDIDATES = 2, 16, 128, 2, 8


def attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, limit: int) -> Tensor:
    """Each sequence ends in candidates, which see the history but not each other."""
    lengths, at, token = offsets.diff(), torch.arange(limit, device=q.device), torch.arange(len(q), device=q.device)
    rows, real = (offsets[:-1, None] + at).clamp(max=len(q) - 1), at < lengths[:, None]
    q, k, v = (x[rows] * real[..., None, None] for x in (q, k, v))
    ids = torch.minimum(at, lengths[:, None] - CANDIDATES)
    keep = (ids[:, None] < ids[..., None]) | (at == at[:, None])
    weights = F.silu(torch.einsum("bihd,bjhd->bhij", q, k) / q.size(-1) ** 0.5) / limit * keep[:, None]
    owner = torch.searchsorted(offsets, token, right=True) - 1
    return torch.einsum("bhij,bjhd->bihd", weights, v)[owner, token - offsets[owner]]


class Ranker(nn.Module):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit, self.embed, self.norm = limit, nn.Embedding(ITEMS, WIDTH), nn.LayerNorm(WIDTH, eps=1e-8)
        self.uqkv, self.head = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, items: Tensor, offsets: Tensor) -> Tensor:
        u, q, k, v = F.silu(self.uqkv(self.embed(items))).unflatten(1, (4, HEADS, -1)).unbind(1)
        return self.head(self.norm(attention(q, k, v, offsets, self.limit).flatten(1)) * u.flatten(1)).squeeze(1)


def batch(users: int, limit: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Items, offsets, the candidates' places and their clicks. A user has seen one genre, and clicks on that one."""
    lengths, genres = torch.randint(2 * CANDIDATES, limit + 1, (users,)), torch.randint(GENRES, (users,))
    offsets, tastes = F.pad(lengths.cumsum(0), (1, 0)), genres.repeat_interleave(lengths)
    items = torch.randint(ITEMS // GENRES, tastes.shape) * GENRES + tastes
    places = (offsets[1:, None] - torch.arange(1, CANDIDATES + 1)).flatten()
    items[places] = torch.randint(ITEMS, places.shape)
    return items, offsets, places, (items[places] % GENRES == tastes[places]).float()


def main(
    users: int = 32, limit: int = 512, steps: int = 40, options: dict[str, Any] | None = None
) -> tuple[attnrewrite.Report, list[float]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Ranker(limit).to(device)
    compiled = torch.compile(model, backend="attnrewrite", options=options)
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    with attnrewrite.record() as report:
        for _ in range(steps):
            items, offsets, places, clicks = (x.to(device) for x in batch(users, limit))
            torch._dynamo.mark_dynamic(items, 0)  # one compilation for every count of tokens
            loss = F.binary_cross_entropy_with_logits(compiled(items, offsets)[places], clicks)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    print(f"{report}\nloss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {steps} steps")
    return report, losses


if __name__ == "__main__":
    main()
