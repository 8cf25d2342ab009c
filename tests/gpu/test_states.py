"""The mergeable state, and the identities that rest on it, at sizes for each scheme."""

import pytest
import torch

from tests.gpu.watching import expecting
from tests.helpers import INF, check_fused, grid, qkv
from tests.patterns.algebra import IN_CHUNKS, SOFTMAXES, STATES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
SHAPES = {
    "hopper": {"n": 1500, "dim": 128},
    "plain": {"n": 300, "dim": 64},
    "split": {"n": 3, "m": 2000, "dim": 64},
    "pooled": {"n": 49, "dim": 32},
    "wide": {"n": 200, "dim": 512},
}


def tokens(dtype, **shape):
    return [x.to("cuda", dtype) for x in qkv(**shape)]


def scaled(q, k):
    return q @ k.mT * q.size(3) ** -0.5


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("largest_of_each_head", torch.float16), ("whole_state_with_a_detached_maximum", torch.bfloat16)],
)
@pytest.mark.parametrize("scheme", SHAPES)
def test_each_scheme_gives_the_state(scheme, name, dtype):
    """The scores rise along the keys, so that a peak which lags would show."""
    q, k, v = tokens(dtype, **SHAPES[scheme])
    k *= torch.linspace(0.5, 2, k.size(2), device="cuda")[:, None]
    with expecting({scheme}):
        check_fused(lambda q, k, v: STATES[name](scaled(q, k), v), q, k, v, kernel="triton", compiler="aot_eager")


@pytest.mark.parametrize("name", ["running", "stacked_with_live_maxima", "joined"])
def test_chunks_of_keys_with_rows_of_fills(name):
    def attention(q, k, v, keep):
        return IN_CHUNKS[name](lambda keys: scaled(q, k[:, :, keys]).masked_fill(~keep[..., keys], -1e9), v, 2100)

    keep = torch.arange(3000, device="cuda") < torch.tensor([2500, 0], device="cuda").view(2, 1, 1, 1)
    args = *tokens(torch.bfloat16, n=1100, m=3000, dim=64), keep
    check_fused(attention, *args, count=2, kernel="triton", compiler="inductor")


@pytest.mark.parametrize("name", ["afterwards_with_an_epsilon", "plus_one", "zero_column"])
def test_softmaxes_in_disguise(name):
    def attention(q, k, v):
        i, j = grid(q, k)
        return SOFTMAXES[name](scaled(q, k).masked_fill(j > i, -INF), v)

    check_fused(attention, *tokens(torch.bfloat16, n=1500, dim=64), compiler="aot_eager")
