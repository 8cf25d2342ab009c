"""Attention on a mesh of two dimensions, in four processes."""

import sys

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

from tests.distributed import ranks
from tests.distributed.sharded import beside, causal, check_fused, scores
from tests.helpers import INF, grid, qkv

ALL, BATCH, HEADS, TOKENS = Replicate(), Shard(0), Shard(1), Shard(2)
GATHERS_KEYS = {"all_gather_into_tensor": 2, "reduce_scatter_tensor": 2}


def by_place(q, k, v):
    """No two ranks have the same mask."""
    (i, j), h, b = grid(q, k), torch.arange(q.size(1))[:, None, None], torch.arange(q.size(0)).view(-1, 1, 1, 1)
    return scores(q, k).masked_fill(beside((j > i) | (i - j > 2 * h + 5 * b), q), -INF).softmax(-1) @ v


def case_batch_and_heads():
    site = check_fused(by_place, qkv(), [(BATCH, HEADS)] * 3, "of the batch and the heads", mesh=(2, 2))
    assert site.shape == (1, 2, 24, 24)


def case_heads_and_tokens():
    check_fused(by_place, qkv(batch=1), [(HEADS, TOKENS)] * 3, "heads and the queries", GATHERS_KEYS, mesh=(2, 2))


def case_tokens_beside_replicas():
    check_fused(causal, qkv(), [(ALL, TOKENS)] * 3, "of the queries", GATHERS_KEYS, mesh=(2, 2))


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return ranks.run(sys.modules[__name__], 4, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", ranks.cases_of(sys.modules[__name__]))
def test_case(case, failures):
    assert not failures[case], failures[case]
