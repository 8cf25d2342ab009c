"""Neighbourhood attention on grids of one to three axes."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from ..compat.dynamo import outside_graphs
from ..planning.dispatch import STORES_THE_MASK
from ..planning.options import check_precision
from ..runtime.constant_cache import hold
from ..spec import AttentionSpec, Operands
from ..spec import algebra as al
from ..spec.expr import SCORE, const
from ..spec.neighborhood import MAX_RANK, Window, mask_of
from . import packing
from .changing import attend
from .common import check_heads, checked, shapes

PerAxis = int | Sequence[int] | Sequence[Sequence[int]]
WHOLE_AXIS = -1
Settings = Sequence[Sequence[Any]]  # the fields of a `Window` for each axis


def neighborhood_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    is_causal: bool | Sequence[bool] | Sequence[Sequence[bool]] = False,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    grid_shapes: Sequence[Sequence[int]] | None = None,
    precision: Literal["8bit"] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token attends to a window around it, which shifts inwards at a border. The arguments are NATTEN's.

    Tensors are `[batch, *grid, heads, dim]`. With `grid_shapes` they are `[tokens, heads, dim]`, and hold those grids
    one after another, each in row-major order; an argument may then also be a list with a tuple for each grid. A
    `kernel_size` of -1 is the whole axis. The logsumexp is float32, and has the output's shape without `dim`.
    `precision` is as for `attention`.
    """
    query, key, value, scale = checked(query, key, value, scale)
    if query.shape[:-2] != key.shape[:-2]:
        raise ValueError(f"{shapes(query, key, value)} differ in their batch or grid")
    check_heads(query.size(-2), key.size(-2))
    check_precision("precision", precision)
    grids = _grids(query, grid_shapes)
    rank = len(grids[0])
    named = ("kernel_size", kernel_size), ("stride", stride), ("dilation", dilation), ("is_causal", is_causal)
    per_grid = [_per_grid(name, given, rank, len(grids), grid_shapes is not None) for name, given in named]
    settings = [
        [_check_axis(axis, length, *[x[n][axis] for x in per_grid]) for axis, length in enumerate(grid)]
        for n, grid in enumerate(grids)
    ]
    if grid_shapes is None:
        results = _attend_on_a_grid(query, key, value, settings[0], scale, return_lse, precision)
    else:
        results = _attend_packed(query, key, value, settings, scale, return_lse, precision)
    return (results[0], results[1]) if return_lse else results[0]


def _is_int(x: Any) -> bool:
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)


def _grids(query: Tensor, grid_shapes: Any) -> list[Sequence[int]]:
    if grid_shapes is None:
        if not 1 <= query.ndim - 3 <= MAX_RANK:
            raise ValueError(f"query must be [batch, 1 to 3 grid axes, heads, dim], not {tuple(query.shape)}")
        return [query.shape[1:-2]]
    if query.ndim != 3:
        raise ValueError(f"with grid_shapes, query must be [tokens, heads, dim], not {tuple(query.shape)}")
    if not isinstance(grid_shapes, list | tuple) or not all(isinstance(x, list | tuple) for x in grid_shapes):
        raise TypeError(f"grid_shapes must be a list of tuples of integers, not {grid_shapes!r}")
    for grid in grid_shapes:
        if len(grid) != len(grid_shapes[0]) or not 1 <= len(grid) <= MAX_RANK or not all(map(_is_int, grid)):
            raise ValueError(f"grid_shapes must all have the same 1 to 3 integers, but one is {grid!r}")
    if (tokens := sum([math.prod(grid) for grid in grid_shapes])) != query.size(0):
        raise ValueError(f"grid_shapes hold {tokens} tokens, but query has {query.size(0)}")
    return list(grid_shapes)


def _per_grid(name: str, given: Any, rank: int, grids: int, packed: bool) -> list[list[Any]]:
    if not (packed and isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)):
        return [_per_axis(name, given, rank)] * grids
    if len(given) != grids:
        raise ValueError(f"{name} has entries for {len(given)} grids, but grid_shapes has {grids}")
    return [_per_axis(name, own, rank) for own in given]


