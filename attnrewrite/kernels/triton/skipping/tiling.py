"""How the kernels find the tiles that they can skip, or run without a mask."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from ....spec import AttentionSpec, masks
from ....spec.expr import SCORE, TRUE, Expr
from .walk import Walks, choose_walks

MIN_MAPPED_KEYS = 129  # with fewer, a row has at most two tiles, and the map costs more launches than it saves


@dataclass(frozen=True)
class Tiling:
    live: Expr  # a tile where this is false everywhere can be skipped
    full: Expr  # a tile where this is true everywhere needs no mask
    banded: bool  # both are the same band, so tile ranges follow from arithmetic
    has_band: bool
    mapped: bool  # tiles come from a tile map, or from the work list of jagged sequences
    has_fixed_map: bool  # the tile map is the same in every call
    walks: Walks | None
    fills: masks.Fills

    @property
    def revisits(self) -> bool:
        """Whether tiles with finite fills get skipped, so that some rows may have to go back for them."""
        return self.fills.unfilled is not TRUE and (self.mapped or self.has_band)

    @property
    def needs_key_norm(self) -> bool:
        return self.revisits and self.fills.ceiling.uses(SCORE)


@lru_cache(maxsize=1024)
def tiling_of(spec: AttentionSpec) -> Tiling:
    fills = masks.fills(spec)
    live, full = masks.live(spec), masks.full(spec)
    band, rest = masks.split_band(live)
    banded = rest is TRUE and live is full
    mapped = bool(spec.jagged) or (
        not banded and (spec.hints.lengths is None or spec.hints.lengths[1] >= MIN_MAPPED_KEYS)
    )
    walks = choose_walks(live, spec.hints.lengths) if mapped else None
    return Tiling(live, full, banded, band != masks.Band(), mapped, mapped and masks.is_fixed(spec), walks, fills)
