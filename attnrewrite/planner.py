"""Picks a kernel for a spec on a target, and says why."""

from __future__ import annotations

from dataclasses import dataclass

from .kernels import PROVIDERS, Offer, Provider, Rank, Target
from .options import Options
from .spec import AttentionSpec, Operands


@dataclass(frozen=True)
class Plan:
    provider: Provider | None  # None leaves the site alone
    reason: str
    alternatives: dict[str, str]  # why each other kernel was not taken


def plan(spec: AttentionSpec, operands: Operands, target: Target, options: Options) -> Plan:
    """Kernels named in `options.kernel` are tried in that order; without it, the best rank wins."""
    offers: dict[str, Offer] = {}
    others: dict[str, str] = {}
    for name, provider in PROVIDERS.items():
        if name in options.exclude or (options.kernel and name not in options.kernel):
            others[name] = "ruled out by the options"
        elif isinstance(verdict := provider.assess(spec, operands, target), Offer):
            offers[name] = verdict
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


def _listing(reasons: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
