"""Names and structures that the skeleton shares with generated formulas. Those of the host are in `arguments.py`."""

from typing import NamedTuple

import triton.language as tl

from ..arguments import Inputs

QUERY_SIDE, KEY_SIDE = tl.constexpr(0), tl.constexpr(1)  # the values of a `SIDE`; the other side is `1 - SIDE`
FULL_COUNT, LIVE_COUNT = tl.constexpr(0), tl.constexpr(1)  # the header of a listing; see `tile_map.py`


class Place(NamedTuple):
    """Queries or keys. If they are visited in boxes, `digits` has their coordinates on the grid; see `walk.py`."""

    token: tl.tensor
    digits: tl.tuple
    first: tl.tensor  # the least token, if they are a run from `place`


class Pairs(NamedTuple):
    """One tile: the queries `i` and keys `j`, which broadcast to it, and what `load_tiles` gave for them."""

    b: tl.tensor
    h: tl.tensor
    i: tl.tensor
    j: tl.tensor
    inputs: Inputs
    loaded: tl.tuple
