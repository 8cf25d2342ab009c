"""What follows from the values of stored masks, under the option `frozen_masks`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from ...capture import Program, stored
from ...spec import AttentionSpec, masks, pairs, runs
from ...spec import algebra as al
from ...spec.expr import MINUS_INF, Expr, const, is_pairwise
from ...spec.isolation import isolated

T = TypeVar("T")


class _Stripe(NamedTuple):
    """A matrix with one value where `low <= column - row <= high`, and another elsewhere. None is no limit."""

    low: int | None
    high: int | None
    inside: bool | int | float
    outside: bool | int | float


def simplified(program: Program, node: fx.Node, load: Expr) -> Expr:
    """Replaces a load from a stored band by a formula, and one from an additive mask by a choice of 0 or -inf."""
    index = load.args
    tensor = stored.value_of(program, node) if is_pairwise(*index[-2:]) and len(index) >= 2 else None
    if tensor is None or tensor.dtype == torch.float64:
        return load
    stripe, added = _once(stored.digest(tensor), lambda: (_find_stripe(tensor), _is_added_mask(tensor)))
    if stripe or added:
        stored.rely_on(node, tensor)
    if stripe is None:
        return al.where(al.eq(load, al.ZERO), al.ZERO, MINUS_INF) if added else load
    distance = al.sub(index[-1], index[-2])
    limits = [] if stripe.low is None else [al.le(const(stripe.low), distance)]
    limits += [] if stripe.high is None else [al.le(distance, const(stripe.high))]
    return al.where(al.and_(*limits), const(stripe.inside), const(stripe.outside))


def with_frozen_hints(
    program: Program, spec: AttentionSpec, nodes: Sequence[fx.Node], extents: Sequence[Any]
) -> AttentionSpec:
    """Marks a mask that loads from stored tensors alone as frozen. `nodes` are by the spec's slots."""
    slots = al.compact(masks.live(spec), *masks.mask_formulas(spec))[1]
    tensors = {n: x for n in slots if (x := stored.value_of(program, nodes[n])) is not None}
    if not slots or len(tensors) < len(slots) or not masks.is_fixed(spec.with_hints(frozen="yes")):
        return spec
    spec = spec.with_hints(frozen=" ".join(stored.rely_on(nodes[n], x) for n, x in tensors.items()))
    if len({x.device for x in tensors.values()}) > 1:
        return spec
    by_slot = [tensors.get(n, tensors[slots[0]]) for n in range(max(slots) + 1)]
    device, mask_extents = by_slot[0].device, pairs.extents_of(spec.mask, extents)
    if extents[0] == 1:
        spec = _once(spec, partial(runs.with_runs, spec, by_slot, device))
    if not masks.matrix_loads(spec.mask) or not all(isinstance(n, int) for n in mask_extents):
        return spec
    occupancy = _once((spec, *mask_extents), lambda: pairs.occupancy_of_mask(spec.mask, mask_extents, by_slot, device))
    return spec.with_hints(occupancy=occupancy)


@lru_cache(maxsize=1024)
def _finding(key: Hashable) -> list[Any]:
    """A place for the answer. The question itself is no key, as that would keep its tensors alive."""
    return []


def _once(key: Hashable, find_out: Callable[[], T]) -> T:
    """Every layer asks the same about a mask, whose digest is in the key."""
    if not (finding := _finding(key)):
        finding.append(isolated(find_out)())
    return finding[0]


def _is_added_mask(tensor: Tensor) -> bool:
    values = stored.distinct(tensor)
    return values.is_floating_point() and bool(values.isneginf().any() and (values.isneginf() | (values == 0)).all())


def _find_stripe(tensor: Tensor) -> _Stripe | None:
    matrices = stored.distinct(tensor).expand(*[-1] * (tensor.ndim - 2), *tensor.shape[-2:])
    matrix = matrices[(0,) * (tensor.ndim - 2)]
    rows, columns = (torch.arange(n, device=matrix.device) for n in matrix.shape)
    for outside in (matrix[0, -1], matrix[-1, 0]):
        differs = (matrix != outside).to(torch.uint8)
        used = rows[differs.any(1).bool()]
        if not len(used):
            return _Stripe(None, None, outside.item(), outside.item()) if (matrices == outside).all() else None
        first, last = differs.argmax(1)[used], len(columns) - 1 - differs.flip(1).argmax(1)[used]
        low, high, inside = int((first - used).min()), int((last - used).max()), matrix[used[0], first[0]]
        band = torch.ones_like(differs, dtype=torch.bool).triu(low).tril(high)
        if torch.where(band, matrices == inside, matrices == outside).all():
            limits = low if low > 1 - len(rows) else None, high if high < len(columns) - 1 else None
            return _Stripe(*limits, inside.item(), outside.item())
    return None
