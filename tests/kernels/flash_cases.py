"""Attentions that FlashAttention 4 runs only with formulas. They are for its stand-in, and for a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.helpers import INF, grid, padding, qkv

QUERIES, KEYS = 600, 700  # several blocks of any size, and a ragged last one


class Case(NamedTuple):
    logits: Callable  # of the scaled scores, the queries' and keys' numbers, and the further arguments
    more: Callable = tuple  # makes those arguments
    lengths: tuple[int, int] = (QUERIES, QUERIES)
    dims: tuple[int, int] = (64, 64)
    heads: tuple[int, int] = (2, 2)
    dtype: torch.dtype = torch.bfloat16
    train: bool = True
    skips: bool = True  # whether FlashAttention gets block lists that leave something out
    redone: bool = False  # whether our own kernels must repeat its passes

    def attend(self, q, k, v, *more):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        logits = self.logits(q @ k.mT * self.dims[0] ** -0.5, *grid(q, k), *more)
        weights = logits.softmax(-1)
        return (weights if logits.size(3) == k.size(2) else weights[..., :-1]).to(v.dtype) @ v

    def arguments(self, device="cpu"):
        (dim, value_dim), (heads, kv_heads) = self.dims, self.heads
        tensors = *qkv(*self.lengths, dim, heads, kv_heads, value_dim), *self.more()
        return [x.to(device, self.dtype if x.is_floating_point() else x.dtype) for x in tensors]


def only(keep, s, fill=-INF):
    return s.masked_fill(~keep, fill)


def documents(s, i, j, ids):
    return only((ids[:, None, :, None] == ids[:, None, None]) & (j <= i), s)


def document_ids(length=QUERIES):
    return (torch.stack([torch.arange(length) // 290, torch.arange(length) // 77]),)


def documents_and_last_keys(s, i, j, ids):
    return only((ids[:, None, :, None] == ids[:, None, None]) | (j >= s.size(3) - 3), s)


def alibi(s, i, j):
    slopes = 0.25 ** torch.arange(1, s.size(1) + 1, device=s.device).view(-1, 1, 1)
    return only(j <= i + (s.size(3) - s.size(2)), s + slopes * (j - i - (s.size(3) - s.size(2))))


def sinks_in_a_window(s, i, j, sinks):
    return torch.cat([only((j <= i) & (i - j < 150), s), sinks.view(1, -1, 1, 1).expand(*s.shape[:3], 1)], -1)


def capped_with_a_prefix(s, i, j, prefixes):
    return only((j <= i) | (j < prefixes.view(-1, 1, 1, 1)), (s / 2).tanh() * 2)


def table_on_an_image(s, i, j, table):
    near = ((i // 25 - j // 25).abs() <= 2) & ((i % 25 - j % 25).abs() <= 3)
    return only(near, s + table.detach()[:, i - j + QUERIES - 1])


def blocks_for_each_head(s, i, j, layout):
    return only(layout[:, i // 256, j // 256] & ((j - i) % 7 != 3), s)


def layout():
    return ((torch.arange(3)[:, None] + torch.arange(3) + torch.arange(4).view(4, 1, 1)) % 3 != 0,)


def added_mask():
    """As transformers builds it, for a batch that is padded on the right."""
    keep = torch.ones(QUERIES, QUERIES, dtype=torch.bool).tril() & padding([QUERIES, 333], QUERIES)
    return (torch.where(keep, 0.0, torch.finfo(torch.bfloat16).min),)


def hidden_fills():
    """A bias for each head is not searched for fills."""
    return (torch.randn(2, 2, 1, KEYS).masked_fill(~padding([KEYS, 200], KEYS), torch.finfo(torch.bfloat16).min),)


CASES = {
    "documents in groups": Case(documents, document_ids, dims=(128, 128), heads=(4, 2)),
    "alibi in groups of three": Case(alibi, lengths=(QUERIES, KEYS), heads=(3, 1), dtype=torch.float16, skips=False),
    "sinks in a window": Case(sinks_in_a_window, lambda: [torch.randn(4) + 2], heads=(4, 1), skips=False),
    "cap with a prefix": Case(capped_with_a_prefix, lambda: [torch.tensor([300, 5], dtype=torch.int32)]),
    "padded keys": Case(
        lambda s, i, j, keep: only(keep, s), lambda: [padding([KEYS, 130], KEYS)], (QUERIES, KEYS), dtype=torch.float16
    ),
    "rows filled everywhere": Case(
        lambda s, i, j, keep: only(keep & (j <= i), s, -1e9), lambda: [~padding([0, 300], QUERIES)], redone=True
    ),
    "added mask": Case(lambda s, i, j, mask: s + mask.detach(), added_mask, train=False),
    "fills in a bias": Case(
        lambda s, i, j, bias: s + bias.detach(),
        hidden_fills,
        (QUERIES, KEYS),
        train=False,
        skips=False,
    ),
    "table on an image": Case(table_on_an_image, lambda: [torch.randn(2, 2 * QUERIES - 1)], train=False),
    "blocks for each head": Case(blocks_for_each_head, layout, (QUERIES, KEYS), heads=(4, 2), train=False),
    "heads of 256": Case(documents, document_ids, dims=(256, 256), heads=(2, 1)),
    "one query": Case(
        lambda s, i, j, keep: only(keep, s),
        lambda: [padding([KEYS, 130], KEYS)],
        (1, KEYS),
        (128, 128),
        (8, 2),
        train=False,
    ),
}
DYNAMIC_CASES = [Case(documents_and_last_keys, lambda n=n: document_ids(n), (n, n), train=False) for n in (900, 1030)]
