"""An `einsum` of three or four operands."""

import pytest
import torch

from tests.helpers import check, check_fused, grid, qkv, scores


def decay(q, k):
    i, j = grid(q, k)
    return torch.where(i >= j, (-0.1 * (i - j)).exp(), 0).to(q.dtype).expand(q.size(1), -1, -1)


TAKEN = {
    "decayed_scores": lambda q, k, v, g: torch.einsum("bhid,bhjd,hij->bhij", q, k, decay(q, k)) @ v,
    "factor_first": lambda q, k, v, g: torch.einsum("hij,bhid,bhjd->bhij", g, q, k).softmax(-1) @ v,
    "temperatures": lambda q, k, v, g: torch.einsum("bhid,bhjd,h->bhij", q, k, g[:, 0, 0]).softmax(-1) @ v,
    "gated_weights": lambda q, k, v, g: torch.einsum("bhij,hij,bhje->bihe", scores(q, k).softmax(-1), g, v).flatten(2),
    "all_in_one": lambda q, k, v, g: torch.einsum("bhid,bhjd,hij,bhje->bihe", q, k, decay(q, k), v),
    "ellipsis": lambda q, k, v, g: torch.einsum("...id,...jd,...ij,...je->...ie", q, k, g, v),
    "a_number": lambda q, k, v, g: torch.einsum("bhid,bhjd,->bhij", q, k, g[0, 0, 0]).softmax(-1) @ v,
    "no_factor": lambda q, k, v, g: torch.einsum("bhid,bhjd,bhje->bhie", q, k, v),
}
LOOK_ALIKES = {
    "a_factor_for_each_feature": lambda q, k, v, g: (
        torch.einsum("bhid,bhjd,ijd->bhij", q, k, g[0, ..., None].expand(-1, -1, 16)).softmax(-1) @ v
    ),
    "a_diagonal": lambda q, k, v, g: torch.einsum("bhid,bhjd,hii->bhij", q, k, g).softmax(-1) @ v,
    "heads_that_mix": lambda q, k, v, g: torch.einsum("bhid,bhjd,hg->bgij", q, k, g[:, 0, :4]).softmax(-1) @ v,
    "scores_returned": lambda q, k, v, g: ((s := torch.einsum("bhid,bhjd,hij->bhij", q, k, g)) @ v, s),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", TAKEN)
def test_spellings(name, dtype):
    check_fused(TAKEN[name], *(x.to(dtype) for x in (*qkv(40), torch.randn(4, 40, 40))))


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    assert not any(site.rewritten for site in check(LOOK_ALIKES[name], *qkv(40), torch.randn(4, 40, 40)))


def test_lengths_that_vary():
    check_fused(TAKEN["all_in_one"], *qkv(40), None, dynamic=True, kernel="scan")


def test_float16_keeps_the_order_that_does_not_overflow():
    def attention(q, k, v, small, a, b):
        return (scores(q, k) + torch.einsum("bhid,h,bhjd->bhij", a, small, b)).softmax(-1) @ v

    a, b, _ = qkv(40)
    args = [x.half() for x in (*qkv(40), torch.full((4,), 2.0**-16), 150 * a, 150 * b)]
    assert (args[4] @ args[5].mT).isinf().any()
    check_fused(attention, *args, train=False)
