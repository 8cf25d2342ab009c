"""How the kernels find the tiles that they can skip, or run without a mask."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from ....spec import AttentionSpec, masks
from ....spec.algebra import and_
from ....spec.expr import SCORE, TRUE, Expr
from ....spec.products import holds_products
from ..shapes import CELL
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
    fills = masks.plainest_fills(spec) if _is_costly_to_bound(spec) else masks.fills(spec)
    live, full = and_(spec.mask, fills.unfilled), masks.full(spec)
    band, rest = masks.split_band(live)
    banded = rest is TRUE and live is full
    mapped = bool(spec.jagged) or (
        not banded and (spec.hints.lengths is None or spec.hints.lengths[1] >= MIN_MAPPED_KEYS)
    )
    walks = choose_walks(live, spec.hints.lengths) if mapped and not holds_products(spec.score) else None
    return Tiling(live, full, banded, band != masks.Band(), mapped, mapped and masks.is_fixed(spec), walks, fills)


def _is_costly_to_bound(spec: AttentionSpec) -> bool:
    """To skip a fill that scores could overcome, one must read the bias of each pair, and the norm of each key.

    The first costs about as much as the attention, and so does the second in decoding. float16 has no lower fills.
    """
    fills, lengths = masks.fills(spec), spec.hints.lengths
    reads_a_bias = set(masks.matrix_loads(fills.unfilled)) > set(masks.matrix_loads(fills.untouched))
    decodes = lengths and lengths[0] <= CELL and spec.fill_dtype != "float16"
    return fills.ceiling.uses(SCORE) and bool(reads_a_bias or decodes or spec.pages or holds_products(spec.score))
