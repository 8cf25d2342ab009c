"""What only a real device shows: no waits, CUDA graphs, and the default choice of kernel."""

import pytest
import torch

import attnrewrite
from tests.helpers import assert_within_contract, check_fused, results
from tests.jagged import programs as p

pytestmark = pytest.mark.gpu
LIMIT = 256


def inputs(lengths):
    return *(x.to("cuda", torch.bfloat16) for x in p.tokens(sum(lengths), 4, 64, 32)), p.offsets_of(lengths).cuda()


def attention(*args):
    return p.hstu(LIMIT, 0.125, *args, spelling="gather", max_attn_len=100, contextual_seq_len=3)


def agree(got, args, train):
    assert_within_contract(got, results(attention, args, train), results(attention, args, train, torch.float32))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_new_totals_neither_compile_nor_wait():
    rewritten = torch.compile(attention, backend="attnrewrite", dynamic=True)
    with attnrewrite.record() as report:
        results(rewritten, inputs([200, 31, 7]), True)
        for lengths in ([256, 0, 64], [1, 1, 3], [90, 256, 255]):
            args = inputs(lengths)
            torch.cuda.set_sync_debug_mode("error")
            try:
                got = results(rewritten, args, True)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            agree(got, args, True)
    assert [site.kernel for site in report.sites] == ["triton"]


def test_a_cuda_graph_follows_new_offsets():
    rewritten = torch.compile(attention, backend="attnrewrite", mode="reduce-overhead")
    for lengths in ([200, 50, 50], [100, 100, 100], [0, 256, 44], [7, 37, 256]):
        args = inputs(lengths)
        agree([rewritten(*args).clone()], args, False)


def test_the_cached_form():
    q, k, v, offsets = inputs([256, 8, 131])
    site = check_fused(lambda *args: p.cached_hstu(LIMIT, 0.125, *args), q[:24], k, v, offsets, compiler="inductor")
    assert site.kernel == "triton" and site.mask.startswith("jagged")
