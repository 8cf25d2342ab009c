"""Restates an attention on DTensors as the attention that this rank computes.

Each dimension of the mesh may cut one axis of the batch, the heads or the queries, as those need no exchange between
ranks. All ranks must reach the same verdict and read the same tensors, or their collectives would not pair up. So no
`Mismatch` depends on the rank, and formulas get its offsets as sizes, which nothing simplifies away.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
from torch import fx

from ...capture import Program, dtensors
from ...capture.calls import example
from ...capture.dtensors import REPLICATED, SUMMED, UNKNOWN, Place, Take
from ...capture.sizes import size_node
from ...compat.symbols import hint, is_static, symbolic
from ...spec import algebra as al
from ...spec.evaluate import evaluate_size
from ...spec.expr import BATCH, HEAD, QUERY, Expr, const, find, size, walk
from ...spec.layout import Grouping
from ..lifting.digits import same
from ..matches import Match, Shard
from ..mismatch import Mismatch

ROLES = {BATCH: "batch", HEAD: "heads", QUERY: "queries"}
Axes = tuple[int, ...]


class _Cut(NamedTuple):
    """How one dimension of the mesh shards an axis of the attention."""

    axis: int
    runs: int  # see `Place`
    ranks: int
    rank: int
    before: tuple[Any, ...]  # the sizes of all axes, as the earlier cuts leave them
    even: bool

    def piece(self, rank: int) -> Any:
        """How much of each run a rank gets."""
        length = self.before[self.axis]
        return length // (self.runs * self.ranks) if self.even else dtensors.chunk(length, self.ranks, rank)[1]

    def place_in(self, dims: Grouping) -> Place:
        """The placement that this cut gives a tensor whose dimensions are made of these axes."""
        for dim, axes in enumerate(dims):
            if self.axis in axes:
                return dim, self.runs * math.prod(int(self.before[x]) for x in axes[: axes.index(self.axis)])
        return SUMMED


class _Division:
    """The cuts, by dimension of the mesh, and what they leave of each axis."""

    def __init__(self, program: Program, whole: Match) -> None:
        self.whole, self.symbols = whole, list(whole.sizes)
        self.roles = dict(zip(ROLES, whole.wiring.result.source, strict=False))
        self.dims = [*(x.source for x in whole.wiring.inputs), whole.wiring.result.target]
        numbers = [example(size_node(program, x, whole.second)) for x in whole.sizes]
        self.lengths = [evaluate_size(x, numbers) for x in whole.wiring.axis_sizes]
        self.own_lengths = list(self.lengths)
        self.cuts: list[_Cut | None] = []

    def cuts_of(self, *axes: int) -> list[_Cut]:
        return [x for x in self.cuts if x and x.axis in axes]

    def follow(self, places: Sequence[Place], ranks: int, rank: int) -> None:
        """Adds the next mesh dimension's cut: that of the first of q, k, v and the result with a usable sharding."""
        options = (
            cut
            for place, dims in zip(places, self.dims, strict=True)
            if not isinstance(place, str)
            for cut in self._cuts_for(dims[place[0]], place[1], ranks, rank)
        )
        self.cuts.append(cut := next(options, None))
        if cut:
            self.own_lengths[cut.axis] = cut.piece(rank) * cut.runs

    def _cuts_for(self, axes: Axes, runs: int, ranks: int, rank: int) -> Iterator[_Cut]:
        if not all(x.even for x in self.cuts_of(*axes)):  # their lengths differ between the ranks
            return
        for axis in axes:
            length = self.own_lengths[axis]
            cut = _Cut(axis, runs, ranks, rank, tuple(self.own_lengths), same(length % (runs * ranks), 0))
            alone = all(len(dim) == 1 for dims in self.dims for dim in dims if axis in dim)
            has_role = any(axis in x for x in self.roles.values())
            if has_role and (cut.even or (alone and runs == 1 and cut.piece(ranks - 1) > 0)):
                yield cut
            if runs % hint(length):
                return
            runs //= int(length)

    def size(self, value: Any) -> Expr:
        return const(int(value)) if is_static(value) else self.opaque(value)

    def opaque(self, value: Any) -> Expr:
        self.symbols.append(sympy.Integer(value) if isinstance(value, int) else symbolic(value))
        return size(len(self.symbols) - 1)

    def indices(self, sizes: Sequence[Expr]) -> dict[Axes, Expr]:
        """The position along each role's axes together, and along each alone."""
        found = {axes: variable for variable, axes in self.roles.items()}
        for rest, axes in self.roles.items():
            for axis in reversed(axes):
                found[axis,] = rest if axis == axes[0] else al.mod(rest, sizes[axis])
                rest = al.floordiv(rest, sizes[axis])
        return found

    def position(self, variable: Expr, indices: dict[Axes, Expr]) -> Expr:
        """The global position, written as this rank's position plus a shift so that a band is still recognised."""
        stride, own_stride = 1, 1
        for axis in reversed(self.roles[variable]):
            digit = moved = indices[axis,]
            for cut in reversed(self.cuts_of(axis)):
                step = cut.piece(0)
                run = al.floordiv(moved, self.size(step)) if cut.runs > 1 else const(0)
                skipped = al.mul(run, self.size(step * (cut.ranks - 1)))
                moved = al.add(al.add(moved, skipped), self.opaque(step * cut.rank))
            shift = al.mul(al.sub(moved, digit), self.size(stride))
            variable = al.add(variable, al.add(shift, al.mul(digit, self.size(stride - own_stride))))
            stride, own_stride = stride * self.lengths[axis], own_stride * self.own_lengths[axis]
        return variable

    def localise(self, formulas: Sequence[Expr], indices: dict[Axes, Expr], cut_dims: Sequence[Grouping]) -> list[Expr]:
        """Formulas of this rank's positions. A tensor that is cut with an axis is read at the rank's own index."""
        done = {x: self.position(x, indices) for x in ROLES}
        for x in walk(*formulas):
            args = tuple(done[arg] for arg in x.args)
            if x.op == "load":
                args = tuple(indices[axes] if axes else arg for axes, arg in zip(cut_dims[x.value], args, strict=True))
            done[x] = done.get(x) or al.rebuild(x, args)
        return [done[x] for x in formulas]

    def dims_of(self, slot: int, formulas: Sequence[Expr]) -> Grouping:
        """The axes that each dimension of a captured tensor is made of, where it can be cut along with them."""
        axes_of = {index: axes for axes, index in self.indices(self.whole.wiring.axis_sizes).items()}
        dims: list[Axes] = []
        for dim, indices in enumerate(zip(*(x.args for x in find("load", *formulas) if x.value == slot), strict=True)):
            axes = axes_of.get(indices[0], ()) if len(set(indices)) == 1 else ()
            cuts, taken = self.cuts_of(*axes), set(axes) & set(sum(dims, ()))
            fits = cuts and not taken and (len(axes) == 1 or all(x.even for x in cuts))
            length = example(self.whole.tensors[slot]).size(dim)
            dims.append(axes if fits and same(length, math.prod(self.lengths[x] for x in axes)) else ())
        return tuple(dims)

    def take(self, node: fx.Node, dims: Grouping) -> Take:
        have = _places(node, len(self.cuts))
        want = [cut.place_in(dims) if cut else REPLICATED for cut in self.cuts]
        moved = {new[0] for old, new in zip(have, want, strict=True) if old != REPLICATED and isinstance(new, tuple)}
        slices = []
        for n, (old, new, cut) in enumerate(zip(have, want, self.cuts, strict=True)):
            if isinstance(old, tuple) and old != new and not (cut and cut.axis in self.roles[QUERY]):
                raise Mismatch(node, "is sharded so that a fused kernel would have to gather it")
            if cut and isinstance(new, tuple) and new[0] not in moved:
                slices.append((*new, cut.ranks, cut.rank))
                want[n] = SUMMED
        return Take(tuple(want), tuple(slices))


