"""Few queries and long caches, under default options."""

import pytest
import torch
import torch.nn.functional as F

from attnrewrite.kernels import Target
from tests.gpu.watching import poison_free_memory
from tests.helpers import INF, check

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]


def tokens(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def attend(q, k, v, keep):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT / 11
    return (scores if keep is None else scores.masked_fill(~keep, -INF)).softmax(-1) @ v


def decoded(step, *args):
    rewritten = torch.compile(step, backend="attnrewrite", dynamic=False)
    (site,) = check(step, *args, train=False, rewritten=rewritten)
    first = rewritten(*args)
    for _ in range(20):
        poison_free_memory()
        assert torch.equal(rewritten(*args), first)
    assert site.kernel == "triton" or not Target.of(first.device).is_hopper
    return site


@pytest.mark.parametrize(("heads", "queries", "keys", "dim"), [(8, 1, 30001, 128), (2, 3, 9000, 64), (6, 5, 7000, 256)])
def test_one_long_sequence_is_split(heads, queries, keys, dim):
    decoded(lambda *qkv: attend(*qkv, None), tokens(1, heads, queries, dim), *tokens(2, 1, 2, keys, dim))


@pytest.mark.parametrize("fill", [None, -1e4, torch.finfo(torch.bfloat16).min])
def test_an_sdpa_call_on_a_static_cache(fill):
    keep = torch.arange(6000, device="cuda") < torch.tensor([1, 700, 5999], device="cuda").view(-1, 1, 1, 1)
    mask = keep if fill is None else (~keep * fill).bfloat16()
    step = lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)  # noqa: E731
    decoded(step, tokens(3, 8, 1, 128), *tokens(2, 3, 2, 6000, 128), mask)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lengths_need_no_tile_map(dtype):
    def step(q, k, v, last):
        return attend(q, k, v, torch.arange(6000, device="cuda") <= last)

    last = torch.tensor([0, 63, 700, 5999, 9999], device="cuda", dtype=dtype).view(-1, 1, 1, 1)
    assert "past each length" in decoded(step, tokens(5, 8, 1, 128), *tokens(2, 5, 2, 6000, 128), last).reason


@pytest.mark.parametrize(("page", "queries"), [(16, 1), (128, 1), (100, 4)])
def test_pages_are_read_in_place(page, queries):
    def step(q, keys, values, table, lengths):
        k, v = (x[table].flatten(1, 2).transpose(1, 2) for x in (keys, values))
        return attend(q, k, v, torch.arange(k.size(2), device="cuda") < lengths)

    used = 3000 // page
    table = torch.randint(-4 * used, 4 * used, (5, used), device="cuda")
    lengths = torch.randint(1, 3000, (5, 1, 1, 1), device="cuda")
    site = decoded(step, tokens(5, 8, queries, 128), *tokens(2, 4 * used, page, 2, 128), table, lengths)
    assert "where they lie" in site.reason
