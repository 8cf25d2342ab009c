"""8 bits for direct calls. All calls from one line of the caller's code are one site."""

from __future__ import annotations

from ...kernels import Provider, Target
from ...report import Precision, note
from ...report.callers import current_caller
from ...spec import AttentionSpec, Operands
from ..options import Options, pinned_kernels
from .judging import MAX_ERROR, Site
from .sites import InEightBits, refusal


def around(half: Provider, spec: AttentionSpec, operands: Operands, target: Target) -> Provider | InEightBits:
    options, source = Options(pinned_kernels()), current_caller(past_graphs=True).source or "unknown"
    if found := refusal(spec, operands, target, options):
        note(Precision(source, None, None, MAX_ERROR, found.reason))
        return half
    return InEightBits(half, Site(source, is_timed=not (options.insists or target.deterministic)))
