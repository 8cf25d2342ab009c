"""Every provider against eager, outputs and gradients, on every case that it accepts."""

import pytest
import torch

from tests.helpers import TRITON_DEVICE, check, check_fused, needs_triton
from tests.kernels.cases import CASES, build

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
BEYOND_SDPA = {"cap", "gate_after_the_softmax", "silu_without_softmax", "sinks"}
BEYOND_SDPA |= {name for name in CASES if name.startswith("learned")}


def run(name, kernel, dtype, device, **options):
    fn, args = build(name, dtype, device)
    assert check_fused(fn, *args, kernel=kernel, **options).kernel == kernel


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
