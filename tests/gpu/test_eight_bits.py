"""The kernels in 8 bits at sizes where programs compete, and their sites in CUDA graphs and under the clock."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite import functional
from attnrewrite.kernels import Target
from attnrewrite.kernels.triton.sm90 import eight_bits as hopper
from attnrewrite.planning.eight_bits import judging
from tests.eight_bits.checks import USUAL_ERROR, check_in_eight_bits, error_of, in_eight_bits, tokens
from tests.eight_bits.test_kernels import SPOILED, check_spoiled, dense
from tests.gpu.watching import expecting, poison_free_memory
from tests.helpers import INF, grid, padding, results, scores
from tests.kernels.cases import added, masked_by, near

HAS_FLOAT8 = torch.cuda.is_available() and (Target.of(torch.device("cuda", 0)).capability or (0, 0)) >= (8, 9)
needs_float8 = pytest.mark.skipif(not HAS_FLOAT8, reason="needs sm_89 or later")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite"), needs_float8]
BRAIN, HOPPER, REPEATS = torch.bfloat16, "hopper in eight bits", 30


def large(n, m=None, dim=128, dtype=BRAIN, **shape):
    return tokens(n, m, dim, dtype, **{"batch": 2, "heads": 8} | shape)


def grouped_window_with_sinks(q, k, v, sink):
    i, j = grid(q, k)
    s = scores(q, k.repeat_interleave(4, 1)).masked_fill((j > i) | (i - j > 700), -INF)
    weights = torch.cat([s, sink.view(1, -1, 1, 1).expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return weights @ v.repeat_interleave(4, 1)


def capped_documents(q, k, v, ids):
    return (torch.tanh(scores(q, k) / 4) * 4).masked_fill(ids[:, None] != ids, -INF).softmax(-1) @ v


def on_gpu(x):
    return x.to("cuda", BRAIN if x.is_floating_point() else x.dtype)


SITES = {
    "dense": lambda: (dense, large(1300, 2100)),
    "causal": lambda: (masked_by(lambda i, j: j <= i), large(2000, dim=64, dtype=torch.float16)),
    "video": lambda: (masked_by(near((8, 16, 16), (2, 5, 5))), large(2048)),
    "image with gaps in its boxes": lambda: (masked_by(near((44, 52), (9, 9))), large(44 * 52, dim=72)),
    "stored bias": lambda: (added, (*large(1536), on_gpu(torch.randn(1, 8, 1536, 1536)))),
    "learned scale": lambda: (
        lambda q, k, v, t: (q @ k.mT * t).softmax(-1) @ v,
        (*large(1536), on_gpu(torch.linspace(0.1, 0.3, 8).view(8, 1, 1))),
    ),
    "sinks": lambda: (grouped_window_with_sinks, (*large(2048, kv_heads=2), on_gpu(torch.randn(8)))),
    "documents": lambda: (capped_documents, (*large(2048), on_gpu(torch.arange(2048) // 600))),
}


def with_tile(side):
    return mock.patch.object(hopper, "sharing_pays", lambda problem: side == 128)


@pytest.mark.parametrize(("name", "side"), [*((x, 128) for x in SITES), ("video", 64), ("stored bias", 64)])
def test_every_call_is_right(name, side, monkeypatch):
    monkeypatch.setattr(judging, "FIRST_ATTENTIONS", 1)
    fn, args = SITES[name]()
    rewritten = in_eight_bits(fn, dynamic=False)
    poison_free_memory()
    with expecting({HOPPER}), with_tile(side):
        first, doubts = check_in_eight_bits(fn, args, rewritten)
    assert not doubts.any()
    torch.cuda.empty_cache()
    for _ in range(REPEATS):
        poison_free_memory()
        assert torch.equal(results(rewritten, args, False)[0], first)


@pytest.mark.parametrize("name", ["dense", "video"])
def test_the_scheme_for_other_gpus(name):
    with mock.patch.object(hopper, "can_run", lambda problem: False), expecting({"eight bits"}):
        assert not check_in_eight_bits(*SITES[name]())[1].any()


def test_rows_in_doubt_run_in_half_precision():
    with expecting({HOPPER}):
        for name in SPOILED:
            torch.compiler.reset()
            check_spoiled(name, large(2048, batch=1, dtype=torch.float16))


def test_a_sample_that_is_filled_everywhere():
    keep = on_gpu(padding([900, 0], 2048))
    got, doubts = check_in_eight_bits(masked_by(lambda i, j, keep: keep, -3e4), (*large(2048), keep))
    assert not doubts[0].any() and got.isfinite().all()


def test_many_keys_are_summed_without_loss():
    """Tensor cores alone would drop the last bits of each addition, and shrink the output."""
    q, k, v = large(256, 2**16, batch=1)
    got, _ = check_in_eight_bits(dense, (q, k, v := v + 4))
    assert float(got.float().mean() / v.float().mean()) == pytest.approx(1, abs=0.003)


def test_new_lengths():
    rewritten = in_eight_bits(causal := masked_by(lambda i, j: j <= i), dynamic=True)
    for length in (1500, 2048, 777):
        check_in_eight_bits(causal, large(length), rewritten)


@pytest.mark.parametrize("faster", [judging.EIGHT_BITS, judging.HALF])
def test_sdpa_in_a_cuda_graph_follows_the_clock(faster, monkeypatch):
    def race(question, candidates, device):
        assert real(question, candidates, device) in candidates
        return faster

    def judge(self, inputs):
        calls.append(None)
        return real_judge(self, inputs)

    real, real_judge, calls = judging.timings.fastest, judging.Judge.__call__, []
    monkeypatch.setattr(judging.Judge, "__call__", judge)
    monkeypatch.setattr(judging.timings, "fastest", race)
    options = {"precision": "8bit", "strict": True, "triton.cudagraphs": True}
    fn = torch.compile(
        lambda *x: F.scaled_dot_product_attention(*x, scale=0.25), backend="attnrewrite", options=options
    )
    with attnrewrite.record() as report, torch.no_grad():
        for _ in range(5):
            args = large(2048)
            error = error_of(fn(*args), dense(*(x.float() for x in args)))
            assert 0.02 < error < USUAL_ERROR if faster == judging.EIGHT_BITS else error < 0.01
    assert len(calls) < 5 and bool(report.precisions[0].objection) == (faster == judging.HALF)


def test_a_small_direct_call_stays_exact():
    args = [x.transpose(1, 2) for x in large(300)]
    with attnrewrite.record() as report:
        assert torch.equal(functional.attention(*args, precision="8bit"), functional.attention(*args))
    assert report.precisions[0].objection == judging.TOO_SMALL
