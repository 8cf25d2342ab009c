"""Which specs the NPU kernel takes, and its forward and backward call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.symbols import hint
from ...runtime.calls import Call, Gradients
from ...runtime.provider import Offer, Rank, Refusal, Target, has_backward, trains
from ...runtime.seeds import seeded
from ...spec import AttentionSpec, Operands, masks
from ...spec import algebra as al
from ...spec.evaluate import offsets_of, padded_extents
from ...spec.expr import HEAD, TRUE, load
from ..adapters import dense_bias, kernel_pair
from ..adapters.bands import is_band
from ..adapters.kernel_pair import KernelPairProvider, TokenIndex
from ..adapters.score_form import (
    CANNOT_TRAIN_WITH_NAN_ROWS,
    ScoreForm,
    accepted_score_form,
    read_score_form,
    read_softmax_form,
)
from ..adapters.sinks import is_one_for_each_head
from ..common.buckets import check_offsets
from ..tiled import TILED
from . import library, sinks, sparsity
from .sparsity import Sparsity

MAX_DIM, MAX_HEADS, MAX_LENGTH = 768, 256, 2**20
COPIES = 8  # of each row's maximum and sum


def _is_sparse(spec: AttentionSpec, form: ScoreForm) -> bool:
    """Whether a `sparse_mode` describes the mask, so that no dense mask or bias is needed."""
    return form.is_plain and (is_band(spec.mask) or sparsity.read_prefix(spec.mask) is not None)


def _fits(operands: Operands) -> bool:
    batch, heads, queries, keys = map(hint, operands.extents)
    dim = max(operands.q.size(3), operands.v.size(3))
    return dim <= MAX_DIM and heads <= MAX_HEADS and max(batch, queries, keys) <= MAX_LENGTH


class _Launch(NamedTuple):
    sparsity: Sparsity
    layout: str
    gain: float = 1.0  # of the queries: the kernel would scale a bias too, so with one they are scaled beforehand
    blind: Tensor | None = None  # see `dense_bias.rows_that_ignore_their_query`
    shift: Tensor | None = None  # what was taken off each row of the bias; -inf where it has no key

    @property
    def empty(self) -> Tensor | None:
        return None if self.shift is None else self.shift == -torch.inf


class Npu(KernelPairProvider):
    """Ascend's `npu_fusion_attention`. It takes lengths on the host; `summarise` copies them once for all layers."""

    name = "npu"
    statistics = 2 * COPIES
    takes_jagged = True

    def runs_on(self, device: str) -> bool:
        return device == "npu"

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if isinstance(form := read_softmax_form(spec, operands, with_sinks=not spec.jagged), Refusal):
            return form
        if spec.zero_nan_rows and has_backward(operands):
            return CANNOT_TRAIN_WITH_NAN_ROWS
        if refusal := dense_bias.refusal(spec, form, operands):
            return refusal
        if not _fits(operands):
            return Refusal(f"it takes up to {MAX_HEADS} heads of size {MAX_DIM}, and {MAX_LENGTH:,} tokens")
        if spec.jagged:
            extents, sizes = ([hint(n) for n in x] for x in (padded_extents(spec, operands), operands.sizes))
            plain = form.is_plain and spec.jagged.is_uncut and spec.jagged.padding is None
            if not plain or not sparsity.takes_packed(spec, sizes, *extents[2:]):
                return Refusal("it takes packed sequences whole, with no mask but a causal one or a window")
            if extents[0] > sparsity.MAX_SEQUENCES:
                return Refusal(f"it takes up to {sparsity.MAX_SEQUENCES} packed sequences")
        if not target.assumed and isinstance(package := library.package(), Refusal):
            return package
        if spec.jagged or _is_sparse(spec, form):
            skips = spec.mask is not TRUE or bool(spec.jagged)
            return Offer(Rank.VENDOR, "npu_fusion_attention has a sparse mode for this mask", skips)
        by_head = al.ZERO if dense_bias.only_masks(form) else load(0, "float", (HEAD,))
        if dense_bias.is_too_large(al.add(dense_bias.logit_without_score(spec), by_head), operands):
            return Offer(Rank.NO_GAIN, "npu_fusion_attention would need the mask as a bias of over 2 GiB")
        return Offer(Rank.GENERAL, "npu_fusion_attention takes the whole mask or bias")

    def held_bytes(self, spec: AttentionSpec, operands: Operands) -> int:
        if spec.jagged or _is_sparse(spec, accepted_score_form(spec)):
            return 0
        return dense_bias.float32_bytes(dense_bias.logit_without_score(spec), operands)

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        form = read_score_form(spec)
        needs_no_data = form and form.is_plain and is_band(spec.mask) and not (spec.dropout or spec.jagged)
        return not (needs_no_data and library.can_be_captured())

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        form = accepted_score_form(spec)
        if spec.jagged:
            return [x.cpu() for x in offsets_of(spec, operands)]
        if not _is_sparse(spec, form):
            return _dense_summaries(spec, form, operands)
        prefix = sparsity.read_prefix(spec.mask)
        return [sparsity.prefix_lengths(prefix[1], operands)] if prefix else []

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        if (launch := _prepare(call)) is None:
            return TILED.forward(call, out, stats)
        arguments, queries, sink = _arguments(call, launch), launch.sparsity.queries, call.operands.sink
        with seeded(call.seed):
            result, peak, total, state = library.installed().forward(arguments)
        result = _from_layout(result, launch.layout)
        if sink is not None and "sink" not in arguments:
            result, peak, total = sinks.joined(result, peak, total, sinks.logits(sink, launch.shift)[:, :, queries])
        kernel_pair.save_statistics(stats, peak, total)
        if call.spec.dropout:
            kernel_pair.dropout_state(stats)[: len(state)] = torch.tensor(list(map(int, state)))
        _write_result(out, queries, result, launch.empty)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        if (launch := _prepare(call)) is None:
            return TILED.backward(call, out, stats, grad, into)
        arguments, (queries, keys, _), empty = _arguments(call, launch), launch.sparsity, launch.empty
        q, grad = arguments["query"], grad if empty is None else grad.masked_fill(empty, 0.0)
        rows = q.transpose(1, 2).shape[:3] if launch.layout == "BSND" else q.shape[:-1]
        peak, total = kernel_pair.saved_statistics(stats, (*rows, COPIES), 2)
        arguments |= {"softmax_max": peak, "softmax_sum": total}
        for name, x in (("dy", grad), ("attention_in", out)):
            arguments[name] = _to_layout(x, queries, q.size(-1), launch.layout)
        state = kernel_pair.dropout_state(stats).cpu() if call.spec.dropout else None
        dq, dk, dv = (_from_layout(x, launch.layout) for x in library.installed().backward(arguments, state))
        _write_result(into.q, queries, dq if launch.gain == 1 else dq * launch.gain, launch.blind)
        _write_result(into.k, keys, dk, None)
        _write_result(into.v, keys, dv, None)
        if call.operands.sink is not None and into.sink is not None:
            sink = sinks.logits(call.operands.sink, launch.shift)[:, :, queries]
            dsink = sinks.gradient(out[:, :, queries], grad[:, :, queries], peak, total, sink)
            _write_result(into.sink[..., None], queries, dsink, None)


