"""What other GPUs do differently, as far as this one can stand in for them."""

import pytest
import torch

from attnrewrite.kernels import Target
from attnrewrite.kernels.triton import architectures, device, launch
from attnrewrite.kernels.triton.portable import one_pass
from attnrewrite.runtime.gpus import Gpu
from tests.gpu import programs
from tests.gpu.test_one_pass import on_gpu, within
from tests.gpu.test_repeated_calls import assert_right, seeded
from tests.gpu.watching import expecting
from tests.helpers import check_fused, compiled, noting_passes, qkv
from tests.kernels.test_large_scores import SITES, check_triton, tied

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]


@pytest.fixture
def with_99_kb(monkeypatch):
    if (Target.of(torch.device("cuda", 0)).capability or (0, 0)) >= (9, 0):
        monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm89")
    monkeypatch.setattr(architectures, "gpu_of", lambda device: Gpu("sm_89", 99 * 1024))


@pytest.mark.parametrize(("reach", "wanted"), [(4096, True), (256, False)])
def test_one_pass_takes_long_rows(reach, wanted, with_99_kb):
    with noting_passes() as passes:
        check_fused(within(reach), *on_gpu(*qkv(4000, dim=128, heads=8)), kernel="triton")
    assert ("plain_one_pass" in {x.choice.scheme.name for x in passes}) == wanted


@pytest.mark.parametrize("name", ["causal", "fill", "sink"])
def test_huge_scores_in_one_pass(name, with_99_kb, monkeypatch):
    monkeypatch.setattr(one_pass, "_pays", lambda problem: True)
    with expecting({"plain_one_pass"}):
        check_triton(SITES[name][0], tied(600, 600, 128, 2048, torch.bfloat16, heads=4))


@pytest.mark.parametrize("family", ["plain_dynamic", "plain_dropout", "plain_jagged", "split", "pooled"])
def test_the_source_tiles_and_launcher_for_amd(family, monkeypatch):
    """Only the compiler is not AMD's."""
    monkeypatch.setattr(device, "is_rocm", lambda: True)
    for module in (architectures, launch):
        monkeypatch.setattr(module, "gpu_of", lambda device: Gpu("gfx942", 99 * 1024))
    program = programs.build(family, 0, scores=2**22)
    rewritten = compiled(program.function, len(program.calls) > 1, kernel="triton", strict=True)
    with expecting(program.schemes) as passes:
        for args in program.calls:
            assert_right(program, seeded(rewritten, args), args)
    assert not any(x.problem.variant.ptx for x in passes)
