"""One row with huge scores among ordinary ones, which the kernels for the gradient of the keys must notice."""

import pytest
import torch

from tests.helpers import INF, compiled, grid, needs_triton, qkv, results
from tests.kernels.test_large_scores import assert_right_to_rounding, scaled, tied

HIDDEN = {
    "causal": lambda i, j: j > i,
    "blocks": lambda i, j: j // 96 > i // 96,
    "rows_without_keys": lambda i, j: j > i - 3,
}


@needs_triton
@pytest.mark.parametrize(
    ("length", "heads", "dim"),
    [(192, 1, 24), *(pytest.param(1536, 16, dim, marks=pytest.mark.gpu) for dim in (64, 128))],
)
@pytest.mark.parametrize("name", HIDDEN)
def test_in_the_first_of_two_heads_that_share_their_keys(name, length, heads, dim):
    def fn(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        mask = ~HIDDEN[name](*grid(q, k))
        if name == "rows_without_keys":
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return scaled(q, k).masked_fill(~mask, -INF).softmax(-1) @ v

    huge, k, v = tied(length, length, dim, 2048, torch.float16, heads)
    q = (qkv(length, dim=dim, heads=2 * heads, batch=1)[0] / 2048).to(k)
    q[:, ::2, -2] = huge[:, :, -2]
    got, exact = results(compiled(fn, kernel="triton"), [q, k, v], True), results(fn, [q, k, v], True, torch.float64)
    assert_right_to_rounding(got, exact)
    for ours, true in zip(got[2:], exact[2:], strict=True):  # each key by itself, as few meet the huge row
        assert (ours - true).norm(dim=-1).max() <= 0.01 * true.norm(dim=-1).max()
