"""Attention over windows of keys that were copied out with `unfold` or a gather, restated as a mask on their source.

Such code first reads as a batch of single queries, each with its own few keys. If every slot of a window holds the
source's key at `start(query) + step * slot` on each axis, a key determines its slot, and the copies are not needed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from ...capture import Program
from ...capture.calls import example
from ...compat.symbols import is_static
from ...spec import Original, linear
from ...spec import algebra as al
from ...spec.expr import QUERY, TRUE, Expr, const, digit, find
from ...spec.grid import cuts, restate
from ..core.reading import Reading
from ..core.roles import Roles
from ..lifting.coords import Coord, Sizes, join
from ..lifting.digits import Axis, flat, leaves, regroup, same
from ..mismatch import Mismatch
from .sources import SourceLifter, find_source

TINY = 16  # keys


class _NoWindows(Exception):
    pass


@dataclass(frozen=True)
class _Run:
    """An axis of the source, along which a window takes `slot.size` keys."""

    length: int
    slot: Axis
    start: Expr
    step: int


class _Digits:
    """Gives each axis a leaf that stands for the position along it in formulas."""

    def __init__(self, axes: tuple[Axis, ...], sizes: Sizes) -> None:
        limits = [int(axis.size) if is_static(axis.size) else math.inf for axis in axes]
        self.of = {axis: digit(QUERY, n, limits[n]) for n, axis in enumerate(axes)}
        self.axes = {leaf: axis for axis, leaf in self.of.items()}
        self.coords = {axis: Coord(leaf, axis.size, sizes) for axis, leaf in self.of.items()}

    def used_by(self, formula: Expr) -> set[Axis]:
        return {self.axes[x] for x in find("digit", formula)}


def without_windows(program: Program, reading: Reading) -> Reading | None:
    """None unless keys and values are provably the same windows of two tensors."""
    roles, site = reading.roles, reading.second
    chains = [find_source(program, x.node, site, site) for x in (roles.k, roles.v)]
    if not all(chains):
        return None
    try:
        return _restate(program, reading, [SourceLifter(program, reading, chain) for chain in chains])
    except (_NoWindows, Mismatch):
        return None


def _restate(program: Program, reading: Reading, lifters: list[SourceLifter]) -> Reading:
    roles, spec, sizes = reading.roles, reading.spec, reading.sizes
    digits = _locate(roles, lifters, sizes)
    slots = leaves(roles.key)
    known = {old: join([digits.coords[axis] for axis in leaves(axes)]) for old, axes in roles.positions.items()}
    conditions = al.operands("and", restate(spec.mask, known))
    runs: dict[_Run, Axis] = {}
    indices = [tuple(_read_dim(dim, digits, slots, conditions, runs) for dim in lifter.index) for lifter in lifters]
    key = tuple(runs.values())
    movers = set().union(*(digits.used_by(run.start) for run in runs))
    query = tuple(axis for axis in flat(roles.weights) if axis in movers and axis not in slots)
    for index, old in zip(indices, (roles.k, roles.v), strict=True):
        plain = [axis for axis in flat(index) if axis not in key]
        expected = [axis for axis in old.axes if axis not in query + slots]
        if not set(key) <= set(flat(index)) or sorted(map(id, plain)) != sorted(map(id, expected)):
            raise _NoWindows
    if sorted(id(run.slot) for run in runs) != sorted(map(id, slots)) or not query or len(query) < len(movers):
        raise _NoWindows

    shared = [axis for axis in leaves(roles.batch + roles.kv_head) if axis not in query]
    kv_head = tuple(shared[-1:]) if len(shared) > 1 else ()
    new = replace(
        roles,
        batch=tuple(axis for axis in shared if axis not in kv_head),
        kv_head=kv_head,
        group=tuple(axis for axis in leaves(roles.group + roles.query) if axis not in query),
        query=query,
        key=key,
        feature=leaves(roles.feature),
        value_feature=leaves(roles.value_feature),
    )
    inside, exact, safe = _invert(runs, digits, new, sizes)

    def translate(formula: Expr) -> Expr:
        formula = restate(formula, known)
        return al.substitute(formula, exact | {x: al.substitute(x, safe) for x in find("load", formula)})

    mask, score, gate = al.and_(inside, translate(spec.mask)), translate(spec.score), translate(spec.gate)
    k, v = (
        replace(old, node=_padded(program, lifter), index=index)
        for old, lifter, index in zip((roles.k, roles.v), lifters, indices, strict=True)
    )
    spec = replace(spec, score=score, mask=mask, gate=gate, confines_nan=True)
    sink = reading.sink and translate(reading.sink)
    original: Original = "tiny windows" if math.prod(int(x.size) for x in slots) < TINY else "windows"
    return replace(reading, roles=replace(new, k=k, v=v), spec=spec, sink=sink, original=original)


def _locate(roles: Roles, lifters: list[SourceLifter], sizes: Sizes) -> _Digits:
    """Sets each lifter's `index`. An axis that the index divides is split first, unless it only moves the window."""
    for _ in range(3):
        digits = _Digits(tuple(dict.fromkeys(roles.q.axes + roles.k.axes + roles.v.axes + flat(roles.weights))), sizes)
        for lifter, operand in zip(lifters, (roles.k, roles.v), strict=True):
            lifter.through(lifter.chain[0], roles.locate(operand.index, digits.coords))
        positions = [restate(join(dim), {}) for lifter in lifters for dim in lifter.index]
        slots, settled = set(leaves(roles.key)), True
        moving = set().union(*(used for used in map(digits.used_by, positions) if used & slots)) - slots
        for axis, leaf in digits.of.items():
            steps = sorted({step for x in positions for step in cuts(x, leaf)}, reverse=True)
            if steps and axis not in moving and is_static(axis.size):
                if any(outer % inner for outer, inner in pairwise([int(axis.size), *steps])):
                    raise _NoWindows
                regroup([axis], [outer // inner for outer, inner in pairwise([int(axis.size), *steps, 1])])
                settled = False
        if settled:
            return digits
    raise _NoWindows


def _read_dim(
    dim: tuple[Coord, ...], digits: _Digits, slots: tuple[Axis, ...], conditions: list[Expr], runs: dict[_Run, Axis]
) -> tuple[Axis, ...]:
    """The axes that one dimension of a source consists of. Adds those that windows run along to `runs`."""
    parts = [x for coord in dim for x in _split(restate(coord.position, {}), coord.size, digits, slots, conditions)]
    return tuple(x if isinstance(x, Axis) else runs.setdefault(x, Axis(x.length)) for x in parts)


def _split(
    position: Expr, size: Any, digits: _Digits, slots: tuple[Axis, ...], conditions: list[Expr]
) -> list[Axis | _Run]:
    """Cuts a position into digits that are each a whole axis, or a start plus a multiple of one slot."""
    axis = digits.axes.get(position)
    if axis and axis not in slots and same(axis.size, size):
        return [axis]
    if not is_static(size):
        raise _NoWindows
    length, unclamped = int(size), al.transform(position, lambda x: _without_clamp(x, conditions))
    used = [slot for slot in slots if slot in digits.used_by(position)]
    if len(used) == 1 and (step := linear.terms(unclamped).get(digits.of[used[0]])):
        start = al.sub(unclamped, al.mul(digits.of[used[0]], const(step)))
        if used[0] not in digits.used_by(start) and is_static(used[0].size):
            return [_Run(length, used[0], start, step)]
    for base in sorted((abs(n) for n in linear.terms(position).values()), reverse=True):
        for inner in (n for n in range(base, 1, -1) if base % n == 0 and length % n == 0 and n < length):
            high, low = (restate(cut(position, const(inner)), {}) for cut in (al.floordiv, al.mod))
            cuts_a_slot = set(used) & digits.used_by(high) & digits.used_by(low)
            if len(find("mod", low)) <= len(find("mod", position)) and not cuts_a_slot:
                rest = digits, slots, conditions
                return _split(high, length // inner, *rest) + _split(low, inner, *rest)
    raise _NoWindows


def _without_clamp(x: Expr, conditions: list[Expr]) -> Expr:
    """Drops a clamp of the index if the mask's conditions hide every slot where it takes effect."""
    if x.op not in ("maximum", "minimum") or x.kind != "int":
        return x
    idle = al.le(*x.args) if x.op == "minimum" else al.le(*x.args[::-1])
    return x.args[0] if idle is TRUE or idle in conditions else x


def _invert(
    runs: dict[_Run, Axis], digits: _Digits, roles: Roles, sizes: Sizes
) -> tuple[Expr, dict[Expr, Expr], dict[Expr, Expr]]:
    """Whether key `j` is in the window of query `i`, and each old axis as a formula of b, h, i and j.

    The axes come twice: exact inside the window, and with the slots clamped so that loads stay in range outside it.
    """
    coords = roles.coords(sizes)
    exact = {leaf: coords[axis].position for axis, leaf in digits.of.items() if axis in coords}
    safe, inside = dict(exact), TRUE
    for run, axis in runs.items():
        offset, step = al.sub(coords[axis].position, al.substitute(run.start, exact)), const(abs(run.step))
        offset = offset if run.step > 0 else al.neg(offset)
        last = int(run.slot.size) - 1
        on_step = al.eq(al.mod(offset, step), const(0))
        inside = al.and_(inside, al.le(const(0), offset), al.le(offset, const(last * step.value)), on_step)
        slot = exact[digits.of[run.slot]] = al.floordiv(offset, step)
        safe[digits.of[run.slot]] = al.clamp(slot, const(0), const(last))
    return inside, exact, safe


def _padded(program: Program, lifter: SourceLifter) -> fx.Node:
    if not lifter.padding:
        return lifter.source
    pad = torch.ops.aten.constant_pad_nd.default
    with program.tracing(lifter.site):
        value = pad(example(lifter.source).detach(), lifter.padding)
    return program.insert(pad, (lifter.source, lifter.padding), {}, value, lifter.site)
