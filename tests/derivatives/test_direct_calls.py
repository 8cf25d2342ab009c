"""Transforms and higher derivatives of `functional`, and what happens where a kernel lacks one."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from attnrewrite import functional
from attnrewrite.cli.memory import peak_bytes
from attnrewrite.kernels import TILED
from attnrewrite.kernels.sdpa import stock
from attnrewrite.kernels.tiled import derivatives as on_tiled
from attnrewrite.runtime.first_run import trials
from attnrewrite.runtime.gpus import Gpu
from tests.derivatives import ways
from tests.helpers import INF, TRITON_DEVICE, check, grid, needs_triton, planting, qkv, scores

pytestmark = pytest.mark.filterwarnings("error:attnrewrite")


def plain(q, k, v, bias, sinks):
    """The output and the logsumexp in one tensor."""
    i, j = grid(q, k)
    s = (torch.tanh(scores(q, k) / 2) * 2 + bias).masked_fill(j > i, -INF)
    s = torch.cat([s, sinks.view(-1, 1, 1).expand(*s.shape[:3], 1)], -1)
    return torch.cat([s.softmax(-1)[..., :-1] @ v, s.logsumexp(-1, keepdim=True)], -1)


def direct(q, k, v, bias, sinks):
    options = {"causal": True, "scale": 0.25, "softcap": 2.0, "bias": bias, "sinks": sinks, "return_lse": True}
    out, lse = functional.attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    return torch.cat([out, lse[..., None]], -1).transpose(1, 2)


def example(n=6, device="cpu"):
    return [x.to(device) for x in (*qkv(n, dim=4, heads=2), torch.randn(2, 1, n, n), torch.randn(2))]


def dual_gradients(fn):
    """Forward mode over an ordinary backward pass, as for a product with the Hessian."""

    def call(*args):
        with forward_ad.dual_level():
            duals = list(map(forward_ad.make_dual, args, ways.directions(args)))
            out = fn(*duals)
            grads = torch.autograd.grad(out, duals, out * 2, create_graph=True)
            return [forward_ad.unpack_dual(x).tangent for x in grads]

    return call


def flat(way):
    return lambda fn: lambda *args: torch.cat([x.flatten() for x in way(fn)(*args)])


WAYS = {
    "tangent": ways.tangent,
    "gradients with a graph": ways.gradients_with_a_graph,
    "gradients of samples": ways.gradients_of_two_samples,
    "samples that share the keys and the bias": lambda fn: ways.for_two_samples(ways.gradients(fn), (1, 2, 3)),
    "samples that share all but the bias": lambda fn: ways.for_two_samples(fn, (0, 1, 2, 4)),
    "two maps": lambda fn: ways.for_two_samples(ways.for_two_samples(fn, (3,)), (1,)),
    "tangent of a tangent": lambda fn: ways.tangent(flat(ways.tangent)(fn)),
    "tangent of gradients": lambda fn: ways.tangent(ways.gradients(fn)),
    "gradients of a tangent": lambda fn: ways.gradients(flat(ways.tangent)(fn)),
    "jacfwd": lambda fn: jacfwd(fn, (0, 3, 4)),
    "jacrev": lambda fn: jacrev(fn, (1, 3)),
    "hessian": lambda fn: hessian(ways.loss(fn), (2, 4)),
}


@pytest.mark.parametrize("name", WAYS)
def test_against_plain_code(name):
    """The comparison takes one more backward pass through each result."""
    check(WAYS[name](plain), *example(), rewritten=WAYS[name](direct))


def test_dual_tensors():
    """PyTorch's own softmax has no backward pass through the tangent of one."""
    check(ways.tangent(plain), *example(), rewritten=ways.dual(direct))


def test_forward_mode_over_an_ordinary_backward_pass():
    def by_torch_func(*args):
        return ways.tangent(grad(lambda *x: plain(*x).square().sum(), tuple(range(5))))(*args)[1]

    args = [x.requires_grad_() for x in example()]
    torch.testing.assert_close(dual_gradients(direct)(*args), list(by_torch_func(*args)), atol=1e-4, rtol=1e-4)


def test_a_tangent_keeps_its_own_tangent_in_a_copy():
    """The bias is copied, as the queries need a gradient."""

    def curvature(fn):
        return lambda q, k, v, bias, sinks: jacfwd(jacfwd(lambda x: fn(q, k, v, bias * x[0].sin(), sinks).sum()))(sinks)

    check(curvature(plain), *example(), rewritten=curvature(direct))


