import json
import logging
import uuid

import pytest
import torch
from torch._dynamo.utils import counters

import attnrewrite
from attnrewrite.kernels import KERNELS
from tests.helpers import INF, check, check_fused, check_left_alone, compiled, grid, padding, qkv, scores


def causal(q, k, v):
    i, j = grid(q, k)
    return scores(q, k).masked_fill(j > i, -INF).softmax(-1) @ v


def capped(q, k, v):
    return scores(q, k).tanh().softmax(-1) @ v


SOFTMAX_LINE = f"{__file__}:{causal.__code__.co_firstlineno + 2}"


def test_report_and_log(caplog):
    with caplog.at_level(logging.INFO, "attnrewrite"), attnrewrite.record() as outer, attnrewrite.record() as report:
        compiled(causal)(*qkv())
    (site,) = report.sites
    assert (site.source, site.rewritten, site.kernel, site.mask) == (SOFTMAX_LINE, True, "sdpa", "causal")
    assert set(site.alternatives) == {"triton", "cpp", "tiled", "natten", "flex", "csr", "flash_attn", "npu", "scan"}
    assert outer.sites == [site]
    assert [x.getMessage() for x in caplog.records if x.name == "attnrewrite"] == [str(site)]
    assert all(part in str(site) for part in (SOFTMAX_LINE, "sdpa", "causal", site.reason))
    assert json.loads(report.to_json()) == {"format": 1, "sites": [json.loads(json.dumps(vars(site)))], "graphs": 1} | {
        name: [] for name in ("warnings", "fused", "unseen", "timings", "precisions")
    }
    assert "1 of 1" in str(report)


