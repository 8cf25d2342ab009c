"""Whatever eager lets a caller edit between the forward and the backward pass, we do too."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import attnrewrite
from attnrewrite import functional
from attnrewrite.runtime.faults import Rejected
from tests.helpers import (
    INF,
    TRITON_DEVICE,
    compiled,
    grid,
    needs_triton,
    padding,
    probe,
    qkv,
    refusing,
    scores,
)
from tests.offline.models import Wrapped

KERNELS = ["sdpa", "cpp", "tiled", pytest.param("triton", marks=needs_triton)]
COMPILERS = ["eager", "aot_eager", "inductor"]


def gradients_after_edits(fn, args, edited=(), outputs=True):
    """Overwrites the arguments at these places, and adds to the outputs in place."""

    def own(x):
        return x.detach().clone().requires_grad_(x.is_floating_point())

    leaves = list(map(own, args))
    args = [x * 1 if x.requires_grad else x for x in leaves]
    results = tree_leaves(fn(*args))
    for result in results if outputs else ():
        result += 3
    with torch.no_grad():
        for n in edited:
            args[n].copy_(args[n].flip(-1) if args[n].ndim > 1 or args[n].is_floating_point() else 0)
    return torch.autograd.grad(results[0], [x for x in leaves if x.requires_grad], probe(results[0]))


def check_edits(fn, ours, args, edited=(), outputs=True):
    with attnrewrite.record() as report:
        got = gradients_after_edits(ours, args, edited, outputs)
    assert all(site.rewritten for site in report.sites)
    torch.testing.assert_close(got, gradients_after_edits(fn, args, edited, outputs), atol=2e-5, rtol=1e-4)


def dense(q, k, v):
    return scores(q, k).softmax(-1) @ v


def causal(q, k, v):
    i, j = grid(q, k)
    return scores(q, k).masked_fill(j > i, -INF).softmax(-1) @ v


def padded(q, k, v, keep):
    return scores(q, k).masked_fill(keep == 0, -INF).softmax(-1) @ v


def padded_args():
    return (*qkv(), padding([20, 9], 24))


def biased_with_sinks(q, k, v, lengths, bias, sink):
    logits = (scores(q, k) + bias).masked_fill(grid(q, k)[1] >= lengths[:, None, None, None], -INF)
    return torch.cat([logits, sink.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


def biased_args():
    return (*qkv(), torch.tensor([20, 9]), torch.randn(4, 24, 24), torch.randn(4))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_output_and_the_mask(kernel, compiler):
    args = [x.to(TRITON_DEVICE if kernel == "triton" else "cpu") for x in (*qkv(70), padding([66, 9], 70))]
    check_edits(padded, compiled(padded, kernel=kernel, compiler=compiler), args, edited=[3])


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_output_of_a_direct_sdpa_call(compiler):
    check_edits(causal, compiled(causal, kernel="sdpa", compiler=compiler), qkv())


ENDINGS = {
    "a view": lambda out: out.transpose(1, 2).reshape(2, 24, 64),
    "a slice": lambda out: out[:, :, 3:],
    "a clone": lambda out: out.clone(),
    "no dropout": lambda out: F.dropout(out, 0.0) * 1.0 + torch.zeros_like(out),
    "a wider dtype and back": lambda out: out.double().float(),
    "a new tensor": lambda out: torch.empty_like(out).copy_(out),
    "a second output": lambda out: (out.sin(), out),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_outputs_that_inductor_does_not_copy(ending):
    def fn(q, k, v):
        out = ENDINGS[ending](dense(q, k, v))
        return (out[1] + 1, out[1]) if isinstance(out, tuple) else out

    check_edits(fn, compiled(fn, compiler="inductor"), qkv())


@pytest.mark.parametrize("compiler", COMPILERS)
def test_lengths_biases_and_sinks(compiler):
    check_edits(biased_with_sinks, compiled(biased_with_sinks, compiler=compiler), biased_args(), edited=[3, 4, 5])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_operands_of_which_eager_keeps_a_copy(compiler, dynamic):
    def fn(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return ((q * 0.25) @ k.mT).softmax(-1) @ v

    check_edits(fn, compiled(fn, dynamic, compiler=compiler), qkv(kv_heads=2), edited=[0, 1, 2])


def test_operands_whose_clone_inductor_drops():
    def fn(q, k, v):
        return dense(q.clone(), F.dropout(k, 0.0) * 1.0, v.clone()[:, :, :])

    check_edits(fn, compiled(fn, compiler="inductor"), qkv(), edited=[0, 1, 2])


def test_operands_that_a_product_has_to_rearrange():
    def fn(*args):
        return dense(*(x.transpose(1, 2) for x in args))

    check_edits(fn, compiled(fn, compiler="aot_eager"), qkv(), edited=[0, 1, 2])


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_operands_and_a_bias_that_are_also_returned(compiler):
    def fn(x, v, table):
        q, bias = x.cumsum(-1), table.cumsum(-1)
        return ((q / 16) @ x.mT + bias).softmax(-1) @ v, q, bias

    check_edits(fn, compiled(fn, compiler=compiler), (*qkv()[:2], torch.randn(24, 24)))


def test_a_mask_that_the_graph_edits_between_two_layers():
    def fn(q, k, v, keep):
        out = padded(q, k, v, keep)
        keep[..., 5:] = False
        return padded(out, k, v, keep)

    check_edits(fn, compiled(fn, compiler="aot_eager"), padded_args(), edited=[3])


def test_the_output_of_a_checkpoint():
    def fn(*args):
        return checkpoint(padded, *args, use_reentrant=False)

    check_edits(fn, compiled(fn, compiler="inductor"), padded_args())


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_mask_from_inference_mode(compiler):
    with torch.inference_mode():
        keep = padding([20, 9], 24).expand(2, 4, 24, 24)

    def fn(q, k, v):
        return padded(q, k, v, keep)

    check_edits(fn, compiled(fn, compiler=compiler), qkv())


def test_a_boolean_mask_of_an_sdpa_call():
    fn = F.scaled_dot_product_attention
    ours = compiled(lambda *args: fn(*args), compiler="aot_eager", kernel="cpp")
    check_edits(fn, ours, padded_args(), edited=[3], outputs=False)


@pytest.mark.parametrize("backend", [None, "inductor", "attnrewrite"])
def test_direct_calls(backend):
    def plain(q, k, v, keep):
        return padded(*(x.transpose(1, 2) for x in (q, k, v)), keep[:, None, None]).transpose(1, 2)

    def direct(q, k, v, keep):
        return functional.attention(q, k, v, mask_mod=lambda b, h, i, j: keep[b, j])

    args = [*(x.transpose(1, 2) for x in qkv()), padding([20, 9], 24)[:, 0, 0]]
    check_edits(plain, torch.compile(direct, backend=backend) if backend else direct, args, edited=[3])


def test_offsets_of_a_direct_call():
    def plain(q, k, v, offsets):
        parts = zip(*(x.transpose(0, 1).split(offsets.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        return torch.cat([dense(*part) for part in parts], 1).transpose(0, 1)

    def direct(q, k, v, offsets):
        return functional.attention(q, k, v, cu_seqlens_q=offsets)

    check_edits(plain, direct, (*torch.randn(3, 30, 2, 16), torch.tensor([0, 11, 30])), edited=[3])


@pytest.mark.parametrize("share", [0.5, 0.002])
def test_the_output_of_a_sparse_call(share):
    keep = (torch.rand(128, 128) < share) | torch.eye(128, dtype=torch.bool)
    mask = keep.to_sparse()
    check_edits(lambda *xs: padded(*xs, keep), lambda *xs: functional.sparse_attention(*xs, mask), qkv(128))


@pytest.mark.parametrize("how", ["stored", "compiled", "portable"])
def test_stored_programs(how):
    def fn(q, k, v, keep):
        return ((q * 0.25) @ k.mT).masked_fill(keep == 0, -INF).softmax(-1) @ v

    program = torch.export.export(Wrapped(fn), padded_args())
    with attnrewrite.record() as report:
        ours = attnrewrite.rewrite(program, portable=how == "portable", options={"force": True}).module()
    assert report.sites[0].rewritten
    check_edits(fn, torch.compile(ours) if how == "compiled" else ours, padded_args(), edited=[0, 3])


def test_the_output_of_a_portable_program_under_inductor():
    program = attnrewrite.rewrite(torch.export.export(Wrapped(dense), qkv()), portable=True, options={"force": True})
    assert "scaled_dot_product_attention" in program.graph_module.code
    check_edits(dense, torch.compile(program.module()), qkv())


def snapshots(fn, args, train=True, **options):
    """The shapes that the rewritten graph copies."""
    shapes = []

    def note(graph, _):
        copies = graph.graph.find_nodes(op="call_function", target=torch.ops.attnrewrite.snapshot.default)
        shapes.extend(tuple(x.meta["example_value"].shape) for x in copies)
        return graph

    with attnrewrite.record() as report:
        compiled(fn, compiler=note, **options)(*(x.requires_grad_(train and x.is_floating_point()) for x in args))
    assert report.sites and all(site.rewritten for site in report.sites)
    return shapes


def test_nothing_is_copied_in_inference():
    assert snapshots(biased_with_sinks, biased_args(), train=False) == []


def test_operands_that_eager_keeps_are_not_copied():
    assert snapshots(causal, qkv(), kernel="cpp") == [(2, 4, 24, 16)]


def test_an_output_that_the_backward_pass_does_not_read_is_not_copied():
    assert snapshots(causal, qkv(), kernel="tiled") == []
    assert snapshots(lambda q, k, v: F.silu(scores(q, k)) @ v, qkv(), kernel="cpp") == []


def test_the_layers_of_a_model_share_one_copy_of_the_mask():
    def model(x, keep, w_in, w_out):
        for _ in range(3):
            q, k, v = F.linear(x, w_in).view(2, 24, 3, 4, 16).permute(2, 0, 3, 1, 4)
            x = x + F.linear(padded(q * 2, k, v, keep).transpose(1, 2).reshape(2, 24, 64), w_out)
        return x

    args = torch.randn(2, 24, 64), padding([20, 9], 24), torch.randn(192, 64), torch.randn(64, 64)
    assert snapshots(model, args, kernel="cpp") == [(2, 1, 1, 24)]


def test_a_broadcast_mask_is_copied_once():
    mask = padding([20, 9], 24).expand(2, 4, 24, 24)
    copy = torch.ops.attnrewrite.snapshot(mask)
    assert torch.equal(copy, mask) and copy.untyped_storage().nbytes() == 48
    for x in (mask, torch.randn(3, 8)[:, ::2].requires_grad_()):
        assert set(torch.library.opcheck(torch.ops.attnrewrite.snapshot, (x,)).values()) == {"SUCCESS"}


def test_inductor_drops_the_copy_of_a_direct_call_whose_output_stays_in_the_graph():
    def layer(q, k, v, weight):
        return functional.attention(q, k, v, window=(4, 4)) @ weight

    seen = []
    options = {"post_grad_custom_post_pass": lambda graph: seen.extend(str(x.target) for x in graph.nodes)}
    ours = torch.compile(layer, backend="attnrewrite", options=options)
    check_edits(layer, ours, (*(x.transpose(1, 2) for x in qkv()), torch.randn(16, 8)))
    assert {x for x in seen if x.startswith("attnrewrite")} == {
        "attnrewrite.attention.default",
        "attnrewrite.attention_backward.default",
    }


@needs_triton
@pytest.mark.parametrize("tile_fits", [True, False])
def test_a_single_tile_does_without_its_output(tile_fits, monkeypatch):
    refusing(monkeypatch, lambda x: x.function.__name__ == "pooled_backward_kernel" and not tile_fits, Rejected())
    args = [x.to(TRITON_DEVICE) for x in qkv()]
    check_edits(causal, compiled(causal, kernel="triton"), args)
    assert snapshots(causal, args, kernel="triton") == []


@needs_triton
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (2, 130), (24, 24)], ids=["plain", "split", "pooled"])
def test_triton_writes_its_output_twice_instead_of_copying_it(queries, keys):
    args = [x.to(TRITON_DEVICE) for x in qkv(queries, keys)]
    check_edits(dense, compiled(dense, dynamic=queries == 24, kernel="triton"), args)
    assert snapshots(dense, args, kernel="triton") == []


@needs_triton
def test_a_stand_in_fills_the_spare_output_too(monkeypatch):
    refusing(monkeypatch, lambda x: "forward" in x.function.__name__, RuntimeError("no way"))
    with pytest.warns(UserWarning, match="runs in its place"):
        check_edits(dense, compiled(dense, kernel="triton", strict=False), [x.to(TRITON_DEVICE) for x in qkv(70)])
