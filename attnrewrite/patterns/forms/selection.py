"""Gives a fixed shape to rows that a boolean mask picks, as cached attention picks the rows of its new queries.

If the mask is a run of at most `width` places in each batch, and the scores need `batch * width` rows, every run must
be whole. The rows are then a gather, which needs no wait for the device and which `lift.py` can read. It raises on a
short run. So does eager, unless the rows that are left happen to broadcast against the scores.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...capture import Program, calls, liveness
from ...capture.calls import example
from ...capture.sizes import size_node
from ...compat.fakes import is_plain
from ...compat.symbols import is_static, settle, symbolic
from ...compat.tensors import assert_async
from ...compat.unbacked import symbols_from_data
from ...spec import algebra as al
from ...spec import linear
from ...spec.expr import BATCH, QUERY, Expr, const
from ..core.candidates import Candidate
from ..lifting import pointwise, views
from ..lifting.coords import Coord, Sizes
from ..lifting.digits import Index, same
from ..lifting.lift import Lifter, has_known_shape
from ..mismatch import Mismatch

BROADCASTERS = {"mul", "add", "where", "masked_fill", "masked_fill_", "imul", "iadd"}
COMPLAINT = "a boolean index selects too few rows: each sequence must hold its new queries, and fit the padded length"


def fix_selections(program: Program, candidates: list[Candidate]) -> None:
    def is_score(node: fx.Node) -> bool:
        around = [(first, x.second) for x in candidates for first in x.firsts if first < node < x.second]
        return any(node in liveness.derived_from(program, first, [second])[0] for first, second in around)

    for node in program.graph.find_nodes(op="call_function", target=operator.getitem):
        if node > candidates[-1].second or not (mask := _row_mask(program, node)):
            continue
        if (count := _needed_rows(node, is_score)) is not None:
            batch = example(mask).size(0)
            if same(count % batch, 0) and _is_run(program, mask, node, count // batch):
                _gather_instead(program, node, mask, count // batch)


def _row_mask(program: Program, node: fx.Node) -> fx.Node | None:
    """The mask of `x[mask]`, as `[batch, places]`."""
    index: Any = node.args[1]
    mask, *rest = index if isinstance(index, tuple) and index else (index,)
    if getattr(example(mask), "dtype", None) != torch.bool or any(x not in (slice(None), ...) for x in rest):
        return None
    if not all(is_plain(x) and has_known_shape(x) for x in map(example, (node.args[0], mask))):
        return None
    if example(mask).ndim == 1:
        flat = program.lower(mask)
        if not views.is_view(flat) or calls.name_of(flat) not in views.RESHAPES or program.writers(flat):
            return None
        mask = calls.arguments(flat)["input"]
    return mask if example(mask).ndim == 2 and not program.writers(mask, after=mask) else None


def _needed_rows(selection: fx.Node, is_score: Callable[[fx.Node], bool]) -> Any:
    """The count with which the rows can be reshaped to a known shape, or to that of the scores that they meet."""
    node, shape = selection, example(selection).shape

    def is_open(size: Any) -> bool:
        return bool(symbols_from_data(size) & symbols_from_data(shape[0]))

    while any(map(is_open, example(node).shape)):
        readers = calls.data_users(node)
        if len(readers) != 1:
            return None
        if calls.name_of(readers[0]) in BROADCASTERS:
            others = [x for x in map(example, calls.data_inputs(readers[0])) if isinstance(x, Tensor)]
            known = (x for x in others if has_known_shape(x) and not any(map(is_open, x.shape)))
            widest = max(known, key=lambda x: x.ndim, default=None)
            if widest is None or widest.ndim < example(node).ndim or not is_score(readers[0]):
                return None
            pairs = zip(example(node).shape[::-1], widest.shape[::-1], strict=False)
            return math.prod(m if is_open(n) else n for n, m in pairs) // math.prod(shape[1:])
        if calls.name_of(readers[0]) not in views.RESHAPES | {"getitem"} or not _keeps_all(readers[0], node):
            return None
        node = readers[0]
    return example(node).numel() // math.prod(shape[1:])


def _keeps_all(node: fx.Node, source: fx.Node) -> bool:
    if calls.name_of(node) != "getitem":
        return node.args[0] is source and example(node).dtype == example(source).dtype
    return isinstance(node.args[1], tuple) and all(x in (None, slice(None), ...) for x in node.args[1])


class _Unwrapped(Lifter):
    """Takes sums of int32 for exact. The gather checks the mask itself, so a wrapped sum raises."""

    def step(self, node: fx.Node, index: Index[Coord], exact: bool) -> Expr | None:
        name, named = pointwise.functional_name(node), calls.arguments(node)
        if name not in ("add", "sub") or example(node).dtype != torch.int32 or named["alpha"] != 1:
            return super().step(node, index, exact)
        a, b = (al.to_kind(self.operand(named[x], node, index), "int") for x in ("input", "other"))
        return al.add(a, b) if name == "add" else al.sub(a, b)


def _is_run(program: Program, mask: fx.Node, reader: fx.Node, width: Any) -> bool:
    sizes = Sizes()
    try:
        index = tuple(map(sizes.digits, (BATCH, QUERY), example(mask).shape))
        limits = al.operands("and", _Unwrapped(program, reader, sizes, {}).lift(mask, reader, index))
    except Mismatch:
        return False
    excesses = list(filter(None, map(al.excess_of, limits)))
    if not len(limits) == len(excesses) == 2:
        return False
    moving = [{x: weight for x, weight in linear.terms(excess).items() if x.uses(QUERY)} for excess in excesses]
    return {QUERY: 1} in moving and al.sub(const(1), al.add(*excesses)) is sizes(width)


def _gather_instead(program: Program, node: fx.Node, mask: fx.Node, width: Any) -> None:
    def gather(x: Tensor, mask: Tensor, *count: Any) -> Tensor:
        (batch, places), rows = mask.shape, count[0] if count else int(width)
        assert_async((mask.sum(1) == rows).all(), COMPLAINT)
        run = mask.to(torch.uint8).argmax(1, keepdim=True) + torch.arange(rows, device=mask.device)
        owners, row_shape = torch.arange(batch, device=mask.device)[:, None], example(node).shape[1:]
        return x.reshape(batch, places, *row_shape)[owners, run.clamp(max=places - 1).clamp(min=0)].flatten(0, 1)

    inputs: list[Any] = [node.args[0], program.current(mask)]
    inputs += [] if is_static(width) else [size_node(program, symbolic(width), node)]
    template = program.template((gather, node), gather, inputs, node)
    settle(example(node).size(0), example(template.result).size(0))
    program.replace(node, program.splice(template, inputs, node)[template.result])
    program.erase(node)
