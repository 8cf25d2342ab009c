"""The forms in which `triton` takes biases. `tiled` runs them too, as the interpreter lacks bfloat16."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from attnrewrite.kernels.tiled.provider import Tiled
from attnrewrite.kernels.triton.biases import as_features, restated
from attnrewrite.kernels.triton.loads import reads_rectangles
from attnrewrite.kernels.triton.skipping.tiling import tiling_of
from attnrewrite.spec.masks import matrix_loads
from tests.helpers import INF, TRITON_DEVICE, check_fused, compiled, grid, needs_triton, qkv, scores

ROWS, COLUMNS = 9, 11
TOKENS = ROWS * COLUMNS


@pytest.fixture
def calls(monkeypatch):
    """The specs and operands that reach the kernel."""

    def call(self, spec, operands, *rest):
        seen.append(given := restated(spec, operands))
        return plain(self, *given, *rest)

    seen, plain = [], Tiled.call
    monkeypatch.setattr(as_features, "MIN_SCORES", 0)
    monkeypatch.setattr(Tiled, "call", call)
    return seen


def with_table(q, k, v, table):
    i, j = grid(q, k)
    return (scores(q, k) + table[:, (j - i).clamp(-70, 29) + 70]).softmax(-1) @ v


@pytest.mark.parametrize(("queries", "keys"), [(65, 3), (128, 64), (129, 200), (191, 65)])
def test_a_table_by_distance_becomes_a_strip(queries, keys, calls):
    check_fused(with_table, *qkv(queries, keys), torch.randn(4, 100), kernel="tiled")
    ((spec, operands),) = calls
    assert [reads_rectangles(x) for x in matrix_loads(spec.score)] == [True]
    assert operands.tensors[0].shape[:3] == (1, 4, 64) and operands.tensors[0].size(3) <= queries + keys + 64


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_makes_the_strips_of_all_lengths(compiler, calls):
    rewritten, table = compiled(with_table, dynamic=True, kernel="tiled", compiler=compiler), torch.randn(4, 100)
    for lengths in ((70, 90), (128, 64), (5, 300), (200, 7), (9, 11)):
        check_fused(with_table, *qkv(*lengths), table, rewritten=rewritten)
    assert len(calls) == 1 and calls[0][1].tensors[0].ndim == 4


def by_row_and_column(q, k, v, by_row, by_column):
    logits = scores(q, k.repeat_interleave(2, 1)).unflatten(-1, (ROWS, COLUMNS))
    logits = logits + by_row[..., :, None] + 0.7 * by_column[..., None, :]
    return logits.flatten(-2).softmax(-1) @ v.repeat_interleave(2, 1)


def as_a_mask(q, k, v, by_row, by_column):
    bias = (by_row[..., :, None] + by_column[..., None, :]).flatten(-2)
    return F.scaled_dot_product_attention(q, k, v, bias, scale=0.2, enable_gqa=True)


def on_a_grid(dtype, device="cpu"):
    biases = (torch.randn(2, 4, TOKENS, n) * 2 for n in (ROWS, COLUMNS))
    return [x.to(device, dtype) for x in (*qkv(TOKENS, kv_heads=2), *biases)]


def spoil(by_row, by_column, hazard):
    lowest = torch.finfo(by_row.dtype).min
    if hazard == "masked keys":
        by_row[..., 2], by_column[:, :, ::2, 3:] = -INF, -INF
    elif hazard == "filled keys":
        by_row[..., 2], by_column[:, :, ::2, 3:] = lowest / 2, -1e4
    elif hazard == "empty row":
        by_row[0, 1, 5] = -INF
    elif hazard == "filled row":
        by_row[0, 1, 5], by_row[0, 1, 5, 0] = lowest, -INF
    elif hazard == "nan":
        by_row[0, 1, 5, 2] = torch.nan


@pytest.mark.parametrize("hazard", [None, "masked keys", "filled keys", "empty row", "filled row", "nan"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fn", [by_row_and_column, as_a_mask])
def test_biases_by_row_and_column_become_features(fn, dtype, hazard, calls):
    args = on_a_grid(dtype)
    spoil(*args[3:], hazard)
    check_fused(fn, *args, kernel="tiled", train=dtype == torch.bfloat16)
    ((_, operands),) = calls
    assert operands.q.size(3) == 40 and not operands.tensors


def behind_a_mask(q, k, v, by_row, by_column):
    i, j = grid(q, k)
    logits = scores(q, k.repeat_interleave(2, 1)) + by_row.repeat_interleave(COLUMNS, -1)
    return logits.masked_fill(j > i, -INF).softmax(-1) @ v.repeat_interleave(2, 1)


@pytest.mark.parametrize(
    ("fn", "dtype"), [(behind_a_mask, torch.bfloat16), (as_a_mask, torch.float16), (as_a_mask, torch.float32)]
)
def test_they_stay_loads_where_features_could_be_wrong(fn, dtype, calls):
    args = on_a_grid(dtype)
    if fn is behind_a_mask:
        args[3][:, :, 0, 1:] = torch.nan
    check_fused(fn, *args, kernel="tiled")
    assert calls[0][1].q.size(3) == 16


def one_bias(scale):
    def attention(q, k, v, by_row, by_column):
        bias = by_row.repeat_interleave(COLUMNS, -1)
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)

    return attention


def summed_in_float32(q, k, v, by_row, by_column):
    logits = (q @ k.repeat_interleave(2, 1).mT * 0.2).float().unflatten(-1, (ROWS, COLUMNS))
    logits = logits + by_row[..., :, None] + by_column[..., None, :]
    return logits.flatten(-2).softmax(-1).to(v.dtype) @ v.repeat_interleave(2, 1)


@pytest.mark.parametrize(
    ("fn", "dtype", "features"),
    [
        (one_bias(0.25), torch.bfloat16, 32),
        (one_bias(0.2), torch.bfloat16, 16),
        (one_bias(16.0), torch.float16, 16),
        (summed_in_float32, torch.bfloat16, 16),
        (as_a_mask, torch.bfloat16, 40),
    ],
)
def test_large_biases_are_rounded_no_more_than_in_eager(fn, dtype, features, calls):
    q, k, v, by_row, by_column = on_a_grid(dtype)
    check_fused(fn, q, k, v, by_row + 60, by_column - 60, kernel="tiled", train=False)
    assert calls[0][1].q.size(3) == features


@needs_triton
@pytest.mark.parametrize("hazard", [None, "masked keys", "empty row"])
def test_the_kernel_takes_the_features(hazard):
    args = on_a_grid(torch.float16, TRITON_DEVICE)
    spoil(*args[3:], hazard)
    with mock.patch.object(as_features, "MIN_SCORES", 0):
        check_fused(by_row_and_column, *args, kernel="triton", train=False)


def test_one_table_for_all_heads_is_not_searched_for_fills(calls):
    check_fused(with_table, *qkv(200, heads=1), torch.randn(1, 100), kernel="tiled")
    assert not tiling_of(calls[0][0]).mapped
