"""Runs the documents of a frozen mask as jagged sequences. Blocks then start where a document does, and read no ids."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from statistics import fmean

import torch

from ....runtime.calls import Inputs
from ....runtime.constant_cache import made_once
from ....runtime.plans import Draft
from ....spec import AttentionSpec, Operands, runs
from ..problem import has_wide_heads

# On an H100, shorter documents leave too much of their blocks empty, and longer ones gain more by a map's large tiles.
MIN_LENGTH, MAX_LENGTH = 128, 3072


def takes_runs(spec: AttentionSpec, operands: Operands) -> bool:
    if not spec.hints.runs or operands.sink is not None or has_wide_heads(operands):
        return False
    lengths = [b - a for a, b in pairwise(spec.hints.runs)]
    narrow, around_a_token = max(operands.q.size(3), operands.v.size(3)) <= 64, fmean(lengths, weights=lengths)
    pays = fmean(lengths) >= MIN_LENGTH and (narrow or around_a_token <= MAX_LENGTH)
    return bool(pays and runs.may_have_runs(spec) and operands.q.size(0) == 1)


def runs_as_sequences(draft: Draft, spec: AttentionSpec, inputs: Inputs) -> tuple[AttentionSpec, Inputs]:
    offsets = spec.hints.runs
    make = partial(torch.tensor, offsets, dtype=torch.int32, device=draft.device)
    tensors = [draft.apply(partial(made_once, ("runs", offsets), draft.device, make))]
    return runs.as_sequences(spec), inputs._replace(tensors=tensors, sizes=[])
