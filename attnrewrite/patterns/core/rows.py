"""Operators that work along a row of scores: softmax, its parts, and a softmax with a sink."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.fakes import is_plain
from ...spec.expr import Expr, const
from ..lifting.digits import is_one, same
from ..lifting.pointwise import is_cast

NOT_OVER_THE_KEYS = "does not run over exactly the keys, or the next product sums over another axis, such as the heads"
SOFTMAXES = {"softmax": "softmax", "_softmax": "softmax", "_safe_softmax": "softmax", "special_softmax": "softmax"}
SOFTMAXES |= {"log_softmax": "log_softmax"}
REDUCTIONS = {"amax": "row_max", "max": "row_max", "sum": "row_sum", "logsumexp": "row_logsumexp"}


@dataclass(frozen=True)
class RowOperation:
    op: str
    source: fx.Node
    reader: fx.Node
    dim: int
    keeps_dim: bool = True
    sink: fx.Node | Expr | None = None  # one more column, dropped again after the softmax
    inner: tuple[fx.Node, ...] = ()  # the nodes that it spans besides the one it was read from


def read_row_operation(program: Program, node: fx.Node) -> RowOperation | None:
    if node.target is operator.getitem and node.args[1] == 0:  # the values of `max(dim)`
        node = node.all_input_nodes[0]
    elif not is_plain(example(node)):
        return None
    if not calls.is_aten(node):
        return None
    name, named = calls.name_of(node), calls.arguments(node)
    if name in ("slice", "narrow"):
        return _read_sink(program, node)
    dims = named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    if (name in SOFTMAXES or name in REDUCTIONS) and dims and len(dims) == 1:
        dim = dims[0] % example(named["input"]).ndim
        return RowOperation((SOFTMAXES | REDUCTIONS)[name], named["input"], node, dim, named.get("keepdim", True))
    return None


def _read_sink(program: Program, cut: fx.Node) -> RowOperation | None:
    """`softmax(cat([scores, sink]))[..., :-1]`, or with the sink first."""
    named, passed = calls.arguments(cut), list[fx.Node]()

    def source_of(node: fx.Node, argument: str = "input") -> fx.Node | None:
        found = program.as_read(calls.arguments(node)[argument], node)
        if found is None or not calls.is_aten(found):
            return None
        passed.append(found)
        return source_of(found) if is_cast(found) else found

    softmax = source_of(cut)
    row = softmax and read_row_operation(program, softmax)
    if not softmax or not row or row.op != "softmax" or row.sink or row.dim != named["dim"] % example(cut).ndim:
        return None
    joined = source_of(softmax)
    if joined and calls.name_of(joined) == "sub" and _subtracts_own_maximum(program, joined, row.dim):
        joined = source_of(joined)
    start = example(named["start"]) or 0
    if not joined or named.get("step", 1) != 1 or not isinstance(start, int) or start not in (0, 1):
        return None
    scores, sink = _scores_and_column(joined, row.dim, start)
    if not scores or not same(example(scores).shape[row.dim], example(cut).shape[row.dim]):
        return None
    return RowOperation("softmax", scores, joined, row.dim, sink=sink, inner=tuple(passed))


def _scores_and_column(joined: fx.Node, dim: int, start: int) -> tuple[fx.Node | None, fx.Node | Expr | None]:
    """Of a `cat` or a `pad` that adds one column, behind the scores or ahead of those that `start` at 1."""
    name, named, ndim = calls.name_of(joined), calls.arguments(joined), example(joined).ndim
    if name in ("cat", "concat", "concatenate") and len(parts := named["tensors"]) == 2 and named["dim"] % ndim == dim:
        return (parts[start], parts[1 - start]) if is_one(example(parts[1 - start]).shape[dim]) else (None, None)
    if name in ("pad", "constant_pad_nd") and named.get("mode", "constant") == "constant":
        one_column, value = [0, 0] * (ndim - 1 - dim) + [start, 1 - start], named["value"] or 0.0
        pads = list(named["pad"])
        if pads == one_column + [0] * (len(pads) - len(one_column)) and isinstance(value, int | float):
            return named["input"], const(float(value))
    return None, None


def _subtracts_own_maximum(program: Program, node: fx.Node, dim: int) -> bool:
    named = calls.arguments(node)
    shift = isinstance(named["other"], fx.Node) and program.as_read(named["other"], node)
    if shift and calls.name_of(shift) == "detach":
        shift = program.as_read(shift.all_input_nodes[0], shift)
    row = read_row_operation(program, shift) if shift else None
    return row is not None and row.op == "row_max" and row.dim == dim and row.keeps_dim
