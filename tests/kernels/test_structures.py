"""Structured masks: their names, their results at lengths that are no multiple of a tile, and their tile maps."""

import math

import pytest
import torch

from attnrewrite.kernels.triton.skipping import tile_map
from attnrewrite.runtime import constant_cache
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import KEY, QUERY, SCORE, const
from benchmarks.measure import peak_mib
from benchmarks.workloads import in_window
from tests.helpers import TRITON_DEVICE, check_fused, compiled, needs_triton, qkv, results
from tests.kernels.cases import masked_by, near

N = 203
STRUCTURES = {
    "causal, offset 30 (bottom-right)": lambda i, j: j <= i + 30,
    "causal window of 70": lambda i, j: (j <= i) & (i - j < 70),
    "band -90 <= j - i <= 90 & dilation 3": lambda i, j: ((i - j).abs() <= 90) & ((i - j) % 3 == 0),
    "causal & chunks of 64": lambda i, j: (i // 64 == j // 64) & (j <= i),
    "prefix-LM (the first 70)": lambda i, j: (j <= i) | (j < 70),
    "band -9 <= j - i <= 9 | global tokens (the first 2)": lambda i, j: ((i - j).abs() < 10) | (i < 2) | (j < 2),
    "causal & (band -19 <= j - i | global keys (the first 4))": lambda i, j: (j <= i) & ((i - j < 20) | (j < 4)),
    "causal & documents by t0[j]": lambda i, j, ids: (ids[:, None] == ids) & (j <= i),
    "block-causal in blocks of 50 | global tokens (the first 3)": lambda i, j: (
        (i < 3) | (j < 3) | ((i - 3) // 50 >= (j - 3) // 50)
    ),
    "block-causal in blocks of 50 | global tokens (the last 3)": lambda i, j: (
        (i >= 200) | (j >= 200) | (i // 50 >= j // 50)
    ),
    "2-D neighbourhood of 3 x 6 in 7 x 29": in_window((7, 29), (3, 6)),
    "formula": lambda i, j: (i // 29 - j // 29) ** 2 + (i % 29 - j % 29) ** 2 <= 5,
}
KERNELS = [("cpp", "cpu"), ("tiled", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("kernel", "device"), KERNELS)
@pytest.mark.parametrize("name", STRUCTURES)
def test_names_and_results(name, kernel, device):
    args = [*qkv(N - 30 * ("bottom" in name), N), *[torch.arange(N) // 90] * ("documents" in name)]
    site = check_fused(masked_by(STRUCTURES[name]), *(x.to(device) for x in args), kernel=kernel)
    assert site.mask.partition(":")[0] == name


def listed(listing, cells):
    """2 for a full cell, 1 for a partial one, 0 for an empty one."""
    kinds = torch.zeros(len(listing), cells, dtype=torch.long)
    for row, (full, live, *entries) in zip(kinds, listing.tolist(), strict=True):
        row[entries[:live]], row[entries[:full]] = 1, 2
    return kinds


@needs_triton
def test_bounds_give_the_exact_map_of_a_window_with_global_keys():
    queries, keys = 150, 64 * 130  # three groups of cells
    near_the_end = al.and_(al.le(al.add(QUERY, const(4000)), KEY), al.le(KEY, al.add(QUERY, const(4300))))
    spec = AttentionSpec(SCORE, al.or_(near_the_end, al.le(KEY, const(69))))
    q, k, v = (x.to(TRITON_DEVICE) for x in qkv(queries, keys, heads=1, batch=1))
    by_query, by_key = tile_map.tile_map(spec, Operands(q, k, v, None, [], []))
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    keep = ((j - i >= 4000) & (j - i <= 4300)) | (j < 70)
    want = torch.tensor([[int(x.any()) + int(x.all()) for x in rows.split(64, 1)] for rows in keep.split(64)])
    assert torch.equal(listed(by_query[0, 0], 130), want)
    assert torch.equal(listed(by_key[0, 0], 3).T, torch.cat([want[:2], want[2:].clamp(max=1)]))


@pytest.mark.parametrize("kernel", ["cpp", "tiled"])
def test_only_the_keys_in_reach_are_read(kernel):
    q, k, v = qkv(600, heads=1, batch=1)
    fn, poisoned = masked_by(near((30, 20), (1, 1))), v.index_fill(2, torch.arange(200, 600), math.nan)
    torch.testing.assert_close(compiled(fn, kernel=kernel)(q, k, poisoned)[:, :, :128], fn(q, k, v)[:, :, :128])


def test_only_the_most_recent_results_are_kept(monkeypatch):
    monkeypatch.setattr(constant_cache, "MAX_ENTRIES", 2)
    monkeypatch.setattr(constant_cache, "_recent", type(constant_cache._recent)())
    made = []
    for key in "abacab":
        constant_cache.made_once(key, torch.device("cpu"), lambda key=key: made.append(key) or key)
    assert made == list("abcb")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["prefix-LM (the first 70)", "causal & documents by t0[j]"])
def test_tile_maps_in_cuda_graphs(name):
    fn = masked_by(STRUCTURES[name])
    graphed = torch.compile(fn, backend="attnrewrite", mode="reduce-overhead")
    for step in range(4):
        args = [x.cuda() for x in (*qkv(333), *[torch.arange(333) // (50 + 20 * step)] * ("documents" in name))]
        torch.testing.assert_close(results(graphed, args, True), results(fn, args, True), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_window_over_94000_tokens_needs_no_mask():
    keep, tokens = in_window((60, 30, 52), (5, 9, 9)), 60 * 30 * 52
    q, k, v = torch.randn(3, 1, 8, tokens, 128, device="cuda", dtype=torch.bfloat16)
    fn, out = compiled(masked_by(keep), compiler="inductor", force=False), []
    assert peak_mib(lambda: out.append(fn(q, k, v)), "cuda") < 2048
    rows = torch.randint(tokens, (200, 1), device="cuda")
    want = masked_by(lambda i, j: keep(rows, j))(q[:, :, rows[:, 0]].float(), k.float(), v.float())
    assert (out[0][:, :, rows[:, 0]] - want).norm() < 1e-2 * want.norm()
