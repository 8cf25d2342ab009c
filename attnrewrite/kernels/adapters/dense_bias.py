"""Turns any mask, fill and bias into one tensor that is added to the scores, for kernels such as SDPA's.

Those kernels disagree on a row in which every key is masked or filled. So each row's bias is shifted until its maximum
is zero. In a row that is all `masked_fill(..., -1e9)`, eager averages the values, and a query of zeros gives that too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat.symbols import hint
from ...runtime.provider import Refusal, learned_slots, trains
from ...spec import AttentionSpec, Operands, masks
from ...spec import algebra as al
from ...spec.evaluate import Block
from ...spec.expr import KEY, MINUS_INF, QUERY, SCORE, TRUE, Expr, find, walk
from ...spec.pairs import extents_of
from .score_form import CANNOT_TRAIN_WITH_NAN_ROWS, ScoreForm

MAX_BIAS = 2**29  # elements
OUT_OF_REACH = -5e8  # a fill this far below a row's peak is taken for a true mask


class DenseBias(NamedTuple):
    """Four-dimensional, with size 1 where nothing varies."""

    bias: Tensor  # float32, over all keys, and zero at each row's peak
    peak: Tensor  # what was taken off each row; -inf where it has no key
    filled: Tensor  # rows whose scores are all replaced
    hidden: Tensor  # pairs without weight; an added fill that a score could overcome is none of them

    @property
    def empty(self) -> Tensor:
        return self.peak == -math.inf


def refusal(spec: AttentionSpec, form: ScoreForm, operands: Operands) -> Refusal | None:
    """Why a dense bias cannot stand for this spec, if it cannot."""
    if learned_slots(operands):
        return Refusal("it has no gradient for a bias")
    far = max(2 * OUT_OF_REACH * 0.99, torch.finfo(operands.q.dtype).min)  # -1e9 passes in every dtype
    if form.fill > (masks.VOID if may_add_fills(form) else far):  # an added mask could take scores down to the fill
        return Refusal(f"it cannot tell a fill of {form.fill:g} from a score; fill with -inf")
    return CANNOT_TRAIN_WITH_NAN_ROWS if spec.zero_nan_rows and trains(operands) else None


def elements(formula: Expr, operands: Operands) -> int:
    return math.prod(map(hint, extents_of(formula, operands.extents)))


def is_too_large(formula: Expr, operands: Operands) -> bool:
    return elements(formula, operands) > MAX_BIAS


def float32_bytes(formula: Expr, operands: Operands) -> int:
    """Of the formula as a bias, which is one row if all queries share it."""
    return 4 * elements(formula, operands) // (1 if formula.uses(QUERY) else max(1, hint(operands.extents[2])))


def may_add_fills(form: ScoreForm) -> bool:
    """Whether the bias may hold a huge negative number, as in `scores + (1 - mask) * -1e9`.

    Eager gives a row of those a gradient for its query and keys, which is lost if we zero that query.
    """
    loads = [x for x in find("load", form.bias) if x.kind == "float" and x.uses(KEY)]
    return bool(loads) or any(map(masks.is_fill, walk(form.bias)))


def only_masks(form: ScoreForm) -> bool:
    """Whether the bias is only ever 0 or hugely negative, so that a boolean mask can stand for it."""
    values = [al.choices(term) or [1] for term in al.operands("add", form.bias)]
    return all(value == 0 or value < OUT_OF_REACH for term in values for value in term)


def logit_without_score(spec: AttentionSpec) -> Expr:
    return al.where(spec.mask, al.substitute(spec.score, {SCORE: al.ZERO}), MINUS_INF)


def build_dense_bias(spec: AttentionSpec, form: ScoreForm, operands: Operands) -> DenseBias:
    block = Block.whole(operands.extents, operands.tensors, operands.sizes, operands.q.device)
    logits = block(logit_without_score(spec)).expand(-1, -1, -1, operands.k.size(2))
    peak = logits.amax(-1, keepdim=True)
    scored = TRUE if form.keep is TRUE else al.and_(spec.mask, form.keep)
    bias = torch.where(peak == -math.inf, 0.0, logits - peak)
    hidden = (bias <= masks.VOID / 2) | (~block(scored) & (bias <= OUT_OF_REACH))
    return DenseBias(bias, peak, ~block(scored).any(-1, keepdim=True), hidden)


def rows_that_ignore_their_query(
    spec: AttentionSpec, form: ScoreForm, peak: Tensor, filled: Tensor, q: Tensor, k: Tensor
) -> Tensor:
    """The rows in which a fill replaces every score, or is added and so large that it rounds the scores away."""
    if not may_add_fills(form):
        return filled
    q_norm, k_norm = (torch.linalg.vector_norm(x.detach().float(), dim=-1, keepdim=True) for x in (q, k))
    bound = q_norm * k_norm.nan_to_num(0.0, 0.0).amax((1, 2), keepdim=True) * form.scale
    rounded_away = bound < -peak * (torch.finfo(getattr(torch, spec.fill_dtype or "float32")).eps / 4)
    return filled | (peak <= masks.VOID) | (rounded_away & (peak <= masks.HIGHEST_FILL))
