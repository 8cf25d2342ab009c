"""`torch_npu`. A row that is masked everywhere is refused, since the docs do not say what it gives."""

from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.doubles import maths

UNBOUNDED = 2147483647
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PREFIX = torch.cat([TRIANGLE, torch.cat([torch.zeros(1024, 1024), torch.ones(1024, 1024)], 1).bool()])
OFFSET = 12
calls = []  # the arguments of each forward call, with its `operator`
machine = SimpleNamespace(name="Ascend910B3", cann="8.5.0", capturing=False)
npu = SimpleNamespace(get_device_name=lambda: machine.name, is_current_stream_capturing=lambda: machine.capturing)
utils = SimpleNamespace(get_cann_version=lambda: machine.cann)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=2147483647, next_tockens=2147483647, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0, gen_mask_parallel=True, sync=False, softmax_layout="", sink=None,
):  # fmt: skip
    assert not machine.capturing, "it cannot be captured in a graph"
    return *_forward(dict(locals(), operator="first")), OFFSET, query.numel()


def npu_fusion_attention_v3(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=2147483647, next_tockens=2147483647, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0, gen_mask_parallel=True, sync=False, softmax_layout="", sink=None,
):  # fmt: skip
    *results, seed = _forward(_from_v3(locals()))
    return *results, torch.tensor([seed]), torch.tensor([OFFSET])


def npu_fusion_attention_grad(
    query, key, value, dy, head_num, input_layout, *, pse=None, padding_mask=None, atten_mask=None, softmax_max=None,
    softmax_sum=None, attention_in=None, scale_value=1.0, keep_prob=1.0, pre_tockens=2147483647,
    next_tockens=2147483647, inner_precise=0, seed=0, offset=0, numels=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0, softmax_layout="", sink=None,
):  # fmt: skip
    assert not machine.capturing, "it cannot be captured in a graph"
    assert keep_prob == 1 or (offset, numels) == (OFFSET, query.numel())
    return _backward(**locals())


def npu_fusion_attention_grad_v3(
    query, key, value, dy, head_num, input_layout, *, pse=None, padding_mask=None, atten_mask=None, softmax_max=None,
    softmax_sum=None, attention_in=None, scale_value=1.0, keep_prob=1.0, pre_tockens=2147483647,
    next_tockens=2147483647, inner_precise=0, seed=None, offset=None, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0, softmax_layout="", sink=None,
):  # fmt: skip
    assert keep_prob == 1 or _on_the_host(offset) == [OFFSET]
    return _backward(**_from_v3(locals()) | {"seed": _on_the_host(seed)[0] if keep_prob < 1 else 0})


def _on_the_host(x):
    assert torch.is_tensor(x) and x.is_cpu and x.ndim == 1 and x.dtype == torch.int64
    return x.tolist()


def _from_v3(arguments):
    assert not machine.name.startswith("Ascend950"), "Ascend950 not support"
    assert not machine.capturing or arguments["input_layout"] == "BNSD", "a graph takes only BNSD"
    lengths = {name: _on_the_host(x) for name, x in arguments.items() if name.startswith("actual") and x is not None}
    return arguments | lengths | {"operator": "v3"}


def _forward(call):
    calls[:] = [*calls[-7:], call]
    query, layout, dropout = call["query"], call["input_layout"], 1 - call["keep_prob"]
    seed, results = maths.new_seed() if dropout else 0, []
    q, k, v = (_as_bnsd(call[name], layout) for name in ("query", "key", "value"))
    for n, (rows, keys, logits_of) in enumerate(_sequences(**call)):
        parts = q[:, :, rows], k[:, :, keys], v[:, :, keys]
        results.append(maths.forward(*parts, logits_of, dropout, seed + n, call["sink"]))
    out, *sums = (torch.cat(x, 2) for x in zip(*results, strict=True))
    sums = [x[..., None].expand(-1, -1, -1, 8) for x in sums]
    sums = [x.reshape(*query.shape[:2], 8) if layout == "TND" else x.contiguous() for x in sums]  # still NTD
    return _from_bnsd(out, layout), *sums, query.new_empty(0), seed


def _backward(dy, attention_in, softmax_max, softmax_sum, scale_value, seed, **call):
    query, layout, sink = call["query"], call["input_layout"], call["sink"]
    sequences = _sequences(**call, scale=scale_value)
    assert dy.shape == attention_in.shape == query.shape and dy.dtype == attention_in.dtype == query.dtype
    shape = _as_bnsd(query, layout).shape[:3]
    assert softmax_max.shape == softmax_sum.shape == (*(query.shape[:2] if layout == "TND" else shape), 8)
    grad, q, k, v, out = (_as_bnsd(x, layout) for x in (dy, query, call["key"], call["value"], attention_in))
    peak, total, results = softmax_max.view(*shape, 8)[..., 0], softmax_sum.view(*shape, 8)[..., 7], []
    for n, (rows, keys, logits_of) in enumerate(sequences):
        parts = [x[:, :, keys if x is k or x is v else rows] for x in (grad, q, k, v, out, peak, total)]
        results.append(maths.backward(*parts, logits_of, 1 - call["keep_prob"], seed + n))
    dsink = None if sink is None else -((sink[:, None] - peak).exp() / total * (grad * out).sum(-1)).sum((0, 2))
    return *(_from_bnsd(torch.cat(x, 2), layout) for x in zip(*results, strict=True)), None, dsink


def _as_bnsd(x, layout):
    return {"BNSD": lambda: x[:], "BSND": lambda: x.transpose(1, 2), "TND": lambda: x.transpose(0, 1)[None]}[layout]()


def _from_bnsd(x, layout):
    return (x if layout == "BNSD" else x.transpose(1, 2) if layout == "BSND" else x[0].transpose(0, 1)).contiguous()


def _sequences(query, key, value, head_num, input_layout, keep_prob, actual_seq_qlen, actual_seq_kvlen, **rest):
    q, k = _as_bnsd(query, input_layout), _as_bnsd(key, input_layout)
    assert query.dtype == key.dtype == value.dtype and key.shape == value.shape and rest["padding_mask"] is None
    assert q.size(1) == head_num <= 256 and head_num % k.size(1) == 0 and q.size(3) == k.size(3) <= 768
    assert q.size(0) == k.size(0) and 0 < keep_prob <= 1 and query.numel() and key.numel()
    assert rest["softmax_layout"] == ""
    if (sink := rest["sink"]) is not None:
        assert tuple(map(int, machine.cann.split(".")[:2])) >= (8, 5), "sink is not supported in this CANN version"
        assert sink.shape == (head_num,) and sink.dtype == torch.float32 and sink.isfinite().all()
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
