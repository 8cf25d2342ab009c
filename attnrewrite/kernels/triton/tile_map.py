"""The tile map: a summary of a mask that is more than a band, made on the device.

The pairs are cut into cells of `CELL` by `CELL`. A cell is empty if nothing in it is live, full if nothing in it is
masked, and else partial. The map is two int32 tensors `[batch or 1, heads or 1, lines, room]`: a listing for each row
of cells, and one for each column. A listing holds the count of full cells, the count of live ones, the full cells, the
partial ones, and room for at least one more entry, which kernels read ahead and ignore.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec import AttentionSpec, Operands, text
from ...spec.algebra import compact
from ...spec.evaluate import band_limits
from ...spec.expr import BATCH, HEAD, Expr
from ...spec.intervals import bounds_of
from ..fused import LIBRARY
from ..kept import is_capturing, kept
from .build import build
from .device import Launch, cdiv, is_hopper
from .layout import Layout, layout_of, needs_wide_offsets
from .map_codegen import map_source
from .printer import Slots
from .shapes import CLASSIFIER, GROUP, HEADER, SHORT_LINE
from .tiling import tiling_of
from .walk import Walks, cell_counts, choose_walks, in_digits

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


def tile_map(spec: AttentionSpec, operands: Operands) -> list[Tensor]:
    """As an operator of the graph."""
    return torch.ops.attnrewrite.tile_map(*_request(spec, operands))


def kept_tile_map(spec: AttentionSpec, operands: Operands) -> list[Tensor]:
    """For a mask that never changes. It is made at the first call, and cut down to its longest listing."""
    request = _request(spec, operands)

    def make() -> list[Tensor]:
        listings = _fill(*request)
        if is_capturing(request.device):
            return listings
        return [x[..., : HEADER + int(x[..., 1].max()) + 1].contiguous() for x in listings]

    return kept((request.formulas, *request.extents, spec.frozen), request.device, make)


def _request(spec: AttentionSpec, operands: Operands) -> _Request:
    formulas, tensors, sizes, varies = _encode(spec)
    extents = [n if used else 1 for n, used in zip(operands.extents, (*varies, True, True), strict=True)]
    captured = [operands.tensors[n] for n in tensors], [operands.sizes[n] for n in sizes]
    return _Request(*captured, extents, formulas, operands.q.device)


@lru_cache(maxsize=1024)
def _encode(spec: AttentionSpec) -> tuple[str, list[int], list[int], list[bool]]:
    (live, full), tensors, sizes = compact(tiling_of(spec).live, tiling_of(spec).full)
    formulas = json.dumps(text.encode(live, full) | {"lengths": spec.lengths}, separators=(",", ":"))
    return formulas, tensors, sizes, [live.uses(axis) or full.uses(axis) for axis in (BATCH, HEAD)]


@lru_cache(maxsize=1024)
def _decode(formulas: str) -> tuple[Expr, Expr, Walks | None]:
    data = json.loads(formulas)
    live, full = text.decode(data)
    return live, full, choose_walks(live, data["lengths"] and tuple(data["lengths"]))


def _allocate(
    tensors: Sequence[Tensor], sizes: Sequence[int], extents: Sequence[int], formulas: str, device: torch.device
) -> list[Tensor]:
    counts = cell_counts(_decode(formulas)[2], *extents[2:])
    return [  # a single line would specialise a dynamic length
        torch.empty((*extents[:2], torch.sym_max(2, lines), HEADER + cells + 1), dtype=torch.int32, device=device)
        for lines, cells in (counts, counts[::-1])
    ]


@lru_cache(maxsize=256)
def _prepare(
    layouts: tuple[Layout, ...], sizes: tuple[int, ...], extents: tuple[int, ...], formulas: str, device: torch.device
) -> Callable[[Sequence[Tensor], list[Tensor]], None]:
    """Two launches. The first finds the bounds of the mask's terms or, if those do not decide, reads every pair."""
    live, full, walks = _decode(formulas)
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
    write = Launch(kernels.list_kernel, device, pairs * (down + across), num_warps=1, launch_pdl=is_hopper(device))

    def run(tensors: Sequence[Tensor], listings: list[Tensor]) -> None:
        findings = torch.empty((pairs, max(room, 1)), dtype=dtype, device=device)
        env = (*extents[2:], *Slots.pack(tensors), *sizes)
        survey(findings, env, extents[1], *options, kernels.DIGEST)
        write(findings, *listings, extents[2:], max(down, across) <= SHORT_LINE, kernels.DIGEST)

    return run


def _fill(
    tensors: Sequence[Tensor], sizes: Sequence[int], extents: Sequence[int], formulas: str, device: torch.device
) -> list[Tensor]:
    listings = _allocate(tensors, sizes, extents, formulas, device)
    layouts = tuple(map(layout_of, tensors))
    _prepare(layouts, tuple(sizes), tuple(extents), formulas, listings[0].device)(tensors, listings)
    return listings


LIBRARY.impl("tile_map", _fill, "CompositeExplicitAutograd")
torch.library.register_fake("attnrewrite::tile_map", _allocate, lib=LIBRARY)
