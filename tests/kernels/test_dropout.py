"""With the identity for V, the output is the weights, which shows what was dropped."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import attnrewrite
from tests.doubles import device_for, kernels
from tests.helpers import INF, TRITON_DEVICE, assert_within_contract, compiled, grid, needs_triton, qkv, results, scores

RATE, KEYS = 0.3, 96
KERNELS = pytest.mark.parametrize(
    ("kernel", "device"), [("cpp", "cpu"), ("tiled", "cpu"), pytest.param("triton", TRITON_DEVICE, marks=needs_triton)]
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


@kernels(["flash", "flash_attn_2", "npu"], real=["efficient"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_library_draws_by_the_seed_and_once_for_both_passes(kernel, real, checkpointed, monkeypatch):
    def window(q, k, v, drop=lambda weights: F.dropout(weights, RATE)):
        i, j = grid(q, k)
        return drop(scores(q, k).masked_fill((i - j).abs() > 60, -INF).softmax(-1)) @ v

    device = device_for(kernel, real, monkeypatch)
    args, draws = [x[:, :, :KEYS].half() for x in arguments(device)[:3]], []
    fn = (lambda *x: checkpoint(window, *x, use_reentrant=False)) if checkpointed else window
    for seed in (2, 1, 1):
        torch.manual_seed(seed)
        with attnrewrite.record() as report:
            torch._dynamo.reset()
            got = results(compiled(fn, kernel=kernel, compiler="aot_eager"), args, train=True)
        draws.append(got[0] != 0)
    assert report.sites[0].kernel == kernel and torch.equal(*draws[1:]) and not torch.equal(*draws[:2])
    assert abs(draws[0][:, :, 35:61].float().mean() - (1 - RATE)) < 0.02
    replayed = partial(window, drop=lambda weights: weights * draws[2] / (1 - RATE))
    assert_within_contract(got, results(replayed, args, True), results(replayed, args, True, torch.float32))
