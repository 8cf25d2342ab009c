"""Further products in the kernels, with heads of 64 and lengths that end within a tile."""

import pytest
import torch

from attnrewrite.kernels import Target
from tests.gpu.watching import poison_free_memory
from tests.helpers import check_fused, compiled
from tests.patterns import products
from tests.patterns.products import CASES, computed

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]


def on_the_gpu(name, n, dtype):
    fn, args = CASES[name][0](n)
    return fn, [x.to("cuda", dtype if x.is_floating_point() else x.dtype) for x in args]


@pytest.mark.parametrize(
    ("name", "n", "dtype", "dim"),
    [
        ("conformer", 333, torch.bfloat16, 64),
        ("transformer_xl", 200, torch.float16, 64),
        ("disentangled", 200, torch.bfloat16, 64),
        ("shaw", 100, torch.float32, 32),
        ("in_sdpa", 150, torch.bfloat16, 128),
        ("music", 100, torch.float16, 40),
        ("grouped", 200, torch.bfloat16, 64),
        ("grouped", 300, torch.bfloat16, 64),
        ("grouped_decoding", 500, torch.bfloat16, 128),
    ],
)
def test_products_match_eager_and_repeat(name, n, dtype, dim, monkeypatch):
    monkeypatch.setattr(products, "DIM", dim)
    fn, args = on_the_gpu(name, n, dtype)
    rewritten = compiled(fn, kernel="triton", dynamic=False)
    for _ in range(3):
        poison_free_memory()
        assert computed(check_fused(fn, *args, rewritten=rewritten, train="decoding" not in name)) == CASES[name][1]


def test_a_long_shift_is_computed_by_default(monkeypatch):
    if not Target.of(torch.device("cuda")).is_hopper:
        pytest.skip("only Hopper has estimates")
    monkeypatch.setattr(products, "DIM", 64)
    monkeypatch.setattr(products, "HEADS", 8)
    fn, args = on_the_gpu("in_sdpa", 1500, torch.bfloat16)
    assert computed(check_fused(fn, *args, train=False, force=False)) == 1
