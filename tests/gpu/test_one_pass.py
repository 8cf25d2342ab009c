"""Hopper's backward pass of five products: which sites get it, and what its sums must leave out."""

import pytest
import torch
from torch._dynamo.utils import counters

from attnrewrite import functional
from attnrewrite.kernels import Target
from attnrewrite.runtime.numbers import example_of
from tests.gpu.watching import expecting, one_pass_wherever_possible
from tests.helpers import (
    INF,
    assert_within_contract,
    check,
    check_fused,
    compiled,
    grid,
    noting_passes,
    padding,
    qkv,
    results,
    scores,
)
from tests.kernels.test_large_scores import SITES, check_triton, tied

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
DIMS = pytest.mark.parametrize("dim", [64, 128])


@pytest.fixture(autouse=True)
def on_hopper():
    if not Target.of(torch.device("cuda", 0)).is_hopper:
        pytest.skip("needs a Hopper GPU")


def within(reach):
    def attention(q, k, v):
        i, j = grid(q, k)
        return scores(q, k).masked_fill((j > i) | (i - j >= reach), -INF).softmax(-1) @ v

    return attention


def on_gpu(*tensors):
    return [x.to("cuda", torch.bfloat16) for x in tensors]


@pytest.mark.parametrize(("reach", "heads", "wanted"), [(4096, 8, True), (256, 8, False), (4096, 2, False)])
def test_it_takes_long_rows_that_fill_the_gpu(reach, heads, wanted):
    with noting_passes() as passes:
        check_fused(within(reach), *on_gpu(*qkv(4096, dim=128, heads=heads)), kernel="triton")
    assert ("all_grads" in {x.problem.which for x in passes}) == wanted


def test_where_lengths_vary_each_call_takes_the_pass_that_suits_it():
    fused = compiled(fn := within(4096), True, kernel="triton")
    with noting_passes() as passes:
        for length in (300, 4096, 500, 4000):
            check_fused(fn, *on_gpu(*qkv(length, dim=128, heads=8)), rewritten=fused)
    lengths = {(example_of(x.problem.extents[3]) > 2048, x.problem.which) for x in passes if x.problem.side}
    assert lengths == {(False, "key_grad"), (True, "all_grads")}


def test_deterministic_mode_takes_two_passes_also_after_a_warm_call():
    fused, args = compiled(within(4096), kernel="triton"), on_gpu(*qkv(4096, dim=128, heads=8))
    with expecting({"one_pass"}):
        results(fused, args, True)
    torch.use_deterministic_algorithms(True)
    try:
        with noting_passes() as passes:
            first, *others = (results(fused, args, True) for _ in range(10))
    finally:
        torch.use_deterministic_algorithms(False)
    assert {x.problem.which for x in passes} >= {"query_grad", "key_grad"}
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@DIMS
def test_a_cuda_graph_clears_the_sums_and_follows_the_mask(dim):
    def fn(q, k, v, keep):
        return scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v

    fused = torch.compile(fn, backend="attnrewrite", options={"kernel": "triton", "triton.cudagraphs": True})
    counters.clear()
    with one_pass_wherever_possible(), expecting({"one_pass"}):
        for step in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            args = *on_gpu(*qkv(700, dim=dim)), padding([700, 50 + 150 * step], 700).cuda()
            got = [x.clone() for x in results(fused, args, True)]
            assert_within_contract(got, *(results(fn, args, True, x) for x in (None, torch.float32)))
    assert not counters["inductor"]["cudagraph_skips"]


@DIMS
@pytest.mark.parametrize("keys", [300, 350])
def test_rows_past_the_last_key_add_nothing(keys, dim):
    """Their score is zero, so beside scores far below that, their weight is infinite."""
    q, k, v = qkv(200, keys, dim=dim)
    q[..., 0], k[..., 0] = 32, -32
    with one_pass_wherever_possible(), expecting({"one_pass"}):
        check_fused(lambda q, k, v: scores(q, k).softmax(-1) @ v, *on_gpu(q, k, v), kernel="triton")


@DIMS
@pytest.mark.parametrize("name", ["causal", "fill", "mapped_fill", "sink"])
def test_huge_scores(name, dim):
    with one_pass_wherever_possible(), expecting({"one_pass"}):
        check_triton(SITES[name][0], tied(600, 600, dim, 2048, torch.bfloat16, heads=4))


@pytest.mark.parametrize("dim", [40, 128])
def test_a_direct_call_with_heads_last_and_a_gradient_of_the_logsumexp(dim):
    def plain(*tokens):
        q, k, v = (x.transpose(1, 2) for x in tokens)
        s = scores(q, k.repeat_interleave(2, 1))
        return (s.softmax(-1) @ v.repeat_interleave(2, 1)).transpose(1, 2), s.float().logsumexp(-1).mT

    def direct(*tokens):
        return functional.attention(*tokens, scale=0.25, return_lse=True)

    args = [x.transpose(1, 2).contiguous() for x in on_gpu(*qkv(333, 500, dim=dim, kv_heads=2))]
    with one_pass_wherever_possible(), expecting({"one_pass"}):
        check(plain, *args, rewritten=direct)
