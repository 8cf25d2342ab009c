"""The calls that plain code gives when it is planned for an NPU, as the double sees them."""

from types import SimpleNamespace

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import attnrewrite
from attnrewrite import functional
from attnrewrite.kernels import Target
from tests.doubles import pretend, torch_npu
from tests.helpers import INF, check, check_fused, check_left_alone, compiled, grid, padding, qkv, results, scores
from tests.kernels.cases import added, build, left_padded, masked_by, small


@pytest.fixture(autouse=True)
def on_an_npu(monkeypatch):
    pretend(monkeypatch, Target("npu"), "npu")
    torch_npu.calls.clear()


def on_a_950(monkeypatch):
    monkeypatch.setattr(torch_npu.machine, "name", "Ascend950DT_9571")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.merge = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        i, j = grid(q, k)
        weights = (q @ k.mT / 8**0.5).masked_fill(j > i, -INF).softmax(-1)
        return x + self.merge((weights @ v).transpose(1, 2).flatten(2))


def test_a_model_with_default_options(caplog, monkeypatch):
    monkeypatch.setattr("attnrewrite.compile.inductor.compiler", None)
    model = nn.Sequential(Layer(), Layer())
    with caplog.at_level("INFO", "attnrewrite"):
        rewritten = torch.compile(model, backend="attnrewrite")
        assert check_fused(model, torch.randn(2, 20, 32), count=2, rewritten=rewritten, wide=False).kernel == "npu"
    first, second = torch_npu.calls
    assert (first["input_layout"], first["head_num"], first["sparse_mode"], first["keep_prob"]) == ("BSND", 4, 2, 1)
    assert first["scale"] == pytest.approx(8**-0.5) and first["atten_mask"] is second["atten_mask"]
    assert "goes to aot_eager" in caplog.text


@pytest.mark.parametrize(
    ("triton", "setting", "variable", "wanted"),
    [
        ((3, 2), "default", "", True),
        ((0,), "dvm", "default", True),
        ((0,), "", "mlir", True),
        ((0,), "default", "", False),
    ],
)
def test_inductor_compiles_the_rest_where_it_has_a_backend(triton, setting, variable, wanted, monkeypatch):
    used = []
    monkeypatch.setattr("attnrewrite.runtime.packages.version", {"triton-ascend": triton}.get)
    monkeypatch.setattr("attnrewrite.compat.inductor.config", SimpleNamespace(npu_backend=setting, max_autotune=False))
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", variable)
    monkeypatch.setattr(
        "attnrewrite.compile.inductor.compiler", lambda *_: lambda graph, _: used.append(graph) or graph
    )
    torch.compile(Layer(), backend="attnrewrite")(torch.randn(2, 20, 32))
    assert bool(used) == wanted and torch_npu.calls


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("dense", {"sparse_mode": 0, "atten_mask": None, "input_layout": "BNSD", "scale": 0.25}),
        ("causal_with_more_keys", {"sparse_mode": 2}),
        ("causal_with_more_queries", {"sparse_mode": 2}),
        ("causal_from_the_last_key", {"sparse_mode": 3}),
        ("window", {"sparse_mode": 4, "pre_tockens": 99, "next_tockens": 99}),
        ("grouped_heads_in_a_window", {"sparse_mode": 4, "pre_tockens": 29, "next_tockens": 0, "head_num": 4}),
        ("prefix", {"sparse_mode": 6, "prefix": [9, 40]}),
        ("padding_as_data", {"sparse_mode": 1, "pse": None}),
        ("causal_alibi", {"sparse_mode": 2, "scale": 1.0}),
    ],
)
def test_sparse_modes(name, wanted, monkeypatch):
    monkeypatch.setenv("NPU_FA2_SPARSE_MODE", "3" if wanted["sparse_mode"] == 2 else "2")  # a graph ignores it
    fn, args = build(name)
    check_fused(fn, *args, force=False)
    assert {key: torch_npu.calls[-1][key] for key in wanted} == wanted


def test_true_means_masked_out():
    keep = padding([70, 20], 70)
    check_fused(masked_by(lambda i, j, keep: keep), *small(70, batch=2), keep)
    assert torch.equal(torch_npu.calls[-1]["atten_mask"], ~keep.expand(-1, -1, 70, -1))


