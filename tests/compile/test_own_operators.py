"""The code that Inductor writes for our operators."""

from functools import partial

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from attnrewrite.compile import own_operators
from attnrewrite.runtime.faults import Rejected
from tests.helpers import TRITON_DEVICE, check_fused, compiled, needs_triton, noting_passes, padding, qkv, refusing
from tests.rewriting.test_edits import biased_args, biased_with_sinks, check_edits, padded


@pytest.fixture
def copies_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(own_operators, "is_on_a_gpu", lambda x: True)
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def code_of_checked_edits(fn, args, edited, dynamic=None):
    ours = compiled(fn, dynamic, compiler="inductor", kernel="tiled")
    return "".join(run_and_get_code(check_edits, fn, ours, args, edited)[1])


def test_both_passes_go_around_the_dispatcher():
    code = code_of_checked_edits(padded, (*qkv(), padding([20, 9], 24)), [3])
    assert code.count("= attnrewrite_operators.attention") == 2 and "= torch.ops.attnrewrite" not in code


@pytest.mark.parametrize("dynamic", [False, True])
def test_generated_copies_guard_against_edits(copies_as_on_a_gpu, dynamic):
    def fn(q, k, v, *rest):
        return biased_with_sinks(q * 2, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), *rest)

    q, k, v = qkv(kv_heads=2)
    args = q, k.transpose(1, 2).contiguous().transpose(1, 2), v, *biased_args()[3:]
    assert "snapshot(" not in code_of_checked_edits(fn, args, range(6), dynamic)


def test_a_broadcast_mask_is_not_written_out(copies_as_on_a_gpu):
    ours = compiled(padded, compiler="inductor", kernel="tiled")
    q, k, v = (x.requires_grad_() for x in qkv())
    keep = padding([20, 9], 24)
    out, codes = run_and_get_code(ours, q, k, v, keep.expand(2, 4, 24, 24))
    expected = torch.autograd.grad(padded(q, k, v, keep).sum(), q)
    keep.fill_(True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), expected, atol=2e-5, rtol=1e-4)
    assert "attnrewrite_operators.snapshot(" in codes[0]


@pytest.mark.parametrize("kernel", ["tiled", "cpp"])
def test_a_selective_checkpoint_sees_the_operator_and_not_its_steps(kernel):
    def policy(context, operator, *args, **kwargs):
        seen.add(str(operator))
        return CheckpointPolicy.MUST_SAVE

    def checkpointed(*args):
        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(ours, *args, use_reentrant=False, context_fn=contexts)

    seen, ours = set(), compiled(padded, compiler="inductor", kernel=kernel)
    check_fused(padded, *qkv(), padding([20, 9], 24), rewritten=checkpointed)
    assert "attnrewrite.attention.default" in seen and not any("mm" in name for name in seen)


def half_sinks():
    q, k, v, lengths, bias, sink = (x.to(TRITON_DEVICE) for x in biased_args())
    return q.half(), k.half(), v.half(), lengths, bias.half(), sink.half()


@needs_triton
@pytest.mark.parametrize("learned", [False, True])
def test_a_sink_is_cast_only_for_its_gradient(learned):
    def fn(q, k, v, lengths, bias, sink):
        return biased_with_sinks(q, k, v, lengths, bias, sink if learned else sink.detach())

    with noting_passes() as passes:
        check_fused(fn, *half_sinks(), kernel="triton")
    assert {x.problem.operands.sink.dtype for x in passes} == {torch.float32 if learned else torch.float16}


@needs_triton
def test_a_stand_in_takes_a_half_sink(monkeypatch):
    refusing(monkeypatch, lambda _: True, Rejected("too large"))
    with pytest.warns(match="too large"):
        check_fused(biased_with_sinks, *half_sinks(), train=False, kernel=["triton", "cpp", "tiled"], strict=False)
