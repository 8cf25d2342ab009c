"""Every provider against eager, outputs and gradients, on every case that it accepts."""

import pytest
import torch

from tests.helpers import TRITON_DEVICE, check, check_fused, needs_triton, qkv
from tests.kernels.cases import CASES, build, masked_by

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
BEYOND_SDPA = {"cap", "gate_after_the_softmax", "silu_without_softmax", "sinks"}
BEYOND_SDPA |= {name for name in CASES if name.startswith("learned")}


def run(name, kernel, dtype, device, **options):
    fn, args = build(name, dtype, device)
    site = check_fused(fn, *args, kernel=kernel, **options)
    assert site.kernel == kernel
    if kernel == "triton":
        assert ("in boxes" in site.reason) == ("image" in name or "dilated" in name)


@pytest.mark.parametrize("dtype", [SINGLE, BRAIN], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_tiled(name, dtype):
    run(name, "tiled", dtype, "cpu")


@pytest.mark.parametrize("name", CASES)
def test_tiled_in_small_blocks(name, monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.tiled.BLOCK_ELEMENTS", {"cpu": 2000})
    run(name, "tiled", SINGLE, "cpu")


@pytest.mark.parametrize("dtype", [SINGLE, BRAIN], ids=str)
@pytest.mark.parametrize("name", sorted(CASES.keys() - BEYOND_SDPA))
def test_sdpa(name, dtype):
    run(name, "sdpa", dtype, "cpu")


@pytest.mark.parametrize("name", sorted(BEYOND_SDPA))
def test_sdpa_refuses(name):
    fn, args = build(name)
    (site,) = check(fn, *args, kernel="sdpa")
    assert not site.rewritten and site.alternatives["sdpa"] in site.reason


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these cases")
@pytest.mark.parametrize("dtype", [SINGLE, HALF], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_triton_in_the_interpreter(name, dtype):
    run(name, "triton", dtype, "cpu")


@needs_triton
@pytest.mark.parametrize(
    ("name", "dynamic"), [("chunks_by_formula", True), ("added_fill_as_data", False), ("sinks", False)]
)
def test_triton_under_inductor(name, dynamic):
    run(name, "triton", HALF, TRITON_DEVICE, compiler="inductor", dynamic=dynamic)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, HALF, BRAIN], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_triton(name, dtype):
    run(name, "triton", dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, HALF, BRAIN], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_planners_choice_under_inductor(name, dtype):
    fn, args = build(name, dtype, "cuda")
    check_fused(fn, *args, compiler="inductor")


PLAIN = ["dense", "causal_from_the_last_key", "padding_as_data", "nan_keys_behind_the_mask", "very_negative_logits"]
PLAIN += ["grouped_heads", "blocks_per_head", "heads_last_slices_of_one_tensor", "head_sizes_20_7", "head_sizes_1_1"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [SINGLE, BRAIN], ids=str)
@pytest.mark.parametrize("name", PLAIN)
def test_csr(name, dtype, device):
    run(name, "csr", dtype, device)


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")
def test_csr_in_the_interpreter(monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.csr._on_triton", lambda device: True)
    keep = (torch.rand(2, 1, 5, 40) < 0.6).index_fill(3, torch.tensor(7), False)
    fn = masked_by(lambda i, j, keep: keep)
    args = *qkv(5, 40, dim=20, value_dim=7, heads=2, kv_heads=1), keep
    check_fused(fn, *args, kernel="csr")
