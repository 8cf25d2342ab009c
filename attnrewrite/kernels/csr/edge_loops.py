"""The products over an edge list on the CPU, from `edge_loops.cpp`. `edges.py` says what they compute."""

from __future__ import annotations

import ctypes
from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cpp.build import BuildError, library
from ..cpp.run import parallel_for

FLOATS_FOR_A_THREAD = 2**16


class _Table(ctypes.Structure):
    _fields_ = ("data", c_void_p), ("row_stride", c_int64), ("head_stride", c_int64)


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, _Table) for name in ("near", "far", "per_edge")),
        *((name, c_void_p) for name in ("order", "offsets", "far_rows")),
        *((name, c_int64) for name in ("rows", "heads", "tasks")),
        ("parallel_for", c_void_p),
    )


@cache
def _source(features: int) -> str:
    return f"#define FEATURES {features}\n{Path(__file__).with_suffix('.cpp').read_text()}"


def obstacle(features: int = 1) -> str | None:
    """Why these loops cannot run here."""
    try:
        parallel_for()
        library(_source(features))
    except BuildError as error:
        return str(error)
    return None


def sort(rows: Tensor, count: int) -> list[Tensor]:
    order, offsets = torch.empty_like(rows), rows.new_zeros(count + 1)
    given, *results = (c_void_p(x.data_ptr()) for x in (rows, order, offsets))
    library(_source(1)).sort_edges(given, c_int64(len(rows)), c_int64(count), *results)
    return [order, offsets]


def dots(near: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor, out: Tensor) -> None:
    _run(library(_source(far.size(2))).edge_dots, near, far, out, near_list, far_rows)


def sums(weights: Tensor, far: Tensor, near_list: list[Tensor], far_rows: Tensor, out: Tensor) -> None:
    _run(library(_source(far.size(2))).edge_sums, out, far, weights, near_list, far_rows)


def _run(loops: Any, near: Tensor, far: Tensor, per_edge: Tensor, near_list: list[Tensor], far_rows: Tensor) -> None:
    tables = (_Table(x.data_ptr(), x.stride(0), x.stride(1)) for x in (near, far, per_edge))
    lists = (x.data_ptr() for x in (*near_list[1:], far_rows))
    tasks = min(torch.get_num_threads(), 1 + (per_edge.numel() * far.size(2) + near.numel()) // FLOATS_FOR_A_THREAD)
    if loops(ctypes.byref(_Problem(*tables, *lists, *near.shape[:2], tasks, parallel_for()))):
        raise RuntimeError("attnrewrite: torch's threads failed to run a product over edges")
