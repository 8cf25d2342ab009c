"""Plain code for every argument of `functional.attention`, one sequence at a time."""

from itertools import pairwise

import torch

from tests.helpers import INF, assert_within_contract, results


def one_sequence(b, q, k, v, causal=False, window=(-1, -1), scale=None, softcap=None, bias=None, sinks=None, **mods):
    """`mods` have FlexAttention's signatures."""
    h, i, j = torch.meshgrid(*(torch.arange(n, device=q.device) for n in (q.size(1), len(q), len(k))), indexing="ij")
    distance, (left, right) = j - i - (len(k) - len(q)), (INF if n == -1 else n for n in window)
    keep = (distance >= -left) & (distance <= (0 if causal else right))
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    s = torch.einsum("ihd,jhd->hij", q, k) * (scale or q.size(2) ** -0.5)
    s = s.to(torch.promote_types(s.dtype, torch.float32))
    s = softcap * (s / softcap).tanh() if softcap else s
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)]
        s = s + bias[b % len(bias), :, : len(q), : len(k)]
    s = mods["score_mod"](s, i * 0 + b, h, i, j).to(s.dtype) if "score_mod" in mods else s
    keep = keep & (s != -INF) & (mods["mask_mod"](i * 0 + b, h, i, j) if "mask_mod" in mods else True)
    sink = s.new_full((len(s),), -INF) if sinks is None else sinks.to(s.dtype)
    s = torch.cat([s.masked_fill(~keep, -INF), sink.view(-1, 1, 1).expand(-1, len(q), 1)], -1)
    empty = (s == -INF).all(-1, keepdim=True)
    s = s.masked_fill(empty, 0.0)
    weights = s.softmax(-1).masked_fill(empty, 0.0)[..., :-1].to(v.dtype)
    return torch.einsum("hij,jhd->ihd", weights, v), s.logsumexp(-1).masked_fill(empty[..., 0], -INF).T


def reference(
    q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, page_table=None, seqused_k=None, return_lse=False, **options
):
    """Packed tokens must all belong to a sequence."""

    def sequences(x, offsets):
        return x if offsets is None else [x[start:end] for start, end in pairwise(offsets.tolist())]

    def from_pages(pool):
        counts = [None] * len(page_table) if seqused_k is None else seqused_k.tolist()
        return [pool[pages % len(pool)].flatten(0, 1)[:n] for pages, n in zip(page_table, counts, strict=True)]

    of_keys = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    keys, values = (sequences(x, of_keys) if page_table is None else from_pages(x) for x in (k, v))
    options = {name: x for name, x in options.items() if not name.startswith("max_seqlen")}
    each = zip(sequences(q, cu_seqlens_q), keys, values, strict=True)
    parts = zip(*(one_sequence(b, *x, **options) for b, x in enumerate(each)), strict=True)
    out, lse = map(torch.stack if cu_seqlens_q is None else torch.cat, parts)
    return (out, lse) if return_lse else out


def assert_like(ours, plain, args, train=True):
    """Outputs and gradients are within the contract, and have the same infinities."""
    got, eager = results(ours, args, train), results(plain, args, train)
    assert_within_contract(got, eager, results(plain, args, train, torch.float64))
    for x, y in zip(got, eager, strict=True):
        torch.testing.assert_close(x.where(~x.isfinite(), 0), y.where(~y.isfinite(), 0))
    return got
