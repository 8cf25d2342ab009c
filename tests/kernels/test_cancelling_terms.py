"""Masks with huge terms, which cancel or fill a row. Added in any other order, they would spoil the scores."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import TRITON_DEVICE, check_fused, compiled, needs_triton, padding, qkv, scores

N = 140  # enough for full tiles


def same_segment(q, ids):
    hot = F.one_hot(ids, 3).to(q.dtype)
    return hot @ hot.mT


def mask_first(spell):
    """The mask's product comes first in the graph, and so may be read as `q . k`."""

    def logits(q, k, ids, keep, huge):
        bias = spell(same_segment(q, ids), huge)
        return scores(q, k) + bias

    return logits


LOGITS = {
    "scaled_difference": mask_first(lambda same, huge: (same - 1) * huge),
    "difference_of_scaled": mask_first(lambda same, huge: same * huge - huge),
    "negative_gain": mask_first(lambda same, huge: same * -huge * -1 + -huge),
    "scaled_together": lambda q, k, ids, keep, huge: (q @ k.mT + (same_segment(q, ids) - 1) * huge) / 4,
    "mask_last": lambda q, k, ids, keep, huge: scores(q, k) + (same_segment(q, ids) * huge - huge),
    "product_beside_padding": lambda q, k, ids, keep, huge: (
        scores(q, k) + (same_segment(q, ids) * huge - huge) + torch.where(keep, 0.0, -1e4)
    ),
}


@pytest.mark.parametrize("kernel", [None, "cpp", "tiled", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize(("name", "huge"), [*((name, 2.0**30) for name in LOGITS), ("scaled_difference", 1e4)])
def test_the_scores_keep_their_digits(name, huge, kernel):
    def f(q, k, v, ids, keep):
        return LOGITS[name](q, k, ids, keep, huge).softmax(-1) @ v

    args = *qkv(N, heads=2, batch=1), torch.arange(N).view(1, 1, N) % 3, padding([N - 5], N)
    options = {"kernel": kernel} if kernel else {}
    check_fused(f, *(x.to(TRITON_DEVICE if kernel == "triton" else "cpu") for x in args), **options)


STEPS = {
    "bias_then_mask": lambda q, k, bias, mask: scores(q, k) + bias + mask,
    "scaled_with_the_mask": lambda q, k, bias, mask: (q @ k.mT + mask) * 0.3,
    "beside_a_true_mask": lambda q, k, bias, mask: (scores(q, k) + bias + mask).masked_fill(bias > 3, -torch.inf),
}


@pytest.mark.parametrize("kernel", ["sdpa", "cpp", "tiled"])
@pytest.mark.parametrize("fill", [-1e4, -6e4])
@pytest.mark.parametrize("name", STEPS)
def test_a_row_of_added_fills_is_rounded_as_in_eager(name, fill, kernel):
    """With so few keys, an error that is as large as eager's but not the same often passes twice eager's."""

    def f(q, k, v, bias, mask):
        return STEPS[name](q, k, bias, mask).softmax(-1) @ v

    fused, mask = compiled(f, kernel=kernel), torch.tensor([0, fill, 0, 0]).view(4, 1).repeat(1, 4)
    for _ in range(40):
        check_fused(f, *qkv(4, heads=1, batch=1, dim=4), torch.randn(4, 4), mask, rewritten=fused, train=False)
