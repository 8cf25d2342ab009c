"""The tile map: a summary of a mask that is more than a band, made on the device.

The pairs are cut into cells of `CELL` by `CELL`. A cell is empty if nothing in it is live, full if nothing in it is
masked, and else partial. The map is two int32 tensors `[batch or 1, heads or 1, lines, room]`: a listing for each row
of cells, and one for each column. A listing holds the count of full cells, the count of live ones, the full cells, the
partial ones, and room for at least one more entry, which kernels read ahead and ignore. With double cells there are two
more such tensors, for cells of twice the side.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....compat.symbols import always
from ....runtime import faults
from ....runtime.constant_cache import is_capturing, made_once
from ....runtime.library import define
from ....runtime.numbers import Size, greatest
from ....runtime.plans import Buffer, Draft, LaunchPlan, LaunchPlans, examples_of
from ....spec import AttentionSpec, Operands, text
from ....spec.algebra import compact
from ....spec.evaluate import band_limits, padded_extents
from ....spec.expr import BATCH, HEAD, Expr
from ....spec.intervals import bounds_by_cell, bounds_of
from ....spec.masks import matrix_loads
from ..architectures import new_draft
from ..arguments import Inputs, Lengths
from ..codegen.build import build
from ..codegen.printer import Slots
from ..codegen.tile_map import map_source
from ..device import cdiv
from ..launch import KernelDraft
from ..layout import Unspecialised, captured, needs_wide_offsets
from ..shapes import CELL, GROUP, HEADER, SHORT_LINE, room_for
from .listings import FULL_COUNT, LIVE_COUNT
from .tiling import tiling_of
from .walk import Walks, cell_counts, choose_walks, in_digits

CLASSIFIED_CELLS = 2  # side by side in one program


class _Request(NamedTuple):
    """The operator's arguments. They name only what the mask depends on, so layers that share the mask share a call."""

    mask: str  # see `_encode`
    device: torch.device
    tensors: Sequence[Tensor]
    sizes: Sequence[int]
    extents: Sequence[int]


class Mapper:
    """Makes the tile maps of one mask on one device."""

    def __init__(self, mask: str, device: torch.device) -> None:
        data, self.device = json.loads(mask), device
        self.live, self.full = text.decode(data)
        self.lengths, self.double_cells = data["lengths"] and tuple(data["lengths"]), data["double_cells"]
        self.walks: Walks | None = choose_walks(self.live, self.lengths)
        self.make, self.failure = LaunchPlans(self._plan), ""

    def lines(self, queries: Size, keys: Size) -> list[tuple[Size, Size]]:
        """The lines of each listing, and the cells in a line."""
        counts = [cell_counts(self.walks, queries, keys)]
        if self.double_cells:
            counts.append((cdiv(counts[0][0], 2), cdiv(counts[0][1], 2)))
        return [shape for down, across in counts for shape in ((down, across), (across, down))]

    def shapes(self, extents: Sequence[Size]) -> list[tuple[Size, ...]]:
        """A single line would specialise a dynamic length."""
        return [(*extents[:2], greatest(2, lines), room_for(cells)) for lines, cells in self.lines(*extents[2:])]

    def _plan(self, arguments: Sequence[Any], exact: bool) -> LaunchPlan:
        with new_draft(arguments, self.device, exact) as draft:
            return draft.plan(self.describe(draft, *draft.arguments, new=draft.new_empty))

    def describe(
        self,
        draft: KernelDraft,
        tensors: Any,
        sizes: Sequence[Size],
        extents: Sequence[Size],
        *,
        new: Callable[..., Buffer],
    ) -> list[Buffer]:
        """Two launches. The first finds the bounds of the mask's terms or, if they do not decide, judges each cell."""
        walks, vary = self.walks, self.lengths is None
        pairs, (down, across) = extents[0] * extents[1], cell_counts(walks, *extents[2:])
        matrices = [x.value for x in matrix_loads(self.live, self.full)]
        strided, chunks = captured(tensors, matrices, vary)
        queries, keys, *numbers = map(Unspecialised, (*extents[2:], *sizes)) if vary else (*extents[2:], *sizes)
        lengths = Lengths(queries, keys)  # type: ignore[arg-type]
        given: dict[str, Any] = {"inputs": Inputs(lengths, strided, tuple(numbers)), "heads": extents[1]}  # type: ignore[arg-type]
        source = map_source(
            self.live, self.full, walks, Slots(chunks), needs_wide_offsets(tensors), draft.launches_early
        )
        survey = build(source, "skipping.skeleton.survey")
        if (bounds := bounds_of(in_digits(self.live, walks), in_digits(self.full, walks))).decides:
            groups = cdiv(down, GROUP) + cdiv(across, GROUP)
            findings = draft.new_scratch([pairs * groups * max(1, 2 * len(bounds.terms) * (GROUP + 1))], torch.int64)
            draft.launch(survey, "bound_kernel", pairs * groups, given | {"Table": findings}, num_warps=8)
        else:
            width = 1 if walks else SHORT_LINE if bounds_by_cell(self.live, self.full, CELL) else CLASSIFIED_CELLS
            findings = draft.new_scratch([pairs * down * across], torch.int8)
            low, high = band_limits(self.live, sizes, *extents[2:])
            given |= {"Cells": findings, "low": low, "high": high, "WIDTH": width}
            draft.launch(survey, "classify_kernel", pairs * down * cdiv(across, width), given, num_warps=4)
        listings = [new(shape, torch.int32) for shape in self.shapes(extents)]
        given = {"Findings": findings, "listings": tuple(listings), "inputs": Inputs(lengths)}
        given["SHORT"] = always(greatest(down, across) <= SHORT_LINE)
        programs = pairs * sum(count for count, _ in self.lines(*extents[2:]))
        draft.launch(build(source, "skipping.skeleton.listing"), "list_kernel", programs, given, True, num_warps=1)
        return listings


