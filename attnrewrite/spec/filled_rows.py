"""Whether a softmax can meet a row that holds nothing but finite fills."""

from __future__ import annotations

from . import algebra as al
from .attention import AttentionSpec
from .expr import KEY, MINUS_INF, QUERY, const
from .masks import is_scale_or_cap


def keeps_a_plain_score(spec: AttentionSpec) -> bool:
    """Whether every row provably has a key that is neither masked nor filled, and has no bias.

    A causal mask leaves the first key so, and a window the diagonal.
    """
    logit = al.where(spec.mask, spec.score, MINUS_INF)
    has_diagonal = spec.hints.lengths is not None and spec.hints.lengths[0] <= spec.hints.lengths[1]
    keys = (const(0), QUERY) if has_diagonal else (const(0),)
    return any(is_scale_or_cap(al.substitute(logit, {KEY: key})) for key in keys)
