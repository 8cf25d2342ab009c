"""Further products in the portable kernels."""

import pytest
import torch

from tests.helpers import TRITON_DEVICE, check_fused, needs_triton, noting_passes
from tests.patterns.products import CASES, computed

pytestmark = needs_triton


def run(name, n, dtype, **options):
    build, count = CASES[name]
    fn, args = build(n)
    args = [x.to(TRITON_DEVICE, dtype if x.is_floating_point() else x.dtype) for x in args]
    with noting_passes() as passes:
        assert computed(check_fused(fn, *args, kernel="triton", **options)) == count
    return {x.problem.which: x.choice.scheme.name for x in passes}


@pytest.mark.parametrize("name", CASES)
def test_half_precision(name):
    run(name, 70, torch.float16)


@pytest.mark.parametrize("name", ["grouped", "disentangled"])
def test_float32(name):
    run(name, 40, torch.float32)
