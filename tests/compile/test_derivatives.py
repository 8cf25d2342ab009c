"""On every route, a derivative is eager's or an error, and never zero."""

import pytest
import torch
import torch.autograd.forward_ad as forward
from torch.func import grad, jacfwd, jvp, vmap

import attnrewrite
from attnrewrite import functional
from tests.helpers import INF, check, check_fused, compiled, grid, padding, qkv, scores


def window(x):
    q, k, v = x * 2, x.cos(), x.sin()
    i, j = grid(q, k)
    return scores(q, k).masked_fill((i - j).abs() > 3, -INF).softmax(-1) @ v


def direct(x):
    q, k, v = (y.transpose(1, 2) for y in (x * 2, x.cos(), x.sin()))
    return functional.attention(q, k, v, window=(3, 3)).transpose(1, 2)


class Module(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def example():
    return torch.randn(1, 2, 12, 16)


def stored():
    program = torch.export.export(Module(window), (example(),))
    return attnrewrite.rewrite(program, options={"force": True}).module()


def exported():
    """It holds the operator of one kernel, which was chosen for ordinary autograd."""
    return torch.export.export(Module(direct), (example(),)).module()


UNCOMPILED = {"functional": lambda: direct, "stored": stored}


def by_duals(fn, x, tangent):
    with forward.dual_level():
        x = forward.make_dual(x, tangent)
        return forward.unpack_dual(x + fn(x)).tangent


def by_jvp(fn, x, tangent):
    return jvp(lambda x: x + fn(x), (x,), (tangent,))[1]


def by_a_dual_gradient(fn, x, tangent):
    out = fn(x := x.clone().requires_grad_())
    with forward.dual_level():
        return forward.unpack_dual(torch.autograd.grad(out, x, forward.make_dual(x.detach(), tangent))[0]).tangent


def with_a_gradient_penalty(fn, x):
    out = fn(x * 1)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    return slope, x.sum() + slope.square().sum()


@pytest.mark.parametrize("way", [by_duals, by_jvp, by_a_dual_gradient, lambda fn, x, _: jacfwd(fn)(x)])
@pytest.mark.parametrize("route", UNCOMPILED)
def test_forward_mode_outside_the_backend(route, way):
    x, tangent = example(), example()
    torch.testing.assert_close(way(UNCOMPILED[route](), x, tangent), way(window, x, tangent))


@pytest.mark.parametrize("way", [by_duals, by_jvp, lambda fn, x, _: grad(lambda x: fn(x).sum())(x)])
def test_an_export_of_a_direct_call_raises_under_a_transform(way):
    with pytest.raises(RuntimeError, match="attnrewrite fused this attention for"):
        way(exported(), example(), example())


def test_a_call_without_tangents_runs_inside_a_dual_level():
    x = example()
    with forward.dual_level():
        torch.testing.assert_close(direct(x), window(x))


@pytest.mark.parametrize("way", [by_duals, by_jvp])
@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_tangents_through_a_warmed_up_graph(compiler, way):
    x, tangent, fn = example(), example(), compiled(window, compiler=compiler)
    fn(x)
    torch.testing.assert_close(way(fn, x, tangent), way(window, x, tangent))


TRANSFORMS = {
    "jvp": lambda fn, x: by_jvp(fn, x, x.flip(-1)),
    "duals": lambda fn, x: by_duals(fn, x, x.flip(-1)),
    "grad": lambda fn, x: grad(lambda x: fn(x).square().sum())(x),
    "grad of grad": lambda fn, x: grad(lambda x: grad(lambda y: fn(y).sum())(x).square().sum())(x),
    "vmap": lambda fn, x: vmap(fn)(torch.stack([x, x.flip(2)])),
}


def reference(name):
    """Eager's softmax has no backward pass through the tangent of a dual tensor."""
    return TRANSFORMS["jvp" if name == "duals" else name]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside_the_compiled_code(name):
    check_fused(
        lambda x: TRANSFORMS[name](window, x), example(), train=name != "duals", compiler="aot_eager", fullgraph=True
    )


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("route", UNCOMPILED)
def test_direct_calls_and_stored_programs_inside_compiled_transforms(route, compiler, name):
    fn, transform = UNCOMPILED[route](), TRANSFORMS[name]
    ours = torch.compile(lambda x: transform(fn, x), backend=compiler, fullgraph=True)
    check(lambda x: reference(name)(window, x), example(), rewritten=ours)


def test_inductor_compiles_a_tangent_with_dynamic_shapes():
    ours = compiled(lambda x: TRANSFORMS["jvp"](window, x), dynamic=True, compiler="inductor", fullgraph=True)
    for length in (12, 19):
        check(lambda x: TRANSFORMS["jvp"](window, x), torch.randn(2, 2, length, 16), rewritten=ours)


TWICE_DIFFERENTIABLE = UNCOMPILED | {"an export": exported, "the compiler eager": lambda: compiled(window)}
COMPILED = {
    "aot_eager": lambda: compiled(window, compiler="aot_eager"),
    "inductor": lambda: compiled(window, compiler="inductor"),
    "compiled functional": lambda: compiled(direct, compiler="aot_eager"),
    "compiled stored": lambda: compiled(stored(), compiler="aot_eager"),
}


@pytest.mark.parametrize("route", TWICE_DIFFERENTIABLE)
def test_a_double_backward(route):
    fn = TWICE_DIFFERENTIABLE[route]()
    check(lambda x: with_a_gradient_penalty(window, x), example(), rewritten=lambda x: with_a_gradient_penalty(fn, x))


@pytest.mark.parametrize("route", COMPILED)
def test_a_double_backward_raises_where_pytorch_has_none_but_create_graph_works(route):
    x = example().requires_grad_()
    with torch._functorch.config.patch(donated_buffer=False):  # which would refuse `create_graph` itself
        slope, loss = with_a_gradient_penalty(COMPILED[route](), x)
    torch.testing.assert_close(slope, with_a_gradient_penalty(window, x)[0])
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loss, x)


