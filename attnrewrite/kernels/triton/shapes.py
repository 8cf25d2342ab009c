"""Tile sizes. `python -m benchmarks.tiles` times the candidates on a GPU."""

from __future__ import annotations

from typing import Literal, NamedTuple

Pass = Literal["forward", "query_grad", "key_grad", "backward"]
Scheme = Literal["plain", "hopper", "split", "pooled"]
CELL = 64  # the side of a tile map's cell, which no tile of a mapped site exceeds
GROUP = 64  # cells in a line that the tile map can rule out at once
SHORT_LINE = 128  # cells that it lists in one step
HEADER = 2  # entries of a listing ahead of its cells
ROOM_STEP = 16  # Triton compiles a kernel anew if a stride starts or stops being a multiple of this


def room_for(entries: int) -> int:
    """Of a listing with that many entries behind its header, and one to read ahead."""
    return (HEADER + entries + ROOM_STEP) // ROOM_STEP * ROOM_STEP


class Classifier(NamedTuple):
    cells: int  # side by side in one program
    warps: int


CLASSIFIER = Classifier(2, 4)
CSR_BYTES: dict[Pass, int] = {"forward": 2048, "query_grad": 2048, "key_grad": 2048}  # of one tensor in one step


class Tile(NamedTuple):
    own: int  # rows that a program keeps
    other: int  # rows that it takes in each step
    warps: int
    stages: int  # of the pipeline over full tiles
    masked_stages: int = 2  # of the one over partial tiles, whose masks need shared memory too
    registers: int = 0  # a cap for each thread
    wave: int = 0  # a cap on the programs of the heads that run together; if split or pooled, those of a multiprocessor
    scheme: Scheme = "plain"
    residents: int = 1  # programs on each multiprocessor, for the Hopper kernels

    def __str__(self) -> str:
        """Its name in stored timings."""
        return " ".join(f"{name}={x}" for name, x in self._asdict().items() if x != self._field_defaults.get(name))


Table = dict[Pass, dict[int, Tile]]  # by the width of the widest tile

# Measured. Small programs win, because several share a multiprocessor and one's softmax hides another's products.
HOPPER: Table = {
    "forward": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 3), 256: Tile(64, 64, 4, 3)},
    "query_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(64, 32, 4, 3)},
    "key_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(64, 64, 8, 2)},
}
HOPPER_MAPPED: Table = HOPPER | {"key_grad": HOPPER["key_grad"] | {128: Tile(64, 32, 4, 3, 3)}}  # fewer registers
# With a tile map, a plain softmax and no matrix of floats to load, a fourth program fits on a multiprocessor.
HOPPER_LEAN: Table = HOPPER_MAPPED | {
    "forward": HOPPER["forward"] | {64: Tile(64, 64, 4, 2, registers=128, wave=660)},
    "query_grad": HOPPER["query_grad"] | {64: Tile(64, 64, 4, 2, registers=128)},
}
# For other GPUs, from the compiler's reports of registers and shared memory alone.
HALF: Table = {
    "forward": {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 4, 2)},
    "query_grad": {64: Tile(64, 64, 4, 3), 128: Tile(64, 32, 4, 3), 256: Tile(64, 32, 4, 2)},
    "key_grad": {64: Tile(64, 32, 4, 3), 128: Tile(64, 32, 4, 3), 256: Tile(32, 32, 8, 2)},
}
# For float32, measured on Hopper.
SINGLE: Table = {
    "forward": {64: Tile(64, 32, 4, 2), 128: Tile(64, 32, 4, 2), 256: Tile(16, 16, 4, 1)},
    "query_grad": {64: Tile(64, 32, 4, 2), 128: Tile(32, 32, 4, 2), 256: Tile(16, 16, 4, 1)},
    "key_grad": {64: Tile(64, 32, 4, 2), 128: Tile(32, 32, 4, 2), 256: Tile(16, 16, 4, 1)},
}
# For the Hopper kernels. Two warpgroups share each tile if that wastes little, and else one has its own.
COARSE: Table = {
    "forward": {128: Tile(128, 128, 4, 2, 1, scheme="hopper")},
    "query_grad": {128: Tile(128, 64, 4, 3, 1, scheme="hopper")},
    "key_grad": {64: Tile(128, 64, 4, 4, 2, scheme="hopper"), 128: Tile(128, 64, 4, 3, 1, scheme="hopper")},
}
FINE: Table = {
    "forward": {
        64: Tile(64, 64, 4, 3, 2, scheme="hopper", residents=3),
        128: Tile(64, 64, 4, 2, 1, scheme="hopper", residents=2),
    },
    "query_grad": {64: Tile(64, 64, 4, 4, 2, scheme="hopper", residents=2)},
    "key_grad": {64: Tile(64, 64, 4, 4, 2, scheme="hopper", residents=2)},
}
CANDIDATES = [Tile(64, 64, 4, 2), Tile(64, 32, 4, 3, 3), Tile(128, 64, 8, 3)]
# These are by whether the precision is half. Their rows follow from the problem.
SPLIT = {True: Tile(0, 64, 4, 2, wave=8, scheme="split"), False: Tile(0, 32, 4, 2, wave=8, scheme="split")}
POOLED: dict[Pass, Tile] = {
    "forward": Tile(0, 0, 4, 3, wave=8, scheme="pooled"),
    "backward": Tile(0, 0, 4, 3, wave=2, scheme="pooled"),
}


def smaller(tile: Tile) -> Tile | None:
    """The next tile to try if this one does not fit in shared memory."""
    if tile.stages > 2 or tile.scheme != "plain" or max(tile.own, tile.other) == 16:
        return tile._replace(stages=tile.stages - 1) if tile.stages > 1 else None
    return tile._replace(own=tile.own // 2) if tile.own > tile.other else tile._replace(other=tile.other // 2)
