"""Programs that look for the NaN of a row without keys, and so have a finite result."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import INF, check_fused, grid, padding, qkv, scores

KEEP = padding([20, 0], 24)


def with_sink(q, k, v, keep):
    masked = scores(q, k).masked_fill(~keep, -INF)
    return torch.cat([masked, q.new_zeros(*q.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


ATTENTIONS = {
    "filled": lambda q, k, v, keep: scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v,
    "added": lambda q, k, v, keep: (scores(q, k) + keep.float().log()).softmax(-1) @ v,
    "earlier": lambda q, k, v, keep: scores(q, k).masked_fill(torch.le(*grid(q, k)), -INF).softmax(-1) @ v,
    "finite fill": lambda q, k, v, keep: scores(q, k).masked_fill(~keep, -1e4).softmax(-1) @ v,
    "sdpa": F.scaled_dot_product_attention,
    "sink": with_sink,
}
MENDS = {
    "isnan": lambda out, x: torch.where(out.isnan(), x, out),
    "isfinite": lambda out, x: torch.where(torch.isfinite(out), out, x),
    "unequal": lambda out, x: torch.where(out != out, x, out),
    "residual": lambda out, x: (out + x).nan_to_num(),
    "in place": lambda out, x: (out + x).nan_to_num_(1.0),
    "mean": lambda out, x: out.nanmean((0, 2)),
}


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_each_kind_of_row(attention, train):
    check_fused(lambda q, *rest: MENDS["isnan"](ATTENTIONS[attention](q, *rest), q), *qkv(), KEEP, train=train)


@pytest.mark.parametrize("mend", MENDS)
def test_each_way_to_look(mend):
    check_fused(lambda q, *rest: MENDS[mend](ATTENTIONS["filled"](q, *rest), q), *qkv(), KEEP, train=False)


def test_a_jagged_sequence_without_keys():
    def fn(q, k, v, offsets):
        at = torch.arange(24)
        rows, keep = (offsets[:-1, None] + at).clamp(max=len(k) - 1), at < offsets.diff()[:, None]
        out = ATTENTIONS["filled"](q, k[rows].transpose(1, 2), v[rows].transpose(1, 2), keep[:, None, None])
        return MENDS["isnan"](out, q)

    check_fused(fn, qkv()[0], *torch.randn(2, 20, 4, 16), torch.tensor([0, 20, 20]), train=False)
