"""A T4 and a V100, without either: the choices, and whole calls with a stand-in for SDPA's efficient kernel."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite import functional
from attnrewrite.kernels import Target, natten
from attnrewrite.kernels.csr import edge_chunks, edges
from attnrewrite.kernels.sdpa import gpu
from attnrewrite.kernels.triton import choosing
from attnrewrite.planning import tuning
from attnrewrite.planning.options import Options
from attnrewrite.planning.planner import plan
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import BATCH, KEY, POSITION, QUERY, SCORE, const, load
from attnrewrite.spec.jagged import Jagged, Sequences
from tests.doubles import pretend
from tests.functional.reference import assert_like
from tests.functional.test_pages import cache, calls
from tests.helpers import INF, check, check_fused, grid, qkv, scores
from tests.jagged import programs
from tests.kernels.cases import build
from tests.patterns.forms import test_edges, test_pages
from tests.planning.test_planner import BIASED, CAUSAL, DENSE, SCALED, WINDOW, of_fixed_lengths

aten = torch.ops.aten
T4, V100 = Target("cuda", (7, 5)), Target("cuda", (7, 0))
CARDS = pytest.mark.parametrize("card", [T4, V100], ids=["T4", "V100"])
PADDED = AttentionSpec(SCALED, al.lt(KEY, load(0, "int", (BATCH,))))
FULL_BIAS = AttentionSpec(al.add(SCALED, load(0, "float", POSITION)))
CAPPED = AttentionSpec(al.mul(al.apply("tanh", SCALED), const(30.0)))
LINEAR = AttentionSpec(SCORE, CAUSAL.mask, softmax=False)
SIDE = Sequences(load(0, "int", (BATCH,)), const(16384), uncut=True)
JAGGED = replace(CAUSAL, jagged=Jagged(SIDE, SIDE))


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Every package is there, and PyTorch's checks allow all, so only our own rules keep a kernel away."""

    def forward(self, q, k, v, bias, dropout, causal, scale):
        seen.append("forward")
        given = q, *gpu._repeated(q, k, v)
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*given, 0.0, causal, attn_mask=bias, scale=scale)
        return out, F.pad(lse, (0, -lse.size(2) % self.row_multiple)).contiguous()

    def backward(self, tensors, bias, causal, scale):
        seen.append("backward")
        op, lse = aten._scaled_dot_product_flash_attention_for_cpu_backward, tensors[5][..., : tensors[1].size(2)]
        return op(*tensors[:5], lse, 0.0, causal, attn_mask=bias, scale=scale)

    seen = []
    pretend(monkeypatch, T4, "flash", "flash_attn_2", "flash_attn_3", "flash_attn_4")
    monkeypatch.setitem(sys.modules, "natten", None)
    monkeypatch.setattr(gpu.cudnn, "version", lambda: pytest.fail("beside a V100, PyTorch raises here"))
    monkeypatch.setattr(choosing.PlanMaker, "plan", lambda *_: pytest.fail("a Triton kernel was planned"))
    for name in ("cudnn", "flash", "efficient"):
        monkeypatch.setattr(gpu.cuda, f"can_use_{name}_attention", lambda _: True)
    monkeypatch.setattr(gpu.Efficient, "forward", forward)
    monkeypatch.setattr(gpu.Efficient, "backward", backward)
    return seen


def site(spec, length=1024, queries=None, dim=64, dtype=torch.float16, train=False, learned=False):
    lengths, batch = (queries or length, length, length), 1 if spec.jagged else 2
    q, k, v = (torch.empty(batch, 8, n, dim, dtype=dtype, device="meta", requires_grad=train) for n in lengths)
    shape = {BIASED: (length, length), FULL_BIAS: (2, 8, length, length)}.get(spec)
    captured = torch.empty(shape, device="meta") if shape else torch.empty(3, dtype=torch.int32, device="meta")
    values = Operands(q, k, v, None, [captured.requires_grad_(learned)], [])
    return (spec, values) if spec.jagged else of_fixed_lengths(spec, values)


