"""The tile map: a summary of a mask that is more than a band, made on the device.

The pairs are cut into cells of `CELL` by `CELL`. A cell is empty if nothing in it is live, full if nothing in it is
masked, and else partial. The map is two int32 tensors `[batch or 1, heads or 1, lines, room]`: a listing for each row
of cells, and one for each column. A listing holds the count of full cells, the count of live ones, the full cells, the
partial ones, and room for at least one more entry, which kernels read ahead and ignore. A coarse map has two
more such tensors, for cells of twice the side.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....runtime import faults, replay
from ....runtime.constant_cache import is_capturing, kept
from ....runtime.fused import LIBRARY
from ....spec import AttentionSpec, Operands, text
from ....spec.algebra import compact
from ....spec.evaluate import band_limits
from ....spec.expr import BATCH, HEAD, Expr
from ....spec.intervals import bounds_of
from ..codegen.build import build
from ..codegen.printer import Slots
from ..codegen.tile_map import map_source
from ..device import cdiv, is_hopper
from ..launch import Launch
from ..layout import Layout, layout_of, needs_wide_offsets
from ..shapes import CELL, CLASSIFIER, GROUP, HEADER, SHORT_LINE, room_for
from .tiling import tiling_of
from .walk import Walks, cell_counts, choose_walks, in_digits

failures: dict[str, str] = {}  # the cause, by formulas
LIBRARY.define(
    "tile_map(Tensor[] tensors, SymInt[] sizes, SymInt[] extents, str formulas, Device device) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)


class _Request(NamedTuple):
    """Names only what the mask depends on, so that it is the same in every layer that shares the mask."""

    tensors: Sequence[Tensor]
    sizes: Sequence[int]
    extents: Sequence[int]
    formulas: str
    device: torch.device


def tile_map(spec: AttentionSpec, operands: Operands, coarse: bool = False) -> list[Tensor]:
    """As an operator of the graph."""
    return torch.ops.attnrewrite.tile_map(*_request(spec, operands, coarse))


def kept_tile_map(spec: AttentionSpec, operands: Operands, coarse: bool) -> list[Tensor]:
    """For a mask that never changes. It is made at the first call, and cut down to its longest listing."""
    request = _request(spec, operands, coarse)

    def make() -> list[Tensor]:
        listings = _fill(*request)
        for n, (lines, _) in enumerate(_shapes(request.formulas, *request.extents[2:])):
            listings[n] = _sorted(listings[n][:, :, :lines], by_query=n % 2 == 0)
        return listings

    return kept((request.formulas, *request.extents, spec.hints.frozen), request.device, make)


def _sorted(listing: Tensor, by_query: bool) -> Tensor:
    """Ends each line with the one to take in its place, so that the Hopper kernels begin with the longest."""
    if not is_capturing(listing.device):
        listing = listing[..., : HEADER + int(listing[..., 1].max()) + 1]
    order = (2 * listing[..., 1] - listing[..., 0]).argsort(dim=-1, descending=not by_query, stable=True)
    return torch.cat([listing[..., :-1], order[..., None].int()], -1)


def _request(spec: AttentionSpec, operands: Operands, coarse: bool) -> _Request:
    formulas, tensors, sizes, varies = _encode(spec, coarse)
    extents = [n if used else 1 for n, used in zip(operands.extents, (*varies, True, True), strict=True)]
    captured = [operands.tensors[n] for n in tensors], [operands.sizes[n] for n in sizes]
    return _Request(*captured, extents, formulas, operands.q.device)


@lru_cache(maxsize=1024)
def _encode(spec: AttentionSpec, coarse: bool) -> tuple[str, list[int], list[int], list[bool]]:
    (live, full), tensors, sizes = compact(tiling_of(spec).live, tiling_of(spec).full)
    formulas = json.dumps(
        text.encode(live, full) | {"lengths": spec.hints.lengths, "coarse": coarse}, separators=(",", ":")
    )
    return formulas, tensors, sizes, [live.uses(axis) or full.uses(axis) for axis in (BATCH, HEAD)]


@lru_cache(maxsize=1024)
def _decode(formulas: str) -> tuple[Expr, Expr, Walks | None, bool]:
    data = json.loads(formulas)
    live, full = text.decode(data)
    return live, full, choose_walks(live, data["lengths"] and tuple(data["lengths"])), data["coarse"]


def _shapes(formulas: str, queries: int, keys: int) -> list[tuple[int, int]]:
    """The lines of each listing, and the cells in a line."""
    walks, coarse = _decode(formulas)[2:]
    counts = [cell_counts(walks, queries, keys)]
    if coarse:
        counts.append((cdiv(queries, 2 * CELL), cdiv(keys, 2 * CELL)))
    return [shape for down, across in counts for shape in ((down, across), (across, down))]


def _allocate(
    tensors: Sequence[Tensor], sizes: Sequence[int], extents: Sequence[int], formulas: str, device: torch.device
) -> list[Tensor]:
    return [  # a single line would specialise a dynamic length
        torch.empty((*extents[:2], torch.sym_max(2, lines), room_for(cells)), dtype=torch.int32, device=device)
        for lines, cells in _shapes(formulas, *extents[2:])
    ]


@lru_cache(maxsize=256)
def _prepare(
    layouts: tuple[Layout, ...], sizes: tuple[int, ...], extents: tuple[int, ...], formulas: str, device: torch.device
) -> Callable[[Sequence[Tensor], list[Tensor]], None]:
    """Two launches. The first finds the bounds of the mask's terms or, if those do not decide, reads every pair."""
    live, full, walks, _ = _decode(formulas)
    bounds = bounds_of(in_digits(live, walks), in_digits(full, walks))
    source = map_source(live, full, walks, Slots.of(layouts), needs_wide_offsets(layouts), is_hopper(device))
    kernels = build(source, "scalars", "early", "survey", "listing")
    pairs, (down, across) = extents[0] * extents[1], cell_counts(walks, *extents[2:])
    if bounds.decides:
        groups = cdiv(down, GROUP) + cdiv(across, GROUP)
        room, dtype = 2 * len(bounds.terms) * groups * (GROUP + 1), torch.int64
        survey, options = Launch(kernels.bound_kernel, device, pairs * groups, num_warps=8), ()
    else:
        width = 1 if walks else CLASSIFIER.cells
        room, dtype = down * across, torch.int8
        survey = Launch(kernels.classify_kernel, device, pairs * down * cdiv(across, width), num_warps=CLASSIFIER.warps)
        options = (*band_limits(live, list(sizes), *extents[2:]), width)  # type: ignore[assignment]
    lines = sum(count for count, _ in _shapes(formulas, *extents[2:]))
    write = Launch(kernels.list_kernel, device, pairs * lines, num_warps=1, launch_pdl=is_hopper(device))

    def run(tensors: Sequence[Tensor], listings: list[Tensor]) -> None:
        findings = torch.empty((pairs, max(room, 1)), dtype=dtype, device=device)
        env = (*extents[2:], *Slots.pack(tensors), *sizes)
        survey(findings, env, extents[1], *options, kernels.DIGEST)
        write(findings, tuple(listings), extents[2:], max(down, across) <= SHORT_LINE, kernels.DIGEST)

    return run