def test_the_sinks_may_be_edited_before_the_backward_pass():
    def gradient(fn):
        q, *rest, sinks = (x.clone() for x in args)
        (out,) = jvp(lambda x: (fn(x, *rest, sinks),), (q.requires_grad_(),), (args[1],))[1]
        sinks.zero_()
        return torch.autograd.grad(out.sum(), q)

    def ours(q, k, v, bias, sinks):
        return attend(q, k, v, causal=True, softcap=2.0, bias=bias, sinks=sinks)

    args = example()
    torch.testing.assert_close(gradient(ours), gradient(lambda *x: plain(*x)[..., :-1]))


def with_an_index(q, k, v, places):
    return functional.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + k.flatten()[places[j]])


def with_pages(q, k, v, places):
    return functional.attention(q, k.view(3, 2, 1, 8), v.view(3, 2, 1, 8), page_table=places[None, :2])


def with_offsets(q, k, v, places):
    offsets = torch.stack([places[0] * 0, places[0] + 2, places[0] * 0 + 6]).int()
    return functional.attention(q[0], k[0], v[0], cu_seqlens_q=offsets, max_seqlen_q=offsets.diff().max())


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("fn", [with_an_index, with_pages, with_offsets])
def test_integers_that_differ_between_samples(fn, compiles):
    tokens, places = torch.randn(3, 1, 6, 1, 8), torch.tensor([[0, 1, 2, 2, 1, 0], [2, 0, 1, 1, 1, 2]])
    mapped = vmap(lambda x: fn(*tokens, x))
    got = (torch.compile(lambda x: mapped(x), backend="aot_eager") if compiles else mapped)(places)
    torch.testing.assert_close(got, torch.stack([fn(*tokens, x) for x in places]))


def test_one_sample_with_a_bad_index_raises():
    with pytest.raises(IndexError, match="out of range"):
        vmap(lambda x: with_an_index(*torch.ones(3, 1, 6, 1, 8), x))(torch.tensor([[0] * 6, [48] * 6]))


def test_a_map_over_an_ordinary_backward_pass():
    def rows(fn):
        out = fn(*args)
        return vmap(lambda x: torch.autograd.grad(out, args, x))(torch.stack([out.detach(), ways.direction(out)]))

    args = [x.requires_grad_() for x in example()]
    torch.testing.assert_close(rows(direct), rows(plain))


@needs_triton
@pytest.mark.parametrize("name", ["tangent", "samples that share the keys and the bias", "tangent of a tangent"])
def test_triton_leaves_only_further_directions_to_tiled(name, monkeypatch):
    orders, derive = [], on_tiled.derive
    monkeypatch.setattr(
        on_tiled, "derive", lambda request, into: orders.append(len(request.directions)) or derive(request, into)
    )
    monkeypatch.setattr(trials, "unproven", lambda device: None)
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    check(WAYS[name](plain), *example(device=TRITON_DEVICE), rewritten=WAYS[name](direct), train=name == "tangent")
    assert orders == ([2] if name == "tangent of a tangent" else [])


def attend(q, k, v, **options):
    return functional.attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=0.25, **options).transpose(1, 2)


def dense(q, k, v):
    return scores(q, k).softmax(-1) @ v


def test_a_kernel_whose_backward_pass_is_pytorchs(monkeypatch):
    def attend_without_a_double_backward(self, call, target):
        return torch.nn.functional.scaled_dot_product_attention(*call[:3], scale=call.scale)

    monkeypatch.setattr(stock.Math, "attend", attend_without_a_double_backward)
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "math")
    check(ways.gradients_with_a_graph(dense), *qkv(), rewritten=ways.gradients_with_a_graph(attend))
    check(dense, *qkv(), rewritten=attend)


def test_a_broadcast_tensor_keeps_its_tangent_while_others_train():
    def with_a_bias(way, fn):
        return lambda q, k, v: way(lambda x: fn(q, k, v, x.expand(2, 4, 24, 24)))(bias)

    bias, ours = torch.randn(24, 24), with_a_bias(ways.dual, lambda *x: attend(*x[:3], bias=x[3]))
    check(with_a_bias(ways.tangent, lambda q, k, v, x: (scores(q, k) + x).softmax(-1) @ v), *qkv(), rewritten=ours)


