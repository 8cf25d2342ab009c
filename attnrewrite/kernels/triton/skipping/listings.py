"""The tensors of a tile map, by name. Operators pass them as a flat list, and `tile_map.py` says what they hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..shapes import CELL

FULL_COUNT, LIVE_COUNT = 0, 1  # the entries that each listing starts with


class Listings(NamedTuple):
    """For cells of one size. `Problem.side` picks one of the two."""

    by_query: Any
    by_key: Any


class TileMap(NamedTuple):
    cells: Listings
    double_cells: Listings | None  # for cells of twice the side

    @staticmethod
    def from_list(tensors: Sequence[Any]) -> TileMap:
        by_query, by_key, *more = tensors
        return TileMap(Listings(by_query, by_key), Listings(*more) if more else None)

    def with_side(self, side: int) -> Listings:
        listings = self.cells if side == CELL else self.double_cells
        assert listings
        return listings