def _dense_summaries(spec: AttentionSpec, form: ScoreForm, operands: Operands) -> list[Tensor]:
    """The peaks, the filled rows, whether gradients need `tiled`, the mask, and the bias if there is one."""
    dense, (batch, heads, queries, _) = dense_bias.build_dense_bias(spec, form, operands), operands.extents
    inexact = torch.zeros((), dtype=torch.bool, device="cpu")
    if dense_bias.may_add_fills(form) and trains(operands):
        inexact = ((dense.peak <= masks.HIGHEST_FILL) & ~dense.empty).any().cpu()
    hidden = dense.bias < 0 if dense_bias.only_masks(form) else dense.hidden
    hidden = hidden.expand(batch if dense_bias.logit_without_score(spec).uses(HEAD) else -1, -1, queries, -1)
    summaries = [dense.peak, dense.filled, inexact, hidden.contiguous()]
    if not dense_bias.only_masks(form):
        bias = dense.bias.clamp(min=max(masks.VOID, torch.finfo(operands.q.dtype).min)).to(operands.q.dtype)
        summaries.append(bias.expand(-1, heads, queries, -1).contiguous())
    return summaries


def _prepare(call: Call) -> _Launch | None:
    """None leaves this call to `tiled`."""
    spec, operands, form, summaries = call.spec, call.operands, accepted_score_form(call.spec), call.summaries
    if not _fits(operands):
        return None
    if spec.jagged:
        check_offsets(call, summaries)
        found = sparsity.of_packed(spec, operands, *summaries)
        return found and _Launch(found, "TND")
    heads_last = operands.q.stride(1) < operands.q.stride(2)
    layout = "BSND" if heads_last and not library.installed().is_capturing() else "BNSD"  # a graph takes only that
    if _is_sparse(spec, form):
        prefix = sparsity.read_prefix(spec.mask)
        found = (
            sparsity.of_prefix(prefix[0], summaries[0], operands) if prefix else sparsity.of_band(spec.mask, operands)
        )
        if found:
            return _Launch(found, layout)
        summaries = _dense_summaries(spec, form, operands)
    peak, filled, inexact, hidden, *bias = summaries
    if inexact:
        return None
    found = sparsity.full(hidden)
    if bias and form.keep is TRUE and is_band(spec.mask):
        found = sparsity.of_band(spec.mask, operands) or found
    if bias:
        found.arguments["pse"] = bias[0][:, :, found.queries, found.keys].contiguous()
    blind = dense_bias.rows_that_ignore_their_query(spec, form, peak, filled, *operands[:2])
    return _Launch(found, layout, form.scale if bias else 1.0, blind, peak)


