"""With the identity for V, the output is the weights, which shows what was dropped."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers import TRITON_DEVICE, assert_within_contract, compiled, needs_triton, qkv, results, scores

RATE, KEYS = 0.3, 96
KERNELS = pytest.mark.parametrize(
    ("kernel", "device"), [("tiled", "cpu"), pytest.param("triton", TRITON_DEVICE, marks=needs_triton)]
)


def attention(q, k, v, gate):
    return F.dropout(scores(q, k).softmax(-1) * gate, RATE) @ v


def arguments(device):
    q, k, _ = qkv(150, KEYS, heads=2)
    return [x.to(device) for x in (q, k, torch.eye(KEYS).repeat(2, 2, 1, 1), torch.rand(KEYS) + 0.5)]


@KERNELS
def test_draws_are_fair_independent_and_seeded(kernel, device):
    fn, args, draws = compiled(attention, kernel=kernel), arguments(device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(fn(*args) == 0)
    assert torch.equal(draws[0], draws[1])
    dropped = draws[0].float()
    sigma = dropped.numel() ** -0.5
    assert abs(dropped.mean() - RATE) < 2 * sigma
    others = [draws[2].float(), dropped.roll((1, 1), (2, 3)), *(dropped.roll(1, dim) for dim in range(4))]
    for other in others:
        assert torch.corrcoef(torch.stack([dropped.flatten(), other.flatten()]))[0, 1].abs() < 6 * sigma


@KERNELS
@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_use_the_same_draws(kernel, device, checkpointed):
    fn = (lambda *x: checkpoint(attention, *x, use_reentrant=False)) if checkpointed else attention
    args = arguments(device)
    got = results(compiled(fn, kernel=kernel, compiler="aot_eager"), args, train=True)

    def replayed(q, k, v, gate):
        return (scores(q, k).softmax(-1) * gate * (got[0] != 0) / (1 - RATE)) @ v

    assert_within_contract(got, results(replayed, args, True), results(replayed, args, True, torch.float64))
