"""Pieces of generated source that the attention kernels and the tile map's kernels share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ....spec import linear
from ....spec.expr import Expr
from ..layout import PITCH
from ..shapes import CELL
from ..skipping.walk import Walk, Walks

PLACES = ("rows", "columns")  # the names of what `place` gives for the queries and for the keys


def define(signature: str, lines: Sequence[str]) -> str:
    return "\n".join(["@triton.jit", f"def {signature}:", *_indent(lines)])


def branch(condition: str, yes: Sequence[str], no: Sequence[str]) -> list[str]:
    return list(yes) if yes == no else [f"if {condition}:", *_indent(yes), "else:", *_indent(no)]


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def module(constants: Mapping[str, Any], walks: Walks | None, functions: Sequence[str], cell: int = CELL) -> str:
    constants = {**constants, "CELL": cell, "SPATIAL": walks is not None}
    constants["RAGGED"] = walks is None or any(walk.is_ragged for walk in walks)
    if walks:
        places = branch("SIDE == 0", *map(_place, walks))
        cells = f"{walks[0].cells} if SIDE == 0 else {walks[1].cells}"
    else:
        places, cells = ["result = (start + offsets,)"], "tl.cdiv(env[SIDE], CELL)"
    parts = [
        "\n".join(f"{name} = tl.constexpr({value!r})" for name, value in constants.items()),
        define("place(start, offsets, SIDE: tl.constexpr)", [*places, "return result"]),
        define("cells_of(env, SIDE: tl.constexpr)", [f"return tl.cast({cells}, tl.int32)"]),
        *functions,
    ]
    return "\n\n\n".join(parts) + "\n"


def dropout_constants(rate: float) -> dict[str, Any]:
    return {"DROP_BELOW": min(round(rate * 2**31), 2**31 - 1), "DROP_SCALE": 1 / (1 - rate)}


def digit_names(walks: Walks | None) -> dict[Expr, str]:
    """Where a function that takes `PLACES` finds each digit."""
    sides = zip(PLACES, walks or (), strict=False)
    return {wheel.leaf: f"{name}[{n}]" for name, walk in sides for n, wheel in enumerate(walk.wheels, 1)}


def _place(walk: Walk) -> list[str]:
    """A digit is a scalar plus a constant of each lane, as `offsets` never carries into the bits of `start`."""
    wheels, lines = walk.wheels, []
    names = {wheel.leaf: f"digit{n}" for n, wheel in enumerate(wheels)}
    for n, wheel in enumerate(wheels):
        cells, tokens = math.prod(x.cells for x in wheels[n + 1 :]), math.prod(x.box for x in wheels[n + 1 :])
        box = f"start // {CELL * cells}{f' % {wheel.cells}' if n else ''} * {wheel.box}"
        lines.append(f"digit{n} = {box} + start // {tokens} % {wheel.box} + offsets // {tokens} % {wheel.box}")

    def total(x: Expr) -> str:
        return " + ".join(f"{names.get(term, 1)} * {weight}" for term, weight in linear.terms(x).items())

    lines.append(f"token = {total(walk.grid.token(walk.coordinates))}")
    if walk.is_ragged:
        inside = [f"({total(x)} < {size})" for x, size in zip(walk.coordinates, walk.grid.shape, strict=True)]
        inside += ["(token >= 0)", f"(token < {walk.length})", f"(start < {walk.cells * CELL})"]
        lines.append(f"token = tl.where({' & '.join(inside)}, token, {walk.length + PITCH})")
    return [*lines, f"result = token, {', '.join(names.values())}"]
