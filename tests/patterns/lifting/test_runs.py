"""Frozen masks of packed documents, which `triton` runs as sequences."""

import pytest
import torch

from tests.helpers import INF, TRITON_DEVICE, check_fused, grid, needs_triton, noting_passes, qkv, scores

pytestmark = needs_triton
N = 390
IDS = torch.tensor([7] * 70 + [2**40] + [0] * (N - 71), device=TRITON_DEVICE)
SAME = IDS[:, None] == IDS
RETURNING = torch.tensor([1] * 130 + [2] * 130 + [1] * 130, device=TRITON_DEVICE)
TINY = torch.arange(N, device=TRITON_DEVICE) // 9
CAUSAL, WITH_A_HOLE = SAME.tril(), SAME.clone()
WITH_A_HOLE[150, 90] = False


def softmax(keep, fill=-INF):
    return lambda s, i, j: s.masked_fill(~keep(i, j), fill).softmax(-1)


WITH_RUNS = {
    "ids": softmax(lambda i, j: IDS[:, None] == IDS),
    "causal ids": softmax(lambda i, j: (IDS[:, None] == IDS) & (j <= i), -1e38),
    "window": softmax(lambda i, j: SAME & ((i - j).abs() < 40)),
    "stored triangles": softmax(lambda i, j: CAUSAL),
    "silu": lambda s, i, j: torch.nn.functional.silu(s) * SAME,
}
WITHOUT_RUNS = {
    "an id that returns": softmax(lambda i, j: RETURNING[:, None] == RETURNING),
    "short documents": softmax(lambda i, j: TINY[:, None] == TINY),
    "a hole": softmax(lambda i, j: WITH_A_HOLE),
    "a fill within reach": softmax(lambda i, j: SAME, -1e4),
    "a bias by position": lambda s, i, j: (s + j / 100 * (i % 2)).masked_fill(~SAME, -INF).softmax(-1),
}


def runs_as_sequences(weigh, batch=1):
    args = [x.to(TRITON_DEVICE) for x in qkv(N, heads=1, batch=batch)]
    with noting_passes() as passes:
        site = check_fused(
            lambda q, k, v: weigh(scores(q, k), *grid(q, k)) @ v, *args, frozen_masks=True, kernel="triton"
        )
    packed = "packed sequences" in site.reason
    assert {bool(x.problem.spec.jagged) for x in passes} == {packed}
    return packed


@pytest.mark.parametrize("name", WITH_RUNS)
def test_documents_run_as_sequences(name):
    assert runs_as_sequences(WITH_RUNS[name])


@pytest.mark.parametrize("name", WITHOUT_RUNS)
def test_look_alikes_keep_their_tile_map(name):
    assert not runs_as_sequences(WITHOUT_RUNS[name])


def test_a_batch_keeps_its_tile_map():
    assert not runs_as_sequences(WITH_RUNS["ids"], batch=2)