def test_a_prefix_beyond_the_limits_of_its_mode_is_a_full_mask():
    check_fused(masked_by(lambda i, j: (j <= i) | (j < 3)), *qkv(6, batch=33))
    assert torch_npu.calls[-1]["sparse_mode"] == 1


@pytest.mark.parametrize(("lengths", "train", "on_the_npu"), [(0, True, False), (0, False, True), (150, True, True)])
def test_only_training_on_rows_of_added_fills_leaves_the_kernel(lengths, train, on_the_npu):
    bias = left_padded(-1e38) if not lengths else torch.where(padding([lengths, 200], 200), 0.0, -1e38)
    check_fused(lambda q, k, v: added(q, k, v, bias), *small(batch=2), train=train)
    assert bool(torch_npu.calls) == on_the_npu


def test_dynamic_lengths_choose_the_mode_in_each_call():
    fn, modes = masked_by(lambda i, j: (j <= i) & (i - j < 16)), []
    rewritten = torch.compile(fn, backend="attnrewrite", dynamic=True)
    with attnrewrite.record() as report:
        for length in (40, 12):
            check(fn, *qkv(length, dim=8), rewritten=rewritten)
            modes.append(torch_npu.calls[-1]["sparse_mode"])
    assert modes == [4, 3] and len(report.sites) == 1


def test_packed_sequences_are_tnd_without_the_leading_zero():
    q = torch.randn(30, 2, 8)
    functional.attention(q, q, q, causal=True, cu_seqlens_q=torch.tensor([0, 10, 10, 28]))
    call = torch_npu.calls[-1]
    assert (call["input_layout"], call["actual_seq_qlen"], call["actual_seq_kvlen"]) == ("TND", [10, 28], [10, 28])


@pytest.mark.parametrize(("setting", "align", "mode"), [(None, None, 3), ("2", None, 2), ("2", "bottom_right", 3)])
def test_the_environment_sets_the_default_alignment(setting, align, mode, monkeypatch):
    monkeypatch.delenv("NPU_FA2_SPARSE_MODE", raising=False)
    if setting:
        monkeypatch.setenv("NPU_FA2_SPARSE_MODE", setting)
    functional.attention(*(x.transpose(1, 2) for x in qkv(5, 9)), causal=True, align=align)
    assert torch_npu.calls[-1]["sparse_mode"] == mode


def test_other_values_are_an_error_on_an_npu_alone(monkeypatch):
    monkeypatch.setenv("NPU_FA2_SPARSE_MODE", "4")
    with pytest.raises(ValueError, match=r"NPU_FA2_SPARSE_MODE must be 2 .* not '4'"):
        functional.attention(*qkv(), causal=True)
    pretend(monkeypatch, Target("cpu"))
    assert functional.attention(*qkv(), causal=True).isfinite().all()


def test_a_floor_that_an_added_mask_reaches_is_refused():
    def f(q, k, v, mask):
        return ((q @ k.mT).float() + mask).clamp(min=-65504.0).softmax(-1).half() @ v

    args = *(x.half() for x in qkv(6)), torch.where(padding([6, 0], 6), 0.0, -65504.0)
    check_left_alone(f, *args, kernel="npu", train=False, wide=False, because="cannot tell a fill of -65504")


@pytest.mark.parametrize(
    ("name", "has_v3", "capturable"),
    [("window", True, True), ("window", False, False), ("prefix", True, False), ("packed", True, False)],
)
def test_offsets_and_prefixes_are_kept_out_of_captured_graphs(name, has_v3, capturable, monkeypatch):
    def packed(x, offsets):
        return functional.attention(x, x, x, cu_seqlens_q=offsets)

    def note(graph, _):
        operators.extend(x.target for x in graph.graph.nodes if "attnrewrite.attention" in str(x.target))
        return make_boxed_func(graph.forward)

    operators = []
    if not has_v3:
        on_a_950(monkeypatch)
    fn, args = (packed, (torch.randn(30, 2, 16), torch.tensor([0, 11, 30]))) if name == "packed" else build(name)
    results(compiled(fn, compiler=aot_autograd(fw_compiler=note)), args, train=True)
    assert torch_npu.calls and [torch.Tag.cudagraph_unsafe in x.tags for x in operators] == [not capturable] * 2


