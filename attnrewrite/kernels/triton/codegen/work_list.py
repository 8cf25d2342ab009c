"""Generates the part of the work list's kernel that depends on the spec. `skeleton/formulas.pyi` lists it."""

from __future__ import annotations

from ....spec.intervals import bounds_by_corners
from ..shapes import HEADER, SHORT_LINE
from ..skipping.tiling import tiling_of
from .attention import ENTRY_FIELDS, Variant
from .build import Source
from .printer import Printer
from .source import branch, define, module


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
    emit = Printer(variant.slots, False, {})
    verdicts = ", ".join(f"{emit(x)} & (first_i + first_j >= 0)" for x in bounds_by_corners(tiling.live, tiling.full))
    functions = [
        define("start_of(b, inputs, SIDE: tl.constexpr)", [*branch("SIDE == QUERY_SIDE", *starts), "return result"]),
        define("judge_block(b, first_i, last_i, first_j, last_j, inputs)", [*emit.lines, f"return {verdicts}"]),
    ]
    return module(constants, None, functions, variant.cell)
