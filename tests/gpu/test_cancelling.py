"""Differences of softmaxes in half precision, at sizes for each scheme that writes remainders."""

import pytest
import torch

from tests.gpu.watching import as_meant_for, expecting
from tests.kernels.test_remainders import arguments, check_cancelling, differential, under_autocast

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
SHAPES = {
    "hopper": {"n": 3000, "dim": 64},
    "one_pass": {"n": 1500, "dim": 32},
    "relay": {"n": 3000, "dim": 128},
    "plain": {"n": 300, "dim": 40},
    "split": {"n": 20, "m": 300, "dim": 64},
    "pooled": {"n": 49, "dim": 32},
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scheme", SHAPES)
def test_each_scheme_gives_remainders(scheme, dtype):
    with as_meant_for(scheme), expecting({scheme}) as passes:
        check_cancelling(differential, arguments(dtype, "cuda", **SHAPES[scheme]), compiler="aot_eager")
    assert all(x.problem.half and x.problem.remainders for x in passes)


def test_under_autocast_and_default_options():
    args = arguments(torch.float32, "cuda", 3000, dim=64)
    with expecting({"hopper"}):
        check_cancelling(under_autocast, args, compiler="inductor", force=False)
