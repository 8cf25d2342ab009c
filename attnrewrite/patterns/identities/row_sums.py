"""Linear attention that is divided by the sums of its weights.

    w.sum(-1, keepdim=True)  ==  w @ ones
    (w / total) @ v          ==  (w @ v) / total

Both products are then attention without a normaliser.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...capture import Program, calls, dtensors
from ...capture.calls import example
from ...capture.sizes import size_nodes
from ...compat.dynamo import is_compiling_a_frame
from ...spec import DTYPES
from ..core.candidates import chains_of
from ..core.products import Product, read_product
from ..lifting import pointwise
from ..lifting.lift import can_look_through, check_readable
from ..mismatch import Mismatch
from .restatement import Restatement, supersede_alike
from .trails import comes_from
from .weighing import have_one_shape, relabelled, varies_only_along


class _Scaling(NamedTuple):
    """One operand of a product is `weights / factor` or `weights * factor`."""

    side: int
    weights: fx.Node
    factor: fx.Node
    divides: bool


def row_sums(program: Program) -> Iterator[Restatement]:
    for chain in chains_of(program):
        sums = [x for step in chain.steps for x in program.current(step).users if calls.name_of(x) == "sum"]
        if not sums or dtensors.of(chain.second) is not None or not _may_leave_autocast(program, chain.second):
            continue
        try:
            product = read_product(program, chain.second)
            if scaling := _read_scaling(program, product):
                yield Restatement(product.node, partial(_scale_afterwards, program, product, scaling))
        except Mismatch:
            continue
        for node in map(program.lower, dict.fromkeys(sums)):
            is_plain = calls.is_aten(node) and not program.is_erased(node) and example(node).dtype in DTYPES
            if is_plain and len(calls.arguments(node).get("dim") or ()) == 1:
                yield Restatement(node, partial(_as_a_product, program, node))


def _working_dtype(program: Program, node: fx.Node) -> torch.dtype:
    """The new products can exceed the range of float16. Their gradients nearly cancel, so bfloat16 is too coarse."""
    dtype = example(node).dtype
    return torch.float32 if dtype == torch.float16 or (dtype == torch.bfloat16 and program.trains(node)) else dtype


def _may_leave_autocast(program: Program, node: fx.Node) -> bool:
    """A stored program cannot hold the nodes that do so."""
    with program.tracing(node):
        return is_compiling_a_frame() or not torch.is_autocast_enabled(example(node).device.type)


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    device = like.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def _read_scaling(program: Program, product: Product) -> _Scaling | None:
    site = product.node
    if product.bias is not None or program.written_by(site):
        return None
    for side, operand in enumerate(product.operands):
        step = program.as_read(operand, site)
        while step and can_look_through(program, step, site) and calls.is_aten(step) and _keeps_values(step, site):
            step = program.as_read(calls.arguments(step)["input"], step)
        if not step or not calls.is_aten(step) or program.written_by(step) or not can_look_through(program, step, site):
            continue
        name, named = pointwise.functional_name(step), calls.arguments(step)
        if name not in ("div", "mul") or named.get("rounding_mode"):
            continue
        pair = named["input"], named["other"]
        for weights, factor in (pair, pair[::-1]) if name == "mul" else (pair,):
            if (
                isinstance(example(weights), Tensor)
                and have_one_shape(weights, step)
                and _is_constant_over_keys(factor, product, side)
            ):
                check_readable(program, weights, step, site)
                check_readable(program, factor, step, site)
                return _Scaling(side, weights, factor, name == "div")
    return None


def _keeps_values(step: fx.Node, site: fx.Node) -> bool:
    if pointwise.is_cast(step):
        return example(step).dtype in (example(site).dtype, torch.float32)
    return pointwise.is_idle_dropout(step)


def _is_constant_over_keys(node: Any, product: Product, side: int) -> bool:
    is_statistic = isinstance(example(node), Tensor) and comes_from(node, {"sum"})
    return is_statistic and varies_only_along(node, product.labels[side], product.result)


def _scale_afterwards(program: Program, product: Product, scaling: _Scaling) -> None:
    site, dtype, wide = product.node, example(product.node).dtype, _working_dtype(program, product.node)
    operands = [program.current(product.operands[side]) for side in (scaling.side, 1 - scaling.side)]

    def code(weights: Tensor, values: Tensor, factor: Tensor) -> Tensor:
        with _without_autocast(weights):
            out = calls.run(site, dict(zip(operands, (weights.to(wide), values.to(wide)), strict=True)))
        factor = relabelled(factor, product.labels[scaling.side], product.result)
        return (out / factor if scaling.divides else out * factor).to(dtype)

    inputs = scaling.weights, operands[1], scaling.factor
    supersede_alike(program, site, program.spell((row_sums, site), code, inputs, site))


def _as_a_product(program: Program, node: fx.Node) -> None:
    named, dtype, wide = calls.arguments(node), example(node).dtype, _working_dtype(program, node)
    weights, (dim,) = named["input"], named["dim"]
    source = program.as_read(weights, node)
    if detached := source is not None and calls.is_aten(source) and calls.detaches(source):
        weights = source.all_input_nodes[0]
    (count,) = size_nodes(program, [example(weights).size(dim)], node)

    def code(*given: Any) -> Tensor:
        w, keys = given[0], count if isinstance(count, int) else given[1]
        with _without_autocast(w):
            total = w.to(wide).movedim(dim, -1) @ torch.ones((keys, 1), dtype=wide, device=w.device)
        total = (total.movedim(-1, dim) if named["keepdim"] else total.squeeze(-1)).to(dtype)
        return total.detach() if detached else total

    inputs = [x for x in (weights, count) if isinstance(x, fx.Node)]
    supersede_alike(program, node, program.spell((row_sums, node), code, inputs, node))
