"""Reads an attention whose row statistics are needed outside it, from the mergeable state that a kernel can give.

Every way out of the scores is a reduction over the keys. With `total = sum(exp(x - peak))` and a `shift` for each row:

    amax(x)               is  peak
    logsumexp(x)          is  peak + log(total)
    sum(exp(x + shift))   is  total * exp(peak + shift)
    exp(x + shift) @ v    is  that, times softmax(x) @ v

The code that combines these stays as it is. So a running softmax or an epsilon in the denominator needs no rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import fx

from ...capture import dtensors
from ...capture.calls import example
from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.expr import KEY, MINUS_INF, SCORE, TRUE, Expr, const, find
from ...spec.layout import Rearrangement
from ..advice import Advice
from ..core import normalisers
from ..core.cancelling import cancels
from ..core.fill_rounding import may_be_a_fill, may_round_fills_anew, scales_exactly
from ..core.path import ScorePath
from ..core.products import Product
from ..core.reading import Reading
from ..core.roles import Roles
from ..core.scores import ScoreLifter
from ..core.statistics import Statistic, gets_a_gradient, may_meet_other_scores
from ..core.weights import peel_factors, read_spec
from ..lifting.coords import Sizes
from ..lifting.digits import Axis, Index, leaves
from ..matches import Match, Reduction, RowFormula, State
from ..mismatch import ImpreciseState, Mismatch
from .hoisting import place_ahead_of


def with_state(
    path: ScorePath,
    products: tuple[Product, Product],
    side: int,
    roles: Roles,
    statistics: Sequence[Statistic],
    wire: Callable[[Reading], Match],
) -> Match:
    """`side` says which operand of the second product holds the weights."""
    program, (first, second) = path.program, products
    if dtensors.of(second.node) is not None:
        raise Mismatch(statistics[0].node, "is needed outside the attention, which is not fused on DTensors")
    indices = [x.index_in(path, roles) for x in statistics]  # which may split axes, so it comes first
    reader = _Reader(path, first, second, roles, statistics)
    reductions = [reader.read_weights(side), *map(reader.read_statistic, statistics, indices)]
    if reader.may_fill_a_row and reader.scales_a_shift:
        reason = "shifts scores that are then scaled, as by `exp2`, and a kernel would round a row of fills otherwise"
        raise ImpreciseState(statistics[0].node, reason, Advice.FILL_WITH_INFINITY)
    if reader.may_misround_a_row and (merged := next((x for x in statistics if may_meet_other_scores(path, x)), None)):
        reason = "may be merged with other blocks, and a kernel would round the steps after a fill otherwise than those"
        raise ImpreciseState(merged.node, reason, Advice.MASK_LAST)
    matches = [wire(x) for x in reader.readings()]
    inputs = {x for found in matches for x in (*found.qkv, *found.tensors)}
    place = place_ahead_of(program, [x.node for x in reductions], inputs, first.node)
    learning = {x.call for x in reductions if x.row.needs_the_largest_key}
    main, *others = (replace(x, place=place, peak_has_gradient=n in learning) for n, x in enumerate(matches))
    return replace(main, state=State(tuple(others), tuple(reductions)))


class _Reader:
    def __init__(
        self, path: ScorePath, first: Product, second: Product, roles: Roles, statistics: Sequence[Statistic]
    ) -> None:
        self.program, self.path, self.first, self.second, self.roles = path.program, path, first, second, roles
        self.inner_path = ScorePath(path.program, first.node, ends=[x.node for x in statistics])
        self.sizes, self.captured = Sizes(), list[fx.Node]()
        self.specs: list[AttentionSpec] = []  # of the calls; the first is the one with the values
        self.may_fill_a_row = False  # in a statistic, or in weights that are not normalised
        self.may_misround_a_row = False  # of such fills
        self.scales_a_shift = False  # inexactly, so that it no longer cancels a fill to the last bit
        dtypes = (x.dtype for x in statistics if x.kind != "sum")
        self.rounding = max((torch.finfo(x).eps for x in dtypes), default=0.0)

    def readings(self) -> list[Reading]:
        coarse = example(self.first.node).dtype == torch.bfloat16
        common = self.first.node, self.second.node, self.roles
        return [
            Reading(*common, replace(x, bfloat16_scores=coarse), None, self.captured, self.sizes) for x in self.specs
        ]

    def _lift(self, node: fx.Node, reader: fx.Node, site: fx.Node, index: Index[Axis]) -> tuple[Expr, ScoreLifter]:
        lifter = ScoreLifter(self.inner_path, self.first, site, self.roles, self.sizes)
        lifter.captured = self.captured
        return lifter.weight(node, reader, self.roles.locate(index, lifter.coords)), lifter

    def read_weights(self, side: int) -> Reduction:
        node, roles = self.second.node, self.roles
        weight, lifter = self._lift(self.second.operands[side], self.second.reader, node, roles.weights)
        if {"softmax", "log_softmax"} & weight.operators:
            weight = al.transform(weight, self._without_shift)
            spec, sink = read_spec(weight, lifter.steps(), lifter.sum_dtype)
            if sink:
                raise Mismatch(node, "has a sink, and statistics of its scores that are needed elsewhere")
            row = RowFormula("values")
        else:
            spec, row = self._read_exponentials(node, weight, lifter, RowFormula("values"))
        self.specs.append(self._checked(node, spec))
        return self._reduction(node, row, roles.result, 0)

    def read_statistic(self, statistic: Statistic, index: Index[Axis]) -> Reduction:
        node, row = statistic.node, RowFormula(statistic.kind)
        formula, lifter = self._lift(statistic.source, node, statistic.values, index)
        if not gets_a_gradient(self.program, node):
            formula, row = al.transform(formula, _without_stop), replace(row, detached=True)
        elif statistic.kind == "max":
            row = replace(row, cancels=cancels(self.program, statistic))
        if statistic.kind == "sum":
            spec, row = self._read_exponentials(node, formula, lifter, row)
            if spec.gate is not al.ONE or spec.dropout:
                raise Mismatch(node, "sums weights that a gate or dropout has changed")
        else:
            logit, shift = self._separate(formula)
            spec, row = self._softmax_of(node, logit, lifter), replace(row, shift=shift)
            if row.needs_the_largest_key:
                self._check_gradient_of(statistic, spec)
        call, gain = self._call_for(self._checked(node, spec), any_gain=statistic.kind == "max")
        return self._reduction(node, replace(row, gain=gain), index, call)

    def _check_gradient_of(self, maximum: Statistic, spec: AttentionSpec) -> None:
        """It comes from a call of its own. In a row with one large weight, it nearly cancels that of the first call."""
        node, advice = maximum.node, Advice.DETACH_THE_MAXIMUM
        if self.roles.dtype.itemsize == 2:
            raise ImpreciseState(node, "has a gradient, which would be imprecise in half precision", advice)
        if maximum.picks_one_key:
            raise ImpreciseState(node, "gives its gradient to the first of equal scores", advice)
        if normalisers.may_add_fills_to_a_whole_row(spec):
            reason = "has a gradient, and beside an added fill no kernel can tell which score is the largest"
            raise ImpreciseState(node, reason, advice)

    def _read_exponentials(
        self, node: fx.Node, weight: Expr, lifter: ScoreLifter, row: RowFormula
    ) -> tuple[AttentionSpec, RowFormula]:
        core, gate, nonzero, dropout = peel_factors(weight)
        factor, gate = _split_gate(gate)
        if not self._is_late(gate) and normalisers.logarithm(gate):
            core, gate = al.mul(core, gate), al.ONE
        if (logit := normalisers.logarithm(al.where(nonzero, core, al.ZERO))) is None:
            read_spec(weight, lifter.steps(), None)  # which may know a more exact reason
            raise Mismatch(node, "needs statistics of each row, but its weights are no exponentials")
        logit, shift = self._separate(logit)
        spec = replace(self._softmax_of(node, logit, lifter), gate=gate, dropout=dropout)
        return spec, replace(row, shift=shift, factor=factor, zeroes=nonzero is not TRUE or core.op != "exp")

    def _softmax_of(self, node: fx.Node, logit: Expr, lifter: ScoreLifter) -> AttentionSpec:
        softmax = Expr("softmax", "float", (logit,))
        spec = read_spec(softmax, [*lifter.steps(), (node, softmax)], lifter.sum_dtype)[0]
        if may_be_a_fill(logit) and not masks.keeps_a_plain_score(spec):
            self.may_fill_a_row = True
            self.may_misround_a_row |= may_round_fills_anew(logit, adds_in_half=bool(lifter.sum_dtype))
        return spec

    def _is_late(self, x: Expr) -> bool:
        """Whether it reads what follows from the statistics, and so is not there yet when the kernel runs."""
        return any(self.path.carries(self.captured[y.value]) for y in find("load", x))

    def _separate(self, x: Expr) -> tuple[Expr, Expr]:
        """The logit and the row's shift. Only a scale or a true mask may follow a shift, which lifts a row of fills."""
        if not self._is_late(x):
            return x, al.ZERO
        if x.op == "add":
            rest, term = sorted(x.args, key=lambda y: not y.uses(SCORE))
            if not term.uses(SCORE, KEY):
                logit, shift = self._separate(rest)
                return logit, al.add(shift, term)
            if set(al.choices(term) or [None]) <= {0.0, MINUS_INF.value}:
                logit, shift = self._separate(rest)
                return al.add(logit, term), shift
        if x.op == "where" and x.args[2] is MINUS_INF and not x.args[0].uses(SCORE):
            logit, shift = self._separate(x.args[1])
            return al.where(x.args[0], logit, MINUS_INF), shift
        gain, rest = masks.factor(x)
        logit, shift = (x, al.ZERO) if rest is x else self._separate(rest)
        self.scales_a_shift |= shift is not al.ZERO and not scales_exactly(gain)
        return al.mul(logit, const(gain)), al.mul(shift, const(gain))

    def _without_shift(self, x: Expr) -> Expr:
        return al.rebuild(x, (self._separate(x.args[0])[0],)) if x.op == "softmax" and len(x.args) == 1 else x

    def _checked(self, node: fx.Node, spec: AttentionSpec) -> AttentionSpec:
        if any(map(self._is_late, spec.formulas)):
            raise Mismatch(node, "needs a statistic of each row inside the scores, other than as their last shift")
        if not spec.softmax:
            raise Mismatch(node, "needs statistics of each row, but its weights are no softmax")
        return spec

    def _call_for(self, spec: AttentionSpec, any_gain: bool) -> tuple[int, float]:
        """The number of a call with these logits, and the factor by which its own differ."""
        gain, rest = masks.factor(spec.score) if any_gain else (1.0, spec.score)
        for n, known in enumerate(self.specs):
            known_gain, known_rest = masks.factor(known.score) if any_gain else (1.0, known.score)
            same_keys = set(al.operands("and", known.mask)) == set(al.operands("and", spec.mask))
            if same_keys and known_rest is rest:
                return n, gain / known_gain
        self.specs.append(spec)
        return len(self.specs) - 1, 1.0

    def _reduction(self, node: fx.Node, row: RowFormula, index: Index[Axis], call: int) -> Reduction:
        """`index` is that of a tensor with an element for each row, once its other axes have the length 1."""
        groups = [leaves(x) for x in tuple(self.roles.positions.values())[:3]]
        axes = sum(groups, ())
        source, target = (
            [tuple(axes.index(x) for x in leaves(dim) if x in axes) for dim in y] for y in (groups, index)
        )
        lengths = (self.sizes(x.size) for x in axes)
        (shift, factor, *axis_sizes), tensors, sizes = al.compact(row.shift or al.ZERO, row.factor, *lengths)
        row = replace(row, shift=row.shift and shift, factor=factor, rounding=self.rounding)
        row = replace(row, axis_sizes=tuple(axis_sizes), layout=Rearrangement(tuple(source), tuple(target)))
        nodes, symbols = [self.captured[n] for n in tensors], [self.sizes.symbols[n] for n in sizes]
        return Reduction(node, row, tuple(nodes), tuple(symbols), call)


def _without_stop(x: Expr) -> Expr:
    return x.args[0] if x.op == "no_grad" else x


def _split_gate(gate: Expr) -> tuple[Expr, Expr]:
    """Its factors that a whole row shares, and the others."""
    if not gate.uses(KEY):
        return gate, al.ONE
    if gate.op == "mul":
        (a, b), (c, d) = map(_split_gate, gate.args)
        return al.mul(a, c), al.mul(b, d)
    if gate.op == "div" and not gate.args[1].uses(KEY):
        shared, rest = _split_gate(gate.args[0])
        return al.div(shared, gate.args[1]), rest
    return al.ONE, gate
