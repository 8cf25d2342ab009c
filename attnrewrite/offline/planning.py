"""Decides which sites to rewrite for a device that need not be here. The program is taken to be for inference."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ..kernels import Refusal, Target
from ..kernels.biased import may_add_fills
from ..kernels.forms import form_of
from ..kernels.provider import Rank
from ..kernels.sdpa.stock import Public
from ..options import Options
from ..planner import Plan, plan
from ..spec import AttentionSpec, Operands, Original
from .stored import Stored

TARGETS = {"cpu": Target("cpu"), "cuda": Target("cuda", (9, 0), assumed=True), "npu": Target("npu", assumed=True)}
PUBLIC = Public()


@dataclass(frozen=True)
class Planner:
    target: str | None  # None is the device of the program's tensors
    portable: bool

    @torch.no_grad()
    def __call__(
        self, spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original
    ) -> Plan:
        if self.target not in (None, target.device):
            target = TARGETS[self.target]
        if self.portable:
            return _portably(spec, operands, target, options, original)
        chosen = plan(spec, operands, target, options, original)
        return replace(chosen, provider=chosen.provider and Stored(options.kernel, options.exclude))


def _portably(spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original) -> Plan:
    verdict = Refusal("it would need the sequences padded") if spec.jagged else PUBLIC.assess(spec, operands, target)
    if original != "matrix":
        return Plan(None, None, "PyTorch's own operators gain nothing here", {})
    if isinstance(verdict, Refusal) or (verdict.rank is Rank.NO_GAIN and not options.force):
        advice = "rewrite it without `portable`"
        return Plan(
            None, None, f"scaled_dot_product_attention cannot take it, as {verdict.reason}; {advice}", {}, advice
        )
    form, reason = form_of(spec), "scaled_dot_product_attention is PyTorch's own"
    if spec.zero_nan_rows or (form and may_add_fills(form)):
        reason += "; for inference only, as its gradients can differ in rows that are filled everywhere or NaN"
    return Plan(PUBLIC, "sdpa", reason, {})
