"""Which kernels can run a site in forward mode, or under `torch.func`, and where that pays."""

from __future__ import annotations

import math

from ..compat.symbols import hint
from ..kernels import TILED, Offer, Provider, Rank, Refusal, Target
from ..runtime.calls import Route
from ..runtime.derivatives.batching import runs_one_by_one
from ..runtime.derivatives.request import Request
from ..runtime.provider import TOO_MANY_SCORES
from ..spec import AttentionSpec, Operands
from ..spec.evaluate import padded_extents

LEAST_SCORES, LEAST_SCORES_ON_CPU = 2**26, 2**22  # in one call. With fewer, the host's time for it would count


def refusal(provider: Provider, spec: AttentionSpec, operands: Operands, target: Target) -> Refusal | None:
    """Which derivatives will be taken is not known yet. So a kernel is asked for a second one, for all it could be."""
    if not target.transformed:
        return None
    if not provider.takes_transforms or spec.pages or operands.unrounded:
        return Refusal("it does not run in forward mode, or under torch.func")
    if not target.differentiated:
        return None
    request = Request.of(Route(spec, provider.key), operands, None)
    wanted = [n for n, x in enumerate(request.variables) if x is not None and x.requires_grad]
    return provider.refuses(request._replace(directions=[dict.fromkeys(wanted)], wanted=wanted))


def no_gain(provider: Provider, offer: Offer, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | None:
    """For an offer that was made for the ordinary passes."""
    scores = math.prod(map(hint, padded_extents(spec, operands))) * (1 if runs_one_by_one(spec) else target.samples)
    if scores >= TOO_MANY_SCORES:
        return None
    if scores < (LEAST_SCORES_ON_CPU if target.device == "cpu" else LEAST_SCORES):
        return Offer(Rank.NO_GAIN, f"{scores:,} scores are too few for a call under a transform to pay")
    if provider is TILED and offer.rank is not Rank.TAILORED:
        return Offer(Rank.NO_GAIN, "under a transform, it is faster than compiled code only on a narrow band")
    if provider is not TILED and target.differentiated and operands.q.itemsize > 2:
        return Offer(Rank.NO_GAIN, "its tangents are not measured to be faster in float32")
    return None
