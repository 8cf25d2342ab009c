"""Restates an attention between a pad and an unpad as one over the jagged tokens, where that is provably the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from ...capture import Program, calls, liveness
from ...capture.calls import example
from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.expr import BATCH, FALSE, KEY, QUERY, SCORE, TRUE, Expr, const, find, load, var, walk
from ...spec.jagged import Jagged, Sequences
from ..advice import Advice
from ..core.operands import Operand
from ..core.reading import Reading
from ..core.roles import Axes, Roles
from ..lifting import pointwise
from ..lifting.coords import Coord, Sizes, join
from ..lifting.digits import Axis, Index, extent, flat, is_one, leaves, same
from ..lifting.lift import check_readable, has_known_shape
from ..mismatch import Mismatch
from . import projections
from .offsets import START, OffsetLifter, possible_offsets, read_offsets
from .padding import Move, Step, Steps, find_pad, find_unpad
from .projections import Projection, Projector

VALUE = var("value", "float")  # an element as the pad gave it
NO_UNPAD = "their result does not go straight into an unpad by the same offsets, with a known count of tokens"


@dataclass(frozen=True)
class _Pad:
    """A move that is proven to put token `offsets[b] + position` at each position within a sequence."""

    move: Move
    lifter: OffsetLifter
    zeroed: bool  # and zeros at the others
    limit: Any  # the padded length

    def shares_offsets(self, other: _Pad) -> bool:
        return self.lifter.offsets.node is other.lifter.offsets.node and same(self.move.tokens, other.move.tokens)


def without_padding(program: Program, padded: Reading, read: Callable[[Roles, Sizes], Reading]) -> Reading | None:
    """None if keys and values are not padded. Raises `Mismatch` if they are, and the padding has to stay.

    `read` lifts the attention anew for other roles.
    """
    roles, site, sizes = padded.roles, padded.second, Sizes()
    moves = [find_pad(program, x.node, x.index, site, site) for x in (roles.q, roles.k, roles.v)]
    if not moves[1] or not moves[2]:
        return None
    unpad = moves[0] and find_unpad(program, site, roles.result)
    batch = tuple(axis for axis in flat(moves[1].places) if axis not in leaves(roles.key))
    shared = leaves(roles.batch + roles.kv_head)
    if not set(batch) <= set(shared):
        return None
    names = "group", "query", "key", "feature", "value_feature"
    others: dict[str, Any] = {name: leaves(getattr(roles, name)) for name in names}
    roles = replace(roles, batch=batch, kv_head=tuple(axis for axis in shared if axis not in batch), **others)
    prove = partial(_prove_pad, program, site, sizes, batch)
    if not (k := prove(moves[1], roles.key, roles.k)) or not (v := prove(moves[2], roles.key, roles.v)):
        return None
    if not k.shares_offsets(v):
        raise Mismatch(v.move.node, "pads the values by other offsets than the keys")
    try:
        q, why = prove(moves[0], roles.query, roles.q) if moves[0] and unpad else None, NO_UNPAD
    except Mismatch as mismatch:
        q, why = None, str(mismatch)
    if not (q and unpad and _undoes(program, unpad, q, roles)):
        q = unpad = None
    reading = read(roles, sizes)
    if reading.sink:
        raise Mismatch(site, "has a sink, which jagged kernels lack")
    padding = _logit_of_padding(reading, k, v, bool(q and q.lifter.offsets.node is k.lifter.offsets.node))
    spec = _without_length_tests(reading, {KEY: k} | ({QUERY: q} if q else {}))
    queries = _sequences(reading, q, _is_tight(unpad)) if q and unpad else Sequences.uniform(sizes(extent(roles.query)))
    spec = replace(spec, jagged=Jagged(queries, _sequences(reading, k, False), padding))
    _check_projected_once(program, padded, [x for x in (q, k, v) if x])
    stored = _as_stored(Projector(program), roles, q, k, v, unpad)
    remark = f"the queries stay padded, as {why}" if moves[0] and not unpad else ""
    return replace(reading, roles=stored, spec=spec, tail=unpad.tail if unpad else (), remark=remark)


def _coords(sizes: Sizes, index: Index[Axis], places: Mapping[Axes, Expr]) -> Index[Coord]:
    """The index as formulas, given the position along some axes. Each other axis gets a variable of its own."""
    coords = {axis: Coord(var(f"axis{n}"), axis.size, sizes) for n, axis in enumerate(flat(index))}
    for axes, position in places.items():
        coords |= Roles.spread(sizes, position, axes)
    return Roles.locate(index, coords)


def _prove_pad(
    program: Program, site: fx.Node, sizes: Sizes, batch: Axes, move: Move, position: Axes, operand: Operand
) -> _Pad | None:
    if not position or set(flat(move.places)) != {*batch, *position} or not has_known_shape(example(move.jagged)):
        return None
    if move.offsets and tuple(map(leaves, move.places)) != (batch, position):
        return None
    locate = partial(_coords, sizes, places={batch: BATCH, position: KEY})
    given = [read_offsets(program, move.offsets, move.node)] if move.offsets else []
    offsets = None
    for offsets in given or possible_offsets(program, move.indices[0], extent(batch)):
        lifter = OffsetLifter(program, site, sizes, offsets, move.tokens, extent(position))
        rows = [lifter.within(lifter.lift(x, move.node, locate(move.places)), KEY) for x in move.indices]
        if all(row is al.add(START, KEY) for row in rows):
            break
    else:
        if offsets:
            raise Mismatch(move.node, "is not known to put each token at its position", Advice.INDEX_BY_OFFSETS)
        return None
    for node in (move.jagged, offsets.node):
        check_readable(program, node, move.node, site)
    element, zeroed, last, dtype = VALUE, move.fills_zeros, move.node, example(move.jagged).dtype
    for step in move.steps:
        if isinstance(step, Projection):
            if example(step.source).dtype != dtype:
                raise Mismatch(last, "casts the padded tokens ahead of a projection")
            zeroed = _is_zeroed(lifter, element, zeroed, last) and step.keeps_zeros
            element, dtype = VALUE, example(step.node).dtype
        else:
            roomy = dtype, torch.float32, *[operand.dtype] * (not _projections(move.steps[move.steps.index(step) :]))
            if example(step.node).dtype not in roomy:
                raise Mismatch(step.node, "rounds the padded tokens")
            element = _after_step(lifter, step, locate(step.index), element)
        last = step.node
    return _Pad(move, lifter, _is_zeroed(lifter, element, zeroed, last), extent(position))


def _projections(steps: Steps) -> list[Projection]:
    return [step for step in steps if isinstance(step, Projection)]


def _is_zeroed(lifter: OffsetLifter, element: Expr, was_zeroed: bool, last: fx.Node) -> bool:
    """Whether the padding is zero after some elementwise steps. Raises unless they leave real tokens as they are."""
    if lifter.within(element, KEY) is not VALUE:
        raise Mismatch(last, "changes the padded tokens", Advice.CHANGE_BEFORE_PADDING)
    filled = al.substitute(element, {VALUE: al.ZERO}) if was_zeroed else element
    return al.transform(lifter.beyond(filled), _times_zero) is al.ZERO


def _after_step(lifter: OffsetLifter, step: Step, index: Index[Coord], element: Expr) -> Expr:
    node, current = step.node, lifter.program.current

    def read(argument: Any) -> Expr:
        is_tokens = isinstance(argument, fx.Node) and current(argument) is current(step.source)
        return element if is_tokens else lifter.operand(argument, node, index)

    if (formula := pointwise.formula(node, read, exact=False)) is None:
        raise Mismatch(node, "changes the padded tokens", Advice.CHANGE_BEFORE_PADDING)
    return formula


def _times_zero(x: Expr) -> Expr:
    """Folds `x * 0` to zero. That is safe, as eager's result is not finite either where `x` is not."""
    return al.ZERO if x.op == "mul" and al.ZERO in x.args else x


