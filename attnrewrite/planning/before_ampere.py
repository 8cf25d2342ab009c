"""Where a kernel is not expected to beat plain code on an NVIDIA GPU before Ampere, such as a T4 or a V100.

SDPA's efficient kernel is the only general one there, and there are no estimates. It gains by storing no scores, so
these rules name the sites where that saves little, or where something else costs as much. None was measured there.
"""

from __future__ import annotations

import math

from ..compat.symbols import hint
from ..kernels import Offer, Provider, Rank
from ..kernels.adapters import dense_bias
from ..kernels.adapters.score_form import accepted_score_form
from ..kernels.sdpa.stock import needs_bias
from ..runtime.provider import trains, typical_length
from ..spec import AttentionSpec, Operands
from ..spec.expr import QUERY
from ..spec.pairs import extents_of
from . import costs

FEW_QUERIES = 16  # half of the kernel's smallest block of rows
LEAST_SCORES_WITH_A_BIAS, LEAST_SCORES_TO_TRAIN = 2**22, 2**24
WIDEST_TO_TRAIN = 128


def no_gain(provider: Provider, spec: AttentionSpec, operands: Operands) -> Offer | None:
    """Scores that may be too many to keep are always worth fusing."""
    reason = _doubt(spec, operands) if provider.variant == "efficient" else None
    return Offer(Rank.NO_GAIN, reason) if reason and costs.fits_in_memory(operands) else None


def _doubt(spec: AttentionSpec, operands: Operands) -> str | None:
    batch, heads, *lengths = operands.extents
    queries, keys = map(typical_length, lengths)
    scores = math.prod((hint(batch), hint(heads), queries, keys))
    if queries <= FEW_QUERIES:
        return "with so few queries the scores are small beside the keys, and its blocks are mostly empty"
    if trains(operands) and max(hint(x.size(3)) for x in (operands.q, operands.v)) > WIDEST_TO_TRAIN:
        return f"its backward pass is slower than plain products with heads over {WIDEST_TO_TRAIN}"
    if trains(operands) and scores < LEAST_SCORES_TO_TRAIN:
        return "the site is too small to pay for its backward pass, which waits for this GPU to check for huge scores"
    if not needs_bias(spec, accepted_score_form(spec)):
        return None
    if scores < LEAST_SCORES_WITH_A_BIAS:
        return "the site is too small to pay for building its mask as a bias"
    bias = dense_bias.logit_without_score(spec)
    matrices = math.prod(map(hint, extents_of(bias, operands.extents)[:2]))
    if bias.uses(QUERY) and matrices == hint(batch) * hint(heads):
        return "it would build a bias as large as the scores"
    return None
