"""Decides which sites to rewrite for a device that need not be here. Kernels are ranked for inference."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ..kernels import KERNELS, Refusal, Target
from ..kernels.adapters.dense_bias import may_add_fills
from ..kernels.adapters.score_form import read_score_form
from ..kernels.sdpa.stock import Public, needs_bias
from ..kernels.triton.carried import forward as carried
from ..kernels.triton.provider import TRITON, missing_support
from ..planning.options import Options
from ..planning.planner import Plan, plan
from ..rewriting.replacement import Implementation
from ..runtime.provider import Rank, trains
from ..spec import AttentionSpec, Operands, Original
from ..spec.masks import keeps_a_plain_score
from .carried import Carried
from .stored import Stored

TARGETS = {"cpu": Target("cpu"), "cuda": Target("cuda", (9, 0), assumed=True), "npu": Target("npu", assumed=True)}
PUBLIC = Public()
NOT_CARRIED = tuple(name for name in KERNELS if name != TRITON.name)


@dataclass(frozen=True)
class Planner:
    target: str | None  # None is the device of the program's tensors
    portable: bool
    packages: bool = False  # the portable program is compiled at once, for inference on this machine

    def __call__(
        self,
        spec: AttentionSpec,
        operands: Operands,
        target: Target,
        options: Options,
        original: Original,
        with_lse: bool,
    ) -> Plan[Implementation]:
        if with_lse:
            return Plan(None, None, "statistics of its rows are needed, which a stored attention does not give", {})
        if self.target not in (None, target.device):
            target = TARGETS[self.target]
        if self.packages:
            with torch.no_grad():
                return _for_a_package(spec, operands, target, options, original)
        if self.portable:
            return _portably(spec, operands, target, options, original)
        with torch.no_grad():
            chosen: Plan[Implementation] = plan(spec, operands, target, options, original)
        return replace(chosen, provider=chosen.provider and Stored(options.kernel, options.exclude))


def _for_a_package(
    spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original
) -> Plan[Implementation]:
    """Our Triton kernel where it gains, unless SDPA takes the site without a stored mask."""
    stock, form = _portably(spec, operands, target, options, original), read_score_form(spec)
    if target.capability is None or (stock.provider and form and not needs_bias(spec, form)):
        return stock
    ours = plan(spec, operands, target, replace(options, exclude=NOT_CARRIED), original)
    if ours.provider is None:
        return stock if stock.provider else ours
    if refusal := carried.refusal(spec, operands, target):
        return stock if stock.provider else Plan(None, None, f"a package cannot carry it, as {refusal.reason}", {})
    return Plan(Carried(), TRITON.name, "generated for these formulas, and carried in the package", {})


def _portably(
    spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original
) -> Plan[Implementation]:
    with torch.no_grad():
        verdict = (
            PUBLIC.assess(spec, operands, target) if not spec.jagged else Refusal("it would need the sequences padded")
        )
    if original != "matrix":
        return Plan(None, None, "PyTorch's own operators gain nothing here", {})
    if isinstance(verdict, Refusal) or (verdict.rank is Rank.NO_GAIN and not options.force):
        advice = "rewrite it without `portable`"
        if target.capability and not missing_support(spec, operands, target):
            advice = "add `--compile`, or call `attnrewrite.package`, for a package that carries our kernel"
        return Plan(
            None, None, f"scaled_dot_product_attention cannot take it, as {verdict.reason}; {advice}", {}, advice
        )
    if trains(operands) and _may_add_fills_to_a_whole_row(spec):
        advice = "export a `forward` that runs under `torch.no_grad()`, or rewrite it without `portable`"
        problem = "scaled_dot_product_attention gives wrong gradients in a row that an added mask fills everywhere"
        return Plan(None, None, f"{problem}; {advice}", {}, advice)
    return Plan(PUBLIC, "sdpa", "scaled_dot_product_attention is PyTorch's own", {})


def _may_add_fills_to_a_whole_row(spec: AttentionSpec) -> bool:
    form = read_score_form(spec)
    return form is not None and may_add_fills(form) and not keeps_a_plain_score(spec)
