"""`torch_npu`. A row that is masked everywhere is refused, since the docs do not say what it gives."""

from itertools import pairwise

import torch

from tests.doubles import maths

UNBOUNDED = 2147483647
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PREFIX = torch.cat([TRIANGLE, torch.cat([torch.zeros(1024, 1024), torch.ones(1024, 1024)], 1).bool()])
calls = []  # the arguments of each forward call


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=2147483647, next_tockens=2147483647, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    calls[:] = [*calls[-7:], dict(locals())]
    seed, results = maths.new_seed() if keep_prob < 1 else 0, []
    for n, (rows, keys, logits_of) in enumerate(_sequences(**calls[-1])):
        parts = (_as_bnsd(x, input_layout)[:, :, part] for x, part in ((query, rows), (key, keys), (value, keys)))
        results.append(maths.forward(*parts, logits_of, 1 - keep_prob, seed + n))
    out, *sums = (torch.cat(x, 2) for x in zip(*results, strict=True))
    sums = [x[..., None].expand(-1, -1, -1, 8) for x in sums]
    sums = [x.reshape(len(query), head_num, 8) if input_layout == "TND" else x.contiguous() for x in sums]  # still NTD
    return _from_bnsd(out, input_layout), *sums, query.new_empty(0), seed, 12, query.numel()


def npu_fusion_attention_grad(
    query, key, value, dy, head_num, input_layout, *, pse=None, padding_mask=None, atten_mask=None, softmax_max=None,
    softmax_sum=None, attention_in=None, scale_value=1.0, keep_prob=1.0, pre_tockens=2147483647,
    next_tockens=2147483647, inner_precise=0, seed=0, offset=0, numels=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    sequences = _sequences(**locals(), scale=scale_value)
    assert keep_prob == 1 or (offset, numels) == (12, query.numel())
    assert dy.shape == attention_in.shape == query.shape and dy.dtype == query.dtype
    shape = _as_bnsd(query, input_layout).shape[:3]
    assert softmax_max.shape == softmax_sum.shape == (*(query.shape[:2] if input_layout == "TND" else shape), 8)
    grad, q, k, v, out = (_as_bnsd(x, input_layout) for x in (dy, query, key, value, attention_in))
    peak, total, results = softmax_max.view(*shape, 8)[..., 0], softmax_sum.view(*shape, 8)[..., 7], []
    for n, (rows, keys, logits_of) in enumerate(sequences):
        parts = [x[:, :, keys if x is k or x is v else rows] for x in (grad, q, k, v, out, peak, total)]
        results.append(maths.backward(*parts, logits_of, 1 - keep_prob, seed + n))
    return *(_from_bnsd(torch.cat(x, 2), input_layout) for x in zip(*results, strict=True)), None, None


def _as_bnsd(x, layout):
    return {"BNSD": lambda: x[:], "BSND": lambda: x.transpose(1, 2), "TND": lambda: x.transpose(0, 1)[None]}[layout]()


def _from_bnsd(x, layout):
    return (x if layout == "BNSD" else x.transpose(1, 2) if layout == "BSND" else x[0].transpose(0, 1)).contiguous()


def _sequences(query, key, value, head_num, input_layout, keep_prob, actual_seq_qlen, actual_seq_kvlen, **rest):
    q, k = _as_bnsd(query, input_layout), _as_bnsd(key, input_layout)
    assert query.dtype == key.dtype == value.dtype and key.shape == value.shape and rest["padding_mask"] is None
    assert q.size(1) == head_num <= 256 and head_num % k.size(1) == 0 and q.size(3) == k.size(3) <= 768
    assert q.size(0) == k.size(0) and 0 < keep_prob <= 1 and query.numel() and key.numel()
    if input_layout != "TND":
        assert actual_seq_qlen is None and actual_seq_kvlen is None
        return [(slice(None), slice(None), _logits_of(*q.shape[:3], k.size(2), **rest))]
    assert len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024 and rest["sparse_mode"] in (0, 2, 3, 4)
    assert (actual_seq_qlen[-1], actual_seq_kvlen[-1]) == (len(query), len(key)) and rest["pse"] is None
    assert all(type(n) is int for n in actual_seq_qlen + actual_seq_kvlen) and actual_seq_qlen[0] > 0
    spans = zip(pairwise([0, *actual_seq_qlen]), pairwise([0, *actual_seq_kvlen]), strict=True)
    return [(slice(a, b), slice(c, d), _logits_of(1, head_num, b - a, d - c, **rest)) for (a, b), (c, d) in spans]


def _logits_of(batch, heads, queries, keys, pse, scale, **mask):
    keep = _keep(batch, heads, queries, keys, **mask)
    assert keep.any(-1).all(), "a row is masked everywhere"
    if pse is not None:
        assert pse.shape in [(batch, heads, queries, keys), (batch, heads, 1, keys), (1, heads, queries, keys)]
        assert pse.dtype == calls[-1]["query"].dtype
    bias = 0.0 if pse is None else pse.float()
    return lambda products: ((scale * (products + bias)).masked_fill(~keep, -torch.inf), scale)


def _keep(batch, heads, queries, keys, atten_mask, sparse_mode, pre_tockens, next_tockens, prefix, **_):
    assert (prefix is not None) == (sparse_mode == 6) and (sparse_mode == 4 or pre_tockens == next_tockens == UNBOUNDED)
    if atten_mask is None:
        assert sparse_mode == 0
        return maths.band(queries, keys, None, None)
    assert atten_mask.dtype == torch.bool
    if sparse_mode == 1:
        assert atten_mask.shape[-2:] == (queries, keys) and atten_mask.shape[:-2] in [
            (),
            (1, 1),
            (batch, 1),
            (batch, heads),
        ]
        return ~atten_mask
    assert torch.equal(atten_mask, PREFIX if sparse_mode == 6 else TRIANGLE)
    if sparse_mode == 6:
        assert len(prefix) == batch <= 32 and all(max(0, keys - queries) <= n <= keys for n in prefix)
        return maths.band(queries, keys, None, 0) | (torch.arange(keys) < torch.tensor(prefix).view(-1, 1, 1, 1))
    return maths.band(
        queries, keys, *{2: (None, queries - keys), 3: (None, 0), 4: (pre_tockens, next_tockens)}[sparse_mode]
    )
