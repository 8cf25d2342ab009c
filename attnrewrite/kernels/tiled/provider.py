"""When `tiled` applies."""

from __future__ import annotations

import math

from torch import Tensor

from ...compat.symbols import hint
from ...runtime.calls import Call, Gradients
from ...runtime.derivatives.request import Derived, Request
from ...runtime.fused import FusedProvider
from ...runtime.provider import TOO_MANY_SCORES, Offer, Rank, Target
from ...runtime.speeds import Pace, Speed
from ...spec import AttentionSpec, Operands
from ...spec.evaluate import padded_extents, without_pages
from ..common.reach import reached_share
from . import derivatives, passes
from .blocks import BAND_ROWS, BLOCK_ELEMENTS, BLOCK_ELEMENTS_ELSEWHERE

WORTHWHILE_SCORES = {"cpu": 2**24}  # below this, the whole matrix is cheap enough to leave to the compiler
NARROW_BAND = 0.25  # of the keys


class Tiled(FusedProvider):
    name = "tiled"
    statistics = 0
    gives_logsumexp = True
    takes_jagged = True
    takes_pages = True
    takes_products = True
    takes_transforms = True

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer:
        if spec.pages:
            return Offer(Rank.NO_GAIN, "it gathers the pages first")
        extents = [hint(n) for n in padded_extents(spec, operands)]
        if spec.jagged and (target.device == "cpu" or math.prod(extents) >= TOO_MANY_SCORES):
            return Offer(Rank.FALLBACK, "pads only sequences of similar length to each other", skips=True)
        scores = math.prod(extents) * target.samples
        if scores < WORTHWHILE_SCORES.get(target.device, TOO_MANY_SCORES):
            return Offer(Rank.NO_GAIN, f"{scores:,} scores are too few for blocks of rows to pay")
        if target.device == "cpu" and (share := narrow_band(spec, operands)) is not None:
            return Offer(Rank.TAILORED, f"visits only a band of {share:.0%} of the keys", skips=True)
        return Offer(Rank.FALLBACK, "holds one block of rows at a time instead of all scores")

    def speed(self, spec: AttentionSpec, operands: Operands) -> Speed:
        return Speed(Pace(45, more_picoseconds=15), Pace(45, more_picoseconds=35))

    def held_bytes(self, spec: AttentionSpec, operands: Operands) -> int:
        """One block of float32 scores, which is all of them in a small call."""
        scores = math.prod(map(hint, padded_extents(spec, operands)))
        return 4 * min(scores, BLOCK_ELEMENTS.get(operands.q.device.type, BLOCK_ELEMENTS_ELSEWHERE))

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        return False

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        return bool(spec.dropout or spec.jagged)

    def confines_nan(self, spec: AttentionSpec) -> bool:
        return True

    def forward(self, call: Call, out: Tensor, stats: Tensor) -> None:
        spec, operands = without_pages(call.spec, call.operands)
        call = call._replace(spec=spec, operands=operands)
        passes.forward(call, out, confined=call.spec.confines_nan and not passes.is_free_to_read(out))
        passes.confine_output(call, out)

    def backward(self, call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
        passes.backward(call, grad, into, confined=call.spec.confines_nan and not passes.is_free_to_read(grad))
        passes.confine_gradients(call, grad, into)

    def refuses(self, request: Request) -> None:
        return None

    def derive(self, request: Request, into: Derived) -> None:
        derivatives.derive(request, into)


TILED = Tiled()


def narrow_band(spec: AttentionSpec, operands: Operands) -> float | None:
    """The share of the keys that a block of rows reaches, if that is known to be small."""
    queries, keys, *sizes = (hint(n) for n in (*operands.extents[2:], *operands.sizes))
    share = 1.0 if None in sizes else reached_share(spec.mask, queries, keys, BAND_ROWS, tuple(sizes))
    return share if share <= NARROW_BAND else None