def _arguments(call: Call, launch: _Launch) -> dict[str, Any]:
    (q, k, v), (queries, keys, mask), form = call.operands[:3], launch.sparsity, accepted_score_form(call.spec)
    q = q if launch.blind is None else q.masked_fill(launch.blind, 0.0)
    q, dim = q if launch.gain == 1 else q * launch.gain, max(q.size(3), v.size(3))
    parts = {"query": (q, queries), "key": (k, keys), "value": (v, keys)}
    settings = {"head_num": q.size(1), "input_layout": launch.layout, "keep_prob": 1 - call.spec.dropout}
    tensors = {name: _to_layout(*part, dim, launch.layout) for name, part in parts.items()}
    sink = call.operands.sink
    if sink is not None and launch.shift is None and is_one_for_each_head(sink) and library.installed().has_sinks:
        tensors["sink"] = sinks.logits(sink[0, :, 0])[:, 0]
    return {**tensors, **settings, "scale": form.scale / launch.gain, **mask}


def _to_layout(x: Tensor, part: TokenIndex, dim: int, layout: str) -> Tensor:
    x = kernel_pair.read_tokens(x, part, dim)
    return (x if layout == "BNSD" else x.transpose(1, 2) if layout == "BSND" else x[0].transpose(0, 1)).contiguous()


def _from_layout(x: Tensor, layout: str) -> Tensor:
    return x if layout == "BNSD" else (x if layout == "BSND" else x[None]).transpose(1, 2)


def _write_result(into: Tensor, part: TokenIndex, x: Tensor, zeros: Tensor | None) -> None:
    kernel_pair.write_tokens(into, part, x)
    if zeros is not None:
        into.masked_fill_(zeros, 0.0)
