"""Pieces of generated source that the attention kernels and the tile map's kernels share."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ....spec import linear
from ....spec.expr import Expr
from ..device import cdiv
from ..layout import PITCH
from ..shapes import CELL
from ..skipping.walk import Walk, Walks
from .build import Source, has_ptx

PLACES = ("rows", "columns")  # the names of what `place` gives for the queries and for the keys
HELPERS = {  # what generated functions may call, and its module
    **dict.fromkeys(("truth", "floor_div", "floor_mod", "compare", "one_by_one"), ".scalars"),
    **dict.fromkeys(("tanh", "sigmoid_of_bits", "rounded_to_bfloat16"), ".scalars"),
    **dict.fromkeys(("factor_rows", "add_to_factor", "times", "aligned_tile"), ".factors"),
    **dict.fromkeys(("Window", "distances_met", "distance_tile"), ".factors"),
    **dict.fromkeys(("lowered", "penalty", "shared_sum"), ".penalties"),
    "unskewed": ".skews",
}
PREAMBLE = """import triton
import triton.language as tl

from .constants import CELL
from .structures import KEY_SIDE, QUERY_SIDE, Place"""


def define(signature: str, lines: Sequence[str]) -> str:
    return "\n".join(["@triton.jit", f"def {signature}:", *indented(lines)])


def branch(condition: str, yes: Sequence[str], no: Sequence[str]) -> list[str]:
    return list(yes) if yes == no else [f"if {condition}:", *indented(yes), "else:", *indented(no)]


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def module(
    constants: Mapping[str, Any], walks: Walks | None, functions: Sequence[str], cell: int = CELL, gluon: bool = False
) -> Source:
    """Adds what every kernel needs, and the imports."""
    defaults = {"JAGGED": False, "PAGED": False, "APPROXIMATE_TANH": False, "REMAINDERS": False}
    constants = {**defaults, "PTX": has_ptx(), **constants}
    constants |= {"CELL": cell, "GLUON": gluon, "SPATIAL": walks is not None}
    constants["RAGGED"] = walks is None or not all(walk.fills_double_cells for walk in walks)
    if walks:
        places = branch("SIDE == QUERY_SIDE", *map(_place, walks))
        cells = "{} if SIDE == QUERY_SIDE else {}".format(*(cdiv(walk.cells * CELL, cell) for walk in walks))
    else:
        places, cells = ["result = Place(start + offsets, (), start)"], "tl.cdiv(inputs.lengths[SIDE], CELL)"
    parts = [
        "find_in_pages = key_limit = None",
        define("place(start, offsets, SIDE: tl.constexpr)", [*places, "return result"]),
        define("cells_of(inputs, SIDE: tl.constexpr)", [f"return tl.cast({cells}, tl.int32)"]),
        *functions,
    ]
    body = "\n\n\n".join(parts)
    helpers = HELPERS | ({"truth": "..sm90.skeleton.signals"} if gluon else {})  # Gluon makes tensors in its own way
    imports = [f"from {home} import {name}" for name, home in helpers.items() if re.search(rf"\b{name}\(", body)]
    values = [f"{name} = tl.constexpr({value!r})" for name, value in constants.items()]
    return Source(
        "\n".join(["import triton.language as tl", "", *values, ""]), "\n".join([PREAMBLE, *imports, "", "", body, ""])
    )


def dropout_constants(rate: float) -> dict[str, Any]:
    return {"DROP_BELOW": min(round(rate * 2**31), 2**31 - 1), "DROP_SCALE": 1 / (1 - rate)}


def digit_names(walks: Walks | None) -> dict[Expr, str]:
    """Where a function that takes `PLACES` finds each digit."""
    sides = zip(PLACES, walks or (), strict=False)
    return {x.leaf: f"{name}.digits[{n}]" for name, walk in sides for n, x in enumerate(walk.digits)}


def _place(walk: Walk) -> list[str]:
    """A digit is a scalar plus a constant of each lane, as `offsets` never carries into the bits of `start`."""
    digits, lines = walk.digits, []
    names = {digit.leaf: f"digit{n}" for n, digit in enumerate(digits)}
    radices = [x.cells // (1 + x.is_paired) for x in digits] + [2] * any(x.is_paired for x in digits)
    for n, digit in enumerate(digits):
        step, tokens = math.prod(radices[n + 1 :]), math.prod(x.box for x in digits[n + 1 :])
        box = f"start // {CELL * step}{f' % {radices[n]}' if n else ''} * {digit.box}"
        box += f" * 2 + start // {CELL} % 2 * {digit.box}" * digit.is_paired
        lines.append(f"digit{n} = {box} + start // {tokens} % {digit.box} + offsets // {tokens} % {digit.box}")

    def total(x: Expr) -> str:
        return " + ".join(f"{names.get(term, 1)} * {weight}" for term, weight in linear.terms(x).items())

    lines.append(f"token = {total(walk.grid.token(walk.coordinates))}")
    if not walk.fills_double_cells:
        inside = [f"({total(x)} < {size})" for x, size in zip(walk.coordinates, walk.grid.shape, strict=True)]
        inside += ["(token >= 0)", f"(token < {walk.length})", f"(start < {walk.cells * CELL})"]
        lines.append(f"token = tl.where({' & '.join(inside)}, token, {walk.length + PITCH})")
    return [*lines, f"result = Place(token, ({', '.join(names.values())},), 0)"]