@pytest.mark.parametrize("ending", [lambda out: out, lambda out: out.exp().mT[0]])
@pytest.mark.parametrize("leaf", [True, False])
def test_a_double_backward_raises_if_the_graph_saved_no_input(ending, leaf):
    def fn(x):
        x = x.cumsum(-1) / 8
        return ending(scores(x, x).softmax(-1) @ x)

    x = example().requires_grad_() if leaf else example().requires_grad_() * 2
    with torch._functorch.config.patch(donated_buffer=False):
        _, loss = with_a_gradient_penalty(compiled(fn, compiler="aot_eager"), x)
    with pytest.raises(RuntimeError, match="double backward"):
        loss.backward() if leaf else torch.autograd.grad(loss, x)


def test_a_dual_gradient_into_inductor_raises():
    with pytest.raises(RuntimeError, match="not for jvp or dual tensors"):
        by_a_dual_gradient(compiled(window, compiler="inductor"), example(), example())


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("route", UNCOMPILED)
def test_torch_func_outside_the_backend(route, name):
    fn, transform = UNCOMPILED[route](), TRANSFORMS[name]
    check(lambda x: reference(name)(window, x), example(), rewritten=lambda x: transform(fn, x))


def padded_attention(q, k, v, keep):
    """Dynamo cannot trace `k.mT` in a region."""
    return (q @ k.transpose(2, 3) / 4).masked_fill(~keep, -INF).softmax(-1) @ v


REGIONS = {
    "rewritten": padded_attention,
    "a_view_of_it": lambda *args: padded_attention(*args).flatten(0, 1).unflatten(0, (2, 4)),
    "a_masked_sdpa_call": lambda *args: torch.nn.functional.scaled_dot_product_attention(*args),
}


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("name", REGIONS)
def test_a_nested_region_that_returns_the_attention_passes_its_gradient_on(name, force):
    """Without `force` these small sites are left alone, but their nodes have been traced anew."""

    def model(q, k, v, keep):
        return q + k + v + region(region(q, k, v, keep), k, v, keep)

    region = torch.compiler.nested_compile_region(REGIONS[name])
    sites = check(model, *qkv(), padding([20, 9], 24), compiler="aot_eager", force=force)
    assert sites and all(site.rewritten == force for site in sites)


def attention_loss(q, k, v):
    return ((q @ k.mT).softmax(-1) @ v).square().sum()


def gradient_of_scaled_queries(q, k, v):
    q = q * 0.25
    return torch.autograd.grad(attention_loss(q, k, v) + q.sum(), q)


def penalty_on_the_queries(q, k, v):
    return torch.autograd.grad(attention_loss(q * 0.25, k, v), q, create_graph=True)[0].square().sum()


def gradients_of_the_inputs(q, k, v):
    return torch.autograd.grad(attention_loss(q * 0.25, k, v), (q, k, v))


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="this torch cannot trace it")
@pytest.mark.parametrize("fn", [gradient_of_scaled_queries, penalty_on_the_queries, gradients_of_the_inputs])
def test_a_call_of_autograd_inside_the_graph(fn):
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        sites = check(fn, *qkv(), compiler="aot_eager")
    assert [site.rewritten for site in sites] == [fn is gradients_of_the_inputs]
