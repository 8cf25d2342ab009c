"""When the C++ kernel applies."""

from __future__ import annotations

import logging
from functools import cache

from torch import Tensor

from ...spec import AttentionSpec, Operands, masks
from ...spec.expr import TRUE
from .. import processor
from ..fused import Call, FusedProvider, Gradients
from ..provider import Offer, Rank, Refusal, Target, too_long
from ..tiled import TILED, narrow_band
from . import run
from .build import BuildError
from .problem import Statistic

log = logging.getLogger("attnrewrite")
BY_TILED = -1.0  # in place of all statistics, when that kernel ran the forward pass


class Cpp(FusedProvider):
    name = "cpp"
    statistics = len(Statistic)
    gives_logsumexp = True
    takes_jagged = True

    def runs_on(self, device: str) -> bool:
        return device == "cpu"

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if refusal := too_long(spec, operands):
            return refusal
        try:
            run.core()
        except BuildError as error:
            return Refusal(str(error))
        if tiny := processor.too_tiny(spec, operands):
            return tiny
        skips = masks.live(spec) is not TRUE or bool(spec.jagged)
        if processor.has_faster_products(operands.q.dtype) and not spec.jagged and narrow_band(spec, operands) is None:
            return Offer(Rank.FALLBACK, "generated for these formulas, though PyTorch may multiply faster on this CPU")
        return Offer(Rank.TAILORED, "generated for these formulas" + "; skips masked keys" * skips, skips)

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        try:
            run.forward(call, out, stats)
        except BuildError as error:
            _warn(str(error))
            TILED.forward(call, out, stats.fill_(BY_TILED))

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        if not (stats[:1, :1, Statistic.REVISITED, :1] == BY_TILED).any():
            try:
                return run.backward(call, out, stats, grad, into)
            except BuildError as error:
                if call.spec.dropout:
                    raise RuntimeError(
                        f"attnrewrite: the kernel `cpp` has no backward pass here ({error}), and no other can repeat "
                        "its dropout; pass options={'exclude': 'cpp'}"
                    ) from error
                _warn(str(error))
        TILED.backward(call, out, stats, grad, into)


@cache
def _warn(cause: str) -> None:
    log.warning("the kernel `cpp` gives way to the slower `tiled`: %s", cause)
