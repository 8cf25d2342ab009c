"""Tile sizes. They follow the compiler's reports of registers and shared memory, and are not tuned on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

Pass = Literal["forward", "query_grad", "key_grad"]


class Tile(NamedTuple):
    own: int  # rows that a program keeps
    other: int  # rows that it takes in each step
    warps: int
    stages: int


# By the widest padded head size, for float16 and bfloat16.
HALF: dict[Pass, dict[int, Tile]] = {
    "forward": {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 2)},
    "query_grad": {64: Tile(64, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 4, 2)},
    "key_grad": {64: Tile(64, 64, 4, 3), 128: Tile(128, 32, 8, 3), 256: Tile(32, 32, 8, 2)},
}
SINGLE = {64: Tile(64, 32, 8, 2), 128: Tile(32, 32, 8, 2), 256: Tile(16, 16, 8, 1)}


def tiles_for(which: Pass, width: int, half: bool, busy: bool, own_length: int) -> Iterator[Tile]:
    """The tile to use, then ever smaller ones for when it does not fit in shared memory.

    `busy` kernels hold one more value for every score: a loaded mask or bias, or random bits.
    """
    tile = (HALF[which] if half else SINGLE)[max(width, 64)]
    if busy and which == "key_grad":
        tile = tile._replace(other=min(tile.other, 32))
    while tile.own >= 2 * max(own_length, 16):
        tile = tile._replace(own=tile.own // 2, warps=4 if width <= 128 else tile.warps)
    yield tile
    while tile.stages > 1 or max(tile.own, tile.other) > 16:
        if tile.stages > 2 or max(tile.own, tile.other) == 16:
            tile = tile._replace(stages=tile.stages - 1)
        else:
            tile = tile._replace(own=tile.own // 2) if tile.own > tile.other else tile._replace(other=tile.other // 2)
        yield tile
