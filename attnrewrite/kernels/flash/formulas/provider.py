"""Which specs FlashAttention 4 takes as formulas, and its two calls."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from ....runtime.calls import Call, Gradients
from ....runtime.constant_cache import made_once
from ....runtime.provider import Offer, Rank, Refusal, Target, has_backward, learned_slots, too_long
from ....spec import AttentionSpec, Operands, masks
from ....spec import algebra as al
from ....spec.expr import SCORE, TRUE
from ....spec.linear import MAX_EXTENT
from ...adapters import kernel_pair
from ...adapters.bands import Window, is_band, trim_to_window
from ...adapters.kernel_pair import ALL_TOKENS
from ...adapters.limits import beyond_flash_backward, beyond_the_grid
from ...adapters.score_form import CANNOT_TRAIN_WITH_NAN_ROWS
from ...adapters.sinks import is_one_for_each_head
from ...triton.device import cdiv
from ..provider import MAX_DIM, write_result
from ..versions import DATA_CENTRE_BLACKWELL, Version4
from . import redo
from .blocks import BlockLists, BlockSize, block_lists, block_size, warn_if_unmapped
from .form import form_of, may_fail_at_zero
from .mods import mods_for

MODS = "score_mod", "mask_mod", "aux_tensors", "block_sparse_tensors", "config"
ROWS_OF_A_TILE = 128


class Formulas(Version4):
    """`Call.summaries` holds the `BlockLists` by query and, in training, by key, unless the call itself makes them."""

    calls: ClassVar = {"_flash_attn_fwd": (*MODS, "learnable_sink"), "_flash_attn_bwd": (*MODS, "score_mod_bwd")}

    @property
    def key(self) -> str:
        return f"{self.variant}/formulas"

    def needs_its_name(self, target: Target) -> bool:
        return target.major not in DATA_CENTRE_BLACKWELL

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if operands.q.dtype == torch.float32 or target.major not in (9, *DATA_CENTRE_BLACKWELL):
            return Refusal("it runs formulas only in half precision, on Hopper and on Blackwell for data centres")
        if refusal := _beyond_its_formulas(spec, operands, target):
            return refusal
        if max(self._dims(operands)) > MAX_DIM:
            return Refusal(f"it takes head sizes of up to {MAX_DIM}")
        refusal = self.refusal(spec, operands, has_backward(operands), target) or too_long(spec, operands)
        if refusal := refusal or beyond_the_grid(spec, operands) or beyond_flash_backward(spec, operands):
            return refusal
        keep = form_of(spec).keep
        skipping = "" if keep is TRUE else f"; skips tiles by {'the band' if is_band(keep) else 'a tile map'}"
        rank = Rank.GENERAL if target.is_hopper else Rank.VENDOR
        return Offer(rank, f"{self.title} is compiled with these formulas{skipping}", skips=bool(skipping))

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        if is_band(keep := form_of(spec).keep) or masks.is_fixed(spec):
            return []
        sides = (False, True) if has_backward(operands) else (False,)
        return [x for by_key in sides for x in block_lists(keep, operands, self._block_size(operands), by_key)]

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        form, sink = form_of(call.spec), call.operands.sink
        options, (q, k, v) = self._arguments(call, backward=False), self._inputs(call, ALL_TOKENS, ALL_TOKENS)
        if sink is not None:
            options["learnable_sink"] = sink.detach()[0, :, 0].float().clone(memory_format=torch.contiguous_format)
        if ROWS_OF_A_TILE % (q.size(2) // k.size(2)):  # packing such a group into the rows of sparse tiles can fault
            options["pack_gqa"] = False
        with torch.cuda.device(q.get_device()):
            result, lse, *_ = self.interface._flash_attn_fwd(q, k, v, return_lse=True, **options)
        kernel_pair.save_statistics(stats, lse)
        write_result(call, 0, out, ALL_TOKENS, result)
        if form.is_clamped or form.masks_fills:
            redo.redo_output(call, lse, out)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        options, tensors = self._arguments(call, backward=True), self._inputs(call, ALL_TOKENS, ALL_TOKENS, out, grad)
        lse = kernel_pair.saved_statistics(stats, out.shape[:3], 1)[0]
        with torch.cuda.device(out.get_device()):  # the logsumexp includes the sink, so the kernel needs none
            grads = self.interface._flash_attn_bwd(*tensors, lse, **options)
        for side, target, result in zip((0, 1, 1), into[:3], grads, strict=True):
            write_result(call, side, target, ALL_TOKENS, result)
        if into.sink is not None and (sink := call.operands.sink) is not None:  # the kernel would sum it over the rows
            weights = (sink - lse).exp_().masked_fill_(lse == -math.inf, 0.0)
            into.sink.copy_(out.float().mul_(grad).sum(-1).mul_(weights).neg_())
        redo.redo_gradients(call, lse, grad, into)

    def _arguments(self, call: Call, backward: bool) -> dict[str, Any]:
        if max(map(abs, (*call.operands.extents, *call.operands.sizes))) > MAX_EXTENT:
            raise ValueError(f"attnrewrite's formulas for {self.title} take axes of up to {MAX_EXTENT:,}")
        window = _as_window(call)
        mods = mods_for(call.spec, call.operands, with_mask=window is None)
        options: dict[str, Any] = {"softmax_scale": form_of(call.spec).scale, "aux_tensors": mods.tensors}
        options |= {"score_mod": mods.score, "mask_mod": mods.mask}
        if backward:
            options |= {"score_mod_bwd": mods.score_backward}
            options |= {"deterministic": torch.are_deterministic_algorithms_enabled()}
        if window is not None:
            options |= {"causal": window.is_causal, "window_size_left": window.left, "window_size_right": window.right}
        elif not options.get("deterministic"):
            options |= {"block_sparse_tensors": self._sparsity(call, by_key=backward)}
        return options

    def _block_size(self, operands: Operands) -> BlockSize:
        return block_size(Target.of(operands.q.device).is_hopper, self._dims(operands)[0])

    def _sparsity(self, call: Call, by_key: bool) -> Any:
        spec, operands, device = call.spec, call.operands, call.operands.q.device
        keep, size = form_of(spec).keep, self._block_size(operands)

        def make() -> BlockLists:
            return block_lists(keep, operands._replace(tensors=[x.detach() for x in operands.tensors]), size, by_key)

        if shared := call.summaries[2 * by_key :][:2]:
            lists = BlockLists(*shared)
        elif masks.is_fixed(spec):
            lists = made_once((self.key, spec, operands.extents, size, by_key), device, make)
        else:
            lists = make()
        warn_if_unmapped(keep, device)
        blocks = [cdiv(length, side) for length, side in zip(operands.extents[2:], size, strict=True)]
        tensors = lists.as_arguments(*(reversed(blocks) if by_key else blocks))
        return self.interface.BlockSparseTensorsTorch(*tensors, block_size=tuple(size))


def _beyond_its_formulas(spec: AttentionSpec, operands: Operands, target: Target) -> Refusal | None:
    if not spec.softmax or spec.gate is not al.ONE or spec.dropout or not spec.score.uses(SCORE):
        return Refusal("its formulas are for a softmax of the scores, without gates or dropout")
    if spec.jagged:
        return Refusal("its backward pass has no block sparsity for packed sequences, so they get no formulas")
    if learned_slots(operands):
        return Refusal("it gives no gradient for a tensor that a formula reads")
    if operands.sink is not None and not is_one_for_each_head(operands.sink):
        return Refusal("it takes one sink for each head, and not one for each sample or query")
    if not has_backward(operands):
        return None
    if spec.zero_nan_rows:
        return CANNOT_TRAIN_WITH_NAN_ROWS
    if may_fail_at_zero(spec.score):
        return Refusal("its backward pass applies the formula to products of zero, where this one may give NaN")
    if target.deterministic and not is_band(form_of(spec).keep):
        return Refusal("its backward pass over sparse blocks is not deterministic")
    return None


def _as_window(call: Call) -> Window | None:
    """If the mask is one of FlashAttention's own. No token may be cut off for that, as the formulas count them."""
    keep, (queries, keys) = form_of(call.spec).keep, call.operands.extents[2:]
    fit = trim_to_window(keep, call.operands.sizes, queries, keys) if is_band(keep) else None
    return fit[2] if fit and fit[:2] == (slice(0, queries), slice(0, keys)) else None
