"""Reads keys and values from a pool of pages, where the code gathers them by a table, as in `pool[table]`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.symbols import hint
from ...spec.attention import Pages
from ...spec.expr import BATCH, FEATURE, HEAD, KEY, Expr, const, load
from ..core.operands import Operand
from ..core.reading import Reading
from ..core.roles import Axes
from ..lifting import views
from ..lifting.digits import extent, is_one, leaves, same
from ..lifting.lift import Lifter, can_look_through, check_readable
from ..mismatch import Mismatch

MAX_ROWS = 64  # queries of a head. With more, the copy is a small part of the work
MAX_STEPS = 16
Dims = tuple[int | None, ...]


class Pool(NamedTuple):
    """Key or value `[b, h, j]` is in the page `table[entry]` of `node`."""

    node: fx.Node
    table: fx.Node
    entry: tuple[Expr, ...]
    page: Expr  # that entry as a formula, which shows if two tables are the same
    place: Expr  # within its page
    dims: Dims  # of the pool, for the page, the head, the place and the feature


def with_pages(program: Program, reading: Reading) -> tuple[Reading, tuple[fx.Node, fx.Node]] | None:
    """The same attention, with its pools as `[pages, kv_heads, places, features]`. Only for decoding."""
    roles, site = reading.roles, reading.second
    if hint(extent(roles.query)) > MAX_ROWS or program.needs_grad(site):
        return None
    lifter = Lifter(program, site, reading.sizes, {})
    try:
        keys = _pool_of(lifter, reading, roles.k, roles.feature)
        values = keys and _pool_of(lifter, reading, roles.v, roles.value_feature)
    except Mismatch:
        return None
    if not keys or not values or (keys.page, keys.place) != (values.page, values.place):
        return None
    if not all(same(*(_size(x, n) for x in (keys, values))) for n in range(3)):
        return None
    pools = [_added(program, site, _arranged, x.dims, x.node) for x in (keys, values)]
    table = _added(program, site, _checked, keys.dims, keys.node, keys.table)
    pages = Pages(load(len(reading.captured), "int", keys.entry), keys.place, reading.sizes(extent(roles.key)))
    paged = replace(reading, spec=replace(reading.spec, pages=pages), captured=[*reading.captured, table])
    return paged, (pools[0], pools[1])


def _size(pool: Pool, axis: int) -> int:
    return 1 if (dim := pool.dims[axis]) is None else example(pool.node).size(dim)


def _pool_of(lifter: Lifter, reading: Reading, operand: Operand, features: Axes) -> Pool | None:
    program, roles, sizes, site = lifter.program, reading.roles, reading.sizes, reading.second
    if not (gather := _gather_behind(program, operand.node, site)):
        return None
    axes = {BATCH: roles.batch, HEAD: roles.kv_head, KEY: roles.key, FEATURE: features}
    coords = {axis: x for leaf in axes for axis, x in roles.spread(sizes, leaf, leaves(axes[leaf])).items()}
    element = lifter.lift(operand.node, site, roles.locate(operand.index, coords))
    if element.op != "load" or program.current(lifter.captured[element.value]) is not gather:
        return None
    named = calls.arguments(gather)
    pickers = [None] * (named["dim"] % example(gather).ndim) + [named["index"]] if "dim" in named else named["indices"]
    (dim, table), *others = [(n, x) for n, x in enumerate(pickers) if x is not None]
    pool, end = named["input"], dim + example(table).ndim
    if others or example(table).dtype.itemsize < 4 or example(pool).dtype != roles.dtype or dim == end:
        return None
    for node in (pool, table):
        check_readable(program, node, gather, site)
    entry, rest = element.args[dim:end], dict(enumerate((*element.args[:dim], None, *element.args[end:])))
    used = {n: x for n, x in rest.items() if x and not is_one(example(pool).size(n))}
    head, feature = (next((n for n, x in used.items() if x is leaf), None) for leaf in (HEAD, FEATURE))
    places = [n for n in used if n not in (head, feature)]
    place = places[0] if places else None
    page = lifter.lift(table, gather, tuple(map(sizes.digits, entry, example(table).shape)))
    found = Pool(pool, table, entry, page, const(0) if place is None else used[place], (dim, head, place, feature))
    whole = same(_size(found, 1), extent(roles.kv_head)) and same(_size(found, 3), extent(features))
    by_token = not any(x.uses(HEAD, FEATURE) for x in (*entry, found.place))
    return found if whole and by_token and len(places) < 2 and example(table).device == example(pool).device else None


def _gather_behind(program: Program, node: fx.Node, site: fx.Node) -> fx.Node | None:
    """Behind views and slices."""
    reader = site
    for _ in range(MAX_STEPS):
        step = program.as_read(node, reader)
        if not step or not calls.is_aten(step) or not can_look_through(program, step, site):
            break
        if calls.name_of(step) in ("index", "index_select"):
            return step
        if not views.is_view(step):
            break
        node, reader = calls.arguments(step)["input"], step
    return None


def _added(program: Program, site: fx.Node, step: Callable[..., Tensor], dims: Dims, *inputs: fx.Node) -> fx.Node:
    nodes = list(map(program.current, inputs))
    return program.add_by_product(program.template((step, dims), partial(step, dims), nodes, site), nodes, site)


def _arranged(dims: Dims, pool: Tensor) -> Tensor:
    """All other dimensions have the size 1."""
    order = [n for n in dims if n is not None]
    ordered = pool.permute(*order, *(n for n in range(pool.ndim) if n not in order))
    return ordered.view([1 if n is None else pool.size(n) for n in dims])


def _checked(dims: Dims, pool: Tensor, table: Tensor) -> Tensor:
    """As in the gather, a negative entry counts from the end, and one out of range is an error."""
    return torch.arange(pool.shape[dims[0] or 0], dtype=torch.int32, device=pool.device)[table]
