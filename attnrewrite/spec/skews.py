"""Products by distance in ordinary PyTorch, and their gradients, with memory that is linear in either length.

For `n` tokens and `m` others, `table` has `n + m - 1` rows, and pair `(r, c)` is `tokens[r] . table[c - r + n - 1]`.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

MIN_ROWS = 64  # that are multiplied at once


def skewed_product(tokens: Tensor, table: Tensor) -> Tensor:
    parts = []
    for rows, window, places in _pieces(tokens, table):
        wide = tokens[:, :, rows] @ table[:, :, window].mT
        parts.append(wide.gather(3, places.expand(*wide.shape[:3], -1)))
    return torch.cat(parts, 2)


def skewed_gradients(tokens: Tensor, table: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Of the tokens and of the table, with the batch and the heads of `grad`."""
    of_tokens, of_table = (grad.new_zeros(*grad.shape[:2], *x.shape[2:]) for x in (tokens, table))
    for rows, window, places in _pieces(tokens, table):
        piece = grad[:, :, rows]
        wide = grad.new_zeros(*piece.shape[:3], window.stop - window.start).scatter_(3, places.expand_as(piece), piece)
        of_tokens[:, :, rows] = wide @ table[:, :, window]
        of_table[:, :, window] += wide.mT @ tokens[:, :, rows]
    return of_tokens, of_table


def _pieces(tokens: Tensor, table: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Runs of tokens, each with the rows of the table that it meets, and the place of each pair among those."""
    count = tokens.size(2)
    others = table.size(2) - count + 1
    columns, step = torch.arange(others, device=tokens.device), max(others, MIN_ROWS)
    for start in range(0, count, step):
        end = min(start + step, count)
        places = columns + torch.arange(end - start - 1, -1, -1, device=tokens.device)[:, None]
        yield slice(start, end), slice(count - end, count - start + others - 1), places
