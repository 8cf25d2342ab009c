"""The option `frozen_masks`."""

import pytest
import torch

import attnrewrite
from attnrewrite.kernels.triton.skipping import tile_map
from tests.helpers import INF, TRITON_DEVICE, check_fused, compiled, needs_triton, qkv, scores


class Layer(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, q, k, v):
        mask = self.mask[..., : q.size(2), : k.size(2)]
        additive = mask.is_floating_point() and mask.ndim == 2
        return (scores(q, k) + mask if additive else scores(q, k).masked_fill(mask == 0, -INF)).softmax(-1) @ v


def ones(n=32):
    return torch.ones(n, n, dtype=torch.bool)


def almost_causal():
    mask = ones().tril()
    mask[20, 3] = False
    return mask


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("mask", "name"),
    [
        (ones().tril().float()[None, None], "causal"),
        (ones().tril().expand(2, 4, -1, -1), "causal"),
        (ones().tril().triu(-4), "causal window of 5"),
        (torch.full((32, 32), -INF).triu(3), "causal, offset 2"),
        (ones(), "none"),
        (almost_causal(), "data"),
        (torch.stack([ones().tril(n) for n in range(4)]), "data"),
    ],
)
def test_a_stored_band_becomes_a_formula(mask, name, dynamic):
    site = check_fused(Layer(mask), *qkv(), frozen_masks=True, dynamic=dynamic)
    assert site.mask.partition(":")[0] == name


def test_values_are_not_assumed_without_the_option_nor_of_an_argument():
    assert check_fused(Layer(ones().tril()), *qkv()).mask.startswith("data")

    def f(q, k, v, keep):
        return scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v

    assert check_fused(f, *qkv(), ones(24).tril(), frozen_masks=True).mask.startswith("data")


def test_other_values_compile_anew_and_equal_ones_do_not():
    args, call = qkv(), compiled(lambda layer, *xs: layer(*xs), frozen_masks=True)
    layers = [Layer(ones().tril()), Layer(ones().tril()), Layer(ones().tril().triu(-4))]
    with attnrewrite.record() as report:
        for layer in layers:
            torch.testing.assert_close(call(layer, *args), layer(*args))
        layers[0].mask.fill_(True)
        torch.testing.assert_close(call(layers[0], *args), layers[0](*args))
    assert [site.mask for site in report.sites] == ["causal", "causal window of 5", "none"]


@needs_triton
def test_one_tile_map_serves_all_calls(monkeypatch):
    made, fill = [], tile_map._sorted
    monkeypatch.setattr(tile_map, "_sorted", lambda x, by_query: made.extend([1] * by_query) or fill(x, by_query))
    args = [x.to(TRITON_DEVICE) for x in qkv(20, 140, heads=1, batch=1)]
    for count in (1, 2):
        layer = Layer(torch.rand(20, 140) < 0.5).to(TRITON_DEVICE)
        for _ in range(2):
            torch._dynamo.reset()
            check_fused(layer, *args, frozen_masks=True, kernel="triton")
        assert len(made) == count


def test_a_parameter_is_no_mask():
    layer, args = Layer(None), qkv()
    layer.mask = torch.nn.Parameter(torch.zeros(32, 32), requires_grad=False)
    fn = compiled(layer, frozen_masks=True)
    for _ in range(2):
        torch.testing.assert_close(fn(*args), layer(*args))
        layer.mask.data.normal_()


@pytest.mark.parametrize("form", [torch.clone, torch.log], ids=["boolean", "added"])
@pytest.mark.parametrize(("density", "scattered"), [(0.004, True), (0.3, False)])
def test_density_decides_between_tiles_and_listed_pairs(density, scattered, form):
    layer = Layer(form((torch.rand(640, 640) < density).fill_diagonal_(True))).to(TRITON_DEVICE)
    args = [x.to(TRITON_DEVICE) for x in qkv(640, heads=2, batch=1)]
    assert (check_fused(layer, *args, frozen_masks=True, force=False).kernel == "csr") == scattered
