"""Whether to replace a call of `flex_attention`, which is fused already. See `docs/contributing/measurements.md`."""

from __future__ import annotations

import math
from dataclasses import replace

from ..compat.symbols import hint
from ..kernels import Provider, Target
from ..spec import AttentionSpec, Operands, Original, masks
from .costs import Work
from .options import Options
from .planner import UPGRADE_QUERIES, UPGRADE_SCORES, USE_FORCE, Plan, plan
from .tuning import plan_by_timing

LEAST_SCORES_ON_CPU = 2**20
LEAST_LIVE_SCORES_ON_A_GPU = 3 * 2**23
LEAST_PLAIN_SCORES_ON_A_GPU, LEAST_PLAIN_LENGTH = 2**29, 4096  # without a `score_mod`


def plan_site(
    spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original, with_lse: bool
) -> Plan[Provider]:
    if original != "flex":
        return plan_by_timing(spec, operands, target, options, original, with_lse)
    chosen = plan(spec, operands, target, replace(options, force=True))
    if not chosen.provider:
        return chosen
    if not (doubt := _doubt(chosen.provider, spec, operands, target)):
        return replace(chosen, reason="generated for these formulas, and expected to be faster than FlexAttention")
    if options.insists:
        return replace(
            chosen, reason=f"{'forced' if options.force else f'named in {options.pinned_by}'}, though {doubt}"
        )
    return Plan(None, None, f"no gain expected ({doubt}); {USE_FORCE}", {}, USE_FORCE)


def _doubt(provider: Provider, spec: AttentionSpec, operands: Operands, target: Target) -> str | None:
    extents = [hint(n) for n in operands.extents]
    on_cpu = provider.name == "cpp"
    if not on_cpu and not (provider.name == "triton" and target.is_hopper and operands.q.itemsize == 2):
        return f"`{provider.name}` is not measured to beat FlexAttention on this device and dtype"
    if math.prod(extents) < (LEAST_SCORES_ON_CPU if on_cpu else UPGRADE_SCORES) or extents[2] < UPGRADE_QUERIES:
        return "the call is too small for a faster kernel to pay"
    if any(hint(x.numel()) >= extents[2] * extents[3] for x in operands.tensors):
        return "the kernel would load a matrix, which FlexAttention may never store"
    if on_cpu:
        return None
    if masks.plain_scale(spec):
        is_large = math.prod(extents) >= LEAST_PLAIN_SCORES_ON_A_GPU and min(extents[2:]) >= LEAST_PLAIN_LENGTH
        return None if is_large else "without a `score_mod`, a small call with a sparse mask is faster there"
    if math.prod(extents) * Work.of(spec, operands, "flex").live < LEAST_LIVE_SCORES_ON_A_GPU:
        return "the mask keeps too few pairs for a faster kernel to pay"
    return None
