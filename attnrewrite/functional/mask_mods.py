"""Turns a `mask_mod` into a formula, or failing that into a stored mask."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..spec import linear
from ..spec.evaluate import Block
from ..spec.expr import MAX_DEPTH, Expr
from . import changing, mods
from .changing import Form
from .recording import MaskMod, Recording, Reference, Step
from .steps import MASK_NAMES, Outline, formula_of, outline_of

NAMES = MASK_NAMES


def has_formula(recording: Recording) -> bool:
    integers = [n for n in recording.numbers if not isinstance(n, float | torch.SymFloat)]
    if [n for n in integers if not linear.INT64[0] <= n <= linear.INT64[1]]:
        return False
    forms = tuple([changing.form_for(n, n).name for n in recording.numbers])
    return _has_formula(recording.steps, recording.result, outline_of(recording), forms)


@torch.compiler.assume_constant_result
def _has_formula(steps: tuple[Step, ...], result: Reference, outline: Outline, forms: tuple[str, ...]) -> bool:
    return _has_small_formula(steps, result, outline, forms)


@lru_cache(maxsize=256)
def _has_small_formula(steps: tuple[Step, ...], result: Reference, outline: Outline, forms: tuple[str, ...]) -> bool:
    """Whether the formula fits in a spec, with each number passed as a constant, a size or a tensor as named."""
    ranks = tuple(rank for _, rank in outline)
    numbers = tuple(changing.leaf(Form[form], sum(ranks) + n, len(ranks) + n) for n, form in enumerate(forms))
    formula = formula_of(steps, result, outline, numbers, False, MAX_DEPTH)
    return isinstance(formula, Expr) and mods.fits_in_a_spec(mods.within_bounds(formula, frozenset(), ranks)[0])


def mask_of(
    recording: Recording, extents: Sequence[int], offsets: list[Tensor], device: torch.device, compiled: bool
) -> mods.Bound:
    formula, tensors, sizes = mods.bind(recording, extents, offsets, device, compiled)
    if mods.fits_in_a_spec(formula):
        return formula, tensors, sizes
    values = Block.whole(extents, tensors, sizes, device)(formula)  # its numbers made it longer than expected
    return mods.load_of(values), [values], []


def _within_sequences(mask_mod: MaskMod, offsets: list[Tensor]) -> MaskMod:
    """Clamps the positions, so that `mask_mod` never sees a token past the end of its sequence."""
    queries, keys = offsets[0].diff(), offsets[-1].diff()
    scores = queries.minimum(keys)
    stand_ins = torch.where(scores > 0, torch.arange(len(scores), device=scores.device), scores.argmax())

    def clamped(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        b = stand_ins[b]
        return mask_mod(b, h, i.minimum(queries[b] - 1), j.minimum(keys[b] - 1))

    return clamped


def stored(mask_mod: MaskMod, extents: Sequence[int], offsets: list[Tensor], device: torch.device) -> Tensor:
    """The value of `mask_mod` for every pair, with size 1 along the axes that it does not depend on."""
    mask_mod = _within_sequences(mask_mod, offsets) if offsets else mask_mod
    for axis in reversed(range(4)):
        mask_mod = torch.vmap(mask_mod, tuple([0 if n == axis else None for n in range(4)]))
    mask = mask_mod(*[torch.arange(n, device=device) for n in extents])
    if mask.dtype != torch.bool or mask.ndim != 4:
        raise TypeError(f"mask_mod must return one boolean for each pair, not {mask.dtype} of {tuple(mask.shape[4:])}")
    return mask[tuple([slice(1 if step == 0 else None) for step in mask.stride()])]
