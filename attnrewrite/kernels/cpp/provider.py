"""When the C++ kernel applies."""

from __future__ import annotations

from torch import Tensor

from ...runtime.calls import Call, Gradients
from ...runtime.fused import FusedProvider
from ...runtime.provider import Offer, Rank, Refusal, Target, too_long
from ...spec import AttentionSpec, Operands, masks
from ...spec.expr import TRUE
from ..common import processor
from ..tiled import confine_gradients, confine_output, narrow_band
from . import run
from .build import BuildError, Unavailable
from .problem import Statistic


class Cpp(FusedProvider):
    name = "cpp"
    statistics = len(Statistic)
    gives_logsumexp = True
    takes_jagged = True
    takes_transforms = True

    def runs_on(self, device: str) -> bool:
        return device == "cpu"

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if refusal := too_long(spec, operands):
            return refusal
        try:
            run.core()
        except BuildError as error:
            return Refusal(str(error), fault=not isinstance(error, Unavailable))
        if tiny := processor.too_tiny(spec, operands):
            return tiny
        lone, outrun = processor.lone_queries(operands), processor.has_faster_products(operands.q.dtype)
        if (lone or outrun) and not spec.jagged and narrow_band(spec, operands) is None:
            reason = "generated for these formulas, though PyTorch may multiply faster on this CPU"
            return lone or Offer(Rank.FALLBACK, reason)
        skips = masks.live(spec) is not TRUE or bool(spec.jagged)
        return Offer(Rank.TAILORED, "generated for these formulas" + "; skips masked keys" * skips, skips)

    def confines_nan(self, spec: AttentionSpec) -> bool:
        return not spec.dropout  # `tiled` redoes a call in which NaN appears, but cannot repeat our random draws

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        return spec.softmax

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        run.forward(call, out, stats)
        if self.confines_nan(call.spec):
            confine_output(call, out)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        run.backward(call, out, stats, grad, into)
        if self.confines_nan(call.spec):
            confine_gradients(call, grad, into)
