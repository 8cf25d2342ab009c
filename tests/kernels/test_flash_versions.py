"""What each version of FlashAttention takes on which GPU, against stand-ins."""

import sys
from dataclasses import replace

import pytest
import torch

from attnrewrite.kernels import Target
from attnrewrite.planning.options import Options
from attnrewrite.planning.planner import plan
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import BATCH, KEY, QUERY, SCORE, const, load
from attnrewrite.spec.jagged import Jagged, Sequences
from tests.doubles import HOPPER, flash_attn_2, flash_attn_3_tagged, pretend
from tests.helpers import check_fused, qkv
from tests.kernels.cases import build, masked_by

MI300, RADEON = Target("cuda", amd="gfx942"), Target("cuda", amd="gfx1100")
GEFORCE_30, GEFORCE_50 = Target("cuda", (8, 6)), Target("cuda", (12, 0))
WINDOW = AttentionSpec(SCORE, al.and_(al.le(KEY, QUERY), al.le(QUERY, al.add(KEY, const(63)))))
SEQUENCES = Sequences(load(0, "int", (BATCH,)), const(1024), uncut=True)
PACKED, CAPPED = replace(WINDOW, jagged=Jagged(SEQUENCES, SEQUENCES)), replace(WINDOW, score=al.apply("tanh", SCORE))
CHUNK = AttentionSpec(SCORE, al.le(KEY, al.add(QUERY, const(1024))))


def verdict(kernel, target, spec, dim=64, keys=1024):
    q, k = (torch.empty(1, 16, n, dim, dtype=torch.half, device="meta", requires_grad=True) for n in (1024, keys))
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    chosen = plan(spec, Operands(q, k, k, None, [offsets], []), target, Options(kernel=(kernel,)))
    return "runs" if chosen.provider else chosen.alternatives[kernel]


@pytest.mark.parametrize(
    ("kernel", "target", "spec", "shape", "expected"),
    [
        ("flash_attn_2", MI300, WINDOW, {"dim": 256}, "runs"),
        ("flash_attn_2", MI300, PACKED, {}, "runs"),
        ("flash_attn_2", MI300, CAPPED, {}, "it lacks a cap on AMD"),
        ("flash_attn_2", MI300, replace(WINDOW, dropout=0.1), {}, "it lacks dropout on AMD"),
        ("flash_attn_2", RADEON, WINDOW, {}, "an AMD Instinct"),
        ("flash", MI300, PACKED, {}, "the layout of its logsumexp"),
        ("flash", MI300, CHUNK, {"keys": 2048}, "top left"),
        ("flash_attn_3", MI300, WINDOW, {}, "needs a Hopper GPU"),
        ("flash_attn_4", MI300, WINDOW, {}, "needs a Hopper or Blackwell GPU"),
        ("flash_attn_2", GEFORCE_30, WINDOW, {"dim": 256}, "runs"),
        ("flash_attn_2", GEFORCE_30, replace(WINDOW, dropout=0.1), {"dim": 256}, "with dropout"),
        ("flash_attn_4", GEFORCE_50, CAPPED, {"dim": 128}, "runs"),
        ("flash_attn_4", GEFORCE_50, WINDOW, {"dim": 256}, "up to 128"),
        ("flash_attn_4", replace(GEFORCE_50, deterministic=True), WINDOW, {}, "not deterministic"),
        ("flash_attn_4", Target("cuda", (11, 0)), WINDOW, {"dim": 256}, "runs"),
    ],
)
def test_what_a_version_takes(kernel, target, spec, shape, expected, monkeypatch):
    pretend(monkeypatch, target, kernel)
    found = verdict(kernel, target, spec, **shape)
    assert found == "runs" if expected == "runs" else expected in found


def test_version_4_trains_no_groups_with_narrower_values_on_hopper(monkeypatch):
    pretend(monkeypatch, HOPPER, "flash_attn_4")
    q, k, v = (x.half().requires_grad_() for x in qkv(dim=192, kv_heads=2, value_dim=128))
    assert (
        "one head size"
        in plan(WINDOW, Operands(q, k, v, None, [], []), HOPPER, Options(kernel=("flash_attn_4",))).reason
    )


def test_the_triton_back_end_for_amd_is_refused(monkeypatch):
    pretend(monkeypatch, MI300, "flash_attn_2")
    monkeypatch.setattr(flash_attn_2, "USE_TRITON_ROCM", True)
    assert "can ignore windows" in verdict("flash_attn_2", MI300, WINDOW)


@pytest.mark.parametrize("keep", [lambda i, j: j <= i, lambda i, j: j >= i - 9, lambda i, j: (i - j).abs() < 5])
def test_pytorchs_copy_on_amd(keep, monkeypatch):
    pretend(monkeypatch, MI300, "flash")
    monkeypatch.setattr("attnrewrite.kernels.sdpa.gpu.Flash.runs_on", lambda self, device: False)
    assert check_fused(masked_by(keep), *(x.half() for x in qkv(40)), kernel="flash").kernel == "flash"


def test_the_package_on_amd(monkeypatch):
    pretend(monkeypatch, MI300, "flash_attn_2")
    fn, args = build("causal_alibi", torch.half)
    assert "tuned for this GPU" in check_fused(fn, *args, kernel="flash_attn_2").reason


def test_version_3_with_the_window_as_a_pair(monkeypatch):
    pretend(monkeypatch, HOPPER)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_attn_3_tagged)
    fn, args = build("grouped_heads_in_a_window", torch.half)
    assert check_fused(fn, *args, kernel="flash_attn_3").kernel == "flash_attn_3"