mapper_of = lru_cache(maxsize=1024)(Mapper)


def tile_map(spec: AttentionSpec, operands: Operands, double_cells: bool = False) -> list[Tensor]:
    """As an operator of the graph."""
    return TILE_MAP(*_request(spec, operands, double_cells))


def own_tile_map(
    draft: KernelDraft, spec: AttentionSpec, operands: Operands, double_cells: bool
) -> tuple[list[Buffer], Callable[[], list[Tensor]]]:
    """As the first launches of an attention's plan. The function makes it for the call at hand."""
    given: list[Any]
    mask, device, *given = _request(spec, operands, double_cells)
    mapper = mapper_of(mask, device)
    return mapper.describe(draft, *given, new=draft.new_scratch), lambda: mapper.make(*examples_of(given))


def fixed_tile_map(draft: Draft, spec: AttentionSpec, operands: Operands, double_cells: bool) -> list[Buffer]:
    """For a mask that never changes. It is made at the first call, and cut down to its longest listing."""
    mask, device, tensors, _, numbers = _request(spec, operands, double_cells)
    extents = tuple(map(int, numbers))

    def make(tensors: list[Tensor]) -> list[Tensor]:
        mapper = mapper_of(mask, device)
        made = zip(mapper.make(tensors, [], extents), mapper.lines(*extents[2:]), strict=True)
        return [_sorted(x[:, :, :lines], by_query=n % 2 == 0) for n, (x, (lines, _)) in enumerate(made)]

    key = mask, extents, spec.hints.frozen
    return draft.apply(lambda tensors: made_once(key, device, partial(make, tensors)), tensors)


def _sorted(listing: Tensor, by_query: bool) -> Tensor:
    """Sorts the lines by their work, so that the Hopper kernels can begin with the longest. No line moves: the last
    entry of line `n` holds the number of the line that comes `n`-th.
    """
    if not is_capturing(listing.device):
        listing = listing[..., : HEADER + int(listing[..., LIVE_COUNT].max()) + 1]
    work = 2 * listing[..., LIVE_COUNT] - listing[..., FULL_COUNT]  # a partial cell counts twice
    order = work.argsort(dim=-1, descending=not by_query, stable=True)
    return torch.cat([listing[..., :-1], order[..., None].int()], -1)


def _request(spec: AttentionSpec, operands: Operands, double_cells: bool) -> _Request:
    mask, tensors, sizes, varies = _encode(spec, double_cells)
    extents = [n if used else 1 for n, used in zip(padded_extents(spec, operands), (*varies, True, True), strict=True)]
    used = [operands.tensors[n] for n in tensors], [operands.sizes[n] for n in sizes]
    return _Request(mask, operands.q.device, *used, extents)


@lru_cache(maxsize=1024)
def _encode(spec: AttentionSpec, double_cells: bool) -> tuple[str, list[int], list[int], list[bool]]:
    """The mask as JSON, the slots of its tensors and sizes, and whether it depends on the batch and on the head."""
    formulas: Sequence[Expr]
    formulas, tensors, sizes = compact(tiling_of(spec).live, tiling_of(spec).full)
    data = text.encode(*formulas) | {"lengths": spec.hints.lengths, "double_cells": double_cells}
    varies = [any(x.uses(axis) for x in formulas) for axis in (BATCH, HEAD)]
    return json.dumps(data, separators=(",", ":")), tensors, sizes, varies


def _empty(mask: str, device: torch.device, tensors: Any, sizes: Any, extents: Sequence[int]) -> list[Tensor]:
    return [torch.empty(shape, dtype=torch.int32, device=device) for shape in mapper_of(mask, device).shapes(extents)]


def _make_or_list_all(mask: str, device: torch.device, *arguments: Any) -> list[Tensor]:
    """If its kernels fail, every cell counts as partial, and the attention that gets the map reports the fault."""
    if not (mapper := mapper_of(mask, device)).failure:
        try:
            return mapper.make(*arguments)
        except Exception as error:
            if faults.is_out_of_memory(error):
                raise
            mapper.failure = faults.cause_of(error)
    request = _Request(mask, device, *arguments)
    listings = _empty(*request)
    for listing, (_, cells) in zip(listings, mapper.lines(*request.extents[2:]), strict=True):
        listing.copy_(torch.arange(-HEADER, listing.size(3) - HEADER, device=device))
        listing[..., FULL_COUNT], listing[..., LIVE_COUNT] = 0, cells
    return listings


def check_tile_map(spec: AttentionSpec, device: torch.device, double_cells: bool) -> None:
    if failure := mapper_of(_encode(spec, double_cells)[0], device).failure:
        raise RuntimeError(failure)


SCHEMA = "tile_map(str mask, Device device, Tensor[] tensors, SymInt[] sizes, SymInt[] extents) -> Tensor[]"
TILE_MAP = define(SCHEMA, _make_or_list_all, _empty, None)
