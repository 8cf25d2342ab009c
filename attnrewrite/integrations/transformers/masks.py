"""The mask that a model gets: eager's additive one, kept as a formula until something reads its elements.

Models slice masks, add to them, and pass them to attention code of their own, so nothing but a tensor would do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from ...compat.deferred import Deferred, Recipe
from ...compat.ordinary import is_ordinary
from ...functional import mask_mods
from ...functional.recording import Recorder
from ...spec import algebra as al
from ...spec.evaluate import Block
from ...spec.expr import HEAD, Expr, const


class Formula(NamedTuple):
    keeps: Expr
    tensors: list[Tensor]
    sizes: list[int]
    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: torch.device


class _OnOneDevice(torch.overrides.TorchFunctionMode):
    """Hides each `x.to(device)` that moves nothing. transformers puts one around every part of a mask."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stays = function is Tensor.to and not kwargs and len(args) == 2 and isinstance(args[1], torch.device)
        return args[0] if stays and args[1] == args[0].device else function(*args, **kwargs or {})


def make_mask(**given: Any) -> Tensor | None:
    """Takes the arguments of `eager_mask`, and gives its values."""
    if is_tracing() or given["q_length"] <= 1:  # a compiler reads the formula itself, and one row is small
        return eager_mask(**given)
    if given.get("allow_is_bidirectional_skip") and eager_mask(**given | {"q_length": 1}) is None:
        return None
    if formula := _formula(**given):
        return Deferred(Recipe(formula, _elements), formula.shape, formula.dtype, formula.device)
    return eager_mask(**given)


def _formula(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> Formula | None:
    shape, example = (batch_size, 1, q_length, kv_length), torch.empty(0, device=device)
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if 0 in shape or not dtype.is_floating_point or not is_ordinary(example):
        return None
    if padding is not None:
        if not is_ordinary(padding) or (padding.ndim, padding.size(0), padding.dtype) != (2, batch_size, torch.bool):
            return None
        padding = padding[:, kv_offset : kv_offset + kv_length]
        padding = None if padding.all() else padding
    first_query = q_offset.reshape(()) if isinstance(q_offset, Tensor) else q_offset or None

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        with _OnOneDevice():
            keeps = mask_function(
                b, h, i if first_query is None else i + first_query, j + kv_offset if kv_offset else j
            )
        return keeps if padding is None else keeps & padding[b, j]

    recording = Recorder(example.device, mask_mods.NAMES).record(mask_mod)
    if recording is None or not all(map(is_ordinary, recording.tensors)) or not mask_mods.has_formula(recording):
        return None
    keeps, tensors, sizes = mask_mods.mask_of(recording, shape, [], example.device, False)
    tensors = [x.clone() for x in tensors]  # a static cache advances its offset in place, before the attention runs
    return Formula(al.substitute(keeps, {HEAD: const(0)}), tensors, sizes, shape, dtype, example.device)


def _elements(formula: Formula) -> Tensor:
    keeps = Block.whole(formula.shape, formula.tensors, formula.sizes, formula.device)(formula.keeps)
    return additive(torch.as_tensor(keeps, device=formula.device).expand(formula.shape), formula.dtype).contiguous()


def additive(keeps: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(keeps, torch.zeros((), dtype=dtype, device=keeps.device), torch.finfo(dtype).min)
