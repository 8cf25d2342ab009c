"""The kernels in 8 bits against eager, and the rows that they leave to half precision."""

import pytest
import torch

from attnrewrite import functional
from tests.eight_bits.checks import check_in_eight_bits, error_of, in_eight_bits, noting_doubts, tokens, wide_case
from tests.helpers import INF, TRITON_DEVICE, assert_within_contract, needs_triton, padding, results, scores
from tests.kernels.cases import masked_by

pytestmark = [needs_triton, pytest.mark.filterwarnings("error:attnrewrite")]
CASES = ["dense", "causal_from_the_last_key", "rows_without_keys", "grouped_heads", "blocks_per_head", "cap", "sinks"]
CASES += ["causal_alibi", "learned_bias", "window_on_an_image", "documents", "learned_table_on_an_image"]


def dense(q, k, v):
    return scores(q, k).softmax(-1) @ v


@pytest.mark.parametrize("name", CASES)
def test_masks_and_biases(name):
    dtype = torch.bfloat16 if TRITON_DEVICE == "cuda" else torch.float16
    _, doubts = check_in_eight_bits(*wide_case(name, 64, dtype))
    assert not doubts.any()


def test_heads_that_fill_no_tile():
    assert not check_in_eight_bits(dense, tokens(40, 150, dim=72, value_dim=40))[1].any()


def test_a_common_part_of_the_keys_costs_no_precision():
    q, k, v = tokens(40, 150)
    assert not check_in_eight_bits(dense, (q, k + 20 * torch.randn_like(k[:, :, :1]), v))[1].any()


def test_a_long_tail_behind_one_large_weight_counts():
    """Each weight of the tail is 2^-20 of the first key's, which a single float8 scale would round to zero."""
    q, k, v = tokens(16, 512, heads=1)
    bias = torch.zeros_like(k[0, 0, :, 0])
    bias[0], v[:, :, :128], v[:, :, 128:] = 14.0, 0.0, 1000 + v[:, :, 128:]
    assert not check_in_eight_bits(lambda q, k, v, b: (scores(q, k) + b).softmax(-1) @ v, (q, k, v, bias))[1].any()


SPOILED = {  # the tensor, and what becomes of one of its tokens
    "an outlier among the keys": (1, lambda x: x * 200),
    "an outlier among the values": (2, lambda x: x * 5000),
    "an infinite value": (2, lambda x: x + INF),
    "NaN in a key": (1, lambda x: x + torch.nan),
    "a query that makes rounding decide": (0, lambda x: x * 300),
    "NaN in a query": (0, lambda x: x + torch.nan),
}


def check_spoiled(name, args):
    """The last head is spoiled."""
    which, spoil = SPOILED[name]
    args[which][:, -1, 30] = spoil(args[which][:, -1, 30])
    with noting_doubts() as doubts:
        (got,) = results(rewritten := in_eight_bits(dense), args, False)
    (eager,), (wide,), rows = results(dense, args, False), results(dense, args, False, torch.float32), doubts[0]
    assert rows[0, -1, 30] and not rows[:, :-1].any() and rows[0, -1].all() == bool(which)
    assert torch.equal(got.isfinite(), eager.isfinite())
    assert_within_contract([got[rows]], [eager[rows]], [wide[rows]])
    assert 0.01 < error_of(results(rewritten, args, False)[0][:, :-1], wide[:, :-1]) < 0.06


@pytest.mark.parametrize("name", SPOILED)
def test_rows_that_they_cannot_hold_run_in_half_precision(name):
    check_spoiled(name, tokens(40, 100))


@pytest.mark.parametrize(
    "logits", [lambda s, t: s * -0.25, lambda s, t: s * t, lambda s, t: (s / 4).clamp(-5e4, 5e4)], ids=range(3)
)
def test_coarse_rows_are_found_under_any_slope(logits):
    q, k, v = tokens(20, heads=1)
    q[:, :, 7] *= 300
    with noting_doubts() as doubts:
        in_eight_bits(lambda q, k, v, t: logits(q @ k.mT, t).softmax(-1) @ v)(q, k, v, q.new_tensor([0.25]))
    assert doubts[0].flatten().nonzero().tolist() == [[7]]


def test_garbage_behind_a_mask_changes_nothing():
    q, k, v = tokens(40, 200)
    k[:, 0, 150:], k[:, 1, 150:], v[:, :, 150:] = torch.nan, 3e4, -3e4
    got, _ = check_in_eight_bits(masked_by(lambda i, j, keep: keep), (q, k, v, padding([150], 200).to(q.device)))
    assert got.isfinite().all()


def test_a_mask_holds_where_the_scores_are_tiny():
    """A mask lowers the bare products, which count for least here."""
    q, k, v = tokens(40, 200)
    v[:, :, 150:] += 10
    args = q / 1000, k / 1000, v, padding([150], 200).to(q.device)
    assert not check_in_eight_bits(masked_by(lambda i, j, keep: keep), args)[1].any()


def test_rows_that_are_filled_everywhere_take_the_average():
    got, _ = check_in_eight_bits(*(case := wide_case("finite_fill_on_an_empty_batch", 64, torch.float16)))
    assert error_of(got[1], case[1][2][1].float().mean(1, keepdim=True).expand_as(got[1])) < 0.06


def test_the_logsumexp(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    q, k, v = tokens(70, 40)
    given = [x.transpose(1, 2) for x in (q, k, v)]
    _, lse = functional.attention(*given, scale=0.25, causal=True, return_lse=True, precision="8bit")
    keep = torch.ones(70, 40, dtype=torch.bool, device=q.device).tril(-30)
    wanted = scores(q.float(), k.float()).masked_fill(~keep, -INF).logsumexp(-1)
    torch.testing.assert_close(lse.transpose(1, 2), wanted, atol=0.08, rtol=0)
