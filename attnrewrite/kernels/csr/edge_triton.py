"""The products over an edge list on an NVIDIA GPU. `edges.py` says what they compute, and imports this when needed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .edge_chunks import sort

__all__ = ["dots", "sort", "sums"]
MOST_COLUMNS = 128
DOT_FLOATS, SUM_FLOATS = 4096, 1024  # that a program gathers from a table in one step


@triton.jit
def dots_kernel(
    Near: tl.tensor, Far: tl.tensor, Out: tl.tensor, Order: tl.tensor, NearRows: tl.tensor, FarRows: tl.tensor,
    near_row_stride: tl.tensor, near_head_stride: tl.tensor, far_row_stride: tl.tensor, far_head_stride: tl.tensor,
    edges: tl.tensor, heads: tl.tensor, FEATURES: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of `STEP` edges that follow each other in the order of the near rows."""
    program = tl.program_id(0).to(tl.int64)
    places, head = program // heads * STEP + tl.arange(0, STEP), program % heads
    real = places < edges
    edge = tl.load(Order + places, real, 0)
    near = Near + tl.load(NearRows + edge) * near_row_stride + head * near_head_stride
    far = Far + tl.load(FarRows + edge) * far_row_stride + head * far_head_stride
    products = tl.zeros([STEP, COLUMNS], tl.float32)
    for start in range(0, FEATURES, COLUMNS):
        feature = start + tl.arange(0, COLUMNS)[None, :]
        inside = real[:, None] & (feature < FEATURES)
        products += tl.load(near[:, None] + feature, inside, 0.0) * tl.load(far[:, None] + feature, inside, 0.0)
    tl.store(Out + edge * heads + head, tl.sum(products, 1), real)


@triton.jit
def sums_kernel(
    Weights: tl.tensor, Far: tl.tensor, Out: tl.tensor, Order: tl.tensor, Offsets: tl.tensor, FarRows: tl.tensor,
    edge_stride: tl.tensor, weight_head_stride: tl.tensor, far_row_stride: tl.tensor, far_head_stride: tl.tensor,
    width: tl.tensor, FEATURES: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `COLUMNS` of one near row, whose `width` counts the features of all heads."""
    program, parts = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    row, column = program // parts, program % parts * COLUMNS + tl.arange(0, COLUMNS)
    head, begin = column // FEATURES, tl.load(Offsets + row)
    count = (tl.load(Offsets + row + 1) - begin).to(tl.int32)
    weights, far = Weights + head * weight_head_stride, Far + head * far_head_stride + column % FEATURES
    terms = tl.zeros([STEP, COLUMNS], tl.float32)
    for start in range(0, count, STEP):
        places = start + tl.arange(0, STEP)
        edge = tl.load(Order + begin + places, places < count, 0)
        far_row, inside = tl.load(FarRows + edge), (places < count)[:, None] & (column < width)[None, :]
        weight = tl.load(weights[None, :] + edge[:, None] * edge_stride, inside, 0.0)
        terms += weight * tl.load(far[None, :] + far_row[:, None] * far_row_stride, inside, 0.0)
    tl.store(Out + row * width + column, tl.sum(terms, 0), column < width)


def dots(near: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor, out: Tensor) -> None:
    (edges, heads), features = out.shape, far.size(2)
    columns = min(MOST_COLUMNS, triton.next_power_of_2(features))
    tensors, step = (near, far, out, near_list[1], near_list[0].contiguous(), far_rows), DOT_FLOATS // max(16, columns)
    numbers = *near.stride()[:2], *far.stride()[:2], edges, heads, features, step, columns
    with torch.cuda.device_of(out):
        dots_kernel[(triton.cdiv(edges, step) * heads,)](*tensors, *numbers)


def sums(weights: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor, out: Tensor) -> None:
    rows, heads, features = out.shape
    columns = min(MOST_COLUMNS, triton.next_power_of_2(width := heads * features))
    numbers = *weights.stride(), *far.stride()[:2], width, features, min(16, SUM_FLOATS // columns), columns
    with torch.cuda.device_of(out):
        launch = sums_kernel[(rows * triton.cdiv(width, columns),)]
        launch(weights, far, out, *near_list[1:], far_rows, *numbers, num_warps=1)
