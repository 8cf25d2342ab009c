"""Edits between the two passes on each GPU kernel, and the routes that CUDA graphs may and may not capture."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import attnrewrite
from tests.helpers import INF, compiled, padding, probe, qkv, scores
from tests.rewriting.test_edits import causal, gradients_after_edits, padded

pytestmark = pytest.mark.gpu


def scaled_first(q, k, v, keep):
    return ((q * 0.25) @ k.mT).masked_fill(~keep, -INF).softmax(-1) @ v


def gated(q, k, v, keep):
    return (F.silu(scores(q, k)) * keep.to(q.dtype) / 512) @ v


def operands(length):
    return [x.cuda().bfloat16() for x in qkv(length, dim=64)]


def keep_of(length, last):
    return padding([length - 5, last], length).cuda()


def assert_near(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.float() - theirs).norm() < 3e-2 * theirs.norm()


def widened(args):
    return [x.float() if x.is_floating_point() else x for x in args]


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("kernel", ["sdpa", "triton"])
def test_an_edited_output(kernel, compiler):
    args = operands(512)
    got = gradients_after_edits(compiled(causal, kernel=kernel, compiler=compiler), args)
    assert_near(got, gradients_after_edits(causal, widened(args)))


@pytest.mark.parametrize("length", [48, 512])
@pytest.mark.parametrize(("fn", "edited"), [(padded, [3]), (gated, [3]), (scaled_first, [0, 3])])
def test_edited_inputs_also_in_replayed_calls(fn, edited, length):
    ours, args = compiled(fn, kernel="triton", compiler="inductor"), [*operands(length), keep_of(length, 20)]
    for _ in range(4):
        assert_near(gradients_after_edits(ours, args, edited), gradients_after_edits(fn, widened(args), edited))


@pytest.mark.parametrize("kernel", ["sdpa", "triton"])
def test_edits_under_cuda_graphs(kernel):
    ours = torch.compile(padded, backend="attnrewrite", options={"kernel": kernel, "triton.cudagraphs": True})
    counters.clear()
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        args = [*operands(512), keep_of(512, 20 + 100 * step)]
        assert_near(gradients_after_edits(ours, args, [3]), gradients_after_edits(padded, widened(args), [3]))
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_seed_that_the_host_reads_is_not_frozen():
    def fn(q, k, v):
        return F.dropout(scores(q, k).softmax(-1), 0.5) @ v

    ours = torch.compile(fn, backend="attnrewrite", options={"kernel": "tiled", "triton.cudagraphs": True})
    args, outputs = [x.requires_grad_() for x in operands(128)], []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        torch.autograd.grad(out := ours(*args), args, probe(out))
        outputs.append(out.detach().clone())
    assert not torch.equal(outputs[2], outputs[3])


def test_pairs_that_the_host_counts_are_not_frozen():
    ours = torch.compile(padded, backend="attnrewrite", options={"kernel": "csr", "triton.cudagraphs": True})
    for step in range(4):
        args = [*operands(128), keep_of(128, 10 + 30 * step)]
        with attnrewrite.record() as report:
            assert_near([ours(*args)], [padded(*widened(args))])
        assert report.sites[0].kernel == "csr"
