"""The calls that stand in for other libraries, and the options of `attention`, beside plain code and flash-attn 4."""

from functools import partial

import pytest
import torch

from attnrewrite.functional import attention, pages
from attnrewrite.functional.flash_attn import flash_attn_func, flash_attn_varlen_func
from attnrewrite.functional.natten import na2d
from attnrewrite.functional.xformers import scaled_dot_product_attention
from tests.functional import test_xformers
from tests.functional.reference import assert_like, reference
from tests.functional.test_attention import offsets, tensors
from tests.functional.test_flash_attn import documented, packed
from tests.functional.test_natten import joined, with_additional_keys
from tests.functional.test_pages import cache
from tests.helpers import FLOORS, INF, results

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite", "ignore:Sparse")]
DEVICE, DTYPE = "cuda", torch.bfloat16
SHAPE = {"dim": 64, "value_dim": 64, "dtype": DTYPE, "device": DEVICE}
QUERIES, KEYS = [900, 0, 300, 70, 5], [1100, 40, 129, 70, 0]


def batch(queries=1100, keys=1300):
    """By default, with enough scores for the Hopper kernels."""
    return tensors([3, queries], [3, keys], heads=4, **SHAPE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


@pytest.mark.parametrize("name", ["causal", "window and cap", "ALiBi"])
def test_flash_attn(name):
    options = {
        "causal": {"causal": True},
        "window and cap": {"window_size": (200, 30), "softcap": 5.0, "return_attn_probs": True},
        "ALiBi": {"alibi_slopes": randn(4).abs() / 16, "causal": True},
    }[name]
    ours, varlen, plain = (partial(fn, **options) for fn in (flash_attn_func, flash_attn_varlen_func, documented))
    for fn, args in ((ours, batch(1300, 1100)), (varlen, packed(QUERIES, KEYS, **SHAPE))):
        for train in (True, False, False):  # the last takes the shortcut, where there is one
            assert_like(fn, plain, args, train)


def test_deterministic_training_needs_torchs_switch():
    call, args = partial(flash_attn_func, causal=True, deterministic=True), batch()
    with pytest.raises(NotImplementedError, match="use_deterministic_algorithms"):
        results(call, args, True)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(results(call, args, True), results(call, args, True), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("backend", [None, "attnrewrite"])
def test_a_learned_bias_and_sinks(backend):
    def layer(fn, q, k, v, bias, sinks):
        return fn(q, k, v, causal=True, bias=bias, sinks=sinks)

    ours = partial(layer if backend is None else torch.compile(layer, backend=backend, fullgraph=True), attention)
    assert_like(
        ours, partial(layer, reference), [*batch(), randn(4, 1100, 1300, dtype=DTYPE), randn(4, dtype=DTYPE) + 6]
    )


def test_functions_with_auxiliary_tensors_on_packed_sequences():
    def block_causal(b, h, i, j, info, aux):
        return aux[0][info.offset_k + j] <= aux[0][info.offset_q + i]

    def by_distance(score, b, h, i, j, info, aux):
        return score + aux[1].float()[h, (j - i).clamp(-32, 32) + 32]

    def ours(q, k, v, table, sinks):
        return attention(
            q, k, v, mask_mod=block_causal, score_mod=by_distance, aux_tensors=[blocks, table], sinks=sinks, **layout
        )

    def plain(q, k, v, table, sinks):
        mods = {
            "mask_mod": lambda b, h, i, j: blocks[ends[b] + j] <= blocks[ends[b] + i],
            "score_mod": lambda s, *position: by_distance(s, *position, None, [None, table]),
        }
        return reference(q, k, v, sinks=sinks, **mods, **layout)

    ends, blocks = offsets(QUERIES, DEVICE), torch.arange(sum(QUERIES), device=DEVICE) // 100
    layout = {"cu_seqlens_q": ends, "max_seqlen_q": max(QUERIES), "return_lse": True}
    assert_like(
        ours, plain, [*tensors([sum(QUERIES)], heads=4, **SHAPE), randn(4, 65, dtype=DTYPE), randn(4, dtype=DTYPE) + 4]
    )


@pytest.mark.parametrize("queries", [1, 4])
def test_pages(queries, monkeypatch):
    pools, options = cache(KEYS, 16, DEVICE, DTYPE, 64)
    options |= {"causal": True, "sinks": randn(8)} | ({"window": (300, 0), "softcap": 5.0} if queries > 1 else {})
    calls, args = (
        [partial(fn, **options) for fn in (attention, reference)],
        [randn(5, queries, 8, 64, dtype=DTYPE), *pools],
    )
    assert_like(*calls, args)
    monkeypatch.setattr(pages, "packed", None)  # inference copies nothing
    assert_like(*calls, args, train=False)
    assert_like(torch.compile(calls[0], backend="attnrewrite", fullgraph=True), calls[1], args, train=False)


def test_a_cuda_graph_reads_no_length():
    args = packed(QUERIES, KEYS, **SHAPE)
    call = partial(flash_attn_varlen_func, causal=True)
    call(*args[:5], sum(QUERIES), sum(KEYS))  # builds the kernels for the limits that hold in a graph
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call(*args)
    args[0].normal_()
    graph.replay()
    assert_like(lambda *_: out, partial(documented, causal=True), args, train=False)


def test_natten_with_additional_keys():
    def along(length, size):
        first = (torch.arange(length) - size // 2).clamp(0, length - size)[:, None]
        return (first <= torch.arange(length)) & (torch.arange(length) < first + size)

    plain = partial(joined, keep=torch.kron(along(32, 7), along(40, 13)))
    args = [*tensors([2, 32, 40], heads=4, **SHAPE), *tensors([2, 77], **SHAPE)[1:]]
    assert_like(partial(with_additional_keys, na2d, kernel_size=(7, 13)), plain, args)


@pytest.mark.parametrize("name", ["CSR", "boolean for each head", "added and repeated"])
def test_masks_in_the_style_of_xformers(name):
    mask = test_xformers.MASKS[name]()
    ours = partial(scaled_dot_product_attention, att_mask=mask.to(DEVICE))
    plain = partial(test_xformers.plain, att_mask=mask.to_dense().to(DEVICE))
    assert_like(ours, plain, test_xformers.tokens(device=DEVICE))


def assert_agree(ours, theirs):
    """Two kernels, each of which may be off by the contract's floor."""
    for n, (x, y) in enumerate(zip(ours, theirs, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype) and x.isfinite().equal(y.isfinite()), f"result {n}"
        x, y = (z[z.isfinite()].double() for z in (x, y))
        assert (x - y).norm() <= 2 * FLOORS[DTYPE] * y.norm(), f"result {n}"


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (200, 30), "softcap": 5.0}], ids=str)
def test_beside_flash_attention_4(options, varlen):
    """Its logsumexp is -inf for a query without keys, where that of version 2 is +inf."""
    cute = pytest.importorskip("flash_attn.cute")
    args = packed([900, 300, 70], [1100, 129, 70], **SHAPE) if varlen else batch()

    def ours(*args):
        out, lse, _ = (flash_attn_varlen_func if varlen else flash_attn_func)(*args, **options, return_attn_probs=True)
        return out, lse.detach().where(lse < INF, -INF)

    def theirs(q, k, v, *lengths):
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
        layout = {name: x if x.ndim else int(x) for name, x in zip(names, lengths, strict=False)}
        call = cute.flash_attn_varlen_func if varlen else cute.flash_attn_func
        out, lse = call(q, k, v, **layout, **options, return_lse=True)
        return out, lse.detach()

    assert_agree(results(ours, args, True), results(theirs, args, True))


def test_pages_and_sinks_beside_flash_attention_4():
    cute = pytest.importorskip("flash_attn.cute")
    pools, options = cache([1100, 40, 129], 128, DEVICE, DTYPE, 64)
    args = [randn(3, 2, 8, 64, dtype=DTYPE), *(x.nan_to_num() for x in pools)]  # it reads unused places
    options |= {"page_table": options["page_table"].clamp(min=0), "causal": True, "return_lse": True}
    sinks = randn(8, dtype=DTYPE) + 4
    out, lse = attention(*args, sinks=sinks, **options)
    assert_agree((out, lse.mT), cute.flash_attn_varlen_func(*args, learnable_sink=sinks, **options))
