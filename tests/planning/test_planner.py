"""Choices for a GPU, made without one: only torch's own checks of the hardware are mocked."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from attnrewrite.kernels import Target
from attnrewrite.kernels.scan import fused
from attnrewrite.kernels.sdpa import gpu
from attnrewrite.planning import dispatch, tuning
from attnrewrite.planning.options import Options
from attnrewrite.planning.planner import plan
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import BATCH, KEY, QUERY, SCORE, const, load
from attnrewrite.spec.jagged import Jagged, Sequences
from tests.doubles import pretend

HOPPER, AMPERE, ROCM = Target("cuda", (9, 0)), Target("cuda", (8, 0)), Target("cuda")
BLACKWELL = Target("cuda", (10, 0))
SCALED = al.mul(SCORE, const(0.125))
DENSE, CAUSAL = AttentionSpec(SCALED), AttentionSpec(SCALED, al.le(KEY, QUERY))
WINDOW = AttentionSpec(SCALED, al.and_(al.le(KEY, QUERY), al.le(QUERY, al.add(KEY, const(63)))))
CHUNK = AttentionSpec(SCALED, al.le(KEY, al.add(QUERY, const(512))))
BIASED = AttentionSpec(al.add(SCALED, load(0, "float", (QUERY, KEY))))


@pytest.fixture(autouse=True)
def hardware(monkeypatch):
    pretend(monkeypatch, HOPPER, "flash")
    monkeypatch.setattr("attnrewrite.kernels.triton.provider.is_interpreted", lambda: False)
    monkeypatch.setattr("attnrewrite.kernels.triton.sm90.scheme.has_gluon", lambda: True)
    monkeypatch.setattr(gpu.cudnn, "version", lambda: 9_19_00)
    for name in ("cudnn", "flash", "efficient"):
        half_only = name != "efficient"
        check = f"can_use_{name}_attention"
        monkeypatch.setattr(gpu.cuda, check, lambda p, half=half_only: not half or is_narrow_half(p.query))


def is_narrow_half(q):
    return q.dtype != torch.float32 and q.size(3) <= 256


def operands(dim=64, length=1024, dtype=torch.bfloat16, train=False, batch=2, learned=False):
    q, k, v = (torch.empty(batch, 8, length, dim, dtype=dtype, device="meta", requires_grad=train) for _ in range(3))
    return Operands(q, k, v, None, [torch.empty(length, length, device="meta", requires_grad=learned)], [])


def of_fixed_lengths(spec, values):
    return spec.with_hints(lengths=values.extents[2:]), values


@pytest.mark.parametrize(
    ("spec", "shape", "target", "kernel", "reason"),
    [
        (DENSE, {}, HOPPER, "sdpa", "cuDNN"),
        (CAUSAL, {"train": True}, HOPPER, "triton", "the band"),
        (CAUSAL, {"train": True, "length": 2048, "dim": 112}, HOPPER, "sdpa", "cuDNN"),
        (CAUSAL, {"train": True}, BLACKWELL, "sdpa", "cuDNN"),
        (CAUSAL, {"train": True, "length": 192}, BLACKWELL, "sdpa", "flash"),
        (CAUSAL, {"length": 2048}, HOPPER, "triton", "the band"),
        (CAUSAL, {"length": 2048}, replace(HOPPER, capability=(10, 0)), "sdpa", "cuDNN"),
        (CAUSAL, {"length": 2048}, replace(HOPPER, capability=(12, 0)), "sdpa", "flash"),
        (DENSE, {"length": 4, "batch": 65_535}, BLACKWELL, "sdpa", "cuDNN"),
        (DENSE, {"length": 4, "batch": 65_535}, HOPPER, "triton", "generated"),
        (DENSE, {"length": 4, "batch": 65_536}, BLACKWELL, "triton", "generated"),
        (DENSE, {"length": 4, "batch": 65_536}, AMPERE, "triton", "generated"),
        (DENSE, {"length": 4, "batch": 2**15}, AMPERE, "sdpa", "flash"),
        (DENSE, {"length": 4, "batch": 2**14, "train": True}, AMPERE, "sdpa", "flash"),
        (DENSE, {"length": 4, "batch": 2**15, "train": True}, AMPERE, "triton", "generated"),
        (CAUSAL, {"length": 2048, "dim": 112}, HOPPER, "sdpa", "cuDNN"),
        (CAUSAL, {"length": 2048, "dim": 256}, HOPPER, "triton", "the band"),
        (CAUSAL, {"length": 2048, "dim": 256, "train": True}, HOPPER, "triton", "the band"),
        (CAUSAL, {"length": 256, "batch": 256, "dim": 256, "train": True}, HOPPER, "sdpa", "cuDNN"),
        (CAUSAL, {"length": 4096, "train": True}, HOPPER, "triton", "the band"),
        (CAUSAL, {"length": 8192, "train": True}, HOPPER, "triton", "the band"),
        (DENSE, {"length": 8192, "train": True}, HOPPER, "triton", "generated"),
        (DENSE, {"length": 512, "batch": 64, "dim": 128}, HOPPER, "sdpa", "cuDNN"),
        (DENSE, {"length": 512, "batch": 64}, HOPPER, "sdpa", "cuDNN"),
        (DENSE, {"length": 197, "batch": 512}, HOPPER, "triton", "generated"),
        (DENSE, {"batch": 8, "dim": 128}, HOPPER, "triton", "generated"),
        (DENSE, {"length": 2048}, HOPPER, "triton", "generated"),
        (DENSE, {"length": 2048, "dim": 128}, HOPPER, "triton", "generated"),
        (DENSE, {"batch": 8, "train": True}, HOPPER, "triton", "generated"),
        (CAUSAL, {}, AMPERE, "sdpa", "flash"),
        (CAUSAL, {"batch": 1}, AMPERE, "triton", "the band"),
        (CAUSAL, {"dim": 20}, HOPPER, "triton", "the band"),
        (CAUSAL, {"train": True, "length": 4160}, HOPPER, "triton", "the band"),
        (DENSE, {"length": 49}, HOPPER, "sdpa", "cuDNN"),
        (DENSE, {"length": 49, "batch": 1024}, HOPPER, "triton", "generated"),
        (DENSE, {"dtype": torch.float32}, HOPPER, "triton", "generated"),
        (DENSE, {"dtype": torch.float32, "dim": 256}, HOPPER, None, "as fast as the code as written"),
        (DENSE, {"dtype": torch.float32, "dim": 256}, AMPERE, "sdpa", "efficient"),
        (DENSE, {"dim": 512, "length": 4096}, HOPPER, "triton", "as fast as the code as written"),
        (DENSE, {"dim": 512, "length": 4096, "train": True}, HOPPER, None, "as fast as the code as written"),
        (DENSE, {"dim": 512, "length": 8192, "train": True}, HOPPER, "triton", "too many to keep"),
        (DENSE, {"dim": 1032, "length": 8192}, HOPPER, "sdpa", "too many to keep"),
        (CAUSAL, {"dim": 512, "length": 4096, "train": True}, HOPPER, "triton", "as fast as the code as written"),
        (DENSE, {"dtype": torch.float32, "dim": 512, "train": True}, HOPPER, None, "slower than eager"),
        (CAUSAL, {}, Target("cuda", (9, 0), checkpointed=True), "triton", "the band"),
        (WINDOW, {}, HOPPER, "triton", "the band"),
        (BIASED, {"learned": True, "train": True, "length": 49, "batch": 2048, "dim": 32}, HOPPER, "triton", "times"),
        (BIASED, {"learned": True, "train": True, "length": 176, "batch": 32, "dim": 256}, HOPPER, None, "as written"),
        (DENSE, {"dtype": torch.float32, "dim": 128, "train": True, "batch": 8}, HOPPER, None, "as written"),
        (BIASED, {}, AMPERE, "triton", "tile map"),
        (
            BIASED,
            {"learned": True, "length": 16384},
            Target("cuda", (9, 0), deterministic=True),
            "tiled",
            "block of rows",
        ),
        (WINDOW, {"dtype": torch.float32, "dim": 256, "train": True}, HOPPER, None, "slower than eager"),
        (BIASED, {"dim": 1032, "learned": True}, HOPPER, None, "head sizes of up to 1024"),
        (WINDOW, {"dtype": torch.float16}, Target("cuda", (7, 5)), "sdpa", "memory-efficient"),
        (WINDOW, {}, AMPERE, "flash_attn", "PyTorch's copy"),
        (CAUSAL, {}, ROCM, "sdpa", "flash"),
        (replace(CAUSAL, dropout=0.1), {}, AMPERE, "sdpa", "flash"),
        (replace(CAUSAL, dropout=0.1), {"train": True}, AMPERE, "triton", "the band"),
        (WINDOW, {}, ROCM, "sdpa", "memory-efficient"),
        (CAUSAL, {"train": True}, Target("cuda", (9, 0), deterministic=True), "triton", "the band"),
        (DENSE, {}, Target("mps"), "sdpa", "for mps"),
        (WINDOW, {}, Target("xpu"), "sdpa", "for xpu, with the mask as a bias"),
        (BIASED, {"learned": True, "length": 16384}, Target("xpu"), "tiled", "block of rows"),
        (CAUSAL, {}, Target("npu"), None, "needs the package torch-npu"),
    ],
)
def test_choice(spec, shape, target, kernel, reason):
    chosen = plan(*of_fixed_lengths(spec, operands(**shape)), target, Options())
    assert (chosen.provider and chosen.provider.name) == kernel
    assert reason in chosen.reason


def test_one_verdict_is_the_reason_and_the_others_are_alternatives():
    chosen = plan(*of_fixed_lengths(DENSE, operands(dtype=torch.float32, dim=512, train=True)), HOPPER, Options())
    assert "less precise" in chosen.alternatives["sdpa"]
    assert [name for name, why in chosen.alternatives.items() if why in chosen.reason] == ["triton"]


@pytest.mark.parametrize(
    ("spec", "queries", "keys", "train", "kernel"),
    [
        (DENSE, (2, 16, 4096, 128), (2, 16, 1024, 128), False, "triton"),
        (DENSE, (16, 8, 420, 96), (16, 8, 2048, 96), False, None),
        (DENSE, (16, 8, 654, 64), (16, 8, 2048, 64), True, "triton"),
        (DENSE, (8, 12, 454, 128), (8, 12, 2048, 128), True, None),
        (DENSE, (2, 16, 4096, 128), (2, 2, 1024, 128), True, None),
        (CAUSAL, (2, 16, 4096, 128), (2, 16, 2048, 128), True, None),
        (CAUSAL, (1, 32, 4096, 128), (1, 8, 4096, 128), True, "triton"),
        (CAUSAL, (2, 32, 4096, 128), (2, 4, 4096, 128), True, None),
        (CAUSAL, (2, 32, 4096, 64), (2, 4, 4096, 64), True, "triton"),
        (CAUSAL, (1, 8, 4096, 64), (1, 2, 4096, 64), True, None),
    ],
)
def test_sdpa_calls_across_sequences_or_with_grouped_heads(spec, queries, keys, train, kernel):
    q, k, v = (torch.empty(x, dtype=torch.half, device="meta", requires_grad=train) for x in (queries, keys, keys))
    site = of_fixed_lengths(spec, Operands(q, k, v, None, [], []))
    chosen = plan(*site, HOPPER, Options(), "unmasked sdpa")
    assert (chosen.provider and chosen.provider.name) == kernel


@pytest.mark.parametrize("provider", [gpu.Cudnn(), gpu.Flash(), gpu.Efficient()], ids=lambda x: x.variant)
def test_the_gpu_operators_take_our_arguments_and_differentiate(provider):
    values = operands(train=True)
    out = provider.call(CAUSAL if provider.variant == "flash" else WINDOW, values, HOPPER, False)
    assert [x.shape for x in (out, *torch.autograd.grad(out.sum(), values[:3]))] == [values.q.shape] * 4
    q, k, v = (x.detach() for x in values[:3])
    out, lse, *_ = provider.forward(q, k, v, None, 0.0, True, 0.125)
    grads = provider.backward([out, q, k, v, out, lse.flatten(2)], None, True, 0.125)
    assert [x.shape for x in grads] == [q.shape] * 3


@pytest.mark.parametrize(
    ("dim", "target", "kernel"),
    [
        (64, HOPPER, "triton"),
        (256, HOPPER, "sdpa"),
        (256, replace(HOPPER, lengths_vary=True), "triton"),
        (64, AMPERE, "sdpa"),
    ],
)
def test_lengths_that_vary_avoid_cudnn(dim, target, kernel):
    assert plan(DENSE, operands(dim), target, Options()).kernel == kernel


def test_direct_calls_in_many_shapes_are_not_planned_again(monkeypatch):
    monkeypatch.setattr(dispatch, "plan", spy := mock.Mock(wraps=plan))
    chosen = [dispatch.choose(DENSE, operands(256, n))[0].name for n in (512, 512, 640, 512, *range(700, 720))]
    assert chosen == ["sdpa"] * 4 + ["triton"] * 20 and spy.call_count == 3


ALL = "flash_attn_2", "flash_attn_3", "flash_attn_4"


@pytest.mark.parametrize(
    ("installed", "spec", "shape", "target", "variant"),
    [
        (ALL, CHUNK, {"length": 8192}, HOPPER, None),
        (ALL, CHUNK, {"length": 8192, "train": True, "dim": 256}, HOPPER, None),
        (ALL[:2], CHUNK, {"length": 8192}, HOPPER, None),
        (ALL, CHUNK, {"length": 8192}, BLACKWELL, "flash_attn_4"),
        (ALL[:1], CHUNK, {"length": 8192}, HOPPER, None),
        (ALL, CHUNK, {}, HOPPER, None),
        (ALL, WINDOW, {"length": 8192}, HOPPER, None),
        (ALL, DENSE, {}, HOPPER, "cudnn"),
        (ALL, CAUSAL, {"length": 4096}, HOPPER, None),
        (ALL, CAUSAL, {"length": 8192, "train": True}, HOPPER, None),
        (ALL, CAUSAL, {"length": 4096, "train": True}, HOPPER, None),
        (ALL, WINDOW, {}, AMPERE, "flash_attn_2"),
        (ALL, WINDOW, {}, Target("cuda", (12, 0)), "flash_attn_2"),
        (ALL, WINDOW, {}, Target("cuda", (10, 0)), "flash_attn_4"),
        (ALL, WINDOW, {"dim": 256}, Target("cuda", (10, 0)), "flash_attn_4"),
        (ALL, WINDOW, {"dim": 160}, Target("cuda", (10, 0)), None),
        (ALL, WINDOW, {"dim": 256, "train": True}, Target("cuda", (8, 6)), "flash_attn_2"),
        ((), WINDOW, {"dim": 256, "train": True}, Target("cuda", (8, 6)), None),
        (ALL[:2], CHUNK, {"length": 8192, "dim": 256, "train": True}, Target("cuda", (9, 0), deterministic=True), None),
        (ALL, WINDOW, {"dtype": torch.float32}, AMPERE, None),
        (ALL, replace(WINDOW, dropout=0.1), {}, AMPERE, None),
        ((), WINDOW, {}, AMPERE, "flash"),
    ],
)
def test_flash_attn_by_version_and_gpu(installed, spec, shape, target, variant, monkeypatch):
    pretend(monkeypatch, target, *installed)
    provider = plan(*of_fixed_lengths(spec, operands(**shape)), target, Options()).provider
    assert (provider.variant, provider.name == "triton") == (variant, variant is None)


@pytest.mark.parametrize(("installed", "variant"), [(ALL, "flash_attn_4"), (ALL[:2], "flash_attn_3")])
def test_the_newest_flash_attn_takes_long_sites_where_our_hopper_kernels_cannot_run(installed, variant, monkeypatch):
    pretend(monkeypatch, HOPPER, *installed)
    monkeypatch.setattr("attnrewrite.kernels.triton.sm90.scheme.has_gluon", lambda: False)
    site = of_fixed_lengths(CHUNK, operands(length=8192))
    assert plan(*site, HOPPER, Options()).provider.variant == variant


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(("target", "kernel"), [(HOPPER, "triton"), (BLACKWELL, "flash_attn")])
def test_flash_attn_takes_no_packed_sequences_from_our_hopper_kernels(target, kernel, train, monkeypatch):
    pretend(monkeypatch, target, *ALL)
    side = Sequences(load(0, "int", (BATCH,)), const(8192), uncut=True)
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    values = operands(128, 12_000, train=train, batch=1)._replace(tensors=[offsets])
    assert plan(replace(CAUSAL, jagged=Jagged(side, side)), values, target, Options()).kernel == kernel


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ImportError('undefined symbol: _ZN3c10')", "ImportError: undefined symbol: _ZN3c10"),
        ("import flash_attn_3._C", "ModuleNotFoundError: No module named 'flash_attn_3'"),
        ("def _flash_attn_forward(q, k, v, window_size): ...", "another version of flash-attn-3"),
    ],
)
def test_a_broken_package_is_skipped_with_its_reason(source, reason, tmp_path, monkeypatch):
    pretend(monkeypatch, HOPPER, "flash_attn_2")
    (tmp_path / "flash_attn_interface.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["flash_attn_interface"]
    chosen = plan(WINDOW, operands(), HOPPER, Options(kernel=("flash_attn",)))
    assert chosen.provider.variant == "flash_attn_2" and reason in chosen.alternatives["flash_attn_3"]


def test_a_known_hang_is_avoided(monkeypatch):
    pretend(monkeypatch, HOPPER, "flash_attn_4")
    monkeypatch.setattr("attnrewrite.runtime.packages.version", {"quack-kernels": (0, 6, 3)}.get)
    assert "can hang" in plan(WINDOW, operands(train=True), HOPPER, Options(kernel=("flash_attn_4",))).reason


def test_variants_can_be_pinned_and_excluded():
    def choice(spec, **options):
        return plan(spec, operands(), HOPPER, Options(**options))

    for name in ("math", "flash", "efficient", "cudnn"):
        for spec in (CAUSAL, WINDOW):
            assert choice(spec, kernel=(name,)).provider.variant == choice(spec, kernel=(name,)).kernel == name
    assert choice(CAUSAL, kernel=("sdpa",), exclude=("cudnn",)).provider.variant == "flash"
    assert choice(BIASED, kernel=("flash", "efficient")).kernel == "efficient"
    assert "takes no mask or bias" in choice(BIASED, kernel=("flash",)).reason


def test_a_kernel_that_would_spread_nan_is_taken_only_by_name(monkeypatch):
    spec = replace(WINDOW, confines_nan=True)

    def choice(**options):
        return plan(spec, operands(), AMPERE, Options(**options))

    assert (choice().kernel, choice().fallbacks) == ("triton", ("tiled",))
    assert "NaN" in choice().alternatives["flash_attn"] and choice(exclude=("triton",)).provider is None
    assert choice(exclude=("triton",), force=True).kernel == "tiled"
    assert choice(kernel=("flash_attn", "triton")).kernel == "flash_attn"
    monkeypatch.setattr(tuning, "_race", lambda providers, *_: next(iter(providers)))
    timed = [
        tuning.plan_by_timing(
            x, operands()._replace(tensors=[]), replace(AMPERE, tunes=True), Options(), "matrix", False
        )
        for x in (WINDOW, spec)
    ]
    assert "when timed" in timed[0].reason and timed[1] == choice()


@pytest.mark.parametrize(
    ("spec", "shape", "fixed", "rewritten"),
    [
        (CAUSAL, {"length": 4096}, True, True),
        (DENSE, {"length": 4096, "train": True}, True, True),
        (DENSE, {"length": 4096}, True, True),
        (DENSE, {"length": 4096, "dim": 128}, True, True),
        (DENSE, {"batch": 8}, True, True),
        (DENSE, {"batch": 8, "dim": 72, "train": True}, True, True),
        (DENSE, {"length": 512, "batch": 64}, True, False),
        (DENSE, {"length": 512, "batch": 64, "dim": 128}, True, False),
        (CAUSAL, {"length": 4096}, False, False),
        (CAUSAL, {"length": 4096, "dim": 112}, True, False),
        (CAUSAL, {"length": 512, "train": True}, True, False),
    ],
)
def test_an_sdpa_call_without_a_mask_is_replaced_only_where_we_measured_faster(spec, shape, fixed, rewritten):
    values = operands(**shape)
    chosen = plan(of_fixed_lengths(spec, values)[0] if fixed else spec, values, HOPPER, Options(), "unmasked sdpa")
    assert chosen.kernel == ("triton" if rewritten else None)
    assert rewritten or "not measured to beat" in chosen.reason


def test_long_rows_stay_on_cudnn_in_training_if_one_pass_would_leave_the_gpu_idle(monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.triton.sm90.one_pass.multiprocessors", lambda device: 132)
    sites = [of_fixed_lengths(DENSE, operands(length=3072, batch=batch, train=True)) for batch in (1, 2)]
    assert [plan(*site, HOPPER, Options()).kernel for site in sites] == ["sdpa", "triton"]


@pytest.mark.parametrize(("dynamic", "queries", "rewritten"), [(True, 40, True), (False, 40, False), (True, 1, False)])
def test_a_short_first_call_does_not_decide_for_lengths_that_vary(dynamic, queries, rewritten):
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=not dynamic)
    q, k, v = (mode.from_tensor(torch.empty(2, 8, n, 64, dtype=torch.bfloat16)) for n in (queries, 40, 40))
    chosen = plan(WINDOW, Operands(q, k, v, None, [], []), HOPPER, Options(), "sdpa")
    assert chosen.kernel == ("triton" if rewritten else None)
    assert rewritten or "as fast as the code as written" in chosen.reason


def decoding(batch, queries, keys, kv_heads=8):
    q, k = operands(128, queries, batch=batch).q, operands(128, keys, batch=batch).k[:, :kv_heads]
    return Operands(q, k, k, None, [torch.empty(batch, keys, dtype=torch.bool, device="meta")], [])


@pytest.mark.parametrize(("batch", "keys", "kernel"), [(1, 32768, "triton"), (4, 4096, "triton"), (64, 1024, "sdpa")])
def test_few_queries_without_a_mask_get_a_kernel_that_fills_the_gpu(batch, keys, kernel):
    assert plan(*of_fixed_lengths(DENSE, decoding(batch, 4, keys)), HOPPER, Options()).kernel == kernel


@pytest.mark.parametrize(("batch", "keys", "kernel"), [(1, 8192, "triton"), (16, 2048, "triton"), (1, 64, None)])
def test_an_sdpa_call_on_a_static_cache_is_replaced_unless_it_is_tiny(batch, keys, kernel):
    spec = AttentionSpec(SCALED, load(0, "bool", (BATCH, KEY)))
    chosen = plan(*of_fixed_lengths(spec, decoding(batch, 1, keys, kv_heads=2)), HOPPER, Options(), "sdpa")
    assert chosen.kernel == kernel and "as fast as the code as written" in chosen.reason


@pytest.mark.parametrize("may_recompile", [True, False])
def test_a_site_that_is_faster_as_written_never_outgrows_the_memory(may_recompile, monkeypatch):
    monkeypatch.setattr("attnrewrite.planning.costs.is_compiling_a_frame", lambda: may_recompile)
    mode = FakeTensorMode(shape_env=(env := ShapeEnv()), static_shapes=False)
    q = mode.from_tensor(torch.empty(1, 1, 5000, 1024, dtype=torch.bfloat16))
    assert (plan(DENSE, Operands(q, q, q, None, [], []), HOPPER, Options()).provider is None) == may_recompile
    assert any(str(2**30) in str(x.expr) for x in env.guards) == may_recompile


def test_a_marked_range_is_not_narrowed():
    def backend(module, examples):
        q = next(iter(module.graph.find_nodes(op="placeholder")[::-1])).meta["example_value"]
        plans.append(plan(DENSE, Operands(q, q, q, None, [], []), HOPPER, Options()))
        return module

    plans, q = [], torch.empty(2, 1, 4096, 1024, dtype=torch.bfloat16)
    torch._dynamo.mark_dynamic(q, 0, min=2, max=128)
    torch.compile(lambda q: q + 1, backend=backend)(q)
    assert "too many to keep" in plans[0].reason


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(("heads", "queries", "keys"), [(4, 100, 4096), (1, 256, 50176), (8, 256, 8192)])
def test_no_estimate_speaks_for_a_kernel_that_splits_the_keys_imprecisely(heads, queries, keys, force):
    q, k = (operands(length=n, batch=1).q[:, :heads] for n in (queries, keys))
    chosen = plan(*of_fixed_lengths(DENSE, Operands(q, k, k, None, [], [])), HOPPER, Options(force=force))
    assert chosen.provider is None or chosen.provider.variant != "flash"


@pytest.mark.parametrize("original", ["matrix", "sdpa"])
def test_force_takes_the_best_kernel_also_where_none_gains(original):
    site = of_fixed_lengths(BIASED, operands(256, 176, batch=32, train=True, learned=True))
    assert [plan(*site, HOPPER, Options(force=x), original).kernel for x in (False, True)] == [None, "triton"]


LINEAR = AttentionSpec(SCALED, softmax=False)
DECAYING = al.mul(SCALED, al.apply("exp", al.mul(al.to_kind(al.sub(KEY, QUERY), "float"), const(0.01))))
RETENTION = AttentionSpec(DECAYING, al.le(KEY, QUERY), softmax=False)


@pytest.mark.parametrize(("heads", "length", "dim", "kernel"), [(8, 2048, 64, "triton"), (2, 16384, 128, "scan")])
def test_a_small_product_does_not_pay_for_the_launches_of_a_scan(heads, length, dim, kernel):
    q = torch.empty(1, heads, length, dim, dtype=torch.bfloat16, device="meta")
    assert plan(*of_fixed_lengths(LINEAR, Operands(q, q, q, None, [], [])), HOPPER, Options()).kernel == kernel


@pytest.mark.parametrize("target", [HOPPER, AMPERE])
@pytest.mark.parametrize("train", [False, True])
def test_a_scan_takes_long_rows(target, train, monkeypatch):
    def choice(spec, length):
        spec = spec.with_hints(lengths=(length, length))
        return plan(spec, operands(128, length, train=train, batch=4), target, Options()).kernel

    monkeypatch.setattr(fused, "runs_on", lambda device: False)
    assert [choice(RETENTION, n) for n in (4096, 2**14, 2**17)] == ["triton", "scan", "scan"]
    assert choice(LINEAR, 4096) == "scan" != choice(LINEAR, 128)
    monkeypatch.setattr(fused, "runs_on", lambda device: True)
    assert [choice(RETENTION, n) for n in (2048, 4096)] == ["scan" if target.is_hopper else "triton", "scan"]
