"""The calls with FlashAttention 2's signatures, against plain code for what its documentation says."""

import inspect
from functools import partial

import pytest
import torch

from attnrewrite.functional import flash_attn
from attnrewrite.functional.flash_attn import flash_attn_func, flash_attn_varlen_func
from tests.functional.reference import assert_like, reference
from tests.functional.test_attention import offsets, tensors
from tests.functional.test_pages import cache
from tests.helpers import INF

QUERIES, KEYS = [20, 0, 9, 3], [7, 4, 30, 0]
OPTIONS = {"dropout_p": 0.0, "softmax_scale": None, "causal": False, "window_size": (-1, -1), "softcap": 0.0}
OPTIONS |= {"alibi_slopes": None, "deterministic": False, "return_attn_probs": False}
CALLS = {
    "causal": {"causal": True, "deterministic": True},
    "window and cap": {"window_size": (5, 2), "softcap": 1.5, "softmax_scale": 0.4, "return_attn_probs": True},
    "ALiBi": {"alibi_slopes": torch.rand(4)},
    "ALiBi by sample": {"alibi_slopes": torch.rand(4, 4), "causal": True, "softcap": 2.0, "return_attn_probs": True},
}


def documented(q, k, v, cu_q=None, cu_k=None, *_, block_table=None, **given):
    given = OPTIONS | given
    options = {"causal": given["causal"], "window": given["window_size"], "softcap": given["softcap"]}
    if (slopes := given["alibi_slopes"]) is not None:
        surplus = (
            torch.full((len(q),), k.size(1) - q.size(1), device=q.device) if cu_q is None else (cu_k - cu_q).diff()
        )
        slopes = slopes.expand(len(surplus), -1)
        options["score_mod"] = lambda s, b, h, i, j: s - slopes[b, h] * (i + surplus[b] - j).abs()
    options |= {"cu_seqlens_k": cu_k} if block_table is None else {"page_table": block_table, "seqused_k": cu_k.diff()}
    out, lse = reference(q, k, v, cu_seqlens_q=cu_q, scale=given["softmax_scale"], return_lse=True, **options)
    return (out, lse.where(lse > -INF, INF).mT, out.new_empty(0)) if given["return_attn_probs"] else out


def packed(queries=QUERIES, keys=KEYS, device="cpu", **shape):
    """The longest lengths are tensors, as code that takes them from the offsets has them."""
    ends = offsets(queries, device), offsets(keys, device)
    return [
        *tensors([sum(queries)], [sum(keys)], heads=4, device=device, **shape),
        *ends,
        *(x.diff().max() for x in ends),
    ]


def test_the_signatures():
    required = ["q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
    for fn, first, last in (
        (flash_attn_func, required[:3], {}),
        (flash_attn_varlen_func, required, {"block_table": None}),
    ):
        wanted = dict.fromkeys(first, inspect.Parameter.empty) | OPTIONS | last
        assert [(x.name, x.default) for x in inspect.signature(fn).parameters.values()] == list(wanted.items())


@pytest.mark.parametrize("name", CALLS)
def test_outputs_and_gradients(name):
    ours, varlen, plain = (partial(fn, **CALLS[name]) for fn in (flash_attn_func, flash_attn_varlen_func, documented))
    assert_like(ours, plain, tensors([4, 30], [4, 20], heads=4))
    assert_like(varlen, plain, packed())


def test_the_corner_of_a_causal_mask_and_rows_without_keys():
    q, values = torch.zeros(1, 3, 1, 2), torch.eye(2).view(1, 2, 1, 2)
    out, lse, weights = flash_attn_func(q, values, values, 0.0, None, True, return_attn_probs=True)
    assert out.view(3, 2).tolist() == [[0, 0], [1, 0], [0.5, 0.5]] and weights.numel() == 0
    torch.testing.assert_close(lse, torch.tensor([[[INF, 1, 2]]]).log())


def test_alibi_while_the_keys_grow():
    for keys in (9, 10, 11, 2):
        ours, plain = (partial(fn, **CALLS["ALiBi"]) for fn in (flash_attn_func, documented))
        assert_like(ours, plain, tensors([1, 3], [1, keys], heads=4), train=False)


def test_a_block_table():
    pools, layout = cache(KEYS)
    q, _, _, *lengths = packed()
    options = CALLS["ALiBi by sample"] | {"block_table": layout["page_table"]}
    assert_like(partial(flash_attn_varlen_func, **options), partial(documented, **options), [q, *pools, *lengths])


def test_stacked_tensors():
    qkv, ends = torch.randn(2, 9, 3, 2, 16), offsets([9, 9])
    options, flat = {"softmax_scale": 0.3, "causal": True}, qkv.flatten(0, 1)
    want = documented(*qkv.unbind(2), **options)
    for got in (
        flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, 0.3, True),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, ends, 9, 0.0, **options),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], ends, ends, 9, 9, **options),
    ):
        torch.testing.assert_close(got.view_as(want), want)


def test_dropout():
    q, k, _ = tensors([4, 64])
    v = torch.eye(64).expand(4, 2, -1, -1).transpose(1, 2)
    dropped = flash_attn_func(q, k, v, 0.25)
    assert abs((dropped == 0).float().mean() - 0.25) < 0.02
    torch.testing.assert_close(dropped, documented(q, k, v) * (dropped != 0) / 0.75)


def test_one_graph():
    options = CALLS["ALiBi by sample"] | {"deterministic": True}
    for fn, args in ((flash_attn_func, tensors([4, 30], [4, 20], heads=4)), (flash_attn_varlen_func, packed())):
        ours = torch.compile(fn, backend="aot_eager", fullgraph=True)
        assert_like(partial(ours, **options), partial(documented, **options), args)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_p": 0.1, "return_attn_probs": True}, "asks for the dropped weights"),
        ({"alibi_slopes": torch.ones(3)}, r"must be \(2,\) or \(1, 2\), not \(3,\)"),
        ({"alibi_slopes": [0.5, 0.25]}, "alibi_slopes must be a dense floating-point tensor"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"window_size": 3}, "must be a pair"),
        ({"num_splits": 2}, "num_splits"),
    ],
)
def test_what_cannot_be_honoured_raises(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        flash_attn_func(*tensors([1, 9]), **options)


def test_other_bad_calls():
    with pytest.raises(NotImplementedError, match="use_deterministic_algorithms"):
        flash_attn_func(*(x.requires_grad_() for x in tensors([1, 9], device="meta")), deterministic=True)
    with pytest.raises(TypeError, match="must be int32 or int64 tensors"):
        flash_attn_varlen_func(*tensors([1, 9]), None, None, None, None)
    with pytest.raises(ValueError, match=r"qkv must be \[..., 3, heads, dim\]"):
        flash_attn.flash_attn_qkvpacked_func(torch.ones(1, 9, 2, 2, 8))
