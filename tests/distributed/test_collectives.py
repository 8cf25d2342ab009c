"""Without `force`, a rank that runs eagerly and one that runs compiled make the same collectives."""

from collections import Counter

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard

from attnrewrite.capture.dtensors import noting_collectives
from tests.distributed import ranks
from tests.distributed.sharded import ALL, BATCH, HEADS, TOKENS, beside, causal, check, counting, scores, spread
from tests.helpers import INF, compiled, padding, qkv


def padded(q, k, v, keep):
    return scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v


def biased(q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


def check_fused(fn, args, placements):
    """Runs both ranks compiled, and then one of them eagerly."""
    ours = compiled(fn, force=False, compiler="aot_eager")
    (site,), _ = check(fn, args, placements, rewritten=ours)
    assert site.rewritten, site.reason
    check(fn, args, placements, rewritten=(fn, ours)[dist.get_rank()])


def check_left_alone(fn, args, placements):
    (site,), ours = check(fn, args, placements, force=False)
    assert not site.rewritten and "`force`" in site.advice, site.reason
    theirs = Counter()
    check(fn, args, placements, rewritten=torch.compile(fn, backend=counting(theirs)))
    assert ours == theirs


def case_batch():
    check_fused(padded, (*qkv(batch=4), padding([3, 24, 9, 17], 24)), [BATCH] * 3 + [ALL])


def case_batch_with_a_replicated_learned_bias():
    check_fused(biased, (*qkv(), torch.randn(1, 4, 24, 24)), [BATCH] * 3 + [ALL])


def case_heads():
    check_fused(causal, qkv(batch=1), [HEADS] * 3)
    check_fused(causal, qkv(kv_heads=1, batch=1), [HEADS, ALL, ALL])


def case_heads_with_a_learned_bias():
    check_fused(biased, (*qkv(batch=1), torch.randn(1, 4, 24, 24)), [HEADS] * 4)


def case_steps_in_place():
    def f(q, k, v):
        s = scores(q, k)
        s.masked_fill_(beside(torch.ones(s.shape[-2:], dtype=torch.bool).triu(1), q), -INF)
        return F.softmax(s, -1, dtype=q.dtype).type_as(s) @ v

    check_fused(f, qkv(), [BATCH] * 3)


def case_tokens_with_keys_that_the_code_gathers():
    def f(q, k, v):
        return causal(q, *(x.redistribute(placements=[ALL]) if hasattr(x, "placements") else x for x in (k, v)))

    check_fused(f, qkv(128, batch=1), [TOKENS] * 3)


def case_tokens():
    check_left_alone(causal, qkv(128, batch=1), [TOKENS] * 3)


def case_a_mask_that_has_to_be_gathered():
    def f(q, k, v, ids):
        return padded(q, k, v, ids[:, None, :, None] == ids[:, None, None, :])

    check_left_alone(f, (*qkv(), torch.arange(48).view(2, 24) // 7), [TOKENS, ALL, ALL, Shard(1)])


def case_a_gradient_that_would_be_placed_otherwise():
    check_left_alone(biased, (*qkv(batch=1), torch.randn(1, 4, 24, 24)), [HEADS] * 3 + [ALL])


def case_implicit_collectives_are_seen():
    q, k, _ = (spread(x, TOKENS) for x in qkv())
    with noting_collectives() as collectives:
        scores(q, k)
    assert collectives


def case_one_rank_reaches_the_recompile_limit():
    def f(q, k, v, name):
        return causal(q, k, v).to_local() * len(name)

    ours, args = compiled(f, force=False, compiler="aot_eager"), qkv(128, batch=1)
    want = causal(*args).chunk(2, 2)[dist.get_rank()]
    with torch._dynamo.config.patch(recompile_limit=2):
        for name in "abc" if dist.get_rank() else "aaa":
            out = ours(*(spread(x, TOKENS).requires_grad_() for x in args), name)
            out.sum().backward()
            torch.testing.assert_close(out, want)


failures, test_case = ranks.tests_for(__name__, 2)
