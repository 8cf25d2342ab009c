"""Picks a kernel for a spec on a target, and says why."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..compat.symbols import hint
from ..kernels import KERNELS, PROVIDERS, TILED, Offer, Provider, Rank, Refusal, Target
from ..runtime import faults
from ..spec import AttentionSpec, Operands, Original
from ..spec.evaluate import padded_extents
from .options import Options

# Below these, an SDPA call is over before a kernel of ours is launched.
UPGRADE_SCORES, UPGRADE_SCORES_ON_CPU = 2**26, 2**22
UPGRADE_QUERIES = 64
SMALL_CALL = Offer(Rank.NO_GAIN, "the call is too small for skipped tiles to pay")


@dataclass(frozen=True)
class Plan:
    provider: Provider | None  # None leaves the site alone
    kernel: str | None  # the name that the provider was chosen by
    reason: str
    alternatives: dict[str, str]  # why each other kernel was not taken
    advice: str | None = None  # for a site that is left alone
    fallbacks: tuple[str, ...] = ()  # see `Target`


@dataclass(frozen=True)
class _Request:
    spec: AttentionSpec
    operands: Operands
    target: Target
    options: Options
    original: Original
    with_lse: bool


def plan(
    spec: AttentionSpec,
    operands: Operands,
    target: Target,
    options: Options,
    original: Original = "matrix",
    with_lse: bool = False,
) -> Plan:
    """Kernels named in `options.kernel` are tried in that order; without it, the best rank wins."""
    request, others = _Request(spec, operands, target, options, original, with_lse), dict[str, str]()
    found = {name: _best_variant(name, request, others) for name in options.kernel or KERNELS}
    offers = {name: pair[1] for name, pair in found.items() if pair}
    ranked = list(offers) if options.kernel else sorted(offers, key=lambda name: offers[name].rank)
    ruled_out = {name: f"ruled out by {options.pinned_by}" for name in KERNELS if name not in found}
    if not ranked:
        advice = "name other kernels, or none" if options.kernel or options.exclude else None
        subject = f"no kernel named in {options.pinned_by}" if options.kernel else "no kernel"
        return Plan(None, None, f"{subject} can run it ({_listing(others)})", others | ruled_out, advice)
    best = ranked[0]
    provider, offer = found[best]  # type: ignore[misc]
    if offer.rank is Rank.NO_GAIN and not (options.force or options.kernel):
        others = {name: offers[name].reason for name in ranked} | others
        advice = "the option `force` rewrites it anyway"
        here = {name for x in PROVIDERS if x.runs_on(target.device) for name in (x.name, x.variant)}
        for_this_device = {name: why for name, why in others.items() if name in here}
        return Plan(None, None, f"no gain expected ({_listing(for_this_device)}); {advice}", others, advice)
    others |= {name: f"ranked after {best}: {offers[name].reason}" for name in ranked[1:]}
    ruled_out.pop(provider.name, None)
    requested = f"named in {options.pinned_by}" if options.kernel else "forced"
    reason = f"{requested}, though {offer.reason}" if offer.rank is Rank.NO_GAIN else offer.reason
    worthwhile = [name for name in ranked if options.kernel or offers[name].rank is not Rank.NO_GAIN]
    fallbacks = stand_ins(provider, [found[name][0] for name in worthwhile], options)  # type: ignore[index]
    return Plan(provider, best, reason, others | ruled_out, fallbacks=fallbacks)


def plan_for_all_ranks(
    spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original
) -> Plan:
    """Whether to rewrite a sharded site. Ranks must agree, so no kernel or pin counts: `tiled` runs anywhere."""
    if original == "sdpa" and not options.force and _is_small_call(spec, operands, target):
        advice = "the option `force` rewrites it anyway"
        return Plan(None, None, f"no gain expected ({SMALL_CALL.reason}); {advice}", {}, advice)
    return Plan(TILED, TILED.name, "the other ranks rewrite it", {})


def stand_ins(chosen: Provider, others: Iterable[Provider], options: Options) -> tuple[str, ...]:
    """`tiled` needs nothing built, so it is the last resort."""
    if options.strict or chosen is TILED:
        return ()
    return tuple(dict.fromkeys(x.key for x in (*others, TILED) if x is not chosen and x.name not in options.exclude))


def _best_variant(name: str, request: _Request, others: dict[str, str]) -> tuple[Provider, Offer] | None:
    """Adds to `others` why the name gives nothing, or else why its earlier variants do not."""
    members = [x for x in PROVIDERS if name == x.variant or (name == x.name and not x.only_by_name)]
    offers, refusals = list[tuple[Provider, Offer]](), dict[Provider, str]()
    for provider in (x for x in members if x.runs_on(request.target.device)):
        if isinstance(verdict := _assess(provider, request), Refusal):
            refusals[provider] = verdict.reason
        else:
            offers.append((provider, verdict))
            if verdict.rank is Rank.VENDOR:
                break
    if offers:
        others |= {x.variant: why for x, why in refusals.items() if x.variant and x.variant != name}
        return min(offers, key=lambda pair: pair[1].rank)
    by_reason = defaultdict(list)
    for provider, why in refusals.items():
        by_reason[why].append(provider.variant)
    named = len(by_reason) > 1 and name in KERNELS
    reasons = [f"for {' and '.join(map(str, who))}, {why}" if named else why for why, who in by_reason.items()]
    others[name] = "; ".join(reasons) or f"it has no kernel for {request.target.device}"
    return None


def _assess(provider: Provider, request: _Request) -> Offer | Refusal:
    if {provider.name, provider.variant} & set(request.options.exclude):
        return Refusal("ruled out by the option `exclude`")
    if request.spec.jagged and not provider.takes_jagged:
        return Refusal("it would need the sequences padded")
    if request.with_lse and not provider.gives_logsumexp:
        return Refusal("it gives no logsumexp with a gradient")
    verdict = provider.assess(request.spec, request.operands, request.target)
    if isinstance(verdict, Offer):
        return _beside_the_original(verdict, request)
    if verdict.fault and request.options.strict:
        raise RuntimeError(f"attnrewrite: the kernel `{provider.name}` fails ({verdict.reason})")
    if verdict.fault:
        faults.warn(f"the kernel `{provider.name}`", "another", verdict.reason)
    return verdict


def _beside_the_original(offer: Offer, request: _Request) -> Offer:
    """Code that holds no score matrix gains only from a kernel that skips what is masked."""
    original = request.original
    if original == "matrix" or offer.rank is Rank.NO_GAIN:
        return offer
    if not offer.skips:
        return Offer(Rank.NO_GAIN, "it is not known to skip enough of this mask")
    if original == "tiny windows" and request.target.device == "cpu":
        return Offer(Rank.NO_GAIN, "copying so few keys is cheaper than its blocks")
    if original == "sdpa" and _is_small_call(request.spec, request.operands, request.target):
        return SMALL_CALL
    return offer


def _is_small_call(spec: AttentionSpec, operands: Operands, target: Target) -> bool:
    extents = [hint(n) for n in padded_extents(spec, operands)]
    least = UPGRADE_SCORES_ON_CPU if target.device == "cpu" else UPGRADE_SCORES
    return math.prod(extents) < least or extents[2] < UPGRADE_QUERIES


def _listing(reasons: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
