"""The two products of attention over an edge list, as operators. The derivatives of each are made of the same two.

An edge joins a row of a *near* table to a row of a *far* one, both float32 `[rows, heads, features]`:

    dots[e, h] = near[near_rows[e], h] . far[far_rows[e], h]
    sums[r, h] = the sum of weights[e, h] * far[far_rows[e], h] over the edges with near_rows[e] == r

A `near_list` holds `near_rows`, the edges in the order of those, and where each row starts in that order (CSR).
"""

from __future__ import annotations

import importlib.util
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...compat.tensors import assert_async
from ...runtime.library import Function, define
from ...runtime.provider import Target
from . import edge_chunks, edge_first_run, edge_loops

LISTS = "Tensor[] near_list, Tensor far_rows"


def _implementation(device: torch.device, features: int = 1) -> ModuleType:
    if (Target.of(device).capability or (0, 0)) >= (8, 0) and importlib.util.find_spec("triton"):
        from . import edge_triton

        return edge_triton
    return edge_loops if device.type == "cpu" and not edge_loops.obstacle(features) else edge_chunks


def _positions(index: Tensor, size: int, wraps: bool) -> Tensor:
    """Raises for an index out of range, so the products need not check. With `wraps`, -1 is the last position."""
    out, least = _empty_positions(index).copy_(index), -size * wraps
    if not out.numel():
        return out
    low, high = out.aminmax()
    if not out.is_cpu:
        assert_async((low >= least) & (high < size), "the index of an edge is out of range")
        return out.remainder_(size)
    if (first := int(low)) < least or int(high) >= size:
        raise IndexError(f"index {first if first < least else int(high)} is out of bounds for a size of {size}")
    return out.remainder_(size) if first < 0 else out


def _empty_positions(index: Tensor, *_: Any) -> Tensor:
    return index.new_empty(index.shape, dtype=torch.int64)


def _sort(rows: Tensor, count: int) -> list[Tensor]:
    return list(_implementation(rows.device).sort(rows.contiguous(), count))


def _empty_sorted(rows: Tensor, count: int) -> list[Tensor]:
    return [rows.new_empty(rows.shape), rows.new_empty(count + 1)]


def listed(rows: Tensor, count: int) -> list[Tensor]:
    return [rows, *SORT(rows, count)]


def _empty_dots(near: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor) -> Tensor:
    return far.new_empty((far_rows.size(0), far.size(1)))


def _empty_sums(weights: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor) -> Tensor:
    return far.new_empty((near_list[2].size(0) - 1, *far.shape[1:]))


def _product(name: str, empty: Function, x: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor) -> Tensor:
    out: Tensor = empty(x, far, near_list, far_rows)
    if not far_rows.numel() or not far.numel():
        return out.zero_()
    x, far = (y if y.ndim < 3 or y.stride(2) == 1 else y.contiguous() for y in (x, far))
    kernel = getattr(implementation := _implementation(far.device, far.size(2)), name)
    if implementation not in (edge_chunks, edge_loops):
        kernel = partial(edge_first_run.run, name, kernel)
    with torch.no_grad():
        kernel(x, far, near_list, far_rows.contiguous(), out)
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, gives_dots: bool, x: Tensor, far: Tensor, *lists: Tensor) -> Tensor:
        ctx.gives_dots, ctx.far_count = gives_dots, far.size(0)
        needs_x, needs_far = ctx.needs_input_grad[2:4]
        ctx.save_for_backward(x if needs_far else None, far if needs_x else None, *lists)
        return run(x, far, list(lists[1:]), lists[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, far, far_rows, *near_list = ctx.saved_tensors
        dx = None if far is None else (SUMS if ctx.gives_dots else DOTS)(grad, far, near_list, far_rows)
        weights, near = (grad, x) if ctx.gives_dots else (x, grad)
        dfar = None if x is None else SUMS(weights, near, listed(far_rows, ctx.far_count), near_list[0])
        return None, None, dx, dfar, None, None, None, None


def _define_product(name: str, first: str, empty: Function) -> Any:
    def recorded(run: Function, x: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor) -> Any:
        return _Product.apply(run, name == "dots", x, far, far_rows, *near_list)

    schema = f"edge_{name}(Tensor {first}, Tensor far, {LISTS}) -> Tensor"
    return define(schema, partial(_product, name, empty), empty, recorded)


POSITIONS = define(
    "edge_positions(Tensor index, SymInt size, bool wraps) -> Tensor", _positions, _empty_positions, None
)
SORT = define("sort_edges(Tensor rows, SymInt count) -> Tensor[]", _sort, _empty_sorted, None)
DOTS = _define_product("dots", "near", _empty_dots)
SUMS = _define_product("sums", "weights", _empty_sums)
