"""A request under `vmap`. Where the formulas allow, the mapped axis joins the batch, and one call serves it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import always
from ...spec import AttentionSpec, Hints
from ...spec import algebra as al
from ...spec.expr import BATCH, Expr, const, load, size
from ...spec.products import holds_products
from .request import FIRST_CAPTURED, Derive, Derived, Request


def runs_one_by_one(spec: AttentionSpec) -> bool:
    return bool(spec.jagged or spec.dropout or holds_products(spec.score))


def mapped(derive: Derive, count: int, request: Request, axes: Request) -> tuple[list[Tensor], list[int | None]]:
    """The results, and the mapped axis of each. `axes` holds that of each tensor, or None, and that of the seed."""
    results = (_in_a_loop if runs_one_by_one(request.spec) else _in_one_call)(derive, count, request, axes)
    if axes.seed is not None or any(x is not None for x in axes.variables):
        return results, [0] * len(results)
    shared = 1 + request.route.with_lse  # the value, as when `jacfwd` maps only the tangents
    return [*(x[0] for x in results[:shared]), *results[shared:]], [*[None] * shared, *[0] * len(results[shared:])]


def _in_a_loop(derive: Derive, count: int, request: Request, axes: Request) -> list[Tensor]:
    def sample(n: int) -> Request:
        pairs = zip([request.seed, *request.differentiable], [axes.seed, *axes.differentiable], strict=True)
        seed, *tensors = (x if axis is None else x.select(axis, n) for x, axis in pairs)
        return request.holding(tensors)._replace(seed=seed)

    return list(map(torch.stack, zip(*(derive(sample(n)).as_list() for n in range(count)), strict=True)))


def _in_one_call(derive: Derive, count: int, request: Request, axes: Request) -> list[Tensor]:
    """A captured tensor gains a first axis if it, its direction or its gradient differs between the samples."""
    given = [dict(enumerate(axes.variables)), *axes.directions]
    own = {n for by_number in given for n, axis in by_number.items() if axis is not None}.union(request.wanted)

    def joined(number: int, x: Tensor | None, axis: int | None) -> Tensor | None:
        if x is None or (number >= FIRST_CAPTURED and number not in own):
            return x
        x = x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)
        return x if number >= FIRST_CAPTURED else x.flatten(0, 1)

    def apart(results: Sequence[Tensor]) -> list[Tensor]:
        return [x.unflatten(0, (count, batch)) for x in results]

    whole = request.holding(map(joined, request.numbers, request.differentiable, axes.differentiable))
    batch: Any = request.variables[0].size(int(axes.variables[0] == 0))
    slots = frozenset(n - FIRST_CAPTURED for n in own if n >= FIRST_CAPTURED)
    spec = _for_all_samples(request.spec, slots, const(1) if always(batch == 1) else size(len(request.sizes)))
    found = derive(whole._replace(route=request.route._replace(spec=spec), sizes=[*request.sizes, batch]))
    pulled = {n: x if n >= FIRST_CAPTURED else apart([x])[0] for n, x in found.pulled.items()}
    return Derived(apart(found.value), apart(found.pushed), pulled).as_list()


@lru_cache(maxsize=1024)
def _for_all_samples(spec: AttentionSpec, slots: frozenset[int], batch: Expr) -> AttentionSpec:
    """`batch` is the size of one sample's batch."""

    def rule(x: Expr) -> Expr:
        if x.op == "load" and x.value in slots:
            return load(x.value, x.kind, (al.floordiv(BATCH, batch), *x.args))
        return al.mod(BATCH, batch) if x is BATCH else x

    formulas = (al.transform(x, rule) for x in spec.formulas)
    return replace(spec.with_formulas(*formulas), hints=Hints(spec.hints.lengths))
