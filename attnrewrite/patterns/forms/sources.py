"""Follows keys or values back through `unfold` and gathers, to the tensor that their windows were copied from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.symbols import hint
from ...spec import algebra as al
from ...spec.expr import Expr, const, load
from ..core.reading import Reading
from ..lifting import indexing, views
from ..lifting.coords import Coord, join
from ..lifting.digits import Index, put, regroup
from ..lifting.lift import Lifter, can_look_through, check_readable
from ..mismatch import Mismatch

COPIERS = {"unfold", "im2col", "index", "index_select", "gather"}
MAX_STEPS = 16


def find_source(program: Program, node: fx.Node, reader: fx.Node, site: fx.Node) -> list[fx.Node]:
    """The operators from a tensor back to the earliest that copies windows; none if there is no such operator."""
    chain: list[fx.Node] = []
    while len(chain) < MAX_STEPS and (step := program.as_read(node, reader)) and calls.is_aten(step):
        name = calls.name_of(step)
        moves = (
            views.is_view(step) or name in COPIERS or (name == "pad" and calls.arguments(step)["mode"] == "replicate")
        )
        if not moves or not can_look_through(program, step, site):
            break
        chain.append(step)
        node, reader = calls.arguments(step)["input"], step
    while chain and not (calls.name_of(chain[-1]) in COPIERS and _grows(chain[-1])):
        chain.pop()
    return chain


def _grows(node: fx.Node) -> bool:
    """A gather that only reorders, as of a cache by beam, copies no windows."""
    sizes = [hint(example(x).numel()) for x in (calls.arguments(node)["input"], node)]
    return sizes[1] > sizes[0]


class SourceLifter(Lifter):
    """Lifts an element of the first operator in a chain to a load from the input of the last, which is `source`."""

    def __init__(self, program: Program, reading: Reading, chain: list[fx.Node]) -> None:
        super().__init__(program, reading.second, reading.sizes, {})
        self.captured = reading.captured
        self.chain, self.source = chain, program.current(calls.arguments(chain[-1])["input"])
        self.padding: list[int] = []  # the zeros that the last operator puts around the source, as `F.pad` takes them
        self.index: Index[Coord] = ()  # into the padded source
        check_readable(program, self.source, chain[-1], self.site)

    def lift(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr:
        if reader not in self.chain or node is not calls.arguments(reader)["input"]:
            return super().lift(node, reader, index)
        if reader is self.chain[-1]:
            self.index = index
            return load(0, "float", ())
        return self.through(self.chain[self.chain.index(reader) + 1], index)

    def through(self, node: fx.Node, index: Index[Coord]) -> Expr:
        rule = RULES.get(calls.name_of(node))
        formula = rule(self, node, calls.arguments(node), index) if rule else self.step(node, index, exact=True)
        if formula is None:
            raise Mismatch(node, "takes elements from places that are not known to be in range")
        return formula


def _unfold(lifter: SourceLifter, node: fx.Node, a: dict[str, Any], index: Index[Coord]) -> Expr:
    dim = a["dimension"] % (len(index) - 1)
    position = al.add(al.mul(join(index[dim]), lifter.number(a["step"])), join(index[-1]))
    return lifter.lift(
        a["input"], node, put(index[:-1], dim, lifter.sizes.digits(position, example(a["input"]).size(dim)))
    )


def _im2col(lifter: SourceLifter, node: fx.Node, a: dict[str, Any], index: Index[Coord]) -> Expr | None:
    settings = [[*a[name], *a[name]][:2] for name in ("kernel_size", "dilation", "padding", "stride")]
    if not all(isinstance(n, int) for values in settings for n in values):
        return None
    (window, dilation, padding, stride), shape = settings, example(a["input"]).shape
    if any(padding):
        if node is not lifter.chain[-1]:
            return None
        lifter.padding = [padding[1], padding[1], padding[0], padding[0]]
    padded = [n + 2 * p for n, p in zip(shape[-2:], padding, strict=True)]
    counts = [(n - d * (w - 1) - 1) // s + 1 for n, d, w, s in zip(padded, dilation, window, stride, strict=True)]
    inside, starts = regroup(index[-2], (shape[-3], *window)), regroup(index[-1], counts)
    if inside is None or starts is None:
        return None
    positions = (
        al.add(al.mul(join(starts[n]), const(stride[n])), al.mul(join(inside[1 + n]), const(dilation[n])))
        for n in (0, 1)
    )
    return lifter.lift(a["input"], node, (*index[:-2], inside[0], *map(lifter.sizes.digits, positions, padded)))


def _replicate(lifter: SourceLifter, node: fx.Node, a: dict[str, Any], index: Index[Coord]) -> Expr:
    for n, before in enumerate(a["pad"][::2]):
        size = example(a["input"]).size(-1 - n)
        if before or a["pad"][2 * n + 1]:
            position = al.clamp(al.sub(join(index[-1 - n]), lifter.number(before)), const(0), lifter.sizes(size - 1))
            index = put(index, -1 - n, lifter.sizes.digits(position, size))
    return lifter.lift(a["input"], node, index)


RULES: dict[str, Callable[[SourceLifter, fx.Node, dict[str, Any], Index[Coord]], Expr | None]] = {
    "unfold": _unfold,
    "im2col": _im2col,
    "pad": _replicate,
    **indexing.GATHER_RULES,
}
