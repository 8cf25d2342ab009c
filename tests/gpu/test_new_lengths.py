"""One kernel serves all lengths, down to a few tokens, and direct calls reach it by their shortcut."""

import random
from functools import partial

import pytest
import torch

from attnrewrite import functional
from tests.helpers import INF, assert_within_contract, compiled, grid, padding, results
from tests.jagged.programs import offsets_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
LENGTHS = 700, 2, 17, 63, 64, 65, 128, 1025, 3
DIMS = pytest.mark.parametrize("dim", [40, 64, 128])


def attend(q, k, v, keep):
    return (q @ k.mT / 8).masked_fill(~keep, -INF).softmax(-1) @ v


def causal(q, k, v):
    i, j = grid(q, k)
    return attend(q, k, v, j <= i + k.size(2) - q.size(2))


def assert_right(fused, plain, args, train):
    assert_within_contract(
        results(fused, args, train), *(results(plain, args, train, x) for x in (None, torch.float32))
    )


def tokens(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


@DIMS
@pytest.mark.parametrize("stored", [False, True], ids=["padding", "matrix"])
def test_a_compiled_site(stored, dim):
    fused = compiled(attend, True, compiler="inductor")
    for n, length in enumerate(LENGTHS):
        keep = padding([random.Random(n + b).randint(1, length) for b in range(2 + n % 3)], length).cuda()
        if stored:
            keep = keep & ((torch.rand(length, length) < 0.5) | (torch.arange(length) == 0)).cuda()
        assert_right(fused, attend, [*tokens(3, len(keep), 5, length, dim), keep], True)


@DIMS
@pytest.mark.parametrize("train", [False, True])
def test_direct_calls(train, dim):
    def direct(*qkv):
        return functional.attention(*(x.transpose(1, 2) for x in qkv), causal=True, scale=1 / 8).transpose(1, 2)

    for queries, keys in [*zip(LENGTHS, LENGTHS, strict=True), (1, 5), (1, 3000), (1, 301), (7, 100), (7, 1000)]:
        assert_right(direct, causal, [tokens(2, 3, n, dim) for n in (queries, keys, keys)], train)


@DIMS
def test_packed_direct_calls(dim):
    def plain(lengths, *qkv):
        sequences = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in qkv), strict=True)
        return torch.cat([causal(*x) for x in sequences], 2)[0].transpose(0, 1)

    for n, length in enumerate(LENGTHS * 2):
        lengths = [length // 3, length, 1]
        options = {"causal": True, "scale": 1 / 8, "cu_seqlens_q": offsets_of(lengths).cuda(), "max_seqlen_q": length}
        args = list(tokens(3, sum(lengths), 3, dim))
        assert_right(partial(functional.attention, **options), partial(plain, lengths), args, n % 2 == 0)
