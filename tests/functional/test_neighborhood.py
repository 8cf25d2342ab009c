import math
from functools import partial

import pytest
import torch

from attnrewrite.functional import neighborhood_attention
from tests.functional.oracle import draw, masked_attention, natten_call, natten_mask
from tests.helpers import TRITON_DEVICE, assert_within_contract, needs_triton, results


def tensors(*grid, heads=2, kv_heads=1, dim=32, value_dim=32):
    return [torch.randn(*grid, *last) for last in ((heads, dim), (kv_heads, dim), (kv_heads, value_dim))]


def compare(fn, reference, args):
    wide = torch.float64 if args[0].dtype == torch.float32 else torch.float32
    assert_within_contract(
        results(fn, args, True), results(reference, args, True), results(reference, args, True, wide)
    )


def against_natten(seed, device, dtype=torch.float32, **shape):
    grid, settings = draw(seed)
    args = [x.to(device, dtype) for x in tensors(1, *grid, **shape)]
    reference = partial(masked_attention, keep=natten_mask(grid, **settings))
    compare(partial(neighborhood_attention, **settings, return_lse=True), reference, args)


@pytest.fixture
def on_triton(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    monkeypatch.setattr("attnrewrite.kernels.triton.skipping.walk.WORTHWHILE", math.inf)  # boxes on any grid


@pytest.mark.parametrize("seed", range(30))
def test_outputs_and_gradients_match_natten(seed):
    against_natten(seed, "cpu")
    grid, settings = draw(seed)
    args = tensors(2, *grid)
    want = natten_call(len(grid))(*args, **settings, scale=0.3)
    torch.testing.assert_close(neighborhood_attention(*args, **settings, scale=0.3), want)


@needs_triton
@pytest.mark.parametrize("seed", range(30) if torch.cuda.is_available() else [1, 3, 5])
def test_our_kernel_matches_natten(seed, on_triton):
    dtype = torch.bfloat16 if seed % 2 and TRITON_DEVICE == "cuda" else torch.float32
    against_natten(seed, TRITON_DEVICE, dtype, heads=1 + (TRITON_DEVICE == "cuda"), value_dim=16)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("grids", [[(50,), (131,)], [(9, 14), (20, 7), (9, 14)], [(6, 7, 6), (8, 6, 9)]], ids=str)
def test_packed_grids(grids, device):
    settings = {"kernel_size": 3, "stride": 2, "dilation": 2, "is_causal": (True, False, False)[: len(grids[0])]}
    keep = torch.block_diag(*(natten_mask(grid, **settings) for grid in grids))

    def reference(q, k, v):
        return [x[0] for x in masked_attention(q[None], k[None], v[None], keep)]

    packed = partial(neighborhood_attention, **settings, grid_shapes=grids, return_lse=True)
    compare(packed, reference, [x.to(device) for x in tensors(len(keep))])


@pytest.mark.parametrize("kernel", ["cpp", "tiled", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("spoilt", ["query", "key", "value", "gradient"])
def test_nan_stays_in_its_packed_grid(spoilt, kernel, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    device = TRITON_DEVICE if kernel == "triton" else "cpu"
    grids, middle = [(5, 5), (7, 6), (3, 4), (6, 5)], slice(25, 67)

    def run(q, k, v, upstream):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = neighborhood_attention(*leaves, 3, grid_shapes=grids)
        return [torch.cat([x[:25], x[67:]]) for x in (out, *torch.autograd.grad(out, leaves, upstream))]

    args = dict(zip(("query", "key", "value", "gradient"), torch.randn(4, 109, 1, 16, device=device), strict=True))
    want = run(*args.values())
    args[spoilt][middle] = torch.nan
    torch.testing.assert_close(run(*args.values()), want, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["aot_eager", "attnrewrite"])
def test_under_compile_without_a_graph_break(backend, device):
    def f(q, k, v):
        return neighborhood_attention(q, k, v, (3, 5), dilation=(2, 1), return_lse=True)

    fn = torch.compile(f, backend=backend, fullgraph=True)
    for shape in [(2, 7, 29), (3, 8, 19)]:
        args = [x.to(device) for x in tensors(*shape)]
        torch.testing.assert_close(results(fn, args, True), results(f, args, True))


def test_a_packed_grid_with_an_axis_of_one_token():
    q, k, v = tensors(8)
    want = neighborhood_attention(q[None], k[None], v[None], 3)[0]
    torch.testing.assert_close(neighborhood_attention(q, k, v, (3, 1), grid_shapes=[(8, 1)]), want)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dilation", [1, 3])
def test_a_whole_axis(dilation, causal):
    i, j = torch.arange(7)[:, None], torch.arange(7)
    keep = torch.kron(
        ((i - j) % dilation == 0) & ((j <= i) | (not causal)), natten_mask((9,), kernel_size=3).contiguous()
    )
    ours = partial(neighborhood_attention, kernel_size=(-1, 3), stride=(9, 1), dilation=(dilation, 1), return_lse=True)
    ours = partial(ours, is_causal=(causal, False))
    compare(ours, partial(masked_attention, keep=keep), args := tensors(1, 7, 9))
    packed = ours(*(x.flatten(0, 2) for x in args), grid_shapes=[(7, 9)])[0]
    torch.testing.assert_close(packed, ours(*args)[0].flatten(0, 2))


def test_a_window_for_each_packed_grid():
    grids, sizes, dilations = [(9, 14), (4, 7)], [(3, 5), (-1, 2)], [(2, 1), (1, 3)]
    first = natten_mask(grids[0], kernel_size=(3, 5), dilation=(2, 1), stride=2)
    keep = torch.block_diag(first, natten_mask(grids[1], kernel_size=(4, 2), dilation=(1, 3), stride=2))
    ours = partial(neighborhood_attention, kernel_size=sizes, stride=2, dilation=dilations, grid_shapes=grids)
    compare(ours, lambda *args: masked_attention(*(x[None] for x in args), keep)[0][0], args := tensors(len(keep)))
    with pytest.raises(ValueError, match="kernel_size has entries for 1 grids, but grid_shapes has 2"):
        ours(*args, kernel_size=sizes[:1])


def test_autocast_and_a_negative_scale():
    q, k, v = tensors(1, 20)
    with torch.autocast("cpu", torch.bfloat16):
        assert neighborhood_attention(q, k, v.bfloat16(), 3).dtype == torch.bfloat16
    want = neighborhood_attention(-q, k, v, 3, scale=0.5)
    torch.testing.assert_close(neighborhood_attention(q, k, v, 3, scale=-0.5), want)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel_size": 9}, "exceeds the length 8 of axis 1"),
        ({"dilation": 3}, "kernel_size 3 times dilation 3"),
        ({"kernel_size": 0}, "must be positive"),
        ({"kernel_size": -2}, "or the first -1"),
        ({"kernel_size": -1, "dilation": 9}, "dilation at most the length"),
        ({"kernel_size": [(3, 3)]}, "must be an integer"),
        ({"kernel_size": (3, 3, 3)}, "3 entries, but the grid has 2 axes"),
        ({"kernel_size": 2.5}, "must be an integer"),
        ({"stride": (1, 4)}, "between 1 and kernel_size 3, but is 4 on axis 1"),
        ({"is_causal": 1}, "must be a bool"),
        ({"scale": math.nan}, "finite"),
        ({"grid_shapes": [(10, 8)]}, r"must be \[tokens, heads, dim\]"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        neighborhood_attention(*tensors(1, 10, 8), **{"kernel_size": 3} | settings)


def test_bad_tensors():
    q, k, v = tensors(1, 10, 8, heads=3, kv_heads=3)
    for args, message in [
        ((q, k[..., :2, :], v[..., :2, :]), "2 key heads do not divide"),
        ((q, k[:, :9], v[:, :9]), "differ in their batch or grid"),
        ((q, k.half(), v), "dtypes"),
        ((q.double(), k, v), "not torch.float64"),
        ((q[0, 0], k[0, 0], v[0, 0]), "1 to 3 grid axes"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            neighborhood_attention(*args, 3)
    with pytest.raises(ValueError, match="hold 30 tokens, but query has 31"):
        neighborhood_attention(*tensors(31), 3, grid_shapes=[(5, 6)])
