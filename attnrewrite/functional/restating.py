"""Restates a call of `attention` as a spec and its operands."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.symbols import is_static
from ..spec import AttentionSpec, Operands, masks
from ..spec import algebra as al
from ..spec.expr import BATCH, KEY, QUERY, SCORE, TRUE, Expr, const, load, size, walk
from ..spec.jagged import Jagged, Sequences
from . import changing, mods, pages


class Settings(NamedTuple):
    """The options of a call, after they were checked."""

    left: int | None  # how far the window reaches
    right: int | None
    from_the_end: bool  # the diagonal runs through the bottom right corner
    scale: float
    cap: float  # 0 for none
    dropout: float
    compiled: bool
    with_lse: bool
    precision: str | None = None


class Terms(NamedTuple):
    """What the caller's functions and bias add to a spec. Here SCORE is the score after its scale and its cap."""

    mask: Expr = TRUE
    score: Expr = SCORE
    tensors: Sequence[Tensor] = ()
    sizes: Sequence[int] = ()

    def with_bias(self, bias: Tensor) -> Terms:
        score = al.add(self.score, mods.load_of(bias, len(self.tensors)))
        return self._replace(score=score, tensors=[*self.tensors, mods.in_kernel_precision(bias)])

    def with_score_mod(self, formula: Expr, tensors: list[Tensor], sizes: list[int]) -> Terms:
        score = _composed(formula, self.score, len(self.tensors), len(self.sizes))
        return Terms(self.mask, score, [*self.tensors, *tensors], [*self.sizes, *sizes])


NO_TERMS = Terms()


@lru_cache(maxsize=256)
def _composed(outer: Expr, score: Expr, tensors: int, sizes: int) -> Expr:
    """The slots of the outer formula move behind that many tensors and sizes."""
    shifts, moved = {"load": tensors, "size": sizes}, dict[Expr, Expr]()
    for x in walk(outer):
        value = x.value + shifts[x.op] if x.op in shifts else x.value
        moved[x] = Expr(x.op, x.kind, tuple(moved[arg] for arg in x.args), value)
    return al.substitute(moved[outer], {SCORE: score})


@lru_cache(maxsize=256)
def _spec(
    terms: tuple[Expr, Expr],
    slots: tuple[int, int],
    layout: tuple[int, int],
    band: tuple[Any, ...],
    scale: float,
    cap: float,
    dropout: float,
    bfloat16_scores: bool,
) -> tuple[AttentionSpec, list[int], list[int]]:
    """Also the tensors and sizes that it uses.

    `layout` is the count of tensors with offsets, and the size of a page. From `slots` on come the offsets or the
    table, and the lengths.
    """
    (mask, score), (offsets, page_size), (left, right, shifted) = terms, layout, band
    limits, jagged, paging = (size(slots[1]), size(slots[1] + 1)), None, None
    surplus = al.sub(limits[1], limits[0])
    if offsets:
        queries, keys = (
            Sequences(load(slots[0] + n % offsets, "int", (BATCH,)), limits[n], uncut=True) for n in (0, 1)
        )
        jagged = Jagged(queries, keys)
        surplus = jagged.surplus
    elif page_size:
        paging, length = pages.formulas(slots[0], page_size, limits[1])
        surplus, mask = al.sub(length, limits[0]), al.and_(al.lt(KEY, length), mask)
    diagonal = al.add(QUERY, surplus) if shifted else QUERY
    after = TRUE if left is None else al.le(al.sub(diagonal, left), KEY)
    before = TRUE if right is None else al.le(KEY, al.add(diagonal, right))
    scaled = al.mul(SCORE, const(scale / cap if cap else scale))
    spec = AttentionSpec(
        al.substitute(score, {SCORE: al.mul(al.apply("tanh", scaled), const(cap)) if cap else scaled}),
        al.and_(after, before, mask),
        dropout=dropout,
        bfloat16_scores=bfloat16_scores,
        jagged=jagged,
        pages=paging,
    )
    spec = spec if score is SCORE else masks.normalise(spec)
    if not spec.score.uses(SCORE):  # kernels take the shape of a tile from it
        spec = replace(spec, score=al.add(al.mul(SCORE, al.ZERO), spec.score))
    formulas, tensors, sizes = al.compact(*spec.all_formulas)
    return spec.with_formulas(*formulas), tensors, sizes


def _side(reach: int | None, as_size: Expr, place: Hashable, compiled: bool) -> Expr | None:
    """One side of the window. It becomes a size once it changes, which Dynamo sees to in compiled code."""
    if reach is None:
        return None
    if isinstance(reach, torch.SymInt):
        return as_size
    return const(reach) if compiled or reach == 0 or changing.are_first(place, (reach,)) else as_size


def restate(
    q: Any,
    k: Any,
    v: Any,
    offsets: list[Tensor],
    extents: Sequence[int],
    settings: Settings,
    terms: Terms = NO_TERMS,
    paging: Sequence[Tensor] = (),
) -> tuple[AttentionSpec, Operands]:
    """For tensors, or for the buffers of a draft. `paging` is a page table and the counts of keys, without offsets."""
    left, right, from_the_end, scale, cap, dropout, compiled, *_ = settings
    mask, score, tensors, sizes = terms
    int(q.size(-1)), int(v.size(-1))  # kernels are built for one head size
    queries, keys = extents[2:]
    if from_the_end and not offsets and queries == 1:  # its diagonal is the last key
        right = None
    reach = [
        _side(x, size(len(sizes) + 2 + n), (mask, bool(offsets), n), compiled) for n, x in enumerate((left, right))
    ]
    band = *reach, from_the_end and bool(offsets or paging or queries != keys)
    slots, layout = (len(tensors), len(sizes)), (len(offsets), int(k.size(1)) if paging else 0)
    numbers = float(scale), float(cap), float(dropout)
    coarse = bool(numbers[1]) and score is SCORE and q.dtype == torch.bfloat16
    spec, tensor_slots, size_slots = _spec((mask, score), slots, layout, band, *numbers, coarse)
    tensors, sizes = [*tensors, *offsets, *paging], [*sizes, queries, keys, left, right]  # type: ignore[list-item]
    if compiled and not offsets and is_static(queries) and is_static(keys):
        spec = spec.with_hints(lengths=(int(queries), int(keys)))
    q, k, v = ((x.unsqueeze(0) if offsets else x).transpose(1, 2) for x in (q, k, v))
    return spec, Operands(q, k, v, None, [tensors[n] for n in tensor_slots], [sizes[n] for n in size_slots])


def tokens_first(packed: bool, x: Any) -> Any:
    """A kernel's result in the caller's layout."""
    x = x.transpose(1, 2)
    return (x.squeeze(0) if packed else x).contiguous()