@CARDS
@pytest.mark.parametrize(
    ("spec", "shape", "key", "reason"),
    [
        (DENSE, {}, "sdpa/efficient", "memory-efficient"),
        (DENSE, {"length": 64}, "sdpa/efficient", "memory-efficient"),
        (CAUSAL, {"dtype": torch.float32}, "sdpa/efficient", "memory-efficient"),
        (CAUSAL, {"train": True}, "sdpa/efficient", "memory-efficient"),
        (CAUSAL, {"dim": 256}, "sdpa/efficient", "memory-efficient"),
        (WINDOW, {}, "sdpa/efficient", "as a bias"),
        (PADDED, {"train": True}, "sdpa/efficient", "as a bias"),
        (BIASED, {}, "sdpa/efficient", "as a bias"),
        (CAUSAL, {"train": True, "dim": 256, "length": 8192}, "sdpa/efficient", "memory-efficient"),
        (CAUSAL, {"dtype": torch.bfloat16}, None, "not for bfloat16"),
        (CAUSAL, {"dtype": torch.float32, "train": True}, None, "less precise"),
        (replace(CAUSAL, dropout=0.1), {"train": True}, None, "repeat its dropout"),
        (PADDED, {"queries": 1, "length": 32768}, None, "so few queries"),
        (CAUSAL, {"train": True, "dim": 256}, None, "slower than plain products"),
        (CAUSAL, {"train": True, "length": 512}, None, "waits for this GPU"),
        (WINDOW, {"length": 256}, None, "too small to pay for building"),
        (FULL_BIAS, {}, None, "as large as the scores"),
        (BIASED, {"train": True, "learned": True}, None, "no gradient for a bias"),
        (CAPPED, {}, None, "only a fixed positive scale"),
        (CAPPED, {"length": 8192}, "tiled", "one block of rows"),
        (CAUSAL, {"dtype": torch.bfloat16, "length": 8192}, "tiled", "one block of rows"),
        (JAGGED, {"length": 20_000}, "tiled", "similar length"),
        (LINEAR, {"length": 8192}, "scan", "linear in the length"),
        (LINEAR, {"length": 128}, None, "too few tokens"),
        (WINDOW.with_hints(occupancy=0.001), {}, "sdpa/efficient", "as a bias"),
    ],
)
def test_choice(spec, shape, key, reason, card):
    chosen = plan(*site(spec, **shape), card, Options())
    assert (chosen.provider and chosen.provider.key) == key and reason in chosen.reason, chosen.reason
    assert set(chosen.fallbacks) <= {"tiled"}


@CARDS
@pytest.mark.parametrize("kernel", ["triton", "csr", "flash_attn", "flash", "cudnn"])
def test_no_pin_reaches_a_kernel_that_cannot_run(kernel, card):
    chosen = plan(*site(CAUSAL), card, Options(kernel=(kernel,), force=True))
    assert chosen.provider is None and "sm_80" in chosen.reason


@CARDS
@pytest.mark.parametrize(
    ("spec", "original", "key"),
    [
        (CAUSAL, "sdpa", "sdpa/efficient"),  # a stored causal mask becomes `is_causal`
        (WINDOW, "sdpa", None),
        (CAPPED, "sdpa", None),
        (DENSE, "unmasked sdpa", None),
        (JAGGED, "sdpa", None),
        (JAGGED, "unmasked sdpa", None),
        (WINDOW, "windows", None),
    ],
)
def test_code_that_holds_no_scores_gets_no_slower_kernel(spec, original, key, card):
    chosen = plan(*site(spec, 16384), card, Options(), original)
    assert (chosen.provider and chosen.provider.key) == key, chosen.reason


