"""What all versions of FlashAttention share: which specs they take, and the tensors around a call."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.symbols import hint
from ...compat.tensors import assert_async
from ...runtime.calls import Call, Gradients
from ...runtime.provider import Offer, Rank, Refusal, Target, learned_slots, trains
from ...runtime.seeds import seeded
from ...runtime.speeds import Pace, Speed
from ...spec import AttentionSpec, Operands
from ...spec import algebra as al
from ...spec.evaluate import Block, evaluate_size, offsets_of, padded_extents
from ...spec.expr import TRUE
from ..adapters import kernel_pair
from ..adapters.bands import Window, is_band, packed_window, trim_to_window
from ..adapters.kernel_pair import ALL_TOKENS, KernelPairProvider
from ..adapters.large_scores import CHECKED_BACKWARD, SPLITS, UNREPEATABLE, Redo, can_redo_on_the_device, splits_keys
from ..adapters.limits import beyond_flash_backward, beyond_the_grid
from ..adapters.score_form import CANNOT_TRAIN_WITH_NAN_ROWS, ScoreForm, accepted_score_form, read_softmax_form
from ..tiled import TILED
from ..triton.sm90 import scheme as sm90
from .alibi import read_alibi

MAX_DIM = 256
MANY_QUERIES, MANY_KEYS = 512, 4096
INVALID_OFFSETS = "attnrewrite: the offsets decrease, do not fit the tokens, or give too long a sequence"


class Settings(NamedTuple):
    scale: float
    window: Window
    cap: float
    dropout: float
    slopes: Tensor | None  # float32 [batch, heads]
    on_amd: bool
    packed: dict[str, Any]  # `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`, or nothing


class FlashAttention(KernelPairProvider):
    """`Call.summaries` holds the offsets of queries and keys for packed sequences, and then ALiBi's slopes, if any."""

    name = "flash_attn"
    statistics = 1
    takes_jagged = True
    checks_first_run = True
    title: str
    features: frozenset[str]  # of "a cap", "ALiBi" and "dropout"
    amd_features: frozenset[str] = frozenset()  # those of them that its build for ROCm has
    version: int

    @abstractmethod
    def refusal(self, spec: AttentionSpec, operands: Operands, train: bool, target: Target) -> Refusal | None:
        """Why this version cannot run here, such as a missing package or too old a GPU."""

    @abstractmethod
    def run_forward(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Sequence[Tensor]:
        """The output, the logsumexp and, with dropout, its state. Tensors are heads-last."""

    @abstractmethod
    def run_backward(self, saved: Sequence[Tensor], state: Tensor, settings: Settings) -> Sequence[Tensor]:
        """From the output's gradient, q, k, v, the output and the logsumexp, the gradients of q, k and v."""

    def aligns_top_left(self, target: Target) -> bool:
        """Whether it may. A mask is then passed only with as many queries as keys, where both ways agree."""
        return False

    @property
    def key(self) -> str:
        return str(self.variant)

    def runs_on(self, device: str) -> bool:
        return device == "cuda"

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if operands.q.dtype == torch.float32 or ((target.major or 0) < 8 and not target.is_instinct):
            return Refusal("it needs half precision, and an NVIDIA GPU from sm_80 on or an AMD Instinct from MI200 on")
        if isinstance(form := read_softmax_form(spec, operands, capped=True), Refusal):
            return form
        if form.fill > -math.inf or learned_slots(operands) or not (form.bias is al.ZERO or read_alibi(form.bias)):
            return Refusal("it takes no finite fill, and no bias but ALiBi with fixed slopes, computed in float32")
        if spec.zero_nan_rows and trains(operands):
            return CANNOT_TRAIN_WITH_NAN_ROWS
        used = {"a cap": form.cap, "ALiBi": form.bias is not al.ZERO, "dropout": spec.dropout}
        features = self.amd_features if target.amd else self.features
        if missing := [name for name, value in used.items() if value and name not in features]:
            return Refusal(f"it lacks {' and '.join(missing)}{' on AMD' * bool(target.amd)}")
        if form.cap and spec.dropout:
            return Refusal("it takes no cap together with dropout")
        extents, sizes = ([hint(n) for n in x] for x in (padded_extents(spec, operands), operands.sizes))
        if isinstance(fit := self._find_window(spec, form, target, sizes, *extents[2:]), Refusal):
            return fit
        if max(self._dims(operands)) > MAX_DIM:
            return Refusal(f"it takes head sizes of up to {MAX_DIM}")
        if refusal := self.refusal(spec, operands, trains(operands), target):
            return refusal
        if refusal := beyond_the_grid(spec, operands) or beyond_flash_backward(spec, operands):
            return refusal
        if spec.dropout and trains(operands):
            return UNREPEATABLE
        if self.version == 2 and not (spec.jagged or target.amd) and splits_keys(operands):
            return replace(SPLITS, skips=spec.mask is not TRUE)
        return self._offer(spec, target, form.cap == 0 and fit[2].left is None, *extents[2:])

    def speed(self, spec: AttentionSpec, operands: Operands) -> Speed:
        forward, backward = (Pace(330, 0.8), Pace(200, 2.7)) if self.version == 2 else (Pace(550, 0.5), Pace(320, 1.7))
        return Speed(forward, backward._replace(microseconds=CHECKED_BACKWARD))

    def _offer(self, spec: AttentionSpec, target: Target, simple: bool, queries: int, keys: int) -> Offer:
        """`simple` is dense or causal. On Hopper, the ranks are measured with version 4."""
        skips = spec.mask is not TRUE or bool(spec.jagged)
        if spec.dropout:
            return Offer(Rank.GENERAL, f"{self.title} waits for the GPU to seed its dropout", skips)
        if self.version == 2 and (9, 0) <= (target.capability or (0, 0)) < (12, 0):
            return Offer(Rank.GENERAL, f"{self.title} does not use this GPU's matrix instructions", skips)
        if self.version == 4 and target.major == 12:
            return Offer(Rank.GENERAL, f"{self.title} is not measured to beat version 2 on this GPU", skips)
        suited = simple and queries >= MANY_QUERIES and keys >= MANY_KEYS and not target.lengths_vary
        if target.is_hopper and (sm90.has_gluon() or not suited):  # it beats only our portable scheme
            return Offer(Rank.GENERAL, f"{self.title} is not measured to beat `triton` here", skips)
        return Offer(Rank.VENDOR, f"{self.title} is tuned for this GPU", skips)

    def _dims(self, operands: Operands) -> tuple[int, int]:
        """The head sizes of keys and values, padded."""
        dims = int(operands.q.size(3)), int(operands.v.size(3))
        common = -(-max(dims) // kernel_pair.ALIGNMENT) * kernel_pair.ALIGNMENT
        return dims if self.version > 2 and dims == (192, 128) else (common, common)

    def _find_window(
        self, spec: AttentionSpec, form: ScoreForm, target: Target, sizes: Sequence[int], queries: int, keys: int
    ) -> tuple[slice, slice, Window] | Refusal:
        """The mask as `window_size`, with the slices of queries and keys to pass to the kernel."""
        if spec.jagged:
            if not spec.jagged.is_uncut or spec.jagged.padding is not None:
                return Refusal("it neither cuts sequences off at a padded length, nor counts their padding")
            window = packed_window(spec, sizes, queries, keys)
            fit = None if window is None else (ALL_TOKENS, ALL_TOKENS, window)
        else:
            fit = trim_to_window(spec.mask, sizes, queries, keys) if is_band(spec.mask) else None
        if fit is None:
            return Refusal("the mask is no causal mask or window that it can align to the bottom right")
        (left, right), (first, last, _), end = fit[2], fit[0].indices(queries), fit[1].indices(keys)[1]
        if self.version == 2 and last - first > end and (left is not None if right is None else right >= end):
            return Refusal("it misplaces a window that reaches further right than there are keys")  # its issue 895
        if self.aligns_top_left(target) and last - first != end and fit[2] != Window():
            return Refusal("on AMD it aligns a window to the top left or the bottom right, by the release of PyTorch")
        if alibi := None if form.bias is al.ZERO else read_alibi(form.bias):
            aligned = not spec.jagged or spec.jagged.surplus is al.const(0)
            diagonal = 0 if spec.jagged else end - last
            rises = alibi.centre is None and (right == 0 or last - first == 1)
            if not rises and not (alibi.centre and aligned and evaluate_size(alibi.centre, sizes) == diagonal):
                return Refusal("its ALiBi counts distances from the diagonal that ends in the bottom right corner")
        return fit

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        return bool(spec.dropout)

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        summaries, form = _safe_offsets(spec, operands) if spec.jagged else [], accepted_score_form(spec)
        if form.bias is not al.ZERO and (alibi := read_alibi(form.bias)):
            extents = *padded_extents(spec, operands)[:2], 1, 1
            slopes = Block.whole(extents, operands.tensors, operands.sizes, operands.q.device)(alibi.slope)
            summaries.append(slopes.expand(extents)[..., 0, 0].contiguous())
        return summaries

    def _prepare(self, call: Call) -> tuple[slice, slice, Settings] | None:
        """None if dynamic lengths have made the mask one that it cannot take."""
        spec, form, limits = call.spec, accepted_score_form(call.spec), padded_extents(call.spec, call.operands)[2:]
        target = Target.of(call.operands.q.device)
        if isinstance(fit := self._find_window(spec, form, target, call.operands.sizes, *limits), Refusal):
            return None
        packed: dict[str, Any] = {}
        if spec.jagged:  # with a longest sequence of 1, the kernel would take every sequence to have one query
            packed = {"cu_seqlens_q": call.summaries[0], "cu_seqlens_k": call.summaries[1]}
            packed |= {"max_seqlen_q": max(limits[0], 2), "max_seqlen_k": limits[1]}
        slopes = None if form.bias is al.ZERO else call.summaries[-1].contiguous()
        return fit[0], fit[1], Settings(form.scale, fit[2], form.cap, spec.dropout, slopes, bool(target.amd), packed)

    def _inputs(self, call: Call, queries: slice, keys: slice, *like_out: Tensor) -> list[Tensor]:
        (q, k, v), (dim, value_dim) = call.operands[:3], self._dims(call.operands)
        parts = (q, queries, dim), (k, keys, dim), (v, keys, value_dim), *((x, queries, value_dim) for x in like_out)
        return [kernel_pair.read_tokens(*part).transpose(1, 2)[0 if call.spec.jagged else ALL_TOKENS] for part in parts]

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        if (prepared := self._prepare(call)) is None:
            return TILED.forward(call, out, stats)
        queries, keys, settings = prepared
        q, k, v = self._inputs(call, queries, keys)
        with torch.cuda.device(q.get_device()), seeded(call.seed):  # version 4 launches on the current GPU
            result, lse, *state = self.run_forward(q, k, v, settings)
        kernel_pair.save_statistics(stats, lse)
        if settings.dropout:
            kernel_pair.dropout_state(stats)[:2] = state[0].view(torch.int64)
        write_result(call, 0, out, queries, result)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        if (prepared := self._prepare(call)) is None:
            return TILED.backward(call, out, stats, grad, into)
        queries, keys, settings = prepared
        q, k, v, out, grad = self._inputs(call, queries, keys, out, upstream := grad)
        lse = kernel_pair.saved_statistics(stats, q.transpose(-2, -3).shape[:-1], 1)[0]
        with torch.cuda.device(q.get_device()):
            grads = self.run_backward((grad, q, k, v, out, lse), kernel_pair.dropout_state(stats)[:2], settings)
        for side, target, result in zip((0, 1, 1), into[:3], grads, strict=True):
            write_result(call, side, target, keys if side else queries, result)
        if not settings.dropout:
            lse = lse.nan_to_num(math.nan, 0.0, 0.0)  # rows without keys have an infinite one
            redo = Redo(can_redo_on_the_device(call.spec, call.operands), may_give_way=False)
            redo.if_scores_are_huge(call, lse, upstream, into)


def _safe_offsets(spec: AttentionSpec, operands: Operands) -> list[Tensor]:
    """The kernels trust their offsets. Invalid ones fail an assertion, and become zeros in case a kernel runs first."""
    assert spec.jagged
    sides, valid = offsets_of(spec, operands), []
    counts = operands.extents[2:], padded_extents(spec, operands)[2:]
    for side, offsets, tokens, limit in zip(spec.jagged.sides, sides, *counts, strict=True):
        lengths, spare = offsets.diff(), torch.stack([offsets[0], tokens - offsets[-1]])
        valid += [(lengths >= 0) & (lengths <= limit), spare == 0 if side.tight else spare >= 0]
    sound = torch.cat(valid).all()
    assert_async(sound, INVALID_OFFSETS)
    return [(x * sound).int() for x in sides]


def write_result(call: Call, side: int, into: Tensor, part: slice, result: Tensor) -> None:
    """`side` is 0 for queries and 1 for keys. If the layouts agree, `into` takes over the memory, with no copy."""
    if call.spec.jagged:  # tokens of no sequence were never written
        offsets, tokens = call.summaries[side], torch.arange(into.size(2), device=into.device)
        outside, words = (tokens < offsets[0]) | (tokens >= offsets[-1]), result.view(torch.int64)  # for wide stores
        words.masked_fill_(outside[:, None, None], 0)
        result = result[None]
    result = result.transpose(1, 2)
    if result.shape == into.shape and result.storage_offset() == 0 and _used_strides(result) == _used_strides(into):
        into.set_(result.untyped_storage(), 0, into.shape, into.stride())
    else:
        kernel_pair.write_tokens(into, part, result)


def _used_strides(x: Tensor) -> list[int]:
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
