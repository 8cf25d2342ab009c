"""Which rows of a call are checked: the first, middle and last ones of a few heads, each against all its keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...spec import AttentionSpec, Operands
from ...spec.evaluate import offsets_of, padded_extents

MAX_SCORES = 2**19  # of one piece, as long as it keeps `MIN_ROWS`
MIN_ROWS, MAX_ROWS = 4, 48


class Piece(NamedTuple):
    """Adjacent rows of one head. In a jagged call, `b` is the sequence, and its tokens start at the two origins."""

    b: int
    h: int
    first: int
    rows: int
    keys: int
    query_origin: int
    key_origin: int


class Site(NamedTuple):
    """A call, with what only its provider knows of it. The functions give a matrix for the pairs of a piece."""

    spec: AttentionSpec
    operands: Operands
    draws: Callable[[Piece], Tensor] | None = None  # the factors of dropout, if they can be drawn again
    listed: Callable[[Piece], Tensor] | None = None  # a mask that is not in the spec

    def rows_of(self, x: Tensor, piece: Piece) -> Tensor:
        """A view of a tensor that is laid out like the queries."""
        return x[0 if self.spec.jagged else piece.b, piece.h].narrow(0, piece.query_origin + piece.first, piece.rows)

    def keys_of(self, x: Tensor, piece: Piece) -> Tensor:
        """A view of a tensor that is laid out like the keys."""
        return x[0 if self.spec.jagged else piece.b, self.key_head(piece)].narrow(0, piece.key_origin, piece.keys)

    def key_head(self, piece: Piece) -> int:
        return piece.h * self.operands.k.size(1) // self.operands.q.size(1)


def pieces_of(site: Site) -> list[Piece]:
    """No two of them share a row."""
    if not (sequences := _sequences(site)) or not site.operands.q.numel() or not site.operands.v.numel():
        return []
    heads, middle = site.operands.q.size(1), len(sequences) // 2
    longest = max(sequences[middle:] + sequences[:middle], key=lambda x: x.rows * x.keys)
    first, last = sequences[0], sequences[-1]._replace(h=heads - 1)
    pieces = _part(first, 0), _part(first, 2), _part(longest._replace(h=heads // 2), 1), _part(last, 2)
    return list(dict.fromkeys(pieces))


def _part(whole: Piece, place: int) -> Piece:
    """The first, middle or last rows, for a `place` of 0, 1 or 2."""
    rows = max(MIN_ROWS, min(MAX_ROWS, MAX_SCORES // whole.keys))
    return whole if whole.rows < 3 * rows else whole._replace(first=(whole.rows - rows) * place // 2, rows=rows)


def _sequences(site: Site) -> list[Piece]:
    """Those that have queries and keys, each as all rows of its first head. Of a padded batch, three are enough."""
    batch, _, queries, keys = padded_extents(site.spec, site.operands)
    if site.spec.jagged:
        i, j = (x.tolist() for x in offsets_of(site.spec, site.operands))
        lengths = ((min(i[b + 1] - i[b], queries), min(j[b + 1] - j[b], keys)) for b in range(batch))
        found = [Piece(b, 0, 0, *counts, i[b], j[b]) for b, counts in enumerate(lengths)]
    else:
        found = [Piece(b, 0, 0, queries, keys, 0, 0) for b in (0, batch // 2, batch - 1)]
    return [x for x in found if x.rows > 0 and x.keys > 0]
