"""Attention whose scores are a sum of several products. Each case gives a function and its arguments."""

import torch
import torch.nn.functional as F

from tests.helpers import INF, grid, padding, qkv

BATCH, HEADS, DIM = 2, 2, 16


def attend(q, k, v, bias):
    return ((q @ k.mT + bias) / 8).softmax(-1) @ v


def causally(q, k, v, bias, fill=-INF):
    i, j = grid(q, k)
    return ((q @ k.mT + bias) / 8).masked_fill(j > i + k.size(2) - q.size(2), fill).softmax(-1) @ v


def tokens(n, m=None, **shape):
    return qkv(n, m, **{"dim": DIM, "heads": HEADS, "batch": BATCH} | shape)


def shifted(wide):
    """As in Conformer."""
    *outer, n, width = wide.shape
    return F.pad(wide, (1, 0)).view(*outer, width + 1, n)[..., 1:, :].reshape(wide.shape)[..., : width // 2 + 1]


def shifted_by_cat(wide):
    """As in Transformer-XL. Under a causal mask, it holds `j - i + queries - 1`."""
    *outer, n, width = wide.shape
    padded = torch.cat([wide.new_zeros(*outer, n, 1), wide], -1)
    return padded.view(*outer, width + 1, n)[..., 1:, :].reshape(wide.shape)


def latent(n):
    def fn(q, rotary, cache, rotary_cache):
        logits = torch.einsum("bshr,btr->bsht", rotary, rotary_cache) + torch.einsum("bshc,btc->bsht", q, cache)
        return torch.einsum("bsht,btc->bshc", (logits / 8).softmax(-1), cache)

    return fn, [torch.randn(x) for x in ((2, 1, 6, 32), (2, 1, 6, 8), (2, 5 * n, 32), (2, 5 * n, 8))]


def grouped(n, queries=None, factor_heads=1):
    def fn(q, k, v, a, c):
        k, v, c = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v, c))
        return causally(q, k, v, a @ c.mT * 0.7)

    q, k, v = tokens(queries or n, n, heads=6, kv_heads=3)
    return fn, [q, k, v, torch.randn(*q.shape[:3], 20), torch.randn(BATCH, factor_heads, n, 20)]


def folded(n):
    def fn(q, k, v, a, c):
        bias = torch.bmm(a.flatten(0, 1), c.repeat(q.size(0), 1, 1)).view(*q.shape[:3], -1)
        return attend(q, k, v, bias.tanh())

    return fn, [*tokens(n), torch.randn(BATCH, HEADS, n, 8), torch.randn(HEADS, 8, n)]


def swapped(n):
    """The bias has the heads first, and more of them than the scores."""

    def fn(q, k, v, a, c):
        return attend(q, k, v, (a @ c.mT)[:HEADS].transpose(0, 1))

    return fn, [*tokens(n), *torch.randn(2, HEADS + 3, BATCH, n, 8)]


def conformer(n):
    def fn(q, k, v, table, u, w, keep):
        logits = ((q + u) @ k.mT + shifted((q + w) @ table.mT)) / 8
        return logits.masked_fill(~keep, -1e4).softmax(-1) @ v

    return fn, [*tokens(n), torch.randn(HEADS, 2 * n - 1, DIM), *torch.randn(2, HEADS, 1, DIM), padding([n - 9, 0], n)]


def added_mask(n):
    def fn(q, k, v, table, keep):
        return (q @ k.mT / 8 + shifted(q @ table.mT) / 8 + ~keep * torch.finfo(q.dtype).min).to(v.dtype).softmax(-1) @ v

    return fn, [*tokens(n), torch.randn(1, HEADS, 2 * n - 1, DIM), padding([n - 9, 5], n)]


def in_sdpa(n):
    def fn(q, k, v, table):
        return F.scaled_dot_product_attention(q, k, v, shifted(q @ table.mT) * 0.3)

    return fn, [*tokens(n), torch.randn(1, HEADS, 2 * n - 1, DIM)]


def transformer_xl(n, memory=11):
    def fn(q, k, v, table):
        return causally(q, k, v, shifted_by_cat(q @ table.mT), -1e4)

    return fn, [*tokens(n, n + memory), torch.randn(HEADS, n + memory, DIM)]


