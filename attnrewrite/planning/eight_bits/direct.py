"""8 bits for direct calls. All calls from one line of the caller's code are one site."""

from __future__ import annotations

from ...capture.calls import traced_source_line
from ...compat.fakes import is_traced
from ...kernels import Provider, Target
from ...report import Precision, note
from ...report.callers import current_caller
from ...spec import AttentionSpec, Operands
from ..options import Options, pinned_kernels
from .judging import MAX_ERROR, SiteKey
from .sites import InEightBits, refusal


def around(half: Provider, spec: AttentionSpec, operands: Operands, target: Target) -> Provider | InEightBits:
    options = Options(pinned_kernels())
    source = traced_source_line() if is_traced(operands.q) else current_caller(past_graphs=True).source
    if not (found := refusal(spec, operands, target, options)):
        return InEightBits.of(half, SiteKey(source or "unknown"), target, options)
    if source:  # Dynamo's own trace has none, and the compiler's follows it
        note(Precision(source, None, None, MAX_ERROR, found.reason))
    return half
