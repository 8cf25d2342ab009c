"""Moves a bias for the key's row or column of a grid, as in `by_row[b, h, i, j // 64]`, into the first product.

Each query gets its biases as further features, and each key a one-hot vector that picks its own. The tensor cores then
add the bias and sum its gradient, several times faster than loads and atomic sums for each pair would.

Zero times infinity is NaN, so a bias of -inf becomes a huge finite feature, which the score's formula turns back.
A feature is the bias over the scale. Unless that is exact, it is taken only where eager rounds the bias as much.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ....compat.symbols import hint, is_static
from ....runtime.provider import learned_slots
from ....spec import AttentionSpec, Operands, masks
from ....spec import algebra as al
from ....spec.cells import is_constant_in_cells
from ....spec.distances import widened
from ....spec.evaluate import Block
from ....spec.expr import KEY, MINUS_INF, SCORE, TRUE, Expr, const, is_pairwise, load
from ..layout import ALIGNMENT, MAX_TILE_WIDTH
from ..shapes import CELL
from .slots import with_score

MIN_SCORES = 2**22  # with fewer, the launches that join the features cost more than they save
MAX_OFFSET = 1024.0  # of a row of biases; more is a fill


class Encoding(NamedTuple):
    """How one dtype holds biases as features. All values are in the unit of `q . k`."""

    hot: float  # a key's feature, by which the query's is divided
    lowest: float  # of a finite bias; a lower one is a fill, and raised to this
    minus_infinity: float


ENCODINGS = {
    torch.bfloat16: Encoding(1.0, -(2.0**118), -(2.0**125)),
    torch.float16: Encoding(2.0**15, -(2.0**25), -65504 * 2.0**15),
}


class Term(NamedTuple):
    load: Expr
    dim: int  # the one that the key indexes
    gain: float  # in the unit of `q . k`

    @property
    def is_exact(self) -> bool:
        return math.frexp(self.gain)[0] == 0.5


def with_bias_as_features(spec: AttentionSpec, operands: Operands) -> tuple[AttentionSpec, Operands]:
    if not (features := further_features(spec, operands)):
        return spec, operands
    (q, k), (scale, terms) = operands[:2], _terms(spec)
    encoding, tensors = ENCODINGS[q.dtype], list(map(widened, operands.tensors))
    of_queries, of_keys = [q], [k]
    for term in terms:
        count, index = int(tensors[term.load.value].size(term.dim)), list(term.load.args)
        choice, index[term.dim] = index[term.dim], KEY
        every_choice = Block.whole((*q.shape[:3], count), tensors, operands.sizes, q.device)
        bias = every_choice(load(term.load.value, "float", tuple(index)))
        if not term.is_exact:  # a softmax ignores what a whole row shares, and so may the rounding
            bias = bias - bias.detach().amax(3, keepdim=True).clamp(-MAX_OFFSET, MAX_OFFSET)
        of_queries.append(_encoded(bias, term.gain, encoding).to(q.dtype).expand(*q.shape[:3], -1))
        chosen = Block.whole(operands.extents, tensors, operands.sizes, q.device)(choice).mT
        hot = (chosen == torch.arange(count, device=q.device)).to(k.dtype) * encoding.hot
        of_keys.append(hot.expand(*k.shape[:3], -1))
    spare = q.size(3) + features - sum(x.size(3) for x in of_queries)
    q, k = (torch.cat([*xs, xs[0].new_zeros(*xs[0].shape[:3], spare)], 3) for xs in (of_queries, of_keys))
    score = al.where(al.le(SCORE, const(encoding.minus_infinity / 2)), MINUS_INF, al.mul(SCORE, const(scale)))
    return with_score(spec, score, operands._replace(q=q, k=k))


def further_features(spec: AttentionSpec, operands: Operands) -> int:
    """Zero if the bias stays as it is."""
    q, (scale, terms) = operands.q, _terms(spec)
    tensors = [operands.tensors[x.load.value] for x in terms]
    counts = [x.size(term.dim) for x, term in zip(tensors, terms, strict=True)]
    if not terms or q.dtype not in ENCODINGS or any(x.dtype != q.dtype for x in tensors):
        return 0
    if operands.sink is not None and not all(x.is_exact for x in terms):
        return 0
    if q.dtype == torch.float16 and (learned_slots(operands) or scale > 1 / 4 or max(x.gain for x in terms) > 2**9):
        return 0  # the features could be subnormal or overflow, and so could their gradients
    large = hint(q.size(2)) > CELL and math.prod(map(hint, operands.extents)) >= MIN_SCORES
    if not large or not all(map(is_static, (*counts, q.size(3)))):
        return 0
    width = math.ceil(int(q.size(3) + sum(counts)) / ALIGNMENT) * ALIGNMENT
    return width - int(q.size(3)) if width <= MAX_TILE_WIDTH else 0


@lru_cache(maxsize=1024)
def _terms(spec: AttentionSpec) -> tuple[float, list[Term]]:
    """The scale, and all terms of the bias or none. A NaN in a term reaches its whole row, so no mask may hide it."""
    core, bias = masks.split_bias(spec.score)
    scale, rest = masks.factor(core)
    if rest is not SCORE or not spec.softmax or spec.jagged or spec.mask is not TRUE:
        return scale, []
    terms, pending = [], [(bias, 1 / scale, spec.hints.rounds_sums)]
    while pending:
        x, gain, rounded = pending.pop()
        if x.op in ("add", "round"):
            pending += [(arg, gain, rounded or x.op == "round") for arg in x.args]
        elif (scaled := masks.factor(x))[1] is not x:
            pending.append((scaled[1], gain * scaled[0], rounded))
        elif (dim := _dim_of_keys(x)) is not None and ((term := Term(x, dim, gain)).is_exact or rounded):
            terms.append(term)
        else:
            return scale, []
    return scale, terms


def _dim_of_keys(x: Expr) -> int | None:
    """Of a load for each pair, if the key alone picks from one dimension, and many keys pick the same.

    A load for each block of pairs is more likely a mask, which lets the kernel skip tiles.
    """
    dims = [n for n, index in enumerate(x.args) if index.uses(KEY)] if x.op == "load" and is_pairwise(x) else []
    if len(dims) != 1 or (index := x.args[dims[0]]).variables != KEY.variables or "load" in index.operators:
        return None
    return None if index is KEY or is_constant_in_cells(x, CELL) else dims[0]


def _encoded(bias: Tensor, gain: float, encoding: Encoding) -> Tensor:
    """A fill that is raised keeps its gradient."""
    value = (bias.detach() * gain).clamp(min=encoding.lowest) + (bias - bias.detach()) * gain
    return torch.where(bias == -math.inf, encoding.minus_infinity, value) * (1 / encoding.hot)
