"""The real FlashAttention 4, with our formulas and tile maps."""

import pytest
import torch

from attnrewrite.kernels import Target
from tests.helpers import compiled
from tests.kernels.flash_cases import CASES, DYNAMIC_CASES
from tests.kernels.flash_watch import check_case

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]


@pytest.fixture(autouse=True)
def package():
    pytest.importorskip("flash_attn.cute.interface")
    if (Target.of(torch.device("cuda", 0)).capability or (0, 0))[0] not in (9, 10, 11):
        pytest.skip("needs Hopper, or Blackwell for data centres")


@pytest.mark.parametrize("name", CASES)
def test_against_eager(name):
    check_case(CASES[name], "cuda")


def test_dynamic_lengths_under_inductor_and_without_a_wait():
    rewritten = compiled(DYNAMIC_CASES[0].attend, dynamic=True, kernel="flash_attn_4", compiler="inductor")
    for case in DYNAMIC_CASES:
        check_case(case, "cuda", rewritten)
    args = DYNAMIC_CASES[1].arguments("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        rewritten(*args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
