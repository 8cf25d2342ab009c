"""Attention over a list of pairs, for masks too scattered for tiles. Its cost follows the number of pairs alone."""

from __future__ import annotations

import torch
from torch import Tensor

from ...runtime.calls import Call, Gradients, Inputs, Route
from ...runtime.constant_cache import made_once
from ...runtime.first_run.sample import Site
from ...runtime.fused import FusedProvider
from ...runtime.plans import LaunchPlan
from ...runtime.provider import Offer, Rank, Refusal, Target
from ...spec import AttentionSpec, Operands, masks
from ...spec.pairs import Pairs, extents_of, pairs_of_mask
from ..triton import csr as csr_gpu
from ..triton.provider import missing_support
from . import cpu, first_run

CROSSOVER = {"cuda": 0.03, "cpu": 0.08}  # occupancy; `python -m benchmarks.crossover` measures it


class Csr(FusedProvider):
    """`sparse_attention` passes the pairs in `Call.summaries`, by query and then by key. Else the mask gives them."""

    name = "csr"
    statistics = 2  # a row's maximum, and its sum
    checks_first_run = True
    summaries_replace_the_mask = True

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if masks.plain_scale(spec) is None or operands.sink is not None or spec.zero_nan_rows:
            return Refusal("it takes a scaled softmax with a true mask, and no finite fill, bias, cap, gate or sink")
        if target.device != "cpu" and (refusal := missing_support(spec, operands, target)):
            return refusal
        if spec.hints.occupancy is None:
            return Offer(Rank.NO_GAIN, "the mask is not known to be scattered, which takes `frozen_masks`")
        share, crossover = f"{spec.hints.occupancy:.2%} of the pairs in live tiles are kept", CROSSOVER[target.device]
        if spec.hints.occupancy >= crossover:
            return Offer(Rank.NO_GAIN, f"{share}, and tiles win from {crossover:.1%} on")
        return Offer(Rank.VENDOR, f"only {share}", skips=True)

    def confines_nan(self, spec: AttentionSpec) -> bool:
        return True  # it never touches a masked pair

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        """If the mask may change, each call reads the number of its pairs, to allocate their list."""
        return not masks.is_fixed(spec)

    def site_of(self, route: Route, inputs: Inputs) -> Site:
        return first_run.site_of(route, inputs)

    def plan_forward(self, route: Route) -> LaunchPlan:
        return first_run.or_on_the_cpu(super().plan_forward(route), self.bare_forward(route))

    def plan_backward(self, route: Route) -> LaunchPlan:
        return first_run.or_on_the_cpu(super().plan_backward(route), self.bare_backward(route))

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        if _on_triton(out.device):
            csr_gpu.forward(call, _by_query(call), out, stats)
        else:
            cpu.forward(call, _by_query(call), out)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        by_query = _by_query(call)
        if _on_triton(out.device):
            csr_gpu.backward(call, by_query, _by_key(call, by_query), out, stats, grad, into)
        else:
            cpu.backward(call, by_query, grad, into)


def _on_triton(device: torch.device) -> bool:
    return device.type != "cpu"


def _by_query(call: Call) -> Pairs:
    if call.summaries:
        return Pairs(*call.summaries[:2])
    spec, (q, _, _, _, tensors, sizes) = call.spec, call.operands
    extents = extents_of(spec.mask, call.operands.extents)

    def make() -> Pairs:
        return pairs_of_mask(spec.mask, extents, tensors, sizes, q.device)

    return made_once(("by query", spec, *extents), q.device, make) if masks.is_fixed(spec) else make()


def _by_key(call: Call, by_query: Pairs) -> Pairs:
    if call.summaries[2:]:
        return Pairs(*call.summaries[2:])

    def make() -> Pairs:
        return by_query.transposed(call.operands.k.size(2))

    fixed = masks.is_fixed(call.spec) and not call.summaries
    return made_once(("by key", call.spec, by_query.offsets.shape), by_query.offsets.device, make) if fixed else make()
