"""Picks a kernel for a spec on a target, and says why."""

from __future__ import annotations

import math
from dataclasses import dataclass

from . import private
from .kernels import PROVIDERS, Offer, Provider, Rank, Target
from .options import Options
from .spec import AttentionSpec, Operands, Original
from .spec.evaluate import padded_extents

# Below these, an SDPA call is over before a kernel of ours is launched.
UPGRADE_SCORES, UPGRADE_SCORES_ON_CPU = 2**26, 2**22
UPGRADE_QUERIES = 64


@dataclass(frozen=True)
class Plan:
    provider: Provider | None  # None leaves the site alone
    reason: str
    alternatives: dict[str, str]  # why each other kernel was not taken


def plan(
    spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original = "matrix"
) -> Plan:
    """Kernels named in `options.kernel` are tried in that order; without it, the best rank wins."""
    offers: dict[str, Offer] = {}
    others: dict[str, str] = {}
    for name, provider in PROVIDERS.items():
        if name in options.exclude or (options.kernel and name not in options.kernel):
            others[name] = "ruled out by the options"
        elif spec.jagged and not provider.takes_jagged:
            others[name] = "it would need the sequences padded"
        elif isinstance(verdict := provider.assess(spec, operands, target), Offer):
            offers[name] = _beside(original, verdict, spec, operands, target)
        else:
            others[name] = verdict.reason
    ranked = sorted(offers, key=lambda name: options.kernel.index(name) if options.kernel else offers[name].rank)
    if not ranked:
        return Plan(None, f"no kernel can run it ({_listing(others)})", others)
    best, offer = ranked[0], offers[ranked[0]]
    if offer.rank is Rank.NO_GAIN and not (options.force or options.kernel):
        others |= {name: offers[name].reason for name in ranked}
        return Plan(None, f"no gain expected ({_listing(others)}); the option `force` rewrites it anyway", others)
    others |= {name: f"ranked after {best}: {offers[name].reason}" for name in ranked[1:]}
    requested = "named in the option `kernel`" if options.kernel else "forced"
    return Plan(
        PROVIDERS[best], f"{requested}, though {offer.reason}" if offer.rank is Rank.NO_GAIN else offer.reason, others
    )


def _beside(original: Original, offer: Offer, spec: AttentionSpec, operands: Operands, target: Target) -> Offer:
    """Code that holds no score matrix gains only from a kernel that skips what is masked."""
    if original == "matrix" or offer.rank is Rank.NO_GAIN:
        return offer
    if not offer.skips:
        return Offer(Rank.NO_GAIN, "it is not known to skip enough of this mask")
    if original == "tiny windows" and target.device == "cpu":
        return Offer(Rank.NO_GAIN, "copying so few keys is cheaper than its blocks")
    extents = [private.hint(n) for n in padded_extents(spec, operands)]
    least = UPGRADE_SCORES_ON_CPU if target.device == "cpu" else UPGRADE_SCORES
    if original == "sdpa" and (math.prod(extents) < least or extents[2] < UPGRADE_QUERIES):
        return Offer(Rank.NO_GAIN, "the call is too small for skipped tiles to pay")
    return offer


def _listing(reasons: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
