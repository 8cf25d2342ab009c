"""The calls that plain code gives when it is planned for an NPU, as the double sees them."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import attnrewrite
from attnrewrite import functional
from attnrewrite.kernels import Target
from tests.doubles import pretend, torch_npu
from tests.helpers import INF, check, check_fused, check_left_alone, compiled, grid, padding, qkv, results
from tests.kernels.cases import added, build, left_padded, masked_by, small


@pytest.fixture(autouse=True)
def on_an_npu(monkeypatch):
    pretend(monkeypatch, Target("npu"), "npu")
    torch_npu.calls.clear()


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


def test_inductor_compiles_the_rest_where_it_has_a_backend(monkeypatch):
    used = []
    monkeypatch.setattr("attnrewrite.runtime.packages.version", {"triton-ascend": (3, 2)}.get)
    monkeypatch.setattr(
        "attnrewrite.compile.inductor.compiler", lambda *_: lambda graph, _: used.append(graph) or graph
    )
    torch.compile(Layer(), backend="attnrewrite")(torch.randn(2, 20, 32))
    assert used and torch_npu.calls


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


@pytest.mark.parametrize(("name", "capturable"), [("window", True), ("prefix", False), ("packed", False)])
def test_offsets_and_prefixes_are_kept_out_of_captured_graphs(name, capturable):
    def packed(x, offsets):
        return functional.attention(x, x, x, cu_seqlens_q=offsets)

    def note(graph, _):
        operators.extend(x.target for x in graph.graph.nodes if "attnrewrite.attention" in str(x.target))
        return make_boxed_func(graph.forward)

    operators = []
    fn, args = (packed, (torch.randn(30, 2, 16), torch.tensor([0, 11, 30]))) if name == "packed" else build(name)
    results(compiled(fn, compiler=aot_autograd(fw_compiler=note)), args, train=True)
    assert torch_npu.calls and [torch.Tag.cudagraph_unsafe in x.tags for x in operators] == [not capturable] * 2
