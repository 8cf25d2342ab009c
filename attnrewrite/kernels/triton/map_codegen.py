"""Generates the part of the tile map's kernels that depends on the mask. `skeleton/generated.pyi` lists it."""

from __future__ import annotations

from ...spec.expr import KEY, Expr
from ...spec.intervals import Bounds, bounds_of, extreme
from .printer import Printer, Slots
from .shapes import GROUP, HEADER
from .source import branch, define, digit_names, module
from .walk import Walks, in_digits


def map_source(live: Expr, full: Expr, walks: Walks | None, slots: Slots, wide: bool, early: bool) -> str:
    live, full = in_digits(live, walks), in_digits(full, walks)
    bounds = bounds_of(live, full)

    def printer() -> Printer:
        return Printer(slots, wide, "precise_tanh", digit_names(walks), streaming=not bounds.decides)

    if bounds.decides:
        notes = branch("SIDE == 0", *(_notes(bounds, printer(), side) for side in (0, 1)))
        functions = [define("note_terms(Table, real, where, b, h, tokens, env, SIDE: tl.constexpr)", notes)]
        functions.append(_judge(bounds))
    else:
        functions = [_test("is_live", live, printer()), _test("is_full", full, printer())]
    constants = {"BOUNDED": bounds.decides, "TERMS": len(bounds.terms), "GROUP": GROUP, "HEADER": HEADER}
    return module(constants | {"EARLY": early}, walks, functions)


def _test(name: str, formula: Expr, emit: Printer) -> str:
    result = emit(formula)
    return define(f"{name}(b, h, rows, columns, env)", ["i, j = rows[0], columns[0]", *emit.lines, f"return {result}"])


def _notes(bounds: Bounds, emit: Printer, side: int) -> list[str]:
    for n, term in enumerate(bounds.terms):
        if term.uses(KEY) == side:
            value = emit(term)
            emit.lines.append(f"note(Table, {n}, {value}, real, where)")
    return ["columns, j = tokens, tokens[0]" if side else "rows, i = tokens, tokens[0]", *emit.lines]


def _judge(bounds: Bounds) -> str:
    names, lines = {}, []
    for n, term in enumerate(bounds.terms):
        for greatest in (False, True):
            name = names[extreme(n, greatest)] = f"{'greatest' if greatest else 'least'}{n}"
            entry = "column" if term.uses(KEY) else "row"
            lines.append(f"{name} = tl.load(Table + {2 * n + greatest} * pitch + {entry})")
    emit = Printer(Slots(()), False, "precise_tanh", names)
    results = ", ".join(f"{emit(x)} & (row + column >= 0)" for x in (bounds.somewhere, bounds.everywhere))
    return define("judge(Table, pitch, row, column)", [*lines, *emit.lines, f"return {results}"])
