"""Masks that cut one sequence into *runs* of tokens which see only each other, as packed documents do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from . import algebra as al
from . import masks
from .attention import AttentionSpec, Hints
from .evaluate import Block, band_limits
from .expr import BATCH, HEAD, KEY, QUERY, Expr, const, find, load
from .jagged import Jagged, Sequences
from .pairs import CELL, strips


@lru_cache(maxsize=1024)
def may_have_runs(spec: AttentionSpec) -> bool:
    """Whether it is a self-attention whose weights depend on positions only through a mask that all heads share."""
    fills, live = masks.fills(spec), masks.live(spec)
    only_masks = masks.is_void(fills.ceiling) and live is masks.full(spec) and not live.uses(HEAD)
    rest = fills.plain_score, spec.gate
    plain = not (find("load", *rest) or find("size", *rest) or any(x.uses(BATCH, QUERY, KEY) for x in rest))
    return only_masks and plain and len(set(spec.hints.lengths or ())) == 1 and not spec.confines_nan


def with_runs(spec: AttentionSpec, tensors: Sequence[Tensor], device: torch.device) -> AttentionSpec:
    """Adds the hint, for a single sample. A causal limit that stands only in the data joins the formula."""
    if spec.hints.lengths and may_have_runs(spec):
        for limited in (spec, replace(spec, mask=al.and_(spec.mask, al.le(KEY, QUERY)))):
            band = band_limits(masks.live(limited), (), *spec.hints.lengths)
            if offsets := _find_runs(masks.live(spec), *band, spec.hints.lengths[0], tensors, device):
                return limited.with_hints(runs=offsets)
    return spec


def _find_runs(
    mask: Expr, low: int, high: int, length: int, tensors: Sequence[Tensor], device: torch.device
) -> tuple[int, ...]:
    """Their offsets, if the mask keeps exactly the pairs of the band that share a run.

    There must be several, which are on average no shorter than a cell.
    """
    if length < 2 * CELL or not low < 0 <= high:
        return ()
    sees_the_token_before = al.substitute(mask, {QUERY: al.add(KEY, const(1))})
    continues = Block.whole((1, 1, 1, length - 1), tensors, (), device)(sees_the_token_before)
    starts = F.pad(~continues.flatten().expand(length - 1), (1, 0), value=True)
    if not 1 < int(starts.sum()) <= length // CELL:
        return ()
    run = starts.cumsum(0)
    for first, strip in strips(mask, (1, 1, length, length), tensors, (), device):
        shared = run[first : first + len(strip), None] == run
        if not torch.equal(strip, shared.tril(first + high).triu(first + low)):
            return ()
    return (*starts.nonzero().flatten().tolist(), length)


def as_sequences(spec: AttentionSpec) -> AttentionSpec:
    """For a spec whose hints give runs: the same attention on jagged sequences. Its only tensor is their offsets."""
    longest, band = max(b - a for a, b in pairwise(spec.hints.runs)), masks.split_band(masks.live(spec))[0]
    side, distance = Sequences(load(0, "int", (BATCH,)), const(longest), tight=True), al.sub(KEY, QUERY)
    limits = [al.le(band.low, distance)] if band.low else []
    limits += [al.le(distance, band.high)] if band.high else []
    score = masks.fills(spec).plain_score
    return replace(spec, score=score, mask=al.and_(*limits), jagged=Jagged(side, side), fill_dtype=None, hints=Hints())
