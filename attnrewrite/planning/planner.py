"""Picks a kernel for a spec on a target, and says why."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from ..compat.symbols import hint
from ..compat.unbacked import depends_on_data
from ..kernels import KERNELS, PROVIDERS, SCAN, TILED, Offer, Provider, Rank, Refusal, Target
from ..kernels.common import processor
from ..runtime import faults
from ..runtime.provider import TOO_MANY_SCORES, typical_length
from ..spec import AttentionSpec, Operands, Original
from ..spec.evaluate import padded_extents
from ..spec.products import holds_products
from . import before_ampere, costs, transforms
from .options import Options

# Below these, an SDPA call is over before a kernel of ours is launched.
UPGRADE_SCORES, UPGRADE_SCORES_ON_CPU = 2**26, 2**22
UPGRADE_QUERIES = 64
FEW_KEYS = 128
# Ratios of the estimates in `costs.py`
OUTRUN = 1.25  # a kernel that is this much slower than another loses its rank
LEAST_GAIN = 1.2  # as an estimate is often off by a quarter
# Features of each score that further calls may multiply again, before that costs more than storing the score
REPEATED_FEATURES, REPEATED_FEATURES_ON_CPU = 128, 64
SMALL_CALL = Offer(Rank.NO_GAIN, "the call is too small for skipped tiles to pay")
SKIPS_TOO_LITTLE = Offer(Rank.NO_GAIN, "it is not known to skip enough of this mask")
NOT_FASTER = Offer(Rank.NO_GAIN, "it is not measured to beat PyTorch's own choice on such a call")
SAVES_NOTHING = Offer(Rank.NO_GAIN, "it only saves memory, and the code as written holds no scores")
SPREADS_NAN = Offer(Rank.NO_GAIN, "it would let a NaN reach queries whose windows do not hold it")
TOO_SLOW = "it is estimated to be only"
USE_FORCE = "the option `force` rewrites it anyway"
ALLOW_OTHERS = "allow other kernels"
ALLOW_OTHERS_AND_FORCE = f"{ALLOW_OTHERS}, and set the option `force` if no gain is then expected"
Chosen = TypeVar("Chosen", covariant=True)


@dataclass(frozen=True)
class Plan(Generic[Chosen]):
    provider: Chosen | None  # None leaves the site alone
    kernel: str | None  # the name that the provider was chosen by
    reason: str
    alternatives: dict[str, str]  # why each other kernel was not taken
    advice: str | None = None  # for a site that is left alone
    fallbacks: tuple[str, ...] = ()  # see `Target`
    seconds: float | None = None  # the estimate for the kernel
    held_bytes: int = 0  # see `Provider.held_bytes`


@dataclass(frozen=True)
class _Request:
    spec: AttentionSpec
    operands: Operands
    target: Target
    options: Options
    original: Original
    with_lse: bool
    work: costs.Work | None  # only where times are estimated


class _Bid(NamedTuple):
    provider: Provider
    offer: Offer
    seconds: float | None = None

    @property
    def lost_by_estimate(self) -> bool:
        return self.offer.reason.startswith(TOO_SLOW)


def plan(
    spec: AttentionSpec,
    operands: Operands,
    target: Target,
    options: Options,
    original: Original = "matrix",
    with_lse: bool = False,
) -> Plan[Provider]:
    """Kernels named in `options.kernel` are tried in that order; without it, the best rank wins."""
    has_estimates = target.is_hopper and not (spec.jagged or spec.pages or target.lengths_vary)
    work = costs.Work.of(spec, operands, original) if has_estimates else None
    request, others = _Request(spec, operands, target, options, original, with_lse, work), dict[str, str]()
    asked = options.kernel or KERNELS
    bids = {name: bid for name in asked if (bid := _best_variant(name, request, others))}
    if not options.kernel:
        bids = _in_order(bids, spec)
    ruled_out = {name: f"ruled out by {options.pinned_by}" for name in KERNELS if name not in asked}
    if not bids:
        return _refused(request, others, ruled_out)
    best, (provider, offer, seconds) = next(iter(bids.items()))
    if offer.rank is Rank.NO_GAIN and not options.insists:
        others = {name: bid.offer.reason for name, bid in bids.items()} | others
        closest = _closest(bids, target)
        return Plan(None, None, f"no gain expected ({closest}: {others[closest]}); {USE_FORCE}", others, USE_FORCE)
    others |= {name: f"ranked after {best}: {bid.offer.reason}" for name, bid in bids.items() if name != best}
    ruled_out.pop(provider.name, None)
    requested = f"named in {options.pinned_by}" if options.kernel else "forced"
    reason = f"{requested}, though {offer.reason}" if offer.rank is Rank.NO_GAIN else offer.reason
    if offer.rank is not Rank.NO_GAIN and (gain := _gain(request, seconds)):
        reason += f"; estimated to be {gain:.1f} times as fast as the code as written"
        reason += "" if spec.hints.lengths or not work else f", at {work.queries:,} queries and {work.keys:,} keys"
    worthwhile = [bid.provider for bid in bids.values() if options.kernel or bid.offer.rank is not Rank.NO_GAIN]
    fallbacks, held = stand_ins(provider, worthwhile, options), held_by(provider, spec, operands)
    return Plan(provider, best, reason, others | ruled_out, None, fallbacks, seconds, held)


def held_by(provider: Provider, spec: AttentionSpec, operands: Operands) -> int:
    """Nothing is counted at sizes that depend on data."""
    return 0 if any(map(depends_on_data, padded_extents(spec, operands))) else provider.held_bytes(spec, operands)


def _closest(bids: dict[str, _Bid], target: Target) -> str:
    """The kernel whose verdict says most about why none gains. That of `tiled` only says that it is slow."""
    if target.is_before_ampere:
        return SCAN.name if SCAN.name in bids else _most_general(target)
    rivals = {name: bid for name, bid in bids.items() if name != TILED.name}
    estimated = {name: bid.seconds for name, bid in rivals.items() if bid.seconds and bid.lost_by_estimate}
    if estimated:
        return min(estimated, key=estimated.__getitem__)
    first = next(iter(rivals), general := _most_general(target))
    return general if general in rivals and rivals[first].offer is SKIPS_TOO_LITTLE else first


def _most_general(target: Target) -> str:
    if target.is_before_ampere:
        return "sdpa"
    if target.differentiated and target.device != "cuda":
        return TILED.name
    return {"cuda": "triton", "cpu": "cpp", "npu": "npu"}.get(target.device, TILED.name)


def _refused(request: _Request, refusals: dict[str, str], ruled_out: dict[str, str]) -> Plan[Provider]:
    """It gives the refusals of the kernels that the user named, or else that of the one that takes the most."""
    options, general = request.options, _most_general(request.target)
    subject = f"no kernel named in {options.pinned_by}" if options.kernel else "no kernel"
    telling = "; ".join(f"{name}: {refusals[name]}" for name in options.kernel or [general])
    others_can = options.kernel and isinstance(
        _assess(TILED, replace(request, options=replace(options, exclude=()))), _Bid
    )
    advice = (ALLOW_OTHERS if options.force else ALLOW_OTHERS_AND_FORCE) if others_can else None
    reason = "; ".join(filter(None, (f"{subject} can run it ({telling})", advice)))
    return Plan(None, None, reason, refusals | ruled_out, advice)


def _in_order(bids: dict[str, _Bid], spec: AttentionSpec) -> dict[str, _Bid]:
    """By rank, which settles close races. A kernel that is clearly slower than another comes after all that gain."""
    gaining = [x.seconds for x in bids.values() if x.seconds and x.offer.rank is not Rank.NO_GAIN]
    limit = OUTRUN * min(gaining, default=math.inf)

    def place(name: str) -> tuple[bool, bool, float, Rank]:
        provider, offer, seconds = bids[name]
        lateness = max(seconds, limit) if seconds and offer.rank is not Rank.MEASURED else limit
        return spreads_nan(provider, spec), offer.rank is Rank.NO_GAIN, lateness, offer.rank

    return {name: bids[name] for name in sorted(bids, key=place)}


def _gain(request: _Request, seconds: float | None) -> float | None:
    return costs.gain(request.work, request.original, seconds) if request.work and seconds else None


def too_many_calls(count: int, operands: Operands, options: Options) -> Plan[Provider] | None:
    """Each call of a site is planned as if it were the only one, but each computes the scores anew."""
    if count == 1 or options.insists or math.prod(map(hint, operands.extents)) >= TOO_MANY_SCORES:
        return None
    if (count - 1) * hint(operands.q.size(3)) <= (REPEATED_FEATURES_ON_CPU if operands.q.is_cpu else REPEATED_FEATURES):
        return None
    return Plan(None, None, f"no gain expected (its statistics would take {count} calls); {USE_FORCE}", {}, USE_FORCE)


def plan_for_all_ranks(
    spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original, with_lse: bool
) -> Plan[Provider]:
    """Whether to rewrite a sharded site. Ranks must agree, so no kernel or pin counts: `tiled` runs anywhere."""
    if original == "sdpa" and not options.force and _is_small_call(spec, operands, target):
        return Plan(None, None, f"no gain expected ({SMALL_CALL.reason}); {USE_FORCE}", {}, USE_FORCE)
    return Plan(TILED, TILED.name, "the other ranks rewrite it", {})


def spreads_nan(provider: Provider, spec: AttentionSpec) -> bool:
    """Such a provider ranks behind all others, so it runs only if the user names it, or forces it as the last one."""
    return spec.confines_nan and not provider.confines_nan(spec)


def stand_ins(chosen: Provider, others: Iterable[Provider], options: Options) -> tuple[str, ...]:
    """The keys of the providers to try if the chosen one fails. `tiled` needs nothing built, so it comes last."""
    if options.strict or chosen is TILED:
        return ()
    return tuple(dict.fromkeys(x.key for x in (*others, TILED) if x is not chosen and x.name not in options.exclude))


def _best_variant(name: str, request: _Request, others: dict[str, str]) -> _Bid | None:
    """The best of the providers that go by this name, such as cuDNN and flash for `sdpa`. Refusals go to `others`."""
    members = [x for x in PROVIDERS if name == x.variant or (name == x.name and not x.needs_its_name(request.target))]
    bids, refusals = list[_Bid](), dict[Provider, Refusal]()
    for provider in (x for x in members if x.runs_on(request.target.device)):
        if isinstance(verdict := _assess(provider, request), Refusal):
            refusals[provider] = verdict
        else:
            bids.append(verdict)
            if verdict.offer.rank is Rank.VENDOR:
                break
    if not bids:
        others[name] = _in_one_line(name, refusals) or f"it has no kernel for {request.target.device}"
        return None
    bidders = {name, *(bid.provider.variant for bid in bids)}
    others |= {x.variant: refusal.reason for x, refusal in refusals.items() if x.variant and x.variant not in bidders}
    best = min(bids, key=lambda bid: bid.offer.rank)
    return _Bid(best.provider, SPREADS_NAN) if spreads_nan(best.provider, request.spec) else best


def _in_one_line(name: str, refusals: dict[Provider, Refusal]) -> str:
    """Variants that refuse alike are named together, as in "for cudnn and flash, it ...; for efficient, it ..."."""
    variants: dict[Refusal, list[str]] = defaultdict(list)
    for provider, refusal in refusals.items():
        variants[refusal].append(provider.variant or name)
    if len(variants) == 1 or name not in KERNELS:
        return "; ".join(refusal.reason for refusal in variants)
    return "; ".join(f"for {' and '.join(names)}, {refusal.reason}" for refusal, names in variants.items())


def _assess(provider: Provider, request: _Request) -> _Bid | Refusal:
    if {provider.name, provider.variant} & set(request.options.exclude):
        return Refusal("ruled out by the option `exclude`")
    if request.spec.jagged and not provider.takes_jagged:
        return Refusal("it would need the sequences padded")
    if request.spec.pages and not provider.takes_pages:
        return Refusal("it would need the pages gathered")
    if holds_products(request.spec.score) and not provider.takes_products:
        return Refusal("it would need the further products stored")
    if request.operands.unrounded and not provider.gives_remainders:
        return Refusal("it would round results that must cancel")
    if request.with_lse and not provider.gives_logsumexp:
        return Refusal("it gives no logsumexp with a gradient")
    if refusal := transforms.refusal(provider, request.spec, request.operands, request.target):
        return refusal
    verdict = provider.assess(request.spec, request.operands, request.target)
    if isinstance(verdict, Offer):
        may_stay = request.original == "matrix" and verdict.rank is not Rank.NO_GAIN and not request.options.insists
        if request.target.is_before_ampere and may_stay:
            verdict = before_ampere.no_gain(provider, request.spec, request.operands) or verdict
        if request.target.transformed and verdict.rank is not Rank.NO_GAIN and not request.options.insists:
            verdict = transforms.no_gain(provider, verdict, request.spec, request.operands, request.target) or verdict
        seconds = _estimate(provider, verdict, request)
        if seconds and verdict.imprecise:
            return _Bid(provider, replace(verdict, rank=Rank.NO_GAIN))
        gain = _gain(request, seconds)
        return _Bid(provider, _by_estimate(verdict, request, gain) if gain else _by_rules(verdict, request), seconds)
    if verdict.fault and request.options.strict:
        raise RuntimeError(f"attnrewrite: the kernel `{provider.name}` fails ({verdict.reason})")
    if verdict.fault:
        faults.warn(f"the kernel `{provider.name}`", "another", verdict.reason)
    return verdict


def _estimate(provider: Provider, offer: Offer, request: _Request) -> float | None:
    if not request.work:
        return None
    if provider is SCAN:
        return costs.on_a_scan(request.work, request.spec, request.operands)
    speed = provider.speed(request.spec, request.operands)
    return costs.on_a_kernel(request.work, speed, offer.skips) if speed else None


def _by_estimate(offer: Offer, request: _Request, gain: float) -> Offer:
    """Under `force` or a pin, the code as written is no choice."""
    if offer.rank is Rank.NO_GAIN or request.options.insists:
        return offer
    too_slow = Offer(Rank.NO_GAIN, f"{TOO_SLOW} {gain:.2f} times as fast as the code as written")
    if request.original == "sdpa":
        if offer.rank not in (Rank.MEASURED, Rank.TAILORED) and not offer.skips:
            return SKIPS_TOO_LITTLE
        return offer if gain >= LEAST_GAIN else too_slow
    decodes = request.work and request.work.decodes  # its estimate as written leaves out any repeat of the keys
    if gain >= (1 if decodes else LEAST_GAIN):
        return offer
    if costs.fits_in_memory(request.operands):
        return too_slow
    return replace(offer, reason=f"{offer.reason}, and the scores may be too many to keep")


def _by_rules(offer: Offer, request: _Request) -> Offer:
    """An SDPA call or copied windows hold no score matrix, so they gain only from a kernel that skips masked pairs.

    Without a mask, SDPA skips all that we do, apart from the padding of jagged sequences and the copies of pages.
    """
    original = "sdpa" if request.original == "unmasked sdpa" and request.spec.jagged else request.original
    if request.spec.pages and has_few_keys(request.spec) and not request.options.insists:
        return Offer(Rank.NO_GAIN, "a query with so few keys would leave its tiles nearly empty")
    if request.spec.pages or offer.rank is Rank.NO_GAIN:
        return offer
    if original == "matrix":
        may_stay = request.target.device == "cpu" and not request.options.insists
        return (may_stay and processor.too_small_to_train(request.spec, request.operands)) or offer
    if original == "unmasked sdpa":
        return offer if offer.rank is Rank.MEASURED and request.spec.hints.lengths else NOT_FASTER
    if not offer.skips:
        return SKIPS_TOO_LITTLE
    if original == "sdpa" and offer.rank is Rank.FALLBACK and request.target.device != "cpu":
        return SAVES_NOTHING
    if original == "tiny windows" and request.target.device == "cpu":
        return Offer(Rank.NO_GAIN, "copying so few keys is cheaper than its blocks")
    if original == "sdpa" and _is_small_call(request.spec, request.operands, request.target):
        return SMALL_CALL
    return offer


def has_few_keys(spec: AttentionSpec) -> bool:
    """As nearest neighbours have, which look like pages of one token."""
    return bool(spec.hints.lengths and spec.hints.lengths[1] <= FEW_KEYS)


def _is_small_call(spec: AttentionSpec, operands: Operands, target: Target) -> bool:
    batch, heads, *lengths = padded_extents(spec, operands)
    queries, keys = map(typical_length if target.device == "cuda" else hint, lengths)
    least = UPGRADE_SCORES_ON_CPU if target.device == "cpu" else UPGRADE_SCORES
    return hint(batch) * hint(heads) * queries * keys < least or queries < UPGRADE_QUERIES
