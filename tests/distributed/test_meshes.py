"""Attention on a mesh of two dimensions, in four processes."""

import torch

from tests.distributed import ranks
from tests.distributed.sharded import ALL, BATCH, GATHERS_KEYS, HEADS, TOKENS, beside, causal, check_fused
from tests.helpers import INF, grid, qkv


def by_place(q, k, v):
    """No two ranks have the same mask. Dynamo cannot trace a matmul that is sharded on both batch and heads."""
    (i, j), h, b = grid(q, k), torch.arange(q.size(1))[:, None, None], torch.arange(q.size(0)).view(-1, 1, 1, 1)
    scores = (q[:, :, :, None] * k[:, :, None]).sum(4)
    weights = scores.masked_fill(beside((j > i) | (i - j > 2 * h + 5 * b), q), -INF).softmax(-1)
    return (weights[..., None] * v[:, :, None]).sum(3)


def case_batch_and_heads():
    site = check_fused(by_place, qkv(), [(BATCH, HEADS)] * 3, "of the batch and the heads", mesh=(2, 2))
    assert site.shape == (1, 2, 24, 24)


def case_heads_and_tokens():
    check_fused(by_place, qkv(batch=1), [(HEADS, TOKENS)] * 3, "heads and the queries", GATHERS_KEYS, mesh=(2, 2))


def case_tokens_beside_replicas():
    check_fused(causal, qkv(), [(ALL, TOKENS)] * 3, "of the queries", GATHERS_KEYS, mesh=(2, 2))


failures, test_case = ranks.tests_for(__name__, 4)
