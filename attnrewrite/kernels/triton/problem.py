"""One pass of the kernel in a launch plan: all that a scheme may look at."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ...compat.symbols import always
from ...runtime.numbers import Size
from ...runtime.plans import Buffer
from ...spec import AttentionSpec, Operands
from ...spec.evaluate import band_limits, padded_extents
from ...spec.linear import MAX_EXTENT
from ...spec.masks import matrix_loads
from ...spec.products import factor_slots, further_products, holds_products
from . import layout
from .arguments import Inputs, Lengths, Strided
from .codegen.attention import Variant
from .codegen.build import has_ptx, is_interpreted
from .codegen.printer import Slots
from .codegen.tangents import TangentSlots
from .copies import readable
from .device import cdiv, next_power_of_two, uses_tf32
from .launch import KernelDraft
from .layout import PITCH, Unspecialised
from .loads import block_loads, is_read_once
from .shapes import CELL, Pass
from .skipping.listings import TileMap
from .skipping.tiling import Tiling, tiling_of

MANY_KEYS = 4 * CELL
MIN_POOLED_HEADS = 1024  # where lengths vary, fewer are not worth another kernel
OVER_KEYS = ("K", "V", "DK", "DV", "DVRemainder", "TK", "TV")
AS_WIDE_AS_VALUES = ("V", "Out", "Spare", "DOut", "DV", "DVRemainder", "TV", "TOut")


def lengths_vary(spec: AttentionSpec) -> bool:
    return not all(x.limit.is_const for x in spec.jagged.sides) if spec.jagged else spec.hints.lengths is None


def fits_its_lengths(spec: AttentionSpec, extents: Sequence[Size]) -> bool:
    """Whether the choice of a kernel may follow the lengths.

    Where they vary, one kernel serves all of them, as building another would stop a server for seconds. Only few
    queries with many keys, as in decoding, are worth their own.
    """
    return not lengths_vary(spec) or (always(extents[2] <= CELL) and always(extents[3] > MANY_KEYS))


def has_wide_heads(operands: Operands) -> bool:
    return bool(max(operands.q.size(3), operands.v.size(3)) > layout.MAX_TILE_WIDTH)


def is_one_tile(spec: AttentionSpec, operands: Operands) -> bool:
    """Whether one program can do both passes of a whole head, as for a window of an image."""
    q, k, v = operands[:3]
    if spec.jagged or spec.pages or spec.confines_nan or holds_products(spec.score):
        return False
    if q.size(1) != k.size(1) or max(q.size(3), v.size(3)) * q.itemsize > 256:
        return False
    short = always(q.size(2) <= CELL) and always(k.size(2) <= CELL)
    return bool(short and (spec.hints.lengths or always(q.size(0) * q.size(1) >= MIN_POOLED_HEADS)))


@dataclass(frozen=True, eq=False)
class Problem:
    which: Pass
    draft: KernelDraft
    spec: AttentionSpec
    operands: Operands  # of buffers, as the caller gave them
    matrices: Mapping[str, Buffer]  # by the name of the kernel's parameter, and `readable` if it reads them
    vectors: Mapping[str, Any]  # its other tensors, such as the statistics of the rows
    tile_map: TileMap | None  # of buffers
    example_tile_map: Callable[[], TileMap]  # gives its tensors for the call at hand
    sums: Mapping[int, Buffer]  # the gradients of learned tensors, by slot
    verdicts: dict[Hashable, bool]  # what a scheme has judged once for all calls of the route
    only_if: Buffer | None  # a flag on the device, or one for each row. With it, the pass is a second go
    exact_peak: bool  # whether each row's peak must be its largest logit
    remainders: bool  # see `Route.remainders`
    wide_atomics: bool  # see `Variant`
    tangent_slots: TangentSlots | None = None  # likewise
    eight_bits: bool = False

    def __post_init__(self) -> None:
        if self.spec.hints.lengths not in (None, self.extents[2:]):
            raise ValueError(f"the spec is for the lengths {self.spec.hints.lengths}, and the tensors have others")
        if not all(self.draft.is_within(n, MAX_EXTENT) for n in (*self.extents, *map(abs, self.operands.sizes))):
            raise ValueError(f"attnrewrite's Triton kernel takes axes of up to {MAX_EXTENT:,}")

    @cached_property
    def extents(self) -> tuple[Size, ...]:
        return padded_extents(self.spec, self.operands)

    @property
    def lengths_vary(self) -> bool:
        return lengths_vary(self.spec)

    @property
    def fits_its_lengths(self) -> bool:
        return fits_its_lengths(self.spec, self.extents)

    @property
    def scores(self) -> Size:
        return math.prod(self.extents)

    @property
    def group(self) -> int:
        """The query heads for each key head."""
        return int(self.operands.q.size(1)) // int(self.operands.k.size(1))

    @property
    def half(self) -> bool:
        return self.operands.q.dtype != torch.float32

    @property
    def dims(self) -> tuple[int, int]:
        """Of keys and of values, before any padding."""
        return int(self.operands.q.size(3)), int(self.operands.v.size(3))

    @property
    def widths(self) -> tuple[int, int]:
        return layout.widths(*self.dims)

    @property
    def tiling(self) -> Tiling:
        return tiling_of(self.spec)

    @property
    def takes_double_cells(self) -> bool:
        """Whether a tile may have twice a cell's side. A tile map must list such cells, and no block be smaller."""
        listed = not self.tile_map or bool(self.tile_map.double_cells)
        return listed and block_loads(self.spec) == block_loads(self.spec, 2 * CELL)

    @property
    def side(self) -> int:
        """0 if a program owns queries, and 1 if it owns keys."""
        return int(self.which in ("key_grad", "all_grads"))

    def places(self, side: int) -> Size:
        """The queries (0) or keys (1), with the gaps in their boxes."""
        return self.tiling.walks[side].cells * CELL if self.tiling.walks else self.extents[2 + side]

    @property
    def own_length(self) -> Size:
        return self.places(self.side)

    @cached_property
    def band(self) -> tuple[Size, Size]:
        """The least and greatest `j - i` that can be live."""
        return band_limits(self.tiling.live, self.operands.sizes, *self.extents[2:])

    @cached_property
    def _captured(self) -> tuple[tuple[Strided, ...], tuple[tuple[int, int] | None, ...]]:
        matrices = [x.value for x in matrix_loads(*self.spec.formulas)]
        return layout.captured(self.operands.tensors, matrices, self.lengths_vary)  # type: ignore[arg-type]

    @cached_property
    def factors(self) -> dict[int, Buffer]:
        """Those of the further products by slot, each `readable`. Ask only ahead of a launch, as it may add copies."""
        return {n: readable(self.operands.tensors[n]) for n in sorted(factor_slots(self.spec.score))}  # type: ignore[arg-type]

    @property
    def inputs(self) -> Inputs:
        numbers = *self.extents[2:], *self.operands.sizes
        queries, keys, *sizes = map(Unspecialised, numbers) if self.lengths_vary else numbers
        pitch = cdiv(self.operands.q.size(2), PITCH) * PITCH if self.spec.jagged else ()
        tensors = list(self._captured[0])
        for slot, factor in self.factors.items():  # the kernel knows that these strides are aligned
            tensors[slot] = Strided(factor, tuple(map(Unspecialised, factor.strides)))
        return Inputs(Lengths(queries, keys, pitch), tuple(tensors), tuple(sizes))  # type: ignore[arg-type]

    @cached_property
    def variant(self) -> Variant:
        """For a portable kernel."""
        return Variant(
            self.spec,
            Slots(self._captured[1]),
            *self.dims,
            half=self.half,
            tf32=not self.half and self.draft.depends_on(uses_tf32),
            wide=layout.needs_wide_offsets([*self.matrices.values(), *self.operands.tensors, *self.sums.values()]),  # type: ignore[list-item]
            interpreted=is_interpreted(),
            ptx=has_ptx(),
            learned=tuple(self.sums),
            owned=tuple(n for n in self.sums if is_read_once(self.spec, n, *self.extents[:2])),
            exact_peak=self.exact_peak,
            remainders=self.remainders,
            early=self.draft.launches_early,
            wide_atomics=self.wide_atomics,
            tangent_slots=self.tangent_slots,
            eight_bits=self.eight_bits,
            flags_by_row=bool(self.only_if and self.only_if.ndim),
            product_dims=tuple(x.features(self.operands.tensors) for x in further_products(self.spec.score)),
        )

    @property
    def question(self) -> dict[str, object]:
        """What its timings are stored under. Extents that vary count to the next power of two."""
        extents = list(map(next_power_of_two if self.lengths_vary else int, self.extents))
        dtypes = [str(x.dtype) for x in (self.operands.q, *self.operands.tensors)]
        plain = {"pass": self.which, "spec": self.spec.text, "dims": self.dims, "learned": tuple(self.sums)}
        return plain | {"extents": extents, "group": self.group, "dtypes": dtypes, "tf32": self.variant.tf32}