@pytest.mark.parametrize("kernel", ["tiled", pytest.param("triton", marks=needs_triton)])
def test_all_derivatives_repeat_the_dropout(kernel, monkeypatch):
    def dropped(q, k, v):
        torch.manual_seed(1)
        return attend(q, k, v, dropout_p=0.5)

    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    q, k, v = (x.to(TRITON_DEVICE) for x in qkv(16, heads=1))
    factors = 2.0 * (dropped(q, k, torch.eye(16, device=TRITON_DEVICE).expand_as(v)) != 0)
    for way in (ways.tangent, ways.gradients_with_a_graph):
        check(way(lambda q, k, v: scores(q, k).softmax(-1) * factors @ v), q, k, v, rewritten=way(dropped))


def test_a_double_backward_says_if_it_cannot_repeat_the_dropout(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cpp")
    with pytest.raises(NotImplementedError, match=r"`cpp` lacks this derivative.*ATTNREWRITE_KERNEL, to tiled"):
        check(dense, *qkv(), rewritten=ways.gradients_with_a_graph(lambda *x: attend(*x, dropout_p=0.5)))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap(randomness):
    first, second = vmap(attend, randomness=randomness)(*(x.expand(2, *x.shape) for x in qkv()), dropout_p=0.5)
    assert torch.equal(first, second) == (randomness == "same")


def test_packed_sequences_under_transforms():
    def one_by_one(q, k, v):
        parts = zip(*(x.transpose(0, 1).split([5, 0, 9, 8], 1) for x in (q, k, v)), strict=True)
        return torch.cat([dense(*x) for x in parts], 1).transpose(0, 1)

    def packed(q, k, v):
        offsets = torch.tensor([0, 5, 5, 14, 22], dtype=torch.int32)
        return functional.attention(q, k, v, scale=0.25, cu_seqlens_q=offsets, max_seqlen_q=9)

    for way in (ways.tangent, ways.gradients_of_two_samples):
        check(way(one_by_one), *torch.randn(3, 22, 2, 8), rewritten=way(packed))


def test_bad_offsets_raise_and_cost_no_kernel_its_place(monkeypatch):
    def packed(*offsets):
        options = {"cu_seqlens_q": torch.tensor(offsets, dtype=torch.int32), "max_seqlen_q": 9}
        return ways.gradients(lambda *x: functional.attention(*x, **options))(*torch.randn(3, 14, 2, 8))

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cpp")
    with pytest.raises(ValueError, match="the offsets"):
        packed(0, 9, 20)
    monkeypatch.setattr(TILED, "forward", None)
    assert all(x.isfinite().all() for x in packed(0, 9, 14))


def test_an_export_keeps_the_tangent_of_a_direct_call():
    class Module(torch.nn.Module):
        def forward(self, *args):
            return ways.tangent(attend)(*args)

    check(ways.tangent(dense), *qkv(), rewritten=torch.export.export(Module(), qkv()).module(), train=False)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_attention_has_a_tangent_and_never_forgets_its_mask(monkeypatch):
    def sparse(q, k, v):
        return functional.sparse_attention(q, k, v, mask, scale=0.25)

    keep = torch.eye(24, dtype=torch.bool) | torch.eye(24, dtype=torch.bool).roll(5, 0)
    mask, masked = keep.to_sparse_csr(), lambda q, k, v: scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v
    check(ways.tangent(masked), *qkv(), rewritten=ways.tangent(sparse))
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "csr")
    with pytest.raises(NotImplementedError, match="no double backward"):
        check(masked, *qkv(), rewritten=ways.gradients_with_a_graph(sparse))


def test_memory_grows_with_the_length_and_not_with_its_square():
    def step():
        torch.autograd.grad(sum(x.sum() for x in ways.gradients_with_a_graph(attend)(*args)), args)
        jvp(attend, args, args)

    args = tuple(x.requires_grad_() for x in qkv(4096, batch=1, heads=1, dim=8))
    assert peak_bytes(step, torch.device("cpu")) < 4096 * 4096 * 4, "one matrix of scores"


@needs_triton
def test_a_wrong_kernel_for_tangents_gives_way(monkeypatch):
    monkeypatch.setattr(trials, "gpu_of", lambda device: Gpu("sm_80", 0))
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton,tiled")
    args = [x.to(TRITON_DEVICE) for x in qkv(heads=1)]
    with planting("tangent", lambda results: results[1].mul_(2)), pytest.warns(UserWarning, match="tangent differs"):
        check(ways.tangent(dense), *args, rewritten=ways.tangent(attend), train=False)
