"""The forward pass in 8 bits: what it takes, and its launch plans. `planning/eight_bits/` decides where it runs."""

from __future__ import annotations

from typing import Any

import torch

from ...compat.symbols import hint
from ...runtime.calls import Inputs, Route
from ...runtime.plans import Buffer, LaunchPlans
from ...runtime.provider import Refusal, Target, has_backward
from ...spec import AttentionSpec, Operands
from ...spec.algebra import ONE
from ...spec.products import holds_products
from .choosing import Chooser, PlanMaker
from .passes import Passes, write_logsumexp
from .provider import TRITON, missing_support

FIRST_WITH_FLOAT8 = (8, 9)
MIN_DIM, MAX_DIM = 33, 128  # narrower heads have little to multiply, and wider ones no registers for two sums


def refusal(spec: AttentionSpec, operands: Operands, target: Target) -> Refusal | None:
    """The operands may be fake tensors."""
    if has_backward(operands):
        return Refusal("they are for inference, and this call may be differentiated")
    if target.transformed:
        return Refusal("they take neither tangents nor transforms of torch.func")
    if operands.q.dtype == torch.float32 or operands.unrounded:
        return Refusal("they take only attention that is float16 or bfloat16 throughout")
    lacks_float8 = target.device == "cuda" and (target.capability or (0, 0)) < FIRST_WITH_FLOAT8
    if lacks_float8 or missing_support(spec, operands, target):
        return Refusal("they need the kernel `triton` on an NVIDIA GPU from sm_89 on")
    if not MIN_DIM <= max(hint(operands.q.size(3)), hint(operands.v.size(3))) <= MAX_DIM:
        return Refusal(f"they take head sizes from {MIN_DIM} to {MAX_DIM}")
    lacking = {
        "weights without a softmax": not spec.softmax,
        "gate on the weights": spec.gate is not ONE,
        "dropout": spec.dropout,
        "packed sequences": spec.jagged,
        "pages": spec.pages,
        "further products": holds_products(spec.score),
    }
    return next((Refusal(f"they take no {name}") for name, found in lacking.items() if found), None)


def plans(route: Route) -> LaunchPlans:
    """They take `Inputs`, and give `Results` as a list and then the doubts: 1 for each row that was redone.

    Frozen documents run under their mask here, and not as packed sequences.
    """
    return LaunchPlans(PlanMaker(route._replace(spec=route.spec.with_hints(runs=()), tunes=False), _describe))


def _describe(chooser: Chooser, *arguments: Any) -> list[Buffer]:
    inputs = Inputs(*arguments)
    results, passes = TRITON.allocate(chooser.route, inputs), Passes(chooser, inputs)
    doubts = results.stats.new_empty((*results.stats.shape[:2], results.stats.size(3)))
    passes.forward_in_eight_bits(results, doubts)
    if results.lse:
        chooser.draft.run(write_logsumexp, results.stats, results.lse)
    return [*results.as_list(), doubts]