def _undoes(program: Program, unpad: Move, q: _Pad, roles: Roles) -> bool:
    """Whether the unpad returns each query to its token."""
    lifter, offsets = q.lifter, q.lifter.offsets.node
    if not same(unpad.tokens, q.move.tokens) or program.writers(offsets, q.move.node, unpad.node):
        return False
    if unpad.offsets:
        same_offsets = read_offsets(program, unpad.offsets, unpad.node).node is offsets
        return same_offsets and tuple(map(leaves, unpad.places)) == (roles.batch, roles.query)
    if set(flat(unpad.places)) != {*roles.batch, *roles.query}:
        return False
    places = _coords(lifter.sizes, unpad.places, {roles.batch: BATCH, roles.query: al.sub(lifter.token, START)})
    token = (lifter.sizes.digits(lifter.token, unpad.tokens),)
    late = OffsetLifter(program, unpad.node, lifter.sizes, lifter.offsets, unpad.tokens, extent(roles.query))
    found = (late.operand(x, unpad.node, token) for x in unpad.indices)
    return all(x is join(place) for x, place in zip(found, places, strict=True))


def _is_tight(unpad: Move) -> bool:
    """Whether eager fails on tokens that the padding cut off. A gather and torch's CPU do; fbgemm gives zeros."""
    return unpad.offsets is None or (calls.is_aten(unpad.node) and example(unpad.jagged).is_cpu)


