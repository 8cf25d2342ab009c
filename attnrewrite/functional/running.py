"""Runs a checked call of `attention`. Dynamo traces the recording of its functions, and keeps the rest as one node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import eager_unless_inlined, may_break_graph, outside_graphs
from ..planning import dispatch
from ..spec import AttentionSpec, Operands
from . import changing, mask_mods, merging, mods, pages
from .common import without_tokens
from .recording import MaskMod, Recorder, Recording, ScoreMod
from .restating import NO_TERMS, Settings, Terms, restate, tokens_first
from .steps import SCORE_NAMES

Tensors = tuple[Any, ...]  # q, k, v, bias, sinks and page table, of which the last three may be None


@eager_unless_inlined
def attend_with(
    mask_mod: MaskMod | None,
    score_mod: ScoreMod | None,
    tensors: Tensors,
    offsets: list[Tensor],
    extents: Any,
    settings: Settings,
) -> list[Tensor]:
    """Dynamo passes `_attend` only plain tuples."""
    device, mask, stored, score = tensors[0].device, None, None, None
    if score_mod is not None:
        recorder = Recorder(device, SCORE_NAMES, scoring=True)
        recording = recorder.record(score_mod)
        if _must_leave_the_graph(recorder):
            return _attend_uncompiled(mask_mod, score_mod, tensors, offsets, extents, settings)
        if recording is None:
            raise ValueError(mods.refusal(recorder.obstacle))
        score = tuple(recording)
    if mask_mod is not None:
        recorder = Recorder(device, mask_mods.NAMES)
        recording = recorder.record(mask_mod)
        if _must_leave_the_graph(recorder):
            return _attend_uncompiled(mask_mod, score_mod, tensors, offsets, extents, settings)
        if recording is not None and mask_mods.has_formula(recording):
            mask = tuple(recording)
        else:
            stored = mask_mods.stored(mask_mod, extents, offsets, device)
    return _attend(tensors, offsets, extents, tuple(settings), mask, stored, score)


_attend_uncompiled = outside_graphs(attend_with)


def _must_leave_the_graph(recorder: Recorder) -> bool:
    return recorder.missed and torch.compiler.is_dynamo_compiling() and may_break_graph()


@torch.compiler.allow_in_graph
def _attend(
    tensors: Tensors,
    offsets: list[Tensor],
    extents: Sequence[int],
    options: tuple[Any, ...],
    mask: tuple[Any, ...] | None,
    stored: Tensor | None,
    score: tuple[Any, ...] | None,
) -> list[Tensor]:
    (q, k, v, bias, sinks, table), settings, terms = tensors, Settings(*options), NO_TERMS
    if offsets and (q.size(0) == 0 or k.size(0) == 0):
        out = without_tokens(q, k, v)
        lse = out[..., 0].float() - torch.inf
        return [out, lse] if sinks is None else merging.with_sinks(out, lse, sinks)
    place = extents, offsets, q.device, settings.compiled
    if mask:
        formula, captured, sizes = mask_mods.mask_of(Recording(*mask), *place)
        terms = Terms(formula, tensors=captured, sizes=sizes)
    elif stored is not None:
        terms = Terms(mods.load_of(stored), tensors=[stored])
    if bias is not None:
        terms = terms.with_bias(bias)
    if score:
        terms = terms.with_score_mod(*mods.bind(Recording(*score), *place))
        if not mods.fits_in_a_spec(terms.score):
            raise ValueError(mods.refusal("so many steps"))
    if table is not None:
        return _attend_to_pages(q, k, v, table, sinks, offsets, extents, settings, terms)
    return _run(*restate(q, k, v, offsets, extents, settings, terms), sinks, settings)


def _attend_to_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    sinks: Tensor | None,
    offsets: list[Tensor],
    extents: Sequence[int],
    settings: Settings,
    terms: Terms,
) -> list[Tensor]:
    lengths = offsets[1].diff()
    table = pages.checked_table(table, lengths, k, extents[3])
    if pages.may_read_in_place(q):
        spec, operands = restate(q, k, v, [], extents, settings, terms, (table, lengths))
        if pages.reads_in_place(spec, operands._replace(sink=sinks)):
            out, *lse = _run(spec, operands, sinks, settings)
            return [out.masked_fill_(lengths.view(-1, 1, 1, 1) == 0, 0.0), *lse]  # such a sequence has no last token
    k, v = pages.packed(k, v, table, offsets[1], extents[3])
    results = _run(*restate(q.flatten(0, -3), k, v, offsets, extents, settings, terms), sinks, settings)
    return [x.unflatten(0, q.shape[:-2]) for x in results]


def _run(spec: AttentionSpec, operands: Operands, sinks: Tensor | None, settings: Settings) -> list[Tensor]:
    """Kernels take no sink with packed sequences, nor with a logsumexp. There it joins their results."""
    packed = spec.jagged is not None
    merges = sinks is not None and (packed or settings.with_lse)
    if sinks is not None and not merges:
        operands = operands._replace(sink=sinks.float()[:, None].expand(operands.q.shape[:3]))
    stalls = settings.compiled and any(map(mods.would_stall_inductor, spec.formulas))
    exclude = dispatch.STORES_THE_MASK if stalls else ()
    results = changing.attend(spec, operands, True, merges or settings.with_lse, exclude, settings.precision)
    results = [tokens_first(packed, x) for x in results]
    return merging.with_sinks(results[0], results[1], sinks) if sinks is not None and merges else results