def flattened(n):
    """As in attention-augmented convolutions."""

    def fn(q, k, v, table):
        b, h, n, _ = q.shape
        flat = F.pad(F.pad(q @ table.T, (0, 1)).flatten(2), (0, n - 1))
        return attend(q, k, v, flat.view(b, h, n + 1, 2 * n - 1)[:, :, :n, n - 1 :])

    return fn, [*tokens(n), torch.randn(2 * n - 1, DIM)]


def shaw(n):
    def fn(q, k, v, table):
        i, j = grid(q, k)
        return attend(q, k, v, torch.einsum("bhld,lrd->bhlr", q, F.embedding((j - i).clamp(-20, 8) + 20, table)))

    return fn, [*tokens(n, n + 7), torch.randn(29, DIM)]


def disentangled(n):
    """As in DeBERTa, with buckets that no formula holds."""

    def fn(q, k, v, for_queries, for_keys):
        i, j = grid(q, k)
        buckets = ((i - j).sign() * ((i - j).abs() + 1).log().mul(3).ceil()).long().clamp(-12, 11) + 12
        c2p = (q @ for_queries.mT).gather(-1, buckets.expand(*q.shape[:3], -1))
        p2c = (k @ for_keys.mT).gather(-1, (23 - buckets.T).expand(*k.shape[:3], -1)).mT
        return attend(q, k, v, c2p + p2c)

    return fn, [*tokens(n, n - 5), *torch.randn(2, HEADS, 24, DIM)]


def with_everything(n):
    """A learned scale, a table of biases, a sink, a gate, and a mask that skips tiles."""

    def fn(q, k, v, table, scale, biases, sink, gate):
        i, j = grid(q, k)
        logits = (q @ k.mT + shifted(q @ table.mT)) * scale / 8 + biases[j - i + q.size(2) - 1]
        logits = logits.masked_fill(j // 64 > i // 64, -INF)
        weights = torch.cat([logits, sink.expand(*q.shape[:3], 1)], -1).softmax(-1)[..., :-1]
        return (weights * gate) @ v

    more = (2 * n - 1, DIM), (HEADS, 1, 1), (2 * n - 1,), (HEADS, 1, 1), (n,)
    return fn, [*tokens(n), *map(torch.randn, more)]


def summed_in_place(n):
    """With a table of biases, behind indices that are looked up themselves."""

    def fn(q, k, v, table, biases):
        i, j = grid(q, k)
        bias = shifted(q @ table.mT) * 1
        bias.add_((biases * 2)[((j - i) / 16).trunc().long().clamp(-4, 4)])
        return attend(q, k, v, bias)

    return fn, [*tokens(n), torch.randn(2 * n - 1, DIM), torch.randn(9)]


def without_softmax(n):
    def fn(q, k, v, table):
        return F.silu((q @ k.mT + shifted(q @ table.mT)) / 8).tril() @ v

    return fn, [*tokens(n), torch.randn(2 * n - 1, DIM)]


# With the number of further products
CASES = {
    "latent": (latent, 1),
    "grouped": (grouped, 1),
    "grouped_decoding": (lambda n: grouped(5 * n, 5, 3), 1),
    "decoding_by_head": (lambda n: grouped(5 * n, 5, 6), 1),
    "folded": (folded, 1),
    "swapped": (swapped, 1),
    "conformer": (conformer, 1),
    "added_mask": (added_mask, 1),
    "in_sdpa": (in_sdpa, 1),
    "transformer_xl": (transformer_xl, 1),
    "twice_the_keys": (lambda n: transformer_xl(n, n), 1),
    "music": (lambda n: transformer_xl(n, 0), 1),
    "flattened": (flattened, 1),
    "with_everything": (with_everything, 1),
    "without_softmax": (without_softmax, 1),
    "summed_in_place": (summed_in_place, 1),
    "shaw": (shaw, 1),
    "disentangled": (disentangled, 2),
}


def computed(site):
    """How many further products the report says that the kernel computes."""
    return next((n for n in range(1, 5) if f"computes {n} further product" in site.reason), 0)
