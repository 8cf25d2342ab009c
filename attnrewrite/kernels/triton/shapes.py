"""The sizes of tiles, and of the cells of a tile map."""

from __future__ import annotations

from typing import Literal, NamedTuple

# Gradients come from "query_grad" and then "key_grad", or from one kernel: "all_grads" for long rows, and "backward"
# for a site of one tile, which needs no saved output.
Pass = Literal["forward", "query_grad", "key_grad", "all_grads", "backward"]
CELL = 64  # the side of a tile map's cell
GROUP = 64  # cells in a line that the tile map can rule out at once
SHORT_LINE = 128  # cells that it lists in one step
HEADER = 2  # entries of a listing ahead of its cells
MAX_SUMMED_FEATURES = 512  # of the values of a block, in the registers of one program on Hopper
PART_WIDTH = MAX_SUMMED_FEATURES + 8  # floats in a row of a part; see `sm90/skeleton/parts.py`
ROOM_STEP = 16  # Triton compiles a kernel anew if a stride starts or stops being a multiple of this


def room_for(entries: int) -> int:
    """Of a listing with that many entries behind its header, and one to read ahead."""
    return (HEADER + entries + ROOM_STEP) // ROOM_STEP * ROOM_STEP


class Tile(NamedTuple):
    own: int  # rows that a program keeps
    other: int  # rows that it takes in each step
    warps: int
    stages: int  # of the pipeline over full tiles
    masked_stages: int = 2  # of the one over partial tiles, whose masks need shared memory too
    registers: int = 0  # a cap for each thread
    wave: int = 0  # how many programs run together; each scheme says how it counts them
    residents: int = 1  # programs on each multiprocessor, if they stay there
    by_rows: bool = False  # whether each warp is made to take whole rows, though a block is wider than high
    reads_marks: bool = True  # if not, the gradient of the keys reads two numbers for every row; see `softmax.py`

    def with_fewer_stages(self) -> Tile | None:
        return self._replace(stages=self.stages - 1) if self.stages > 1 else None

    def __str__(self) -> str:
        """Its name in stored timings."""
        return " ".join(f"{name}={x}" for name, x in self._asdict().items() if x != self._field_defaults.get(name))


Table = dict[Pass, dict[int, Tile]]  # by the width of the widest tile
Kernels = dict[Pass, tuple[str, str]]  # the module of the skeleton, and the function in it
