"""Generates the part of the tile map's kernels that depends on the mask. `skeleton/formulas.pyi` lists it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....spec import algebra as al
from ....spec.expr import FALSE, KEY, QUERY, TRUE, Expr, const, find
from ....spec.intervals import Bounds, bounds_by_cell, bounds_of, extreme
from ..shapes import CELL, GROUP, HEADER, ROOM_STEP, SHORT_LINE
from ..skipping.walk import Walks, in_digits
from .build import Source
from .printer import Printer, Slots
from .source import define, digit_names, indented, module


def map_source(live: Expr, full: Expr, walks: Walks | None, slots: Slots, wide: bool, early: bool) -> Source:
    live, full = in_digits(live, walks), in_digits(full, walks)
    bounds = bounds_of(live, full)

    def printer() -> Printer:
        return Printer(slots, wide, digit_names(walks), streaming=not bounds.decides)

    matrix, by_cell = (None, None) if walks else (_boolean_matrix(live, full, slots), bounds_by_cell(live, full, CELL))
    constants: dict[str, object] = {"BOUNDED": bounds.decides, "BY_WORDS": bool(matrix), "TERMS": len(bounds.terms)}
    constants["EARLY"] = early
    constants |= {"BY_CORNERS": bool(by_cell), "SIDES_OF_TERMS": tuple(int(x.uses(KEY)) for x in bounds.terms)}
    for name, value in (("TRUE", TRUE), ("FALSE", FALSE)):
        constants[f"LIVE_IF_{name}"] = int(al.substitute(live, {matrix: value}).value) if matrix else 0
        constants[f"MASKED_IF_{name}"] = int(not al.substitute(full, {matrix: value}).value) if matrix else 0
    if bounds.decides:
        functions = [_terms(bounds, printer), _judge(bounds)]
    elif by_cell:
        functions = [judge_by_corners(by_cell, printer())]
    elif matrix:
        emit = printer()
        row = emit.address(al.substitute(matrix, {KEY: const(0)}))
        functions = [define("row_of_booleans(b, h, i, inputs)", [*emit.lines, f"return {row}"])]
    else:
        functions = [_test("is_live", live, printer()), _test("is_full", full, printer())]
    constants |= {"GROUP": GROUP, "HEADER": HEADER, "ROOM_STEP": ROOM_STEP, "SHORT_LINE": SHORT_LINE}
    absent = "term = judge = judge_cells = row_of_booleans = is_live = is_full = None"
    return module(constants, walks, [absent, *functions])


def judge_by_corners(bounds: Sequence[Expr], emit: Printer) -> str:
    """`bounds` say whether a rectangle of pairs may be live, and whether it must be full."""
    verdicts = ", ".join(f"{emit(x)} & (first_i + first_j >= 0)" for x in bounds)
    return define("judge_cells(b, h, first_i, last_i, first_j, last_j, inputs)", [*emit.lines, f"return {verdicts}"])


def _boolean_matrix(live: Expr, full: Expr, slots: Slots) -> Expr | None:
    """The load that alone decides the mask, if its keys can be read in words."""
    matrix, *others = find("load", live, full) or [TRUE]
    if others or matrix.op != "load" or matrix.kind != "bool" or not matrix.uses(QUERY):
        return None
    decides = all(al.substitute(x, {matrix: value}).is_const for x in (live, full) for value in (TRUE, FALSE))
    return matrix if decides and slots.run_of_keys(matrix) > 1 else None


def _test(name: str, formula: Expr, emit: Printer) -> str:
    result = emit(formula)
    return define(
        f"{name}(b, h, rows, columns, inputs)", ["i, j = rows.token, columns.token", *emit.lines, f"return {result}"]
    )


def _terms(bounds: Bounds, printer: Callable[[], Printer]) -> str:
    lines = ["rows, columns, i, j = tokens, tokens, tokens.token, tokens.token"]
    for n, term in enumerate(bounds.terms):
        value = (emit := printer())(term)
        lines += [f"if N == {n}:", *indented([*emit.lines, f"result = {value}"])]
    return define("term(b, h, tokens, inputs, N: tl.constexpr)", [*lines, "return result"])


def _judge(bounds: Bounds) -> str:
    names, lines = {}, []
    for n, term in enumerate(bounds.terms):
        for greatest in (False, True):
            name = names[extreme(n, greatest)] = f"{'greatest' if greatest else 'least'}{n}"
            entry = "column" if term.uses(KEY) else "row"
            lines.append(f"{name} = tl.load(Table + {2 * n + greatest} * pitch + {entry})")
    emit = Printer(Slots(), False, names)
    results = ", ".join(f"{emit(x)} & (row + column >= 0)" for x in (bounds.somewhere, bounds.everywhere))
    return define("judge(Table, pitch, row, column)", [*lines, *emit.lines, f"return {results}"])
