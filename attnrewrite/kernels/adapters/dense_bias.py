"""Any mask, fill and bias as tensors of the scores' shape, for kernels that take nothing else.

Such kernels differ in rows without an ordinary key. So they never get one: each row's bias is shifted to peak at zero,
and where a fill takes the place of the scores, or rounds them away, the query is zeroed.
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
from ...spec.expr import KEY, MINUS_INF, SCORE, TRUE, Expr, find, walk
from ...spec.pairs import extents_of
from .score_form import NO_CLEAN_GRADIENTS, Form

MAX_BIAS = 2**29  # elements
OUT_OF_REACH = -5e8  # a fill this far below a row's peak is taken for a true mask


class Dense(NamedTuple):
    """Four-dimensional, with size 1 where nothing varies."""

    bias: Tensor  # float32, over all keys, and zero at each row's peak
    peak: Tensor  # what was taken off each row; -inf where it has no key
    filled: Tensor  # rows whose scores are all replaced
    hidden: Tensor  # pairs without weight; an added fill that a score could overcome is none of them

    @property
    def empty(self) -> Tensor:
        return self.peak == -math.inf


def refusal(spec: AttentionSpec, form: Form, operands: Operands) -> Refusal | None:
    if learned_slots(operands):
        return Refusal("it has no gradient for a bias")
    far = max(2 * OUT_OF_REACH * 0.99, torch.finfo(operands.q.dtype).min)  # -1e9 passes in every dtype
    if form.fill > (masks.VOID if may_add_fills(form) else far):  # an added mask could take scores down to the fill
        return Refusal(f"it cannot tell a fill of {form.fill:g} from a score; fill with -inf")
    return NO_CLEAN_GRADIENTS if spec.zero_nan_rows and trains(operands) else None


def is_too_large(formula: Expr, operands: Operands) -> bool:
    return math.prod(map(hint, extents_of(formula, operands.extents))) > MAX_BIAS


def may_add_fills(form: Form) -> bool:
    """A row of added fills has gradients for its query and keys, which zeroing that query loses."""
    loads = [x for x in find("load", form.bias) if x.kind == "float" and x.uses(KEY)]
    return bool(loads) or any(map(masks.is_fill, walk(form.bias)))


def only_masks(form: Form) -> bool:
    """Whether every key is either at its row's peak or out of reach."""
    values = [al.choices(term) or [1] for term in al.operands("add", form.bias)]
    return all(value == 0 or value < OUT_OF_REACH for term in values for value in term)


def logit_without_score(spec: AttentionSpec) -> Expr:
    return al.where(spec.mask, al.substitute(spec.score, {SCORE: al.ZERO}), MINUS_INF)


def densify(spec: AttentionSpec, form: Form, operands: Operands) -> Dense:
    block = Block.whole(operands.extents, operands.tensors, operands.sizes, operands.q.device)
    logits = block(logit_without_score(spec)).expand(-1, -1, -1, operands.k.size(2))
    peak = logits.amax(-1, keepdim=True)
    lit = TRUE if form.keep is TRUE else al.and_(spec.mask, form.keep)
    bias = torch.where(peak == -math.inf, 0.0, logits - peak)
    hidden = (bias <= masks.VOID / 2) | (~block(lit) & (bias <= OUT_OF_REACH))
    return Dense(bias, peak, ~block(lit).any(-1, keepdim=True), hidden)


def blind_rows(spec: AttentionSpec, form: Form, peak: Tensor, filled: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The rows whose weights do not depend on their query."""
    if not may_add_fills(form):
        return filled
    q_norm, k_norm = (torch.linalg.vector_norm(x.detach().float(), dim=-1, keepdim=True) for x in (q, k))
    bound = q_norm * k_norm.nan_to_num(0.0, 0.0).amax((1, 2), keepdim=True) * form.scale
    rounded_away = bound < -peak * (torch.finfo(getattr(torch, spec.fill_dtype or "float32")).eps / 4)
    return filled | (peak <= masks.VOID) | (rounded_away & (peak <= masks.FAINT))