def test_explain_works_any_number_of_times():
    for _ in range(10):  # more than Dynamo's recompile limit
        assert [site.kernel for site in attnrewrite.explain(causal, *qkv()[:2], v=qkv()[2]).sites] == ["sdpa"]
    assert check_fused(causal, *qkv()).kernel == "sdpa"
    assert "no attention" in str(attnrewrite.explain(torch.relu, torch.ones(3)))
    with pytest.raises(TypeError, match="module or a function"):
        attnrewrite.explain("model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"kernal": "sdpa"},
            "unknown option 'kernal'.*did you mean 'kernel'.*kernel, exclude, compiler, strict, force",
        ),
        ({"kernel": "fast"}, "unknown kernel 'fast'.*sdpa, flash_attn, npu"),
        ({"exclude": ["sdpa", 3]}, "unknown kernel 3"),
        ({"kernel": 3}, "name or a list"),
        ({"compiler": "gcc"}, "unknown compiler 'gcc'.*inductor, aot_eager, eager"),
        ({"force": "yes"}, "True or False"),
        ({"kernel": "sdpa", "exclude": "sdpa"}, "also in 'exclude'"),
        ({"compiler": "eager", "max_autotune": True}, "max_autotune is for Inductor"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(causal, backend="attnrewrite", options=options)(*qkv())


def test_kernel_and_exclude():
    assert check_fused(causal, *qkv(), kernel=["tiled", "sdpa"]).kernel == "tiled"
    assert check_fused(causal, *qkv(), exclude="sdpa").kernel == "cpp"
    assert check_fused(capped, *qkv(), kernel=["sdpa", "tiled"], force=False).kernel == "tiled"
    check_left_alone(capped, *qkv(), kernel="sdpa", because="only a fixed positive scale")
    check_left_alone(capped, *qkv(), force=False, because="no gain")


@pytest.mark.parametrize(
    "stage",
    [
        "rewriting.rewriter.find_candidates",
        "rewriting.rewriter.match",
        "kernels.sdpa.CpuFlash.assess",
        "kernels.sdpa.CpuFlash.call",
    ],
)
def test_an_internal_failure_leaves_the_site_alone(stage, monkeypatch):
    monkeypatch.setattr(f"attnrewrite.{stage}", lambda *args: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        check_left_alone(causal, *qkv(), strict=False, because="internal error")
    with pytest.raises(Exception, match="ZeroDivisionError"):
        compiled(causal, strict=True)(*qkv())


def graph_of(fn, *args, **options):
    graphs = []
    compiled(fn, compiler=lambda graph, inputs: graphs.append(graph) or graph, **options)(*args)
    return [str(node.target) for node in graphs[0].graph.nodes]


def test_nothing_quadratic_is_left_in_the_graph():
    assert not [x for x in graph_of(causal, *qkv()) if any(op in x for op in ("matmul", "softmax", "masked_fill"))]


@pytest.mark.parametrize(("kernel", "shared"), [("sdpa", "aten.where"), ("triton", "tile_map")])
def test_layers_share_the_work_on_their_mask_until_it_changes(kernel, shared):
    if kernel == "triton" and torch.cuda.is_available():
        pytest.skip("needs the interpreter")

    def layers(q, k, v, keep, edit):
        for n in range(3):
            q = scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v
            if edit and n == 0:
                keep = keep.logical_not_()
        return q

    args = (*qkv(4, 130, heads=1), padding([70, 9], 130))
    for edit in (False, True):
        assert sum(shared in x for x in graph_of(layers, *args, edit, kernel=kernel)) == 1 + edit
        check_fused(layers, *args, edit, kernel=kernel, count=3, train=False)


def test_inductor_compiles_the_rest_for_training():
    def layer(q, k, v, keep, bias):
        out = (scores(q, k).masked_fill(~keep, -INF) + bias).softmax(-1) @ v
        return causal(out, k, v).transpose(1, 2).reshape(2, 24, -1).relu()

    check_fused(layer, *qkv(), padding([24, 9], 24), torch.randn(24, 24), compiler="inductor", count=2)


def test_inductors_attention_patterns_are_off_for_our_graphs_only():
    def plain(q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(dim=-1).matmul(v)

    args = qkv()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        counters.clear()
        check_left_alone(plain, *args, compiler="inductor", exclude=KERNELS, because="no kernel", train=False)
        assert counters["inductor"]["fuse_attention"] == 0
        torch.compile(plain)(*args)
        assert counters["inductor"]["fuse_attention"] == 1


def test_inductors_cache_serves_only_the_same_release(monkeypatch):
    def hits(release):
        torch._dynamo.reset()
        counters.clear()
        monkeypatch.setattr("attnrewrite.compile.inductor.fingerprint", lambda: release)
        check_fused(
            lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *qkv(), compiler="inductor", kernel="tiled", train=False
        )
        return counters["inductor"]["fxgraph_cache_hit"]

    old, new = uuid.uuid4().hex, uuid.uuid4().hex
    assert [hits(old), hits(old), hits(new)] == [0, 1, 0]


def test_inductors_options_and_modes_pass_through():
    seen = []

    def spy(graph):
        seen.append((torch._inductor.config.max_autotune, any("aten.exp" in str(x.target) for x in graph.nodes)))

    def f(q, k, v):
        return causal(q, k, v).exp()

    check_fused(f, *qkv(), compiler="inductor", joint_custom_post_pass=spy, train=False)
    with torch._inductor.config.patch(joint_custom_pre_pass=spy):
        check(
            f, *qkv(), rewritten=torch.compile(f, backend="attnrewrite", mode="max-autotune-no-cudagraphs"), train=False
        )
    assert seen == [(False, True), (True, True)]


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"options": {"verify": True}}], ids=str)
def test_a_gpu_follows_a_mask_that_changes_between_calls(settings):
    def f(q, k, v, keep):
        return scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v

    rewritten = torch.compile(f, backend="attnrewrite", **settings)
    for length in (1500, 3, 2048, 700):
        q, k, v = (x.to("cuda", torch.float16) for x in qkv(2048, dim=64, heads=16))
        keep = padding([length, 2048 - length // 2], 2048).cuda()
        torch.testing.assert_close(rewritten(q, k, v, keep), f(q, k, v, keep), atol=2e-2, rtol=0)


def test_the_environment_pins_a_kernel(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cudnn, MATH")
    assert check_fused(causal, *qkv(), force=False).kernel == "math"
    assert check_fused(causal, *qkv(), kernel="tiled").kernel == "tiled"
    torch._dynamo.reset()
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cudnn")
    with pytest.warns(UserWarning, match="named in ATTNREWRITE_KERNEL can run it .cudnn: it has no kernel for cpu"):
        check_left_alone(causal, *qkv(), because="no kernel for cpu")
    torch._dynamo.reset()
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "fastest")
    with pytest.raises(Exception, match="unknown kernel 'fastest' in ATTNREWRITE_KERNEL; the valid ones are sdpa"):
        compiled(causal)(*qkv())
