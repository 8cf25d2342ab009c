"""States the usual attention of transformers as a spec, and runs it on a kernel."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from ...compat.deferred import Deferred
from ...compat.ordinary import is_ordinary
from ...functional import changing, mods
from ...functional.common import checked
from ...spec import DTYPES, AttentionSpec, Operands, masks
from ...spec import algebra as al
from ...spec.expr import KEY, QUERY, SCORE, TRUE, Expr, const
from .masks import Formula
from .usual import Terms

Shape = tuple[int, ...]


def can_run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, terms: Terms, dropout: float) -> bool:
    given = [x for x in (q, k, v, mask, terms.bias, terms.sinks) if x is not None]
    if not all((type(x) is Deferred or is_ordinary(x)) and x.dtype in DTYPES and x.device == q.device for x in given):
        return False
    if not q.ndim == k.ndim == v.ndim == 4 or not all(x.numel() for x in given) or q.size(1) % k.size(1):
        return False
    if k.shape[:3] != v.shape[:3] or (q.size(0), q.size(3)) != (k.size(0), k.size(3)):
        return False
    if not q.dtype == k.dtype == v.dtype and not torch.is_autocast_enabled(q.device.type):
        return False
    if not all(isinstance(x, int | float | None) for x in (terms.scale, terms.cap)):
        return False
    scores = (*q.shape[:3], k.size(2))
    fits = _fits(mask, scores) and _fits(terms.bias, scores) and _fits(terms.sinks, (*scores[:3], 1))
    return fits and 0 <= dropout < 1 and (terms.cap is None or 0 < terms.cap < math.inf)


def _fits(x: Tensor | None, shape: Shape) -> bool:
    return x is None or (x.ndim <= 4 and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)))


def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, terms: Terms, dropout: float, upcasts: bool) -> Tensor:
    """From `[batch, heads, length, dim]` to `[batch, length, heads, dim]`."""
    q, k, v, scale = checked(q, k, v, terms.scale)
    sum_dtype = torch.float32 if upcasts else q.dtype
    for x in (terms.bias, mask):
        sum_dtype = sum_dtype if x is None else torch.promote_types(sum_dtype, x.dtype)
    keeps, fill, tensors, sizes = TRUE, 0.0, list[Tensor](), list[int]()
    if isinstance(mask, Deferred):
        formula: Formula | None = mask.source()
        if formula and mask.shape == (q.size(0), 1, q.size(2), k.size(2)):
            keeps, fill, tensors, sizes = formula.keeps, torch.finfo(mask.dtype).min, formula.tensors, formula.sizes
        mask = mask.plain() if not fill else None
    added = [x.view((1,) * (4 - x.ndim) + x.shape) for x in (terms.bias, mask) if x is not None]
    loads = tuple(mods.load_of(x, len(tensors) + n) for n, x in enumerate(added))
    spec, slots, size_slots = _spec(scale, terms.cap, loads, keeps, fill, sum_dtype, dropout, q.size(2) <= k.size(2))
    sinks = None if terms.sinks is None else terms.sinks.float().expand(*q.shape[:3], 1).squeeze(3)
    tensors = [*tensors, *added]
    operands = Operands(q, k, v, sinks, [tensors[n] for n in slots], [sizes[n] for n in size_slots])
    exclude = () if sinks is None else ("sdpa",)  # which takes none, and so calls without sinks are planned apart
    return changing.attend(spec, operands, True, exclude=exclude)[0].transpose(1, 2).contiguous()


@lru_cache(maxsize=256)
def _spec(
    scale: float,
    cap: float | None,
    added: tuple[Expr, ...],
    keeps: Expr,
    fill: float,
    sum_dtype: torch.dtype,
    dropout: float,
    has_diagonal: bool,
) -> tuple[AttentionSpec, list[int], list[int]]:
    """Also the tensors and sizes that it uses.

    The fill stays finite if a row may lack keys, as those of left padding do, and eager then averages all values.
    """
    score = al.mul(SCORE, const(scale if cap is None else scale / cap))
    score = score if cap is None else al.mul(al.apply("tanh", score), const(float(cap)))
    for term in added:
        score = al.add(score, term)
    sure_keys = (const(0), QUERY) if has_diagonal else (const(0),)
    if not added and any(al.substitute(keeps, {KEY: key}) is TRUE for key in sure_keys):
        spec = AttentionSpec(score, keeps, dropout=float(dropout))
    else:
        rounds = None if sum_dtype == torch.float32 else str(sum_dtype).removeprefix("torch.")
        score = al.add(score, al.where(keeps, const(0.0), const(fill)))
        spec = masks.normalise(AttentionSpec(score, dropout=float(dropout), fill_dtype=rounds))
    formulas, tensors, sizes = al.compact(*spec.all_formulas)
    return spec.with_formulas(*formulas), tensors, sizes
