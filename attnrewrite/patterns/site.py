"""Matches one candidate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import fx

from ..capture import Program, calls, dtensors, liveness
from ..capture.calls import example
from ..capture.program import CANCELS, WINDOWS
from ..compat.symbols import is_static
from ..spec.algebra import ZERO, compact
from ..spec.layout import Rearrangement
from .advice import Advice
from .core.candidates import Candidate
from .core.normalisers import epsilon_reaches_gradients
from .core.path import ScorePath
from .core.products import Product, read_product
from .core.reading import Reading, check_site, original_of
from .core.roles import Roles, assign_roles
from .core.scores import ScoreLifter
from .core.statistics import find_statistics, leads_to_the_weights
from .core.weights import read_spec
from .forms.jagged import without_padding
from .forms.pages import with_pages
from .forms.products import with_products
from .forms.sdpa_call import read_sdpa
from .forms.shards import on_this_rank
from .forms.states import with_state
from .forms.windows import without_windows
from .lifting.coords import Sizes
from .lifting.digits import Axis, extent, flat, head_size, leaves
from .lifting.frozen import with_frozen_hints
from .lifting.numbering import grouping
from .matches import Match, Wiring
from .mismatch import ImpreciseState, Mismatch, MovedScores


def match(program: Program, candidate: Candidate) -> Match:
    """Raises `Mismatch` unless the candidate is provably an attention."""
    if candidate.is_sdpa:
        reading, read = read_sdpa(program, candidate.second)
        return _without_copies(program, reading, read)
    second = read_product(program, candidate.second)
    check_site(program, second.node, second.operands)
    if second.bias is not None or program.written_by(second.node):
        raise Mismatch(second.node, "adds to or writes into another tensor", Advice.ADD_AFTERWARDS)
    failures = {}
    for first in sorted(candidate.firsts, key=lambda x: not _reads_the_values(program, x, second)):
        try:
            return _match(program, read_product(program, first), second)
        except Mismatch as failure:
            failures[first] = failure
    raise _most_telling(program, failures, second)


def _most_telling(program: Program, failures: dict[fx.Node, Mismatch], second: Product) -> Mismatch:
    """In a running softmax, the products of earlier chunks are tried too, as the maximum comes from them."""
    own = (x for first, x in failures.items() if len(failures) == 1 or leads_to_the_weights(program, first, second))
    failure = next(own, next(iter(failures.values())))
    views = {calls.name_of(alias) for x in second.operands for alias in program.storage(program.current(x)).nodes}
    if isinstance(failure, MovedScores) and views & {"as_strided", "unfold"}:
        limit = "overlapping chunks need fixed sizes, and moves that do no more than give each query a band of keys"
        return Mismatch(failure.node, f"{failure.problem} ({limit})")
    return failure


def _reads_the_values(program: Program, first: fx.Node, second: Product) -> bool:
    """Of several products in the scores, one whose keys are also the values should be the first."""
    storages = {program.storage(x) for x in second.operands}
    return any(program.storage(x) in storages for x in program.current(first).all_input_nodes)


def _match(program: Program, first: Product, second: Product) -> Match:
    check_site(program, first.node, first.operands)
    path = ScorePath(program, first.node)
    sides = [n for n, x in enumerate(second.operands) if path.source(x, second.reader)]
    if len(sides) != 1:
        raise Mismatch(second.node, "does not take the weights in exactly one operand")
    read = partial(_read, path, first, second, sides[0])
    roles, statistics = assign_roles(path, first, second, sides[0]), find_statistics(program, first.node, second.node)
    from_state = partial(with_state, path, (first, second), sides[0], roles, statistics, partial(_wire, program))
    needs_windows = bool(second.node.meta.get(WINDOWS))
    if statistics and not needs_windows and liveness.derived_from(program, first.node, [second.node])[1]:
        return from_state()
    try:
        reading = read(roles, Sizes())
    except Mismatch as as_plain_attention:
        if not statistics or needs_windows:
            raise
        try:
            return from_state()
        except Mismatch as as_a_state:
            raise (as_a_state if isinstance(as_a_state, ImpreciseState) else as_plain_attention) from None
    if dtensors.of(second.node) is None and (windows := without_windows(program, reading)):
        return _wire(program, windows)
    if needs_windows:
        raise Mismatch(second.node, "weighs overlapping chunks of values that do not line up with those of the keys")
    return _without_copies(program, reading, read)


def _without_copies(program: Program, reading: Reading, read: Callable[[Roles, Sizes], Reading]) -> Match:
    padded = _wire(program, reading)
    if dtensors.of(padded.end) is not None:
        return on_this_rank(program, padded)
    try:
        jagged = without_padding(program, reading, read)
    except Mismatch as mismatch:
        return replace(padded, remark=f"the padding stays, as {mismatch}")
    if jagged:
        return replace(_wire(program, jagged), with_copies=padded)
    if paged := with_pages(program, reading):
        return replace(_on_pools(_wire(program, paged[0]), paged[1]), with_copies=padded)
    if further := with_products(program, reading):
        return replace(padded, with_products=replace(_wire(program, further[0]), products=frozenset(further[1])))
    if (half := reading.second.meta.get(CANCELS)) is reading.roles.q.dtype is reading.roles.k.dtype:
        return replace(padded, in_half=replace(padded, wiring=replace(padded.wiring, dtype=half, unrounded=True)))
    return padded


def _on_pools(found: Match, pools: tuple[fx.Node, fx.Node]) -> Match:
    as_it_is = Rearrangement((), ())
    wiring = replace(found.wiring, inputs=(found.wiring.inputs[0], as_it_is, as_it_is))
    return replace(found, wiring=wiring, qkv=(found.qkv[0], *pools))


def _read(path: ScorePath, first: Product, second: Product, side: int, roles: Roles, sizes: Sizes) -> Reading:
    lifter = ScoreLifter(path, first, second.node, roles, sizes)
    weight = lifter.weight(second.operands[side], second.reader, roles.locate(roles.weights, lifter.coords))
    if example(first.node).dtype == torch.float32 and epsilon_reaches_gradients(weight):
        raise Mismatch(second.node, "takes weights whose epsilon changes the gradients")
    spec, sink = read_spec(weight, lifter.steps(), lifter.sum_dtype)
    spec = replace(spec, bfloat16_scores=example(first.node).dtype == torch.bfloat16)
    spec = spec.with_hints(rounds_sums=bool(lifter.sum_dtype) and not lifter.adds_in_float32)
    return Reading(first.node, second.node, roles, spec, sink, lifter.captured, sizes, original_of(second.node))


def _wire(program: Program, reading: Reading) -> Match:
    roles, spec, sink, sizes = reading.roles, reading.spec, reading.sink, reading.sizes
    head_size(extent(roles.value_feature), reading.second)
    axes = leaves(sum(roles.positions.values(), ()) + roles.feature + roles.value_feature)
    formulas, tensor_slots, size_slots = compact(*spec.all_formulas, sink or ZERO, *(sizes(x.size) for x in axes))
    own = len(spec.all_formulas)
    spec, (sink_formula, *axis_sizes) = spec.with_formulas(*formulas[:own]), formulas[own:]
    tensors = tuple(reading.captured[n] for n in tensor_slots)
    extents = [int(n) if is_static(n) else None for n in map(extent, roles.positions.values())]
    lengths = (extents[2], extents[3]) if extents[2] and extents[3] and not spec.jagged else None
    spec = with_frozen_hints(program, spec.with_hints(lengths=lengths), tensors, extents)
    *inputs, result = _rearrangements(roles, axes)
    dtypes = roles.dtype, example((reading.second, *reading.tail)[-1]).dtype
    wiring = Wiring(spec, sink and sink_formula, *dtypes, tuple(axis_sizes), tuple(inputs), result, reading.original)
    qkv = tuple(x.node for x in (roles.q, roles.k, roles.v))
    symbols = tuple(sizes.symbols[n] for n in size_slots)
    return Match(reading.first, reading.second, wiring, qkv, tensors, symbols, reading.tail, remark=reading.remark)


def _rearrangements(roles: Roles, axes: tuple[Axis, ...]) -> list[Rearrangement]:
    heads = roles.kv_head + roles.group
    pairs = [
        (roles.q.index, (roles.batch, heads, roles.query, roles.feature)),
        (roles.k.index, (roles.batch, roles.kv_head, roles.key, roles.feature)),
        (roles.v.index, (roles.batch, roles.kv_head, roles.key, roles.value_feature)),
        ((roles.batch, heads, roles.query, roles.value_feature), roles.result),
    ]
    assert all(set(flat(source)) <= set(flat(target)) for source, target in pairs)
    return [Rearrangement(grouping(axes, source), grouping(axes, target)) for source, target in pairs]