def _per_axis(name: str, given: Any, rank: int) -> list[Any]:
    values = list(given) if isinstance(given, list | tuple) else [given] * rank
    if not all(isinstance(x, bool) if name == "is_causal" else _is_int(x) for x in values):
        kind = "a bool" if name == "is_causal" else "an integer"
        raise TypeError(f"{name} must be {kind}, or one for each axis, not {given!r}")
    if len(values) != rank:
        raise ValueError(f"{name} has {len(values)} entries, but the grid has {rank} axes")
    return values


def _check_axis(axis: int, length: int, size: int, stride: int, dilation: int, causal: bool) -> tuple[Any, ...]:
    if (size < 1 and size != WHOLE_AXIS) or dilation < 1:
        found = f"{size} and {dilation} on axis {axis}"
        raise ValueError(f"kernel_size and dilation must be positive, or the first -1, but are {found}")
    if size == WHOLE_AXIS:  # as large as the longest group of the dilation, so that no stride moves it
        if stride < 1 or dilation > length:
            found = f"{stride} and {dilation} on axis {axis} of length {length}"
            raise ValueError(f"stride must be positive, and dilation at most the length, but they are {found}")
        length, dilation = operator.index(length), operator.index(dilation)
        return length, (length + dilation - 1) // dilation, 1, dilation, causal
    if not 1 <= stride <= size:
        raise ValueError(f"stride must lie between 1 and kernel_size {size}, but is {stride} on axis {axis}")
    if size * dilation > length:
        raise ValueError(f"kernel_size {size} times dilation {dilation} exceeds the length {length} of axis {axis}")
    return (*[operator.index(n) for n in (length, size, stride, dilation)], causal)


def _windows(settings: Settings) -> tuple[Window, ...]:
    return tuple(
        Window(int(n), int(size), int(stride), int(step), causal) for n, size, stride, step, causal in settings
    )


@lru_cache(maxsize=256)
def _spec(windows: tuple[Window, ...], scale: float) -> AttentionSpec:
    tokens = math.prod(window.length for window in windows)
    return AttentionSpec(al.mul(SCORE, const(scale)), mask_of(windows)).with_hints(lengths=(tokens, tokens))


@torch.compiler.allow_in_graph
def _attend_on_a_grid(
    q: Tensor, k: Tensor, v: Tensor, settings: Settings, scale: float, lse: bool, precision: str | None
) -> list[Tensor]:
    int(q.size(-1)), int(v.size(-1))  # kernels are built for one head size
    flat = [x.flatten(1, -3).transpose(1, 2) for x in (q, k, v)]
    operands = Operands(flat[0], flat[1], flat[2], None, [], [])
    results = attend(_spec(_windows(settings), float(scale)), operands, True, lse, STORES_THE_MASK, precision)
    return [x.transpose(1, 2).unflatten(1, q.shape[1:-2]) for x in results]


@outside_graphs
def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, settings: Sequence[Settings], scale: float, lse: bool, precision: str | None
) -> list[Tensor]:
    layout = packing.pack(tuple(map(_windows, settings)), q.device)
    hold(layout.tensors)
    spec = AttentionSpec(al.mul(SCORE, const(scale)), packing.mask(len(settings[0])))
    places = [vectors[0].numel() for vectors in layout.batches]
    parts = [x.index_select(0, layout.order).split(places) for x in (q, k, v)]
    results = []
    for vectors, *qkv in zip(layout.batches, *parts, strict=True):
        q, k, v = (x.unflatten(0, vectors[0].shape).transpose(1, 2) for x in qkv)
        padded = attend(spec, Operands(q, k, v, None, vectors, []), True, lse, STORES_THE_MASK, precision)
        results.append([x.transpose(1, 2).flatten(0, 1) for x in padded])
    joined = [torch.cat(x) for x in zip(*results, strict=True)] if len(results) > 1 else results[0]
    return [x.index_select(0, layout.inverse) for x in joined]
