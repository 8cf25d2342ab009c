"""Generates the part of the work list's kernel that depends on the spec. `skeleton/formulas.pyi` lists it."""

from __future__ import annotations

from ....spec.intervals import bounds_by_corners
from ..shapes import HEADER, SHORT_LINE
from ..skipping.tiling import tiling_of
from .attention import ENTRY_FIELDS, Variant
from .build import Source
from .printer import Printer
from .source import branch, define, module
from .tile_map import judge_by_corners


def work_list_source(variant: Variant) -> Source:
    """For the list that the attention kernels of this variant read."""
    jagged, tiling = variant.spec.jagged, tiling_of(variant.spec)
    assert jagged
    constants = ENTRY_FIELDS | {"HEADER": HEADER, "SHORT_LINE": SHORT_LINE, "EARLY": variant.early}
    constants |= {"TIGHT_QUERIES": jagged.queries.tight, "TIGHT_KEYS": jagged.keys.tight}
    constants |= {"UNCUT_QUERIES": jagged.queries.uncut, "UNCUT_KEYS": jagged.keys.uncut}
    starts = []
    for side in jagged.sides:
        emit = Printer(variant.slots, False, {})
        start = emit(side.start)
        starts.append([*emit.lines, f"result = tl.cast({start}, tl.int64)"])
    functions = [
        define("start_of(b, inputs, SIDE: tl.constexpr)", [*branch("SIDE == QUERY_SIDE", *starts), "return result"]),
        judge_by_corners(bounds_by_corners(tiling.live, tiling.full), Printer(variant.slots, False, {})),
    ]
    return module(constants, None, functions, variant.cell)
