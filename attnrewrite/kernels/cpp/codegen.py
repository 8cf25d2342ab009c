"""Generates the library for one spec. `skeleton/formulas.h` says what it must offer."""

from __future__ import annotations

from collections.abc import Sequence

from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.derivative import gradients
from ...spec.expr import BATCH, HEAD, KEY, MINUS_INF, QUERY, SCORE, TRUE, Expr
from ...spec.intervals import Bounds, bounds_of, extreme
from .printer import Printer, Slots

AT_KEY = "const int64_t j = first + n, at = n * PITCH;"


def source_of(spec: AttentionSpec, slots: Slots, learned: tuple[int, ...]) -> str:
    fills = masks.fills(spec)
    live, full = masks.live(spec), masks.full(spec)
    bounds, gated = bounds_of(live, full), spec.gate is not al.ONE
    masked = al.where(spec.mask, masks.logit(spec), MINUS_INF if spec.softmax else al.ZERO)
    functions = [
        _logits("partial_logits", masked, slots),
        _logits("full_logits", fills.plain_score, slots),
        _grads("partial_grads", spec.score, spec.gate, spec.mask, slots, learned),
        _grads("full_grads", spec.score if learned else fills.plain_score, spec.gate, TRUE, slots, learned),
        _survey(live, full, slots),
        _bound("bound_queries", QUERY, bounds, slots),
        _bound("bound_keys", KEY, bounds, slots),
        _judge(bounds, slots),
        _ceiling(fills.ceiling, slots),
    ]
    if gated:
        functions.append(_gates(al.where(spec.mask, spec.gate, al.ZERO), slots))
    varies = [live.uses(axis) or full.uses(axis) for axis in (BATCH, HEAD)]
    facts = ", ".join(str(x).lower() for x in (spec.softmax, spec.zero_nan_rows, fills.unfilled is not TRUE, *varies))
    table = f"""extern "C" __attribute__((visibility("default"))) const Formulas formulas = {{
  {facts}, {len(bounds.terms)},
  {{partial_logits, full_logits}}, {{partial_grads, full_grads}}, {"gates" if gated else "nullptr"},
  survey, {{bound_queries, bound_keys}}, judge, ceiling,
}};"""
    return "\n\n".join(['#include "formulas.h"', *functions, table]) + "\n"


def _define(signature: str, lines: Sequence[str]) -> str:
    return "\n".join([f"static {signature} {{", *(f"  {line}" for line in lines), "}"])


def _at_place(name: str, parameters: str, emit: Printer, inputs: Sequence[str] = ()) -> str:
    loop = [f"  {line}" for line in (AT_KEY, *inputs, *emit.lines)]
    lines = [
        f"const Int h = place.h, {emit.lanes.value} = place.i;",
        "const int64_t b = place.b, first = place.first, count = place.count;",
        *(f"const int64_t env{n} = place.env[{n}];" for n in sorted(emit.words)),
        "Mask stray = {};",
        *emit.before,
        *(["for (int64_t n = 0; n < count; n++) {", *loop, "}"] if emit.lines else []),
        *emit.after,
        "accept(stray, place.env);",
    ]
    return _define(f"void {name}(const Place& place, {parameters})", lines)


def _logits(name: str, formula: Expr, slots: Slots) -> str:
    emit = Printer(slots)
    emit.lines.append(f"logits[at] = {emit(formula)};")
    return _at_place(name, "const Float* scores, Float* logits", emit, ["const Float score = scores[at];"])


def _gates(formula: Expr, slots: Slots) -> str:
    emit = Printer(slots)
    emit.lines.append(f"gates[at] = {emit(formula)};")
    return _at_place("gates", "Float* gates", emit)


def _grads(name: str, score: Expr, gate: Expr, mask: Expr, slots: Slots, learned: tuple[int, ...]) -> str:
    emit = Printer(slots)
    for leaf, formula in gradients(score, gate, learned).items():
        if leaf is SCORE:
            emit.lines.append(f"grads[at] = {emit(al.where(mask, formula, al.ZERO))};")
        elif formula is not al.ZERO:
            emit.add_to(slots.sums[learned.index(leaf.value)], leaf, al.where(mask, formula, al.ZERO))
    inputs = ["const Float score = scores[at], dlogit = grads[at], dgate = gate_grads[at];"]
    return _at_place(name, "const Float* scores, Float* grads, const Float* gate_grads", emit, inputs)


def _survey(live: Expr, full: Expr, slots: Slots) -> str:
    emit = Printer(slots)
    emit.before.append("Int lit = {}, masked = {};")
    emit.lines.append(f"lit |= as_mask({emit(live)}) & (1 << n / GROUP);")
    emit.lines.append(f"masked |= ~as_mask({emit(full)}) & (1 << n / GROUP);")
    emit.after.append("*live |= lit, *partial |= masked;")
    return _at_place("survey", "Int* live, Int* partial", emit)


def _bound(name: str, axis: Expr, bounds: Bounds, slots: Slots) -> str:
    emit = Printer(slots, lanes=axis)
    for n, term in enumerate(bounds.terms):
        if term.uses(KEY) == (axis is KEY):
            emit.after.append(f"note(extremes + {2 * n}, as_long({emit(term)}));")
    return _at_place(name, "int64_t* extremes", emit)


def _judge(bounds: Bounds, slots: Slots) -> str:
    names = {
        extreme(n, greatest): f"{'columns' if term.uses(KEY) else 'rows'}[{2 * n + greatest}]"
        for n, term in enumerate(bounds.terms)
        for greatest in (False, True)
    }
    emit = Printer(slots, names)
    verdict = f"return !{emit(bounds.somewhere)} ? EMPTY : {emit(bounds.everywhere)} ? FULL : PARTIAL;"
    return _define("Verdict judge(const int64_t* rows, const int64_t* columns)", [*emit.before, verdict])


def _ceiling(formula: Expr, slots: Slots) -> str:
    emit = Printer(slots)
    result = f"*bound = {emit(formula)};"
    return _define("void ceiling(Float* bound)", ["const Float score = *bound;", *emit.before, *emit.lines, result])
