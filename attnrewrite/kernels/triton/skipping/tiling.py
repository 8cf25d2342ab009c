"""How the kernels find the tiles that they can skip, or run without a mask."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ....spec import AttentionSpec, linear, masks
from ....spec.algebra import and_, sub
from ....spec.expr import HEAD, KEY, QUERY, SCORE, TRUE, Expr, const
from ....spec.products import holds_products
from ..shapes import CELL
from .walk import Walks, choose_walks

MIN_MAPPED_KEYS = 129  # with fewer, a row has at most two tiles, and the map costs more launches than it saves


class KeyLimit(NamedTuple):
    """Only keys below `bound` are live, or up to it if it is `inclusive`. It may load a length for each sample."""

    bound: Expr
    inclusive: bool


@dataclass(frozen=True)
class Tiling:
    live: Expr  # a tile where this is false everywhere can be skipped
    full: Expr  # a tile where this is true everywhere needs no mask
    banded: bool  # both are the same band, perhaps with a `key_limit`, so tile ranges follow from arithmetic
    has_band: bool
    mapped: bool  # tiles come from a tile map, or from the work list of jagged sequences
    has_fixed_map: bool  # the tile map is the same in every call
    walks: Walks | None
    fills: masks.Fills
    key_limit: KeyLimit | None

    @property
    def revisits(self) -> bool:
        """Whether tiles with finite fills get skipped, so that some rows may have to go back for them."""
        return self.fills.unfilled is not TRUE and (self.mapped or self.has_band or bool(self.key_limit))

    @property
    def needs_key_norm(self) -> bool:
        return self.revisits and self.fills.ceiling.uses(SCORE)


def has_only_full_tiles(spec: AttentionSpec) -> bool:
    """For a block of queries: nothing is masked, and the keys fill their last tile."""
    tiling, lengths = tiling_of(spec), spec.hints.lengths
    return tiling.full is TRUE and not tiling.mapped and lengths is not None and lengths[1] % (2 * CELL) == 0


@lru_cache(maxsize=1024)
def tiling_of(spec: AttentionSpec) -> Tiling:
    fills = masks.plainest_fills(spec) if _is_costly_to_bound(spec) else masks.fills(spec)
    live, full = and_(spec.mask, fills.unfilled), masks.full(spec)
    band, rest = masks.split_band(live)
    limit = _key_limit(rest) if live is full and _decodes(spec) and not masks.is_fixed(spec) else None
    banded = live is full and (rest is TRUE or bool(limit))
    mapped = bool(spec.jagged) or (
        not banded and (spec.hints.lengths is None or spec.hints.lengths[1] >= MIN_MAPPED_KEYS)
    )
    walks = choose_walks(live, spec.hints.lengths) if mapped and not holds_products(spec.score) else None
    has_band, has_fixed_map = band != masks.Band(), mapped and masks.is_fixed(spec)
    return Tiling(live, full, banded, has_band, mapped, has_fixed_map, walks, fills, limit)


def _decodes(spec: AttentionSpec) -> bool:
    return bool(spec.pages or (spec.hints.lengths and spec.hints.lengths[0] <= CELL))


def _key_limit(mask: Expr) -> KeyLimit | None:
    """For a mask such as `j < lengths[b]`. In decoding, a tile map would take a twentieth of the time."""
    if mask.op not in ("lt", "le") or mask.args[0].kind != "int":
        return None
    left, right = mask.args
    if right is const(0) and linear.terms(left).get(KEY) == 1:
        left, right = KEY, sub(KEY, left)
    return KeyLimit(right, mask.op == "le") if left is KEY and not right.uses(HEAD, QUERY, KEY) else None


def _is_costly_to_bound(spec: AttentionSpec) -> bool:
    """To skip a fill that scores could overcome, one must read the bias of each pair, and the norm of each key.

    The first costs about as much as the attention, and so does the second in decoding. float16 has no lower fills.
    """
    fills = masks.fills(spec)
    reads_a_bias = set(masks.matrix_loads(fills.unfilled)) > set(masks.matrix_loads(fills.untouched))
    decodes = _decodes(spec) and spec.fill_dtype != "float16"
    return fills.ceiling.uses(SCORE) and bool(reads_a_bias or decodes or spec.pages or holds_products(spec.score))