def _places(node: fx.Node, mesh_dims: int) -> tuple[Place, ...]:
    value = dtensors.of(node)
    return (REPLICATED,) * mesh_dims if value is None else dtensors.places_of(value)


def on_this_rank(program: Program, whole: Match) -> Match:
    wiring, nodes = whole.wiring, [program.current(x) for x in (*whole.qkv, *whole.tensors)]
    mesh, like = _mesh_of(program, whole.end, nodes)
    division = _Division(program, whole)
    placed = [_places(x, len(mesh)) for x in nodes[:3]]
    wanted = dtensors.places_of(dtensors.of(whole.end))
    for places, (ranks, rank) in zip(zip(*placed, wanted, strict=True), mesh, strict=True):
        division.follow(places, ranks, rank)

    formulas = (*wiring.spec.formulas, wiring.sink or al.ZERO)
    cut_dims = [division.dims_of(slot, formulas) for slot in range(len(whole.tensors))]
    takes = [division.take(x, dims) for x, dims in zip(nodes, (*division.dims[:3], *cut_dims), strict=True)]
    axis_sizes = [division.size(x) for x in division.own_lengths]
    own = division.localise(formulas, division.indices(axis_sizes), cut_dims)
    (score, mask, gate, sink, *axis_sizes), tensor_slots, size_slots = al.compact(*own, *axis_sizes)
    queries = math.prod(division.own_lengths[x] for x in division.roles[QUERY])
    lengths = wiring.spec.hints.lengths and (int(queries), wiring.spec.hints.lengths[1])
    spec = wiring.spec.with_formulas(score, mask, gate)
    spec = spec.with_hints(lengths=lengths, frozen=None, occupancy=None, runs=())

    number = 0
    for cut in filter(None, division.cuts):
        number = number * cut.ranks + cut.rank
    have = tuple(cut.place_in(division.dims[3]) if cut else REPLICATED for cut in division.cuts)
    shard = Shard(whole, (*takes[:3], *(takes[3 + n] for n in tensor_slots)), like, have, wanted, number)
    names = " and the ".join(name for x, name in ROLES.items() if division.cuts_of(*division.roles[x]))
    return replace(
        whole,
        wiring=replace(wiring, spec=spec, sink=wiring.sink and sink, axis_sizes=tuple(axis_sizes)),
        tensors=tuple(whole.tensors[n] for n in tensor_slots),
        sizes=tuple(division.symbols[n] for n in size_slots),
        shard=shard,
        remark=f"each rank computes its part of the {names}" if names else "each rank computes all of it",
    )


def _mesh_of(program: Program, end: fx.Node, inputs: Sequence[fx.Node]) -> tuple[list[tuple[int, int]], fx.Node]:
    """See `dtensors.coordinates`. Also gives an input that is on this mesh."""
    result, like = dtensors.of(end), next((x for x in inputs if dtensors.of(x) is not None), None)
    if not like or not (mesh := dtensors.coordinates(result)) or UNKNOWN in dtensors.places_of(result):
        raise Mismatch(end, "gives a DTensor whose placement, or this rank's part of it, is not known")
    for node in inputs:
        value = dtensors.of(node)
        if program.needs_grad(node) if value is None else value.device_mesh != result.device_mesh:
            raise Mismatch(node, "is no DTensor on the mesh of the attention")
        if value is not None and UNKNOWN in dtensors.places_of(value):
            raise Mismatch(node, f"has the placements {value.placements}")
    return mesh, like