@CARDS
def test_max_autotune_has_nothing_to_race(card, monkeypatch):
    monkeypatch.setattr(tuning, "_race", lambda *_: pytest.fail("it timed kernels"))
    spec, values = site(CAUSAL)
    given = spec, values._replace(tensors=[]), replace(card, tunes=True), Options(), "matrix", False
    assert tuning.plan_by_timing(*given).provider.key == "sdpa/efficient"


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.float16, "natten"), (torch.bfloat16, None)], ids=str)
def test_natten_comes_before_a_mask_as_a_bias(dtype, kernel, monkeypatch):
    monkeypatch.setattr(natten, "_package", lambda: SimpleNamespace(HAS_LIBNATTEN=True))
    start = al.clamp(al.sub(QUERY, const(3)), const(0), const(1024 - 7))
    spec = AttentionSpec(SCALED, al.and_(al.le(start, KEY), al.lt(KEY, al.add(start, const(7)))))
    assert plan(*site(spec, dtype=dtype), T4, Options()).kernel == kernel


@pytest.mark.parametrize(("name", "kernel"), [("causal", "sdpa"), ("padding_as_data", "sdpa"), ("cap", "tiled")])
def test_forced_sites_train_as_eager_does(name, kernel, launches):
    fn, args = build(name, torch.float16)
    assert check_fused(fn, *args).kernel == kernel and ("backward" in launches) == (kernel == "sdpa")


def test_tiled_redoes_the_gradients_at_huge_scores(launches, monkeypatch):
    def causal(q, k, v):
        i, j = grid(q, k)
        return scores(q, k).masked_fill(j > i, -INF).softmax(-1) @ v

    def spoilt(*given):
        return [x + 1 for x in backward(*given)]

    backward, (q, k, v) = gpu.Efficient.backward, qkv()
    monkeypatch.setattr(gpu.Efficient, "backward", spoilt)
    q[..., 0], k[..., 0] = 150.0, 150.0
    assert check_fused(causal, q.half(), k.half(), v.half()).kernel == "sdpa" and "backward" in launches


def test_pages_are_gathered_and_jagged_sequences_stay_padded():
    pool, gather = test_pages.LAYOUTS["tokens first"]
    sites = check(test_pages.decode(gather), *test_pages.arguments(pool), train=False, force=False)
    args = *programs.tokens(30), programs.offsets_of([20, 10])
    sites += check(lambda *x: programs.hstu(32, 0.25, *x, spelling="gather"), *args, force=False)
    assert [site.rewritten for site in sites] == [False, False]


def test_edges_that_are_forced_run_without_triton():
    assert edges._implementation(torch.device("cuda")) is edge_chunks
    graph = test_edges.graph()
    assert check_fused(test_edges.layer(), *graph).kernel == "csr"


@pytest.mark.parametrize(
    ("options", "dtype", "kernel"),
    [
        ({"causal": True}, torch.float16, "sdpa"),
        ({"window": (5, 2)}, torch.float16, "sdpa"),
        ({"causal": True}, torch.bfloat16, "tiled"),
        ({"softcap": 5.0}, torch.float16, "tiled"),
        ({"return_lse": True}, torch.float16, "tiled"),
        ({"cu_seqlens_q": torch.tensor([0, 11, 24])}, torch.float16, "tiled"),
    ],
)
def test_direct_calls(options, dtype, kernel, launches):
    args = [x.transpose(1, 2).to(dtype) for x in qkv(batch=1)]
    assert_like(*calls(**options), [x[0] for x in args] if "cu_seqlens_q" in options else args)
    assert ("backward" in launches) == (kernel == "sdpa")


def test_direct_calls_on_pages_and_on_a_sparse_mask(monkeypatch):
    monkeypatch.setattr("attnrewrite.functional.pages.may_read_in_place", lambda q: True)
    pools, layout = cache([25, 12])
    ours, plain = calls(**layout)
    q, keep = torch.randn(2, 1, 1, 16), torch.eye(64, dtype=torch.bool).roll(5, 1)
    tokens = qkv(64)
    with attnrewrite.record() as report:
        torch.testing.assert_close(ours(q, *pools), plain(q, *pools))
        torch.testing.assert_close(functional.sparse_attention(*tokens, keep.to_sparse()), tokens[2].roll(-5, 2))
    assert [call.kernel for call in report.fused] == ["tiled", "sdpa"]
