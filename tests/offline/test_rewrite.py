"""`attnrewrite.rewrite` on each kind of program."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import attnrewrite
from attnrewrite.kernels import Target
from attnrewrite.spec import AttentionSpec
from attnrewrite.spec.expr import SCORE
from tests.doubles import pretend, torch_npu
from tests.helpers import INF, check, grid, qkv, scores
from tests.kernels.cases import CASES, build, masked_by
from tests.offline.models import Model, Wrapped, export, inputs

DETACHED = ("added_fill_as_data", "bias_on_top_of_the_lowest_float")  # decomposition drops their `detach`


def rewritten(program, *args, count=1, portable=False, target=None, **options):
    with attnrewrite.record() as report:
        options = {"strict": True, "force": True} | options
        result = attnrewrite.rewrite(program, *args, portable=portable, target=target, options=options)
    assert sum(site.rewritten for site in report.sites) == count, str(report)
    return result, report.sites


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def operators(module):
    return {str(x.target) for part in module.modules() if isinstance(part, fx.GraphModule) for x in part.graph.nodes}


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_keeps_its_shapes_signature_and_weights(decomposed, portable):
    model = Model()
    program = reloaded(export(model).run_decompositions() if decomposed else export(model))
    before = str(program)
    result, sites = rewritten(program, count=2, portable=portable)
    assert str(program) == before and [site.module for site in sites] == ["layers.0", "layers.1"]
    assert (result.graph_signature, result.call_spec) == (program.graph_signature, program.call_spec)
    assert result.range_constraints == program.range_constraints
    assert all(result.state_dict[name] is weight for name, weight in program.state_dict.items())
    used = operators(result.graph_module)
    assert not any("softmax" in x for x in used) and any("attnrewrite" in x for x in used) != portable
    for shape in [(2, 12), (3, 40), (1, 5)]:
        check(model, *inputs(*shape), rewritten=reloaded(result).module(), wide=False)
    again = attnrewrite.rewrite(reloaded(result), portable=portable)
    assert again.graph_module.code == reloaded(result).graph_module.code


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_attention_after_decomposition(name):
    fn, args = build(name)
    program = torch.export.export(Wrapped(fn), tuple(args)).run_decompositions()
    with attnrewrite.record() as report:
        result = attnrewrite.rewrite(program, options={"strict": True, "force": True})
    assert [site.rewritten for site in report.sites] == [True], str(report)
    check(
        fn,
        *args,
        rewritten=result.module(),
        train=".detach()" not in (report.sites[0].code or "") and name not in DETACHED,
    )


DETACHED = ("added_fill_as_data", "bias_on_top_of_the_lowest_float")  # decomposition drops their `detach`


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_decomposed_sdpa_call_is_fused_again(rate):
    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep, rate)

    args = *qkv(), (torch.rand(24, 24) < 0.5).index_fill(0, torch.tensor(3), False)
    result, (site,) = rewritten(torch.export.export(Wrapped(fn), args).run_decompositions())
    assert ("dropout" in site.formula) == bool(rate) and not result.module()(*args)[:, :, 3].any()
    if not rate:
        check(fn, *args, rewritten=result.module())


def test_edits_in_place_are_seen_after_loading():
    def fn(q, k, v):
        s, flat = scores(q, k), k.view(-1)
        s.masked_fill_(torch.ones(24, 24, dtype=torch.bool).triu_(1), -INF)
        weights = s.softmax(-1)
        flat.mul_(2)
        return weights @ v

    def late(q, k, v):
        return fn(q, F.dropout(k * 1, training=False), v)

    _, (site,) = rewritten(reloaded(torch.export.export(Wrapped(late), qkv())), count=0)
    assert "overwrites an input" in site.reason and site.advice == "move it after the second product"


@pytest.mark.parametrize("stop", ["detach", "no_grad"])
def test_a_stopped_gradient_stays_stopped_whatever_the_example_needs(stop):
    def fn(q, k, v, bias):
        with torch.set_grad_enabled(stop != "no_grad"):
            fixed = (bias.detach() if stop == "detach" else bias) * 2
        return (scores(q, k) + fixed + bias).softmax(-1) @ v

    args = *qkv(), torch.randn(24, 24)
    check(fn, *args, rewritten=rewritten(torch.export.export(Wrapped(fn), args))[0].module())


def test_attention_inside_autocast_and_cond():
    attend = masked_by(lambda i, j: j <= i)

    def fn(q, k, v):
        with torch.autocast("cpu"):
            out = attend(q, k, v)
        return out.float() + torch.cond(
            q.sum() > 0, lambda q, k, v: (q @ k.transpose(2, 3) / 4).softmax(-1) @ v, lambda q, k, v: v * 2, (q, k, v)
        )

    result, _ = rewritten(reloaded(torch.export.export(Wrapped(fn), qkv())), count=2)
    for sign in (1, -1):
        q, k, v = qkv()
        torch.testing.assert_close(reloaded(result).module()(q + sign, k, v), fn(q + sign, k, v), atol=0.06, rtol=0)


def test_nothing_is_assumed_of_dynamic_sizes():
    def fn(q, k, v):
        i, j = grid(q, k)
        return scores(q, k).masked_fill(j > i + k.size(2) - q.size(2), -INF).softmax(-1) @ v

    sizes = {2: Dim("queries")}, {2: (keys := Dim("keys"))}, {2: keys}
    program = torch.export.export(Wrapped(fn), qkv(16), dynamic_shapes=(sizes,))  # all equal the head size
    check(fn, *qkv(5, 9), rewritten=rewritten(program)[0].module())
    wide = (({3: Dim.DYNAMIC},) * 3,)
    check(
        fn, *qkv(dim=5), rewritten=rewritten(torch.export.export(Wrapped(fn), qkv(), dynamic_shapes=wide))[0].module()
    )

    def scaled_by_its_size(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(24, 24).tril() > 0)

    _, (site,) = rewritten(torch.export.export(Wrapped(scaled_by_its_size), qkv(), dynamic_shapes=wide), count=0)
    assert site.advice == "export with that size fixed"


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_graph_from_make_fx(mode):
    weight = torch.randn(16, 16)

    def fn(q, k, v):
        i, j = grid(q, k)
        s = torch.where(j <= i, scores(q if mode == "symbolic" else q @ weight.to(q.dtype), k), torch.tensor(-INF))
        return s.softmax(-1) @ v

    args = qkv(batch=3)
    graph = make_fx(fn, tracing_mode=mode)(*args)
    before, (result, (site,)) = graph.code, rewritten(graph)
    assert graph.code == before and site.mask == "causal" and attnrewrite.rewrite(result).code == result.code
    check(fn, *(qkv(31, dim=8, batch=5) if mode == "symbolic" else args), rewritten=result)
    with pytest.raises(RuntimeError, match="mismatch"):
        result(*qkv(12, 13, batch=6))


def test_a_size_of_1_in_a_trace_is_checked():
    fn, keep = masked_by(lambda i, j, keep: keep), torch.rand(2, 1, 24, 24) < 0.9
    result, _ = rewritten(make_fx(fn, tracing_mode="symbolic")(*qkv(), keep[:, :, :1].clone()))
    with pytest.raises(RuntimeError, match="mismatch"):
        result(*qkv(), keep)


def test_autocast_in_a_trace_and_around_the_result():
    def fn(q, k, v):
        with torch.autocast("cpu"):
            return scores(q, k).softmax(-1) @ v

    args = qkv()
    torch.testing.assert_close(rewritten(make_fx(fn, pre_dispatch=True)(*args))[0](*args), fn(*args), atol=0.05, rtol=0)
    program = torch.export.export(Wrapped(lambda q, k, v: scores(q @ torch.eye(16), k).softmax(-1) @ v), args)
    fused = rewritten(program)[0].module()
    with torch.autocast("cpu"):
        torch.testing.assert_close(fused(*args), program.module()(*args), atol=0.05, rtol=0)


def test_an_empty_batch_has_gradients():
    x, keep = inputs(0)
    rewritten(export(), count=2)[0].module()(x.requires_grad_(), keep).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("change", [{"portable": True}, {"options": {"kernel": "tiled"}}])
def test_a_rewritten_program_keeps_its_form(change):
    with pytest.raises(ValueError, match="start from the original"):
        attnrewrite.rewrite(attnrewrite.rewrite(export()), **change)


def test_a_graph_from_symbolic_trace():
    model = Model().eval()
    graph = fx.symbolic_trace(model)
    with pytest.raises(ValueError, match="needs example_inputs"):
        attnrewrite.rewrite(graph)
    result, _ = rewritten(graph, inputs(), count=2)
    assert isinstance(result, fx.GraphModule) and result.state_dict().keys() == model.state_dict().keys()
    assert result.get_parameter("layers.0.project.weight") is model.layers[0].project.weight
    check(model, *inputs(3, 20), rewritten=result, wide=False)
    assert operators(attnrewrite.rewrite(result)) == operators(result)


@pytest.mark.parametrize(("target", "kernel"), [("cuda", "triton"), ("npu", "npu"), ("cpu", "cpp")])
def test_a_target_need_not_be_here_and_the_kernel_is_chosen_at_the_call(target, kernel, monkeypatch):
    model = Model()
    result, sites = rewritten(export(model), count=2, target=target, force=False)
    assert sites[0].kernel == kernel
    pretend(monkeypatch, Target("npu"), "npu")
    torch_npu.calls.clear()
    check(model, *inputs(), rewritten=result.module(), wide=False)
    assert len(torch_npu.calls) == 2


def test_a_named_kernel_is_stored_and_the_environments_is_not(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cudnn")
    plain, tiled = (rewritten(export(), count=2, **options)[0] for options in ({}, {"kernel": "tiled"}))
    assert tiled.module()(*inputs()).isfinite().all()
    with pytest.raises(RuntimeError, match="named in ATTNREWRITE_KERNEL"):
        plain.module()(*inputs())


def test_the_result_compiles():
    model = Model()
    module = torch.compile(rewritten(export(model), count=2)[0].module(), backend="aot_eager", fullgraph=True)
    check(model, *inputs(), rewritten=module.__call__, wide=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"program": Model()}, "not Model; pass it through torch.export"),
        ({"target": "tpu"}, "valid ones are cpu, cuda, npu"),
        ({"options": {"verify": True}}, "for rewrite.. the valid ones are kernel"),
        ({"options": {"kernel": "triton"}, "portable": True}, "no choice of kernels"),
        ({"example_inputs": torch.ones(2)}, "must be a tuple"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attnrewrite.rewrite(**{"program": fx.symbolic_trace(lambda x: x)} | arguments)


def test_a_sink_that_does_not_fit_is_refused():
    q, spec = torch.randn(1, 2, 6, 4), AttentionSpec(SCORE)
    with pytest.raises(ValueError, match="a sink of shape"):
        torch.ops.attnrewrite.stored_attention(q, q, q, torch.zeros(1, 2, 5), [], [], spec.text, "", "", False)


def test_a_difference_of_softmaxes_whose_restatement_asks_for_a_dtype():
    class Differential(torch.nn.Module):
        def forward(self, q, k, v, gain):
            return ((q @ k.mT).softmax(-1) - gain * (k @ q.mT).softmax(-1)) @ v

    args = *(torch.randn(2, 2, 16, 8) for _ in range(3)), torch.tensor(0.3)
    result, _ = rewritten(torch.export.export(Differential(), args), count=2)
    check(Differential(), *args, rewritten=reloaded(result).module())