def test_a_captured_call_has_its_heads_first(monkeypatch):
    monkeypatch.setattr(torch_npu.machine, "capturing", True)
    check_fused(Layer(), torch.randn(2, 20, 32), wide=False)
    assert (torch_npu.calls[-1]["operator"], torch_npu.calls[-1]["input_layout"]) == ("v3", "BNSD")


@pytest.mark.parametrize("lack", [None, "Ascend 950", "package"])
def test_both_operators_repeat_their_dropout_on_packed_sequences(lack, monkeypatch):
    """The values are an identity for each sequence, so the output shows the weights that were kept."""
    if lack == "package":
        monkeypatch.delattr(torch_npu, "npu_fusion_attention_v3")
    elif lack:
        on_a_950(monkeypatch)
    offsets, same = torch.tensor([0, 5, 16], dtype=torch.int32), torch.arange(16) < 5
    q, k, v = (x.requires_grad_() for x in (torch.randn(16, 1, 16), torch.randn(16, 1, 16), torch.eye(16)[:, None]))
    out = functional.attention(q, k, v, cu_seqlens_q=offsets, dropout_p=0.5)[:, 0]
    weights = scores(q[:, 0], k[:, 0]).masked_fill(same[:, None] != same, -INF).softmax(-1)
    eager, grad = (weights * (out != 0) * 2) @ v[:, 0], torch.randn(16, 16)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, (q, k, v), grad)] for x in (out, eager)))
    assert 0 < out.count_nonzero() < weights.count_nonzero()
    assert torch_npu.calls[-1]["operator"] == ("first" if lack else "v3")


def with_a_sink(change):
    def f(q, k, v, sink, *more):
        s = change(scores(q, k), *grid(q, k), *more)
        return torch.cat([s, sink.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v

    return f


def windowed(s, i, j):
    """Its first query has no key."""
    return s.masked_fill((j >= i) | (i - j > 7), -INF)


BY_HEAD = torch.tensor([-1.0, 0.5, 3.0, -INF]).view(1, 4, 1, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("sink", "machine", "is_its_own"),
    [
        (BY_HEAD, {}, True),
        (BY_HEAD, {"name": "Ascend950DT_9571"}, True),
        (BY_HEAD, {"cann": "8.3.RC1"}, False),
        (torch.linspace(-3, 3, 192).view(2, 4, 24, 1), {}, False),
    ],
    ids=["by head", "Ascend 950", "old CANN", "by row"],
)
def test_sinks(sink, machine, is_its_own, dtype, monkeypatch):
    for name, value in machine.items():
        monkeypatch.setattr(torch_npu.machine, name, value)
    args = [x.transpose(1, 2).contiguous().transpose(1, 2).to(dtype) for x in (*qkv(), sink)]
    assert check_fused(with_a_sink(windowed), *args, force=False).kernel == "npu"
    assert (torch_npu.calls[-1]["sink"] is not None) == is_its_own


@pytest.mark.parametrize(
    "change",
    [
        lambda s, i, j, keep: s.masked_fill(~keep, -INF),
        lambda s, i, j, keep: s.masked_fill(~keep, -1e9),
        lambda s, i, j, keep: (s + 0.125 * j).masked_fill(j > i, -INF),
    ],
    ids=["empty rows", "filled rows", "a bias"],
)
def test_a_sink_is_shifted_with_its_row_of_the_bias(change):
    assert check_fused(with_a_sink(change), *qkv(), BY_HEAD, padding([17, 0], 24), force=False).kernel == "npu"
    assert torch_npu.calls[-1]["sink"] is None


@pytest.mark.parametrize("train", [False, True])
def test_sinks_in_a_direct_call(train):
    def direct(q, k, v, sink):
        heads_last = (x.transpose(1, 2) for x in (q, k, v))
        return functional.attention(*heads_last, causal=True, sinks=sink.flatten()).transpose(1, 2)

    check(with_a_sink(lambda s, i, j: s.masked_fill(j > i, -INF)), *qkv(), BY_HEAD, rewritten=direct, train=train)
    assert (torch_npu.calls[-1]["sink"] is None) == train  # a learned one is copied for each row
