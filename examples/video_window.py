"""Each token of a video sees 7 x 7 pixels in its own frame and the two before, once as a mask and once as a call."""

from typing import Any

import torch
from torch import Tensor

import attnrewrite

FRAMES, SIDE = 3, 7


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The tensors are `[batch, time, height, width, heads, dim]`."""
    _, _, height, width, _, dim = q.shape
    token = torch.arange(q.shape[1:4].numel(), device=q.device)
    t, y, x = token // (height * width), token // width % height, token % width
    keep = (t <= t[:, None]) & (t > t[:, None] - FRAMES)
    for at, size in ((y, height), (x, width)):
        first = (at[:, None] - SIDE // 2).clamp(0, size - SIDE)
        keep = keep & (at >= first) & (at < first + SIDE)
    scores = torch.einsum("bihd,bjhd->bhij", q.flatten(1, 3), k.flatten(1, 3)) / dim**0.5
    weights = scores.masked_fill(~keep, float("-inf")).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v.flatten(1, 3)).reshape(q.shape)


def main(
    shape: tuple[int, int, int] = (16, 32, 32), options: dict[str, Any] | None = None
) -> tuple[attnrewrite.Report, float]:
    q, k, v = torch.randn(3, 1, *shape, 4, 64, device="cuda" if torch.cuda.is_available() else "cpu")
    with attnrewrite.record() as report:
        compiled = torch.compile(attention, backend="attnrewrite", options=options)(q, k, v)
    direct = attnrewrite.functional.neighborhood_attention(
        q, k, v, (FRAMES, SIDE, SIDE), is_causal=(True, False, False)
    )
    error = ((compiled - direct).norm() / direct.norm()).item()
    print(f"{report}\nrelative difference from the direct call: {error:.1e}")
    return report, error


if __name__ == "__main__":
    main()
