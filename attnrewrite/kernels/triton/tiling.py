"""How the kernels find the tiles that they can skip, or run without a mask."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.expr import SCORE, TRUE, Expr


@dataclass(frozen=True)
class Tiling:
    live: Expr  # a tile where this is false everywhere can be skipped
    full: Expr  # a tile where this is true everywhere needs no mask
    banded: bool  # both are the same band, so tile ranges follow from arithmetic
    has_band: bool
    fills: masks.Fills

    def revisits(self, mapped: bool) -> bool:
        """Whether tiles with finite fills get skipped, so that some rows may have to go back for them."""
        return self.fills.lit is not TRUE and (mapped or self.has_band)

    def needs_key_norm(self, mapped: bool) -> bool:
        return self.revisits(mapped) and self.fills.ceiling.uses(SCORE)


@lru_cache(maxsize=1024)
def tiling_of(spec: AttentionSpec) -> Tiling:
    fills = masks.fills(spec)
    live, full = al.and_(spec.mask, fills.lit), al.and_(spec.mask, fills.clear)
    band, rest = masks.split_band(live)
    return Tiling(live, full, rest is TRUE and live is full, band != masks.Band(), fills)