def _logit_of_padding(reading: Reading, k: _Pad, v: _Pad, self_attention: bool) -> float | None:
    """The one logit that all padded keys have in the softmax; None if they do not affect the result at all."""
    spec, lifter = reading.spec, k.lifter

    def beyond(formula: Expr) -> Expr:
        return lifter.beyond(lifter.restate(formula, reading.captured), self_attention)

    if beyond(spec.mask) is FALSE or (v.zeroed and not spec.softmax):
        return None
    # A finite fill hides them too, if each real query has an ordinary score that it cannot compete with.
    fills = masks.fills(spec)
    if self_attention and masks.is_void(fills.ceiling) and beyond(masks.live(spec)) is FALSE:
        ordinary = lifter.restate(al.and_(masks.live(spec), fills.untouched), reading.captured)
        sees_a_key = any(lifter.within(al.substitute(ordinary, {KEY: x}), QUERY) is TRUE for x in (QUERY, const(0)))
        if sees_a_key and not find("load", fills.plain_score):
            return None
    # Else they may all have one logit and no value, which adds a known amount to the softmax's divisor.
    logit = beyond(al.substitute(masks.logit(spec), {SCORE: al.ZERO}) if k.zeroed else masks.logit(spec))
    if spec.softmax and v.zeroed and logit.is_const and beyond(spec.mask) is TRUE:
        return al.round_to(logit, "float32").value
    raise Mismatch(k.move.node, "adds keys that are not known to be masked", Advice.MASK_THE_PADDING)


def _without_length_tests(reading: Reading, pads: Mapping[Expr, _Pad]) -> AttentionSpec:
    """Drops the comparisons that have the same result for all real tokens."""
    known: dict[Expr, Expr] = {}
    for x in walk(*reading.spec.formulas):
        if x.kind == "bool" and x.op in ("le", "lt", "load") and find("load", x) and not x.uses(SCORE):
            results = (pad.lifter.within(pad.lifter.restate(x, reading.captured), axis) for axis, pad in pads.items())
            if (result := next((y for y in results if y.is_const), None)) is not None:
                known[x] = result
    return masks.normalise(reading.spec.with_formulas(*(al.substitute(x, known) for x in reading.spec.formulas)))


def _sequences(reading: Reading, pad: _Pad, tight: bool) -> Sequences:
    if (offsets := pad.lifter.offsets.node) not in reading.captured:
        reading.captured.append(offsets)
    return Sequences(load(reading.captured.index(offsets), "int", (BATCH,)), pad.lifter.limit, tight)


def _check_projected_once(program: Program, padded: Reading, pads: list[_Pad]) -> None:
    """A product with a weight would run twice if its padded result were still needed."""
    for node in {step.node for pad in pads for step in _projections(pad.move.steps)}:
        if calls.name_of(node) in projections.PRODUCTS:
            derived, way_out = liveness.derived_from(program, node, [padded.first, padded.second])
            if way_out or (len(pads) < 3 and program.current(padded.roles.q.node) in derived):
                raise Mismatch(node, "projects padded tokens that are also needed padded")


def _as_stored(projector: Projector, roles: Roles, q: _Pad | None, k: _Pad, v: _Pad, unpad: Move | None) -> Roles:
    """The roles of the jagged tensors: no batch, and all tokens of a side on one axis."""

    def source(operand: Operand, pad: _Pad, tokens: Axes) -> Operand:
        move, steps = pad.move, _projections(pad.move.steps)
        node, index = move.jagged, move.index(tokens)
        computes = any(calls.name_of(step.node) not in projections.CUTS for step in steps)
        if computes and projector.program.needs_grad(steps[-1].node):
            node = projector.without_strays(node, len(move.before), pad.lifter.offsets.node, pad.limit, move.node)
        for step in steps:
            node, index = projector.project(step, node, index, set(flat(move.places)), tokens)
        return replace(operand, node=node, index=index)

    keys, queries = (() if x is None or is_one(x.move.tokens) else (Axis(x.move.tokens),) for x in (k, q))
    stored = replace(roles, k=source(roles.k, k, keys), v=source(roles.v, v, keys), batch=(), key=keys)
    if q is None or unpad is None:
        return replace(stored, query=roles.batch + roles.query)
    return replace(stored, q=source(roles.q, q, queries), query=queries, result=unpad.index(queries))