def _fill(
    tensors: Sequence[Tensor], sizes: Sequence[int], extents: Sequence[int], formulas: str, device: torch.device
) -> list[Tensor]:
    listings = _allocate(tensors, sizes, extents, formulas, device)
    layouts = tuple(map(layout_of, tensors))
    _prepare(layouts, tuple(sizes), tuple(extents), formulas, listings[0].device)(tensors, listings)
    return listings


def _fill_or_list_all(*arguments: Any) -> list[Tensor]:
    """If its kernels fail, every cell counts as partial, and the attention that gets the map reports the fault."""
    request = _Request(*arguments)
    if request.formulas not in failures:
        try:
            return _fill(*request)
        except Exception as error:
            if faults.is_out_of_memory(error):
                raise
            failures[request.formulas] = faults.cause_of(error)
            replay.scripts.clear()
    listings = _allocate(*request)
    for listing, (_, cells) in zip(listings, _shapes(request.formulas, *request.extents[2:]), strict=True):
        listing.copy_(torch.arange(-HEADER, listing.size(3) - HEADER, device=listing.device))
        listing[..., 0], listing[..., 1] = 0, cells
    return listings


def check_tile_map(spec: AttentionSpec) -> None:
    for coarse in (False, True) if failures and tiling_of(spec).mapped else ():
        if cause := failures.get(_encode(spec, coarse)[0]):
            raise RuntimeError(cause)


replay.implement(LIBRARY, "tile_map", _fill_or_list_all, lambda *arguments: arguments[-1].type == "cuda")
torch.library.register_fake("attnrewrite::tile_map", _allocate, lib=LIBRARY)
