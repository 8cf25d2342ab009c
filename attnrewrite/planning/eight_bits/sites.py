"""Puts 8 bits in front of the kernel that the planner chose, at the sites that may use them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...compat.fakes import has_no_data
from ...compat.symbols import hint
from ...kernels import TRITON, Provider, Refusal, Target
from ...kernels.triton import eight_bits
from ...kernels.triton.biases import restated
from ...runtime.calls import Results, Route, route_text
from ...runtime.provider import typical_length
from ...spec import AttentionSpec, Operands
from ..options import Options
from ..planner import Plan, plan
from .judging import TOO_SMALL, SiteKey, forget, is_large
from .operator import CAPTURABLE, UNCAPTURED


@dataclass(frozen=True)
class InEightBits:
    """Has what the pass needs of a `Provider`. `half` runs the calls for which 8 bits are too coarse or too slow."""

    half: Provider
    site: SiteKey
    takes_snapshots = writes_a_spare_output = reads_half_sinks = False

    @classmethod
    def of(cls, half: Provider, site: SiteKey, target: Target, options: Options) -> InEightBits:
        return cls(half, site._replace(is_timed=not (options.insists or target.deterministic)))

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        return False

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        return self.results(spec, operands, target, heads_last, False)[0]

    def results(
        self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool, with_lse: bool
    ) -> list[Tensor]:
        if self.half is TRITON:
            spec, operands = restated(spec, operands, same_logits=with_lse)
        route = Route(spec, self.half.key, target.fallbacks, heads_last, with_lse, tunes=target.tunes)
        operator = UNCAPTURED if self.half.reads_on_host(spec) else CAPTURABLE
        given = route_text(route), self.site.text, *operands, TRITON.summarise(spec, operands), None
        if has_no_data(operands.q):  # a new graph, perhaps of another model
            forget(*given[:2])
        results = Results.from_list(route, operator(*given))
        return [results.out, results.lse] if with_lse else [results.out]


def refusal(spec: AttentionSpec, operands: Operands, target: Target, options: Options) -> Refusal | None:
    if TRITON.name in options.exclude or (options.kernel and TRITON.name not in options.kernel):
        return Refusal("they need the kernel `triton`, which is ruled out")
    if torch.compiler.is_exporting():
        return Refusal("an exported program cannot measure their error")
    if found := eight_bits.refusal(spec, operands, target):
        return found
    batch, heads, *lengths = operands.extents
    if options.insists or is_large(hint(batch), hint(heads), *map(typical_length, lengths)):
        return None
    return Refusal(TOO_SMALL)


def in_eight_bits(
    chosen: Plan[Provider], spec: AttentionSpec, operands: Operands, target: Target, options: Options, site: SiteKey
) -> Plan[Provider | InEightBits]:
    """Also takes a site that gains nothing in half precision, such as a plain call of SDPA."""
    if found := refusal(spec, operands, target, options):
        return not_in_eight_bits(chosen, found.reason)
    half = chosen if chosen.provider else plan(spec, operands, target, replace(options, force=True))
    if not half.provider:
        return chosen
    reason = f"in 8 bits if they measure well at its first call, and else on {half.kernel}: {half.reason}"
    others = {name: why for name, why in half.alternatives.items() if name != TRITON.name}
    wrapped: Plan[Provider | InEightBits] = half
    provider = InEightBits.of(half.provider, site, target, options)
    return replace(wrapped, provider=provider, kernel=TRITON.name, reason=reason, alternatives=others)


def not_in_eight_bits(chosen: Plan[Provider], reason: str) -> Plan[Provider]:
    return replace(chosen, reason=f"{chosen.reason}; not in 8 bits, as {reason}")
