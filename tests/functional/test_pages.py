"""`functional.attention` with a page table, against plain code."""

from functools import partial

import pytest
import torch

from attnrewrite.functional import attention, pages
from tests.functional.reference import assert_like, reference
from tests.functional.test_attention import OURS, offsets, tensors
from tests.helpers import TRITON_DEVICE, needs_triton


def cache(lengths, size=6, device="cpu", dtype=torch.float32, dim=16):
    """Pools with NaN wherever there is no token, and a table with -1 wherever there is no page."""
    width = max(lengths) // size + 2
    table = torch.randperm(len(lengths) * width).view(-1, width)
    used = torch.arange(width * size).view(width, size) < torch.tensor(lengths).view(-1, 1, 1)
    pools = torch.full((2, table.numel(), size, 1, dim), torch.nan)
    pools[:, table] = torch.randn(2, *used.shape, 1, dim).masked_fill(~used[..., None, None], torch.nan)
    layout = {"page_table": table.masked_fill(~used[..., 0], -1), "seqused_k": torch.tensor(lengths)}
    return list(pools.to(device, dtype)), {name: x.to(device, torch.int32) for name, x in layout.items()}


def calls(**options):
    return partial(attention, **options), partial(reference, **options)


@OURS
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.thinned(2)
def test_outputs_and_gradients(packed, kernel, device, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    pools, layout = cache([25, 0, 12, 2], device=device)
    layout |= {"cu_seqlens_q": offsets([9, 2, 0, 4], device), "max_seqlen_k": 25} if packed else {}
    q = tensors([15] if packed else [4, 3], device=device)[0]
    assert_like(*calls(**layout, causal=True, return_lse=True), [q, *pools])


@needs_triton
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_reads_the_pages_where_they_lie(queries, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    monkeypatch.setattr(pages, "packed", None)
    pools, options = cache([70, 0, 2], device=TRITON_DEVICE)
    options["sinks"] = torch.randn(2, device=TRITON_DEVICE)
    if queries > 1:
        options |= {
            "window": (40, 0),
            "softcap": 2.0,
            "return_lse": True,
            "score_mod": lambda s, b, h, i, j: s + j / 50,
        }
    assert_like(*calls(**options, causal=True), [tensors([3, queries], device=TRITON_DEVICE)[0], *pools], train=False)


def test_functions_index_only_the_keys_that_exist():
    (pools, layout), ids = cache([25, 7]), torch.arange(25) % 3
    assert_like(
        *calls(**layout, mask_mod=lambda b, h, i, j: ids[j] != i, bias=torch.randn(3, 25)), [tensors([2, 3])[0], *pools]
    )


def test_one_sequence_of_full_pages():
    assert_like(*calls(page_table=torch.tensor([[2, 0, 2]])), tensors([1, 3], [4, 5]))


def test_one_graph_for_any_batch():
    call = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for n, lengths in enumerate([[31, 0, 12], [40, 3, 9, 1, 7]]):
        pools, layout = cache(lengths)
        args = [tensors([len(lengths), 1])[0], *(x.clone() for x in pools)]
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            assert_like(partial(call, **layout), partial(reference, **layout), args)


TABLE = torch.tensor([[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_table": TABLE + 1}, "names a page that the keys and values do not have"),
        ({"page_table": TABLE - 1}, "names a page"),
        ({"page_table": TABLE.float()}, "int32 or int64 tensor, not torch.float32"),
        ({"page_table": TABLE[:1]}, r"must be \[2 sequences, pages\]"),
        ({"seqused_k": torch.tensor([11, 3])}, "exceeds"),
        ({"seqused_k": torch.tensor([-1, 3])}, "is negative"),
        ({"seqused_k": torch.tensor([9, 3]), "max_seqlen_k": 8}, "exceeds max_seqlen_k"),
        ({"seqused_k": torch.tensor([3])}, "1 entries for 2 sequences"),
        ({"cu_seqlens_k": offsets([3, 3])}, "in place of cu_seqlens_k"),
        ({"max_seqlen_q": 3}, "needs cu_seqlens_q"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(*tensors([2, 3], [4, 5]), **{"page_table": TABLE} | options)


def test_arguments_that_belong_together():
    with pytest.raises(ValueError, match="seqused_k needs page_table"):
        attention(*tensors([2, 3]), seqused_k=torch.tensor([1, 2]))
    with pytest.raises(ValueError, match=r"key must be \[pages, page size, heads, dim\]"):
        attention(*tensors([6]), cu_seqlens_q=offsets([3, 3]), page_table=TABLE)
