"""When the generated kernel applies, and what it wants computed ahead of it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import hint, is_static
from ...runtime.calls import Call, Inputs, Results, Route, split_arguments
from ...runtime.derivatives.request import Derived, Request
from ...runtime.fused import PlannedProvider
from ...runtime.plans import Buffer, LaunchPlan
from ...runtime.provider import (
    TOO_MANY_SCORES,
    Offer,
    Rank,
    Refusal,
    State,
    Target,
    has_backward,
    learned_slots,
    too_long,
    trains,
)
from ...runtime.speeds import Speed
from ...spec import AttentionSpec, Operands, masks
from ...spec.derivative import feels_delta
from ...spec.evaluate import offsets_of
from ...spec.expr import TRUE
from ...spec.jagged import MAX_TOKENS
from ...spec.products import factor_slots, further_products
from ..adapters.bands import is_top_left_causal
from ..common.buckets import check_offsets
from . import derivatives
from .architectures import HOPPER, architecture_of
from .biases import restated
from .biases.joined_products import products_to_join, without
from .choosing import Chooser, PlanMaker
from .codegen.attention import peak_is_in_bits
from .codegen.build import is_interpreted
from .device import uses_tf32
from .first_run import backward_plans, forward_plans
from .layout import ALIGNMENT, MAX_DIM, MAX_TILE_WIDTH, PITCH, Statistic
from .passes import Passes, empty_gradients, write_logsumexp, write_state
from .portable.products import MAX_FEATURES
from .problem import has_wide_heads, is_one_tile
from .skipping.runs import takes_runs
from .skipping.tile_map import tile_map
from .skipping.tiling import Tiling, tiling_of
from .speed import speed_of

MAX_FAST_SINGLE_DIM = 128


class Triton(PlannedProvider):
    name = "triton"
    statistics = len(Statistic)
    row_multiple = PITCH
    gives_logsumexp = True
    takes_jagged = True
    takes_pages = True
    takes_products = True
    takes_any_lengths = True
    writes_a_spare_output = True
    gives_remainders = True
    reads_half_sinks = True
    takes_transforms = True

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if refusal := missing_support(spec, operands, target):
            return refusal
        dim = max(operands.q.size(3), operands.v.size(3))
        if target.deterministic and learned_slots(operands):
            return Refusal("it adds up the gradient of a bias atomically, which is not deterministic")
        skipping = "; skips the padding, longest sequences first" if spec.jagged else _skipping(tiling_of(spec))
        skipping = "; runs the mask's documents as packed sequences" if takes_runs(spec, operands) else skipping
        skipping += "; reads the pages where they lie" * bool(spec.pages)
        if not target.assumed and is_interpreted():
            return Offer(Rank.NO_GAIN, f"Triton's interpreter is for debugging{skipping}")
        if dim > MAX_FAST_SINGLE_DIM and operands.q.dtype == torch.float32 and (target.amd or not uses_tf32()):
            return Offer(Rank.NO_GAIN, f"it is slower than eager on float32 heads wider than {MAX_FAST_SINGLE_DIM}")
        if target.is_radeon:
            return _untimed_offer(operands, Rank.FALLBACK, "its tiles spill many registers on a Radeon")
        if has_wide_heads(operands) and not target.is_hopper:  # plain products are then hard to beat
            doubt = f"on this GPU it is not known to be faster with head sizes over {MAX_TILE_WIDTH}"
            return _untimed_offer(operands, Rank.TAILORED, doubt)
        was_raced = target.is_hopper and not (target.assumed or _takes_a_mask(spec))
        schemes = HOPPER.schemes_for(operands) if was_raced else ()
        rank = Rank.MEASURED if any(x.beats_cudnn(spec, operands) for x in schemes) else Rank.TAILORED
        return Offer(rank, f"generated for these formulas{skipping}", skips=bool(skipping))

    def speed(self, spec: AttentionSpec, operands: Operands) -> Speed:
        return speed_of(spec, operands)

    def may_beat_sdpa(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether a call of SDPA without a mask is worth looking at."""
        return dtype.itemsize == 2 and architecture_of(device).rivals_cudnn

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        """Under a transform it is restated later, where its tensors are ordinary ones."""
        return super().call(*((spec, operands) if target.transformed else restated(spec, operands)), target, heads_last)

    def state(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> State:
        return super().state(*restated(spec, operands, same_logits=True), target, heads_last)

    def refuses(self, request: Request) -> Refusal | None:
        target = Target.of(request.operands.q.device)
        return missing_support(request.spec, request.operands, target) or derivatives.refusal(request)

    def derive(self, request: Request, into: Derived) -> None:
        spec, operands = request.spec, request.operands
        if spec.jagged and is_interpreted():
            _check_offsets(spec, *operands)
        derivatives.derive(request, into, [longest_key(operands.k)] if tiling_of(spec).needs_key_norm else [])

    def summarise(self, spec: AttentionSpec, operands: Operands) -> list[Tensor]:
        """The listings of the tile map, then the longest key's norm, each only where it is needed."""
        tiling = tiling_of(spec)
        summaries = []
        if tiling.mapped and not tiling.has_fixed_map and not spec.jagged:
            double_cells = architecture_of(operands.q.device).wants_double_cells(spec, operands, trains(operands))
            summaries = tile_map(spec, operands, double_cells)
        if tiling.needs_key_norm:
            summaries.append(longest_key(operands.k))
        return summaries

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        """A softmax needs each row's `out . dout`, which a single tile gets from its weights."""
        fixed = all(is_static(n) for x in operands[:3] for n in x.shape[1:])
        return spec.softmax and not (fixed and is_one_tile(spec, operands))

    def confines_nan(self, spec: AttentionSpec) -> bool:
        return True

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        return False

    def plan_forward(self, route: Route) -> LaunchPlan:
        return forward_plans(self.forward_maker(route))

    def plan_backward(self, route: Route) -> LaunchPlan:
        return backward_plans(self.backward_maker(route))

    def forward_maker(self, route: Route) -> PlanMaker:
        return self.maker_around(route, lambda describe, *given: describe(Inputs(*given)).as_list())

    def backward_maker(self, route: Route) -> PlanMaker:
        return PlanMaker(route, self._backward)

    def maker_around(self, route: Route, adapt: Callable[..., list[Buffer]]) -> PlanMaker:
        """For forward plans with other arguments. `adapt` takes a function from `Inputs` to `Results`, then those."""
        return PlanMaker(route, lambda chooser, *given: adapt(partial(self._forward, chooser), *given))

    def _forward(self, chooser: Chooser, inputs: Inputs) -> Results:
        spec, draft = chooser.route.spec, chooser.draft
        results, passes = self.allocate(chooser.route, inputs), Passes(chooser, inputs)
        if spec.jagged and is_interpreted() and not draft.is_traced:  # the interpreter skips the kernel's assertion
            draft.run(partial(_check_offsets, spec), *inputs.operands)
        passes.forward(results)
        if spec.confines_nan:
            passes.only_if_not_finite([results.out])
            passes.forward(results)
        if results.peak:
            unit = math.log(2) if peak_is_in_bits(passes.spec, inputs.q.itemsize == 2) else 1.0
            draft.run(partial(write_state, unit), results.stats, results.lse, results.peak)
        elif results.lse:
            draft.run(write_logsumexp, results.stats, results.lse)
        return results

    def _backward(self, chooser: Chooser, *arguments: Any) -> list[Any]:
        """A second go leaves the learned gradients alone, as only the pairs that the mask keeps have added to them."""
        inputs, upstream = split_arguments(arguments)
        passes, into = Passes(chooser, inputs), empty_gradients(inputs, upstream.learned, chooser.route.remainders)
        passes.backward(upstream, into)
        if chooser.route.spec.confines_nan:
            passes.only_if_not_finite([into.q, into.k, into.v])
            passes.backward(upstream, into._replace(tensors={}))
        return into.as_list()


TRITON = Triton()


def longest_key(k: Tensor) -> Tensor:
    """Its norm, for each head."""
    return torch.linalg.vector_norm(k, dim=-1, dtype=torch.float32).amax(-1)


def _check_offsets(spec: AttentionSpec, *arguments: Any) -> None:
    operands = Operands(*arguments)
    check_offsets(Call(spec, operands, [], None), offsets_of(spec, operands))


def missing_support(spec: AttentionSpec, operands: Operands, target: Target) -> Refusal | None:
    has_matrix_units = (target.capability or (0, 0)) >= (8, 0) or target.is_instinct or target.is_radeon
    if target.device not in ("cpu", "cuda") or (target.device == "cuda" and not has_matrix_units):
        return Refusal("it needs an NVIDIA GPU from sm_80 on, or one of AMD from MI200 or RDNA 3 on")
    if target.device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return Refusal("it needs a GPU")
    try:
        interpreted = not target.assumed and is_interpreted()
    except (ImportError, AttributeError) as error:
        return Refusal(f"it needs Triton 3.6 or later ({error})")
    if interpreted and operands.q.dtype == torch.bfloat16:
        return Refusal("Triton's interpreter multiplies bfloat16 wrongly")
    if max(operands.q.size(3), operands.v.size(3)) > MAX_DIM:
        return Refusal(f"it takes head sizes of up to {MAX_DIM}")
    if has_wide_heads(operands) and (lacking := _lacking_for_wide_heads(spec, operands)):
        return Refusal(f"with head sizes over {MAX_TILE_WIDTH}, it takes no {lacking}")
    if spec.pages and not all(map(_has_aligned_rows, (operands.k, operands.v))):
        return Refusal(f"it would copy the whole pool, whose features are not adjacent and aligned to {ALIGNMENT}")
    if any(operands.tensors[n].size(3) > MAX_FEATURES for n in factor_slots(spec.score)):
        return Refusal(f"it takes further products of up to {MAX_FEATURES} features")
    if refusal := too_long(spec, operands):
        return refusal
    if max(hint(x.size(2)) for x in operands[:2]) > MAX_TOKENS:
        return Refusal(f"it takes up to {MAX_TOKENS:,} tokens")
    return None


def _lacking_for_wide_heads(spec: AttentionSpec, operands: Operands) -> str | None:
    joined = products_to_join(spec, operands)
    kinds = {
        "jagged sequences": spec.jagged,
        "pages": spec.pages,
        "results that must cancel": operands.unrounded,
        "neighbourhoods or copied windows": tiling_of(spec).walks or spec.confines_nan,
        "further products to train": has_backward(operands)
        and any(x not in joined for x in further_products(spec.score)),
        "learned scale": feels_delta(without(spec, joined).score, tuple(learned_slots(operands))),
    }
    return next((name for name, found in kinds.items() if found), None)


def _untimed_offer(operands: Operands, rank: Rank, doubt: str) -> Offer:
    if math.prod(map(hint, operands.extents)) >= TOO_MANY_SCORES:
        return Offer(rank, "generated for these formulas, as the scores are too many to keep")
    return Offer(Rank.NO_GAIN, doubt)


def _has_aligned_rows(pool: Tensor) -> bool:
    steps = (stride for n, stride in zip(pool.shape[:3], pool.stride(), strict=False) if hint(n) > 1)
    aligned = all(hint(n) % ALIGNMENT == 0 for n in (*steps, pool.size(3), pool.storage_offset()))
    return aligned and hint(pool.stride(3)) == 1


def _takes_a_mask(spec: AttentionSpec) -> bool:
    """Whether it is more than dense or causal attention."""
    plain = masks.plain_scale(spec) and (spec.mask is TRUE or is_top_left_causal(spec.mask))
    return bool(spec.jagged or spec.pages or not plain)


def _skipping(tiling: Tiling) -> str:
    if not tiling.mapped:
        return (
            "; skips the keys past each length" if tiling.key_limit else "; skips tiles by the band" * tiling.has_band
        )
    boxes = f", in boxes of {' x '.join(map(str, tiling.walks[0].box))} tokens" if tiling.walks else ""
    return f"; skips tiles by a tile map{' that is made once' * tiling.has_fixed_map}{boxes}"
