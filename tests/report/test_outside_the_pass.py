"""Attention that is no site: what is fused already, what is split, and what the pass cannot see."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import attnrewrite
from attnrewrite import Report, functional
from attnrewrite.functional.flash_attn import flash_attn_func
from tests.helpers import compiled, qkv, scores

log = logging.getLogger("a_model")


def line_of(fn, offset=1):
    return f"{__file__}:{fn.__code__.co_firstlineno + offset}"


def recorded(fn, *args):
    with attnrewrite.record() as report:
        fn(*args), fn(*args)
    assert Report.from_json(report.to_json()) == report
    return report


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@torch.library.custom_op("a_library::ring_attention", mutates_args=())
def ring_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return plain(q, k, v)


ring_attention.register_fake(lambda q, k, v: torch.empty_like(q))


def foreign(q, k, v):
    return torch.ops.a_library.ring_attention(q, k, v)


def direct(q, k, v):
    return functional.attention(q, k, v, causal=True)


def compatible(q, k, v):
    return flash_attn_func(q, k, v)


def scattered(q, k, v):
    return functional.sparse_attention(q, k, v, DIAGONAL)


DIAGONAL = torch.eye(24).to_sparse()
CALLS = {
    sdpa: "scaled_dot_product_attention",
    foreign: "a_library.ring_attention",
    direct: "attnrewrite.functional.attention",
    compatible: "attnrewrite.functional.flash_attn.flash_attn_func",
    scattered: "attnrewrite.functional.sparse_attention",
}


@pytest.mark.parametrize("fn", CALLS)
def test_a_call_of_a_kernel_is_listed_once(fn):
    def layer(q, k, v):
        return fn(q + 1, k, v)

    reports = [recorded(compiled(layer), *qkv()), attnrewrite.explain(layer, *qkv())]
    for report in *reports, attnrewrite.explain(torch.compiler.disable(layer), *qkv()):
        assert [(x.source, x.call) for x in report.fused] == [(line_of(fn), CALLS[fn])]
        assert not (report.sites or report.warnings or report.unseen) and "no attention" not in str(report)


def test_a_call_that_is_a_site_is_not_listed_again():
    report = attnrewrite.explain(lambda *xs: F.scaled_dot_product_attention(*xs), *qkv(), torch.rand(24, 24) < 0.5)
    assert len(report.sites) == 1 and not report.fused


def test_a_direct_call_names_its_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    monkeypatch.setenv("ATTNREWRITE_REPORT", str(tmp_path / "report.json"))
    report = recorded(direct, *qkv())
    assert [(x.source, x.kernel) for x in report.fused] == [(line_of(direct), "tiled")]
    assert Report.from_json((tmp_path / "report.json").read_text()) == report


class Generator(nn.Module):
    def forward(self, x):
        return plain(x, x, x)

    def generate(self, x):
        return self(x)


def test_a_model_that_was_never_compiled():
    model, x = Generator(), qkv()[0]
    assert "never compiled" in str(recorded(compiled(model).generate, x))
    model.compile(backend="attnrewrite", options={"compiler": "eager"})
    assert [site.rewritten for site in recorded(model.generate, x).sites] == [True]
    without_attention = compiled(lambda x: x.sin())
    without_attention(x)
    assert "must be written as product, softmax, product" in str(recorded(without_attention, x))


def sparse(q, k, v):
    weights = torch.sparse.softmax(scores(q[0, 0], k[0, 0]).sparse_mask(DIAGONAL), -1)
    return torch.sparse.mm(weights, v[0, 0])


@pytest.mark.parametrize(
    ("fn", "cause", "line"),
    [(torch.compiler.disable(plain), "disabled", line_of(plain)), (sparse, "sparse", line_of(sparse))],
)
def test_attention_that_dynamo_does_not_capture(fn, cause, line):
    def model(q, k, v):
        return fn(q + 1, k, v)

    report = attnrewrite.explain(model, *qkv())
    assert [(x.source, x.cause, x.is_attention) for x in report.unseen] == [(line, cause, True)]
    assert f"not seen: {line}" in str(report) and "warning" not in str(report)
    assert {(x.cause, x.is_attention) for x in recorded(compiled(model), *qkv()).unseen} == {(cause, False)}


def test_torchs_own_layers_under_disable():
    def layers(q, k, v):
        return encoder(flex_attention(q, k, v)[0])

    encoder = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        report = attnrewrite.explain(torch.compiler.disable(layers), *qkv())
    assert [(x.source, x.call) for x in report.fused] == [(line_of(layers), "flex_attention")]
    assert [(x.source, x.cause) for x in report.unseen] == [(line_of(layers), "disabled")]


def test_other_disabled_code_is_no_attention():
    experts = nn.Parameter(torch.randn(16, 4))

    @torch.compiler.disable
    def router(x):
        return F.linear(x, experts.T).softmax(-1) @ x[..., :4, :]

    report = attnrewrite.explain(lambda x: router(x + 1), qkv()[0])
    assert not report.unseen and "no attention was found" in str(report)


@pytest.mark.parametrize("activation", [F.silu, F.relu, torch.sigmoid])
def test_disabled_attention_without_a_softmax(activation):
    def hstu(q, k, v):
        return activation(scores(q, k)).tril() @ v

    disabled = torch.compiler.disable(hstu)
    for model in disabled, lambda q, k, v: disabled(q + 1, k, v):
        report = attnrewrite.explain(model, *(x[0, 0] for x in qkv()))
        assert [(x.source, x.cause, x.is_attention) for x in report.unseen] == [(line_of(hstu), "disabled", True)]


def test_disabled_products_of_another_form_are_mentioned():
    def squared(q, k, v):
        return scores(q, k).square() @ v

    report = attnrewrite.explain(torch.compiler.disable(squared), *qkv())
    assert [(x.source, x.is_attention) for x in report.unseen] == [(line_of(squared), False)]
    assert "torch.compiler.disable" in str(report)


def test_products_with_stored_matrices_are_no_attention():
    layer, other, bias = nn.Module(), torch.randn(16, 16), torch.randn(24, 24)
    layer.register_buffer("features", torch.randn(16, 16))

    def projecting(x):
        return torch.exp(x @ layer.features.T) @ other

    def biased(x):
        return torch.baddbmm(bias, x, x.mT).softmax(-1) @ x

    assert not attnrewrite.explain(torch.compiler.disable(projecting), qkv()[0]).unseen
    assert [x.source for x in attnrewrite.explain(torch.compiler.disable(biased), qkv()[0][0]).unseen] == [
        line_of(biased)
    ]


@pytest.mark.parametrize("trains", [False, True])
def test_a_layer_of_torch_is_its_own_source(trains):
    layer, x = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).train(trains), qkv()[0][0]
    for model, args in (layer, [x]), (layer.self_attn, [x, x, x]):
        with torch.set_grad_enabled(trains):
            reports = attnrewrite.explain(model, *args), recorded(compiled(model), *args)
        for (site,) in (report.sites for report in reports):
            assert "torch/nn/modules/" in site.source and "attnrewrite" not in site.reason


class Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return plain(*inputs)

    @staticmethod
    def backward(ctx, grad):
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            plain(*inputs).backward(grad)
        return tuple(x.grad for x in inputs)


@pytest.mark.parametrize("trains", [True, False])
def test_a_backward_pass_that_recomputes_outside_the_graph(trains):
    report = attnrewrite.explain(lambda *xs: Recomputing.apply(*xs), *(x.requires_grad_(trains) for x in qkv()))
    (site,) = report.sites
    assert site.rewritten and bool(site.bytes_avoided) != trains
    assert [(x.source, x.cause) for x in report.unseen] == [(line_of(plain), "backward")] * trains


class AttendingItself(Recomputing):
    @staticmethod
    def forward(q, k, v):
        return (q @ k.mT * 0.25).softmax(-1) @ v

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


def test_a_function_without_a_context_in_its_forward_pass():
    report = attnrewrite.explain(lambda *xs: AttendingItself.apply(*xs), *(x.requires_grad_() for x in qkv()))
    (site,), (unseen,) = report.sites, report.unseen
    assert site.rewritten and not site.bytes_avoided and "`AttendingItself`" in unseen.reason


class RecomputingByHand(Recomputing):
    @staticmethod
    def backward(ctx, grad):
        q, k, v = ctx.saved_tensors
        weights, of_weights = scores(q, k).softmax(-1), grad @ v.mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * 0.25
        return of_scores @ k, of_scores.mT @ q, weights.mT @ grad


def test_a_backward_pass_that_recomputes_inside_the_graph():
    report = attnrewrite.explain(lambda *xs: RecomputingByHand.apply(*xs), *(x.requires_grad_() for x in qkv()))
    forward, *backward = report.sites
    assert forward.rewritten and not forward.bytes_avoided and not report.unseen
    assert backward and all(x.missed and "backward pass" in x.reason and not x.advice for x in backward)


def test_heads_that_a_linear_layer_mixes():
    def attention(q, k, v, mix):
        weights = F.linear(scores(q, k).permute(0, 2, 3, 1), mix).permute(0, 3, 1, 2).softmax(-1)
        return weights @ v

    report = attnrewrite.explain(attention, *qkv(), torch.randn(4, 4))
    assert [(x.source, x.cause) for x in report.unseen] == [(line_of(attention), "mixed heads")]


def logs(q, k, v, message):
    s = scores(q, k)
    message(s)
    return s.softmax(-1) @ v


def logs_in_two_dimensions(q, k, v, message):
    return logs(q[0, 0], k[0, 0], v[0, 0], message)


def logs_by_hand(q, k, v, message):
    s = scores(q, k)
    message(s)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True) @ v


def logs_in_a_helper(q, k, v, message):
    def normalise(s):
        message(s)
        return s.softmax(-1)

    return normalise(scores(q, k)) @ v


def logs_in_a_loop(q, k, v, message):
    for _ in range(2):
        s = scores(q, k)
        message(s)
        q = s.softmax(-1) @ v
    return q


@pytest.mark.parametrize("fn", [logs, logs_in_two_dimensions, logs_by_hand, logs_in_a_helper, logs_in_a_loop])
def test_a_log_between_the_product_and_the_softmax_warns_until_it_is_moved(fn):
    args = *qkv(), lambda s: log.info("%s", s)
    for report in recorded(compiled(fn), *args), attnrewrite.explain(fn, *args):
        (warning,) = report.warnings
        assert "graph break" in warning and __file__ in warning and not report.sites
    torch._dynamo.reset()
    report = recorded(compiled(fn), *qkv(), lambda s: None)
    assert {site.rewritten for site in report.sites} == {True} and not report.warnings


def test_a_log_of_a_shape_is_fused_past():
    report = attnrewrite.explain(logs, *qkv(), lambda s: log.info("%s", s.shape))
    assert [site.rewritten for site in report.sites] == [True] and not report.warnings


def test_a_classifier_behind_a_break_is_no_attention():
    weight = nn.Parameter(torch.randn(5, 16))

    def model(q, k, v):
        logits = plain(q, k, v) @ weight.T
        torch._dynamo.graph_break()
        return logits.softmax(-1)

    assert not attnrewrite.explain(model, *qkv()).warnings
