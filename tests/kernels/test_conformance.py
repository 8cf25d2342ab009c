"""Every provider against eager, outputs and gradients, on every case that it accepts."""

import pytest
import torch

from tests.doubles import device_for, kernels
from tests.helpers import TRITON_DEVICE, check, check_fused, needs_triton, qkv, threads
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


@pytest.mark.parametrize(("dtype", "count"), [(SINGLE, 3), (BRAIN, 1)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_cpp(name, dtype, count):
    with threads(count):
        run(name, "cpp", dtype, "cpu")


@pytest.mark.parametrize("name", CASES)
def test_tiled_in_small_blocks(name, monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.tiled.blocks.BLOCK_ELEMENTS", {"cpu": 2000})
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


FAINT_FILLS = {name for name in CASES if name.startswith(("finite_fill", "filled_window"))}
CLEANED = {"rows_without_keys", "nan_rows_cleaned"}
ADDED_FILLS = {"lowest_float_added_to_empty_rows", "added_fill_as_data", "added_fill_that_scores_overcome"}
ADDED_FILLS |= {"bias_on_top_of_the_lowest_float"}
ANY_BIAS = CASES.keys() - BEYOND_SDPA - FAINT_FILLS
BANDS = {"dense", "causal", "causal_from_the_last_key", "causal_with_more_keys", "causal_with_more_queries", "window"}
BANDS |= {"window_that_misses_the_first_and_last_queries", "grouped_heads_in_a_window", "very_negative_logits"}
BANDS |= {"heads_last_slices_of_one_tensor", "channels_first", *(name for name in CASES if "head_sizes" in name)}
BUILT_IN = BANDS - {"causal_with_more_queries"}
ALIGNED = ANY_BIAS - {"head_sizes_1_1", "head_sizes_20_7", "channels_first"}
# What each must take in training, and what more in inference. Whatever else it takes must be right too.
CLAIMS = {
    "flash": (BUILT_IN, CLEANED),
    "flash_attn_2": (BUILT_IN | {"cap", "causal_alibi", "two_sided_alibi"}, CLEANED),
    "flash_attn_3": (BANDS | {"cap"}, CLEANED),
    "flash_attn_4": (BANDS | {"cap"}, CLEANED),
    "npu": (ANY_BIAS - CLEANED | {"sinks"}, CLEANED | ADDED_FILLS),
    "math": (ANY_BIAS - CLEANED - ADDED_FILLS, CLEANED | ADDED_FILLS),
    "sdpa": (ANY_BIAS - CLEANED - ADDED_FILLS, CLEANED | ADDED_FILLS),
    "efficient": (ALIGNED - CLEANED - ADDED_FILLS, CLEANED | ADDED_FILLS),
    "cudnn": ({"dense", "causal", "causal_with_more_keys", "window", "padding_as_data", "grouped_heads"}, CLEANED),
}


@kernels(["flash", "flash_attn_2", "flash_attn_3", "flash_attn_4", "npu", "math", "sdpa"], real=["efficient", "cudnn"])
@pytest.mark.parametrize("name", CASES)
def test_libraries(name, kernel, real, monkeypatch):
    device, (trained, inferred) = device_for(kernel, real, monkeypatch), CLAIMS[kernel]
    if not real and kernel in ("flash", "flash_attn_3", "flash_attn_4", "sdpa") and name not in BANDS | inferred:
        pytest.skip("the code that decides this runs with another double")
    if not real and kernel == "flash":
        monkeypatch.setattr("attnrewrite.kernels.sdpa.gpu.Flash.runs_on", lambda self, device: False)
    for train in [True, False] if real or name in inferred else [True]:
        torch._dynamo.reset()
        fn, args = build(name, HALF if train and kernel.startswith("flash") else BRAIN, device)
        (site,) = check(fn, *args, kernel=kernel, train=train)
        assert site.rewritten or name not in (trained if train else trained | inferred), site.reason
        assert site.kernel == kernel if site.rewritten else site.alternatives[kernel] in site.reason


@kernels(["flash_attn_2", "npu"], real=["flash", "flash_attn_3", "flash_attn_4", "efficient", "math"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_libraries_under_the_default_compiler(kernel, real, dynamic, monkeypatch):
    fn, args = build("grouped_heads_in_a_window", BRAIN, device_for(kernel, real, monkeypatch))
    rewritten = torch.compile(fn, backend="attnrewrite", dynamic=dynamic, options={"kernel": kernel, "strict": True})
    assert check_fused(fn, *args, rewritten=rewritten).kernel == kernel
    check(fn, *(x[:, :, 8:].contiguous() for x in args), rewritten=rewritten)


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these cases")
@pytest.mark.parametrize("dtype", [SINGLE, pytest.param(HALF, marks=pytest.mark.thinned(4))], ids=str)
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
    monkeypatch.setattr("attnrewrite.kernels.csr.provider._on_triton", lambda device: True)
    keep = (torch.rand(2, 1, 5, 40) < 0.6).index_fill(3, torch.tensor(7), False)
    fn = masked_by(lambda i, j, keep: keep)
    args = *qkv(5, 40, dim=20, value_dim=7, heads=2, kv_heads=1), keep
    check_fused(fn, *args, kernel="csr")
