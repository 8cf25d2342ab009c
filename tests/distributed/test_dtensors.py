"""Attention on DTensors, in two processes."""

import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils.checkpoint import checkpoint

from tests.distributed import ranks
from tests.distributed.sharded import (
    ALL,
    BATCH,
    GATHERS_KEYS,
    HEADS,
    TOKENS,
    beside,
    causal,
    check,
    check_fused,
    scores,
    spread,
)
from tests.helpers import INF, compiled, grid, padding, qkv

SEQUENCES = 1 if torch.__version__ < "2.13" else 2  # older DTensors cannot multiply more, if the heads are sharded


def padded(q, k, v, keep):
    return scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v


def biased(q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


def case_batch():
    site = check_fused(padded, (*qkv(batch=4), padding([3, 24, 9, 17], 24)), [BATCH] * 4, "of the batch")
    assert site.shape == (2, 4, 24, 24)


def case_batch_with_a_replicated_mask():
    check_fused(padded, (*qkv(batch=4), padding([3, 24, 9, 17], 24)), [BATCH] * 3 + [ALL], "of the batch")


def case_heads():
    site = check_fused(causal, qkv(batch=SEQUENCES), [HEADS] * 3, "of the heads")
    assert site.mask == "causal" and site.shape == (SEQUENCES, 2, 24, 24)


def case_heads_with_a_learned_bias():
    for place in (HEADS, ALL):
        check_fused(biased, (*qkv(batch=1), torch.randn(1, 4, 24, 24)), [HEADS] * 3 + [place], "of the heads")


def case_a_mask_that_depends_on_the_head():
    def f(q, k, v):
        (i, j), h = grid(q, k), torch.arange(4)[:, None, None]
        return scores(q, k).masked_fill(beside((j > i) | (i - j > 3 * h), q), -INF).softmax(-1) @ v

    check_fused(f, qkv(batch=1), [HEADS] * 3, "of the heads")


def case_grouped_heads():
    def f(q, k, v):
        return causal(q, *(x[:, :, None].expand(1, 2, 3, 24, 16).reshape(q.shape) for x in (k, v)))

    check_fused(f, qkv(heads=6, kv_heads=2, batch=1), [HEADS] * 3, "of the heads")


def case_one_key_head_for_all():
    check_fused(causal, qkv(kv_heads=1, batch=1), [HEADS, ALL, ALL], "of the heads")


def case_tokens():
    site = check_fused(causal, qkv(), [TOKENS] * 3, "of the queries", GATHERS_KEYS)
    assert site.shape == (2, 4, 12, 24)


def case_tokens_on_each_kernel():
    for kernel in ("cpp", "tiled", "sdpa"):
        site = check_fused(causal, qkv(), [TOKENS] * 3, "of the queries", GATHERS_KEYS, kernel=kernel)
        assert site.kernel == kernel


def case_uneven_tokens():
    def f(q, k, v):
        i, j = grid(q, k)
        weights = torch.einsum("bhid,bhjd->bhij", q, k).masked_fill(beside((j > i) | (i - j > 5), q), -INF).softmax(-1)
        return torch.einsum("bhij,bhjd->bhid", weights, v)

    check_fused(f, qkv(25, batch=1, heads=1), [TOKENS] * 3, "of the queries", GATHERS_KEYS)


def case_tokens_in_documents():
    def f(q, k, v, ids):
        return padded(q, k, v, ids[:, None, :, None] == ids[:, None, None, :])

    ids = torch.arange(48).view(2, 24) // 7
    collectives = GATHERS_KEYS | {"all_gather_into_tensor": 3}
    check_fused(f, (*qkv(), ids), [TOKENS] * 3 + [Shard(1)], "of the queries", collectives)


def case_tokens_with_a_sharded_bias():
    check_fused(biased, (*qkv(), torch.randn(1, 4, 24, 24)), [TOKENS] * 4, "of the queries", GATHERS_KEYS)


def case_changing_lengths():
    for place, part in ((TOKENS, "queries"), (BATCH, "batch")):
        rewritten = compiled(causal, compiler="aot_eager")
        sites = [check(causal, qkv(n), [place] * 3, rewritten=rewritten)[0] for n in (24, 28, 36)]
        assert all(site.rewritten and site.reason.endswith(part) for found in sites for site in found)
        assert sites[0] and sites[1]


def case_replicated():
    check_fused(causal, qkv(), [ALL] * 3, "computes all of it")


def case_implicit_replication():
    with implicit_replication():
        check_fused(padded, (*qkv(), padding([3, 20], 24)), [BATCH] * 3 + [None], "of the batch", train=False)


def case_sharded_keys_are_not_gathered():
    (site,), _ = check(lambda q, k, v: scores(q, k).softmax(-1) @ v, qkv(1, 24, batch=1), [ALL, TOKENS, TOKENS])
    assert not site.rewritten and "would have to gather it" in site.reason


def case_surroundings():
    def f(q, k, v):
        s = scores(q, k)
        s.masked_fill_(beside(torch.ones(s.shape[-2:], dtype=torch.bool).triu(1), q), -INF)
        out = F.softmax(s, -1, dtype=q.dtype).type_as(s) @ v
        out *= 2
        return out.transpose(1, 2).reshape(2, 24, 64).to(s) + s.new_ones(())

    check_fused(f, qkv(), [BATCH] * 3, "of the batch")


def case_checkpoint():
    check_fused(lambda *xs: checkpoint(causal, *xs, use_reentrant=False), qkv(), [BATCH] * 3, "of the batch")


def case_a_checkpoint_with_dtensors_only_around_it():
    def f(*args):
        out = checkpoint(causal, *(x.to_local() for x in args), use_reentrant=False)
        return DTensor.from_local(out, args[0].device_mesh, [BATCH])

    check_fused(lambda *xs: f(*xs) if isinstance(xs[0], DTensor) else causal(*xs), qkv(), [BATCH] * 3, "")


def case_one_rank_lacks_the_kernel():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel = ("cpp", "npu")[dist.get_rank()]
        site = check_fused(causal, qkv(), [TOKENS] * 3, "of the queries", GATHERS_KEYS, kernel=kernel)
    assert site.kernel == ("cpp", "tiled")[dist.get_rank()]
    assert sum("runs `tiled` on this rank" in str(x.message) for x in caught) == dist.get_rank()


def case_verify_while_one_rank_compiles_alone():
    fn = compiled(lambda own, *args: (own.sum(), causal(*args))[1], verify=True)
    for step in range(2):
        check(causal, qkv(), [BATCH] * 3, rewritten=partial(fn, torch.ones(3 + step * dist.get_rank())))


def case_verify():
    check_fused(causal, qkv(), [TOKENS] * 3, "of the queries", compiler="eager", verify=True)


def case_inductor():
    check_fused(causal, qkv(), [TOKENS] * 3, "of the queries", compiler="inductor")


def case_each_shard_has_its_own_dropout():
    def f(q, v):
        return F.dropout(scores(q, q).softmax(-1), 0.5) @ v

    inputs = torch.zeros(2, 2, 32, 16), torch.eye(32).repeat(2, 2, 1, 1)
    for place in (BATCH, ALL):
        out = compiled(f)(*(spread(x, place) for x in inputs)).to_local()
        parts = [torch.empty_like(out) for _ in range(2)]
        dist.all_gather(parts, out.contiguous())
        assert 0.4 < (out == 0).float().mean() < 0.6 and torch.equal(*parts) == (place is ALL)


failures, test_case = ranks.tests_for(__name__, 2)
