"""Tile sizes. `python -m benchmarks.tiles` times the candidates on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

Pass = Literal["forward", "query_grad", "key_grad"]
CELL = 64  # the side of a tile map's cell, which no tile of a mapped site exceeds


class Tile(NamedTuple):
    own: int  # rows that a program keeps
    other: int  # rows that it takes in each step
    warps: int
    stages: int
    masked_stages: int = 0


Table = dict[Pass, dict[int, Tile]]  # by the width of the widest tile

# Measured. Small programs win, because two or more share a multiprocessor and one's softmax hides the other's products.
HOPPER: Table = {
    "forward": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 3), 256: Tile(64, 64, 4, 3)},
    "query_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(64, 32, 4, 3)},
    "key_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(64, 64, 8, 2)},
}
# For other GPUs, from the compiler's reports of registers and shared memory alone.
HALF: Table = {
    "forward": {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 4, 2)},
    "query_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 32, 4, 3), 256: Tile(64, 32, 4, 2)},
    "key_grad": {64: Tile(64, 32, 4, 3), 128: Tile(64, 32, 4, 3), 256: Tile(32, 32, 8, 2)},
}
SINGLE = {64: Tile(64, 32, 4, 2), 128: Tile(32, 32, 4, 2), 256: Tile(16, 16, 4, 1)}  # float32; measured on Hopper


def first_tile(which: Pass, width: int, half: bool, hopper: bool, mapped: bool, own_length: int) -> Tile:
    tile = ((HOPPER if hopper else HALF)[which] if half else SINGLE)[max(width, 64)]
    while tile.own >= 2 * max(own_length, 16) or (mapped and tile.own > CELL):
        tile = tile._replace(own=tile.own // 2, warps=4 if width <= 128 else tile.warps)
    return tile._replace(masked_stages=min(2, tile.stages)) if mapped else tile


def shrinking(tile: Tile) -> Iterator[Tile]:
    """The tile, then ever smaller ones for when it does not fit in shared memory."""
    yield tile
    while tile.stages > 1 or max(tile.own, tile.other) > 16:
        if tile.stages > 2 or max(tile.own, tile.other) == 16:
            tile = tile._replace(stages=tile.stages - 1)
        else:
            tile = tile._replace(own=tile.own // 2) if tile.own > tile.other else tile._replace(other=tile.other // 2)
        yield tile
