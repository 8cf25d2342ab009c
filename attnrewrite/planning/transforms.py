"""Which kernels can run a site in forward mode, or under `torch.func`."""

from __future__ import annotations

from ..kernels import Provider, Refusal, Target
from ..runtime.calls import Route
from ..runtime.derivatives.request import Request
from ..spec import AttentionSpec, Operands


def refusal(provider: Provider, spec: AttentionSpec, operands: Operands, target: Target) -> Refusal | None:
    """Which derivatives will be taken is not known yet. So a kernel is asked for a second one, for all it could be."""
    if not provider.takes_transforms or spec.pages or operands.unrounded:
        return Refusal("it does not run in forward mode, or under torch.func")
    if not target.differentiated:
        return None
    request = Request.of(Route(spec.with_hints(runs=()), provider.key), operands, None)
    wanted = [n for n, x in enumerate(request.variables) if x is not None and x.requires_grad]
    return provider.refuses(request._replace(directions=[dict.fromkeys(wanted)], wanted=wanted))
