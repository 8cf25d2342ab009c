"""How fast a kernel runs a site on an H100, as a provider tells the planner. `planning/costs.py` makes times of it."""

from __future__ import annotations

from typing import NamedTuple


class Pace(NamedTuple):
    """Of one pass, on a GPU that is full."""

    teraflops: float  # counting two products forward and five backward
    picoseconds: float = 0.0  # the least for each pair, which binds where heads are narrow
    more_picoseconds: float = 0.0  # for each pair, on top of either
    microseconds: float = 8.0  # for each call


class Speed(NamedTuple):
    forward: Pace
    backward: Pace
    splits_keys: bool = False  # whether few queries still fill the GPU in the forward pass
    more_features: int = 0  # that it multiplies for each pair, beyond those of the keys and values
    packs_heads: bool = True  # whether, where it splits the keys, the heads of a group share a block
