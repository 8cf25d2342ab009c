"""One pass of the kernel for tensors of given layouts: all that a launch may depend on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from ...spec import AttentionSpec
from ...spec.evaluate import band_limits
from ...spec.expr import KEY, QUERY, Expr
from ...spec.linear import MAX_EXTENT
from .codegen.attention import matrix_loads
from .device import is_hopper
from .layout import Layout, is_describable, widths
from .shapes import CELL, Pass
from .skipping.tiling import Tiling, tiling_of

# The matrices that each kernel takes first, and those among them that it streams in tiles.
MATRICES: dict[Pass, tuple[str, ...]] = {
    "forward": ("q", "k", "v", "out"),
    "query_grad": ("q", "k", "v", "out", "dout", "dq"),
    "key_grad": ("q", "k", "v", "dout", "dk", "dv"),
    "backward": ("q", "k", "v", "dout", "dq", "dk", "dv"),
}
OVER_KEYS = ("k", "v", "dk", "dv")
AS_WIDE_AS_VALUES = ("v", "out", "dout", "dv")


@dataclass(frozen=True)
class Problem:
    """Two calls with the same problem differ only in what their tensors hold."""

    which: Pass
    spec: AttentionSpec
    dims: tuple[int, int]  # of keys and of values, before any padding
    sizes: tuple[int, ...]
    learned: tuple[int, ...]
    tf32: bool
    device: torch.device
    matrices: tuple[Layout, ...]
    captured: tuple[Layout, ...]
    listings: tuple[Layout, ...]  # see `tile_map.py`
    remaining: tuple[Layout | None, ...]  # every other tensor that the kernel takes
    one_tile: bool  # see `choice.is_one_tile`

    def check(self) -> None:
        if self.spec.hints.lengths not in (None, self.extents[2:]):
            raise ValueError(f"the spec is for the lengths {self.spec.hints.lengths}, not {self.extents[2:]}")
        if max(*self.extents, *map(abs, self.sizes)) > MAX_EXTENT:
            raise ValueError(f"attnrewrite's Triton kernel takes axes of up to {MAX_EXTENT:,}, not {self.extents}")

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return *self.matrices[0].shape[:3], self.matrices[1].shape[2]

    @property
    def scores(self) -> int:
        return math.prod(self.extents)

    @property
    def group(self) -> int:
        return self.matrices[0].shape[1] // self.matrices[1].shape[1]

    @property
    def half(self) -> bool:
        return self.matrices[0].dtype != torch.float32

    @property
    def hopper(self) -> bool:
        return is_hopper(self.device)

    @property
    def widths(self) -> tuple[int, int]:
        return widths(*self.dims)

    @property
    def tiling(self) -> Tiling:
        return tiling_of(self.spec)

    @property
    def side(self) -> int:
        """0 if a program owns queries, and 1 if it owns keys."""
        return int(self.which == "key_grad")

    @property
    def own_length(self) -> int:
        return self.tiling.walks[self.side].cells * CELL if self.tiling.walks else self.extents[2 + self.side]

    @cached_property
    def staged(self) -> Expr | None:
        """A mask or bias whose tiles the copy engine can bring."""
        for load in matrix_loads(*self.spec.formulas):
            layout, outer = self.captured[load.value], load.args[:-2]
            plain = load.args[-2:] == (QUERY, KEY) and len(outer) <= 3 and not any(x.uses(QUERY, KEY) for x in outer)
            if plain and layout.dtype.itemsize <= 4 and is_describable(layout):
                return load
        return None

    @property
    def question(self) -> dict[str, object]:
        """What its timings are stored under. Dynamic extents count to the next power of two."""
        extents = self.extents if self.spec.hints.lengths else [1 << (n - 1).bit_length() for n in self.extents]
        dtypes = [str(x.dtype) for x in (self.matrices[0], *self.captured)]
        plain = {"pass": self.which, "spec": self.spec.text, "dims": self.dims, "learned": self.learned}
        return plain | {"extents": extents, "group": self.group, "dtypes": dtypes, "tf32": self.tf32}

    @cached_property
    def band(self) -> tuple[int, int]:
        return band_limits(self.tiling.live, list(self.sizes), *self.extents[2:])
