"""Turns the tensors beside the scores (masks, biases, gates) into formulas of the position."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.sizes import fold_size
from ...compat.fakes import is_plain
from ...compat.floats import guard_float, keeps_changing
from ...compat.symbols import always, hint, is_static, stays_within, symbolic
from ...compat.unbacked import depends_on_data
from ...spec import algebra as al
from ...spec import linear
from ...spec.elementwise import kind_of
from ...spec.expr import Expr, const, find, is_pairwise, load, walk
from ...spec.masks import matrix_loads
from ..advice import Advice
from ..mismatch import Mismatch, Unfusable, Unproven
from . import distances, frozen, indexing, pointwise, rounding, views
from .coords import Coord, Sizes, join
from .digits import Index, broadcast, flat

MAX_DEPTH = 48
MAX_ELEMENTS = 5000  # that are lifted for one site
MAX_FORMULA, MAX_FORMULA_DEPTH = 200, 150
LOADABLE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
LOADABLE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Lifter:
    """Lifts an element of a tensor to a formula: `ones(n, n).tril()[i, j]` becomes `j <= i`.

    A tensor that cannot be lifted is loaded by the kernel, so unknown operators cost speed and never a match.
    """

    def __init__(self, program: Program, site: fx.Node, sizes: Sizes, extents: dict[Expr, Expr]) -> None:
        self.program, self.site, self.sizes, self.extents = program, site, sizes, extents
        self.captured: list[fx.Node] = []
        self._known: dict[tuple[fx.Node, Index[Coord]], Expr | None] = {}
        self._depth = 0

    def lift(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr:
        """One element of a tensor, as it was when `reader` ran."""
        source = self.program.as_read(node, reader)
        formula = self._lift_source(source, index) if source else None
        if source and formula and self._is_worth_inlining(source, index, formula):
            return formula
        try:
            return self._load(self.program.current(node), reader, index)
        except Mismatch:
            if source and formula and not _involves_float64(source):
                return formula
            raise

    def _lift_source(self, node: fx.Node, index: Index[Coord]) -> Expr | None:
        if (node, index) not in self._known:
            opaque = self._depth > MAX_DEPTH or len(self._known) > MAX_ELEMENTS or not self.looks_through(node)
            self._depth += 1
            try:
                formula = None if opaque else self.step(node, index, exact=True)
                if not (opaque or formula) and _spans_scores(index) and example(node).dtype in LOADABLE:
                    formula = distances.by_distance(self, node, index)
            except Unfusable:
                raise
            except Mismatch:  # something further up cannot be loaded; perhaps this tensor can
                formula = None
            finally:
                self._depth -= 1
            self._known[node, index] = formula if formula and formula.depth <= MAX_FORMULA_DEPTH else None
        return self._known[node, index]

    def looks_through(self, node: fx.Node) -> bool:
        return calls.is_aten(node) and can_look_through(self.program, node, self.site)

    def position(self, node: fx.Node, reader: fx.Node, index: Index[Coord], size: Any) -> Expr | None:
        """An element of a tensor of indices, if it provably lies within an axis of this size."""
        position = self.lift(node, reader, index)
        return position if indexing.in_range(position, self.sizes(size), self.extents) else None

    def step(self, node: fx.Node, index: Index[Coord], exact: bool) -> Expr | None:
        """One element of an ATen node, in terms of its inputs."""
        if views.is_view(node) and (inner := views.source_index(node, index)) is not None:
            return self.lift(calls.arguments(node)["input"], node, inner)
        if rule := indexing.RULES.get(pointwise.functional_name(node)):
            return rule(self, node, calls.arguments(node), index)
        read = partial(self.operand, reader=node, index=index)
        formula = pointwise.formula(node, read, exact)
        return formula if formula and (not exact or self._survives_rounding(node, formula, read)) else None

    def _survives_rounding(self, node: fx.Node, formula: Expr, read: rounding.Read) -> bool:
        """If not, the tensor is computed outside the kernel."""
        learned = self.program.needs_grad(node)
        if learned and rounding.gradient_needs_subnormals(node):
            raise Unfusable(node, "has a gradient that needs subnormal numbers", Advice.LARGER_EPSILON)
        misses_a_kink = learned and rounding.may_miss_a_kink(node, read)
        return not (misses_a_kink or rounding.needs_subnormals(formula) or rounding.may_miss_a_pole(formula))

    def operand(self, argument: Any, reader: fx.Node, index: Index[Coord]) -> Expr:
        """A number, or the element of a tensor that is broadcast to this index."""
        value = example(argument)
        if isinstance(value, torch.Tensor):
            return self.lift(argument, reader, broadcast(index, value.shape))
        return self.number(argument)

    def _is_worth_inlining(self, node: fx.Node, index: Index[Coord], formula: Expr) -> bool:
        if al.choices(formula) and not find("load", formula):
            return True
        if self._is_better_gathered(node, formula):
            return False
        if views.is_view(node):  # a copy was made for its layout, which suits a kernel better than the original's
            is_copy = calls.name_of(node) in views.COPIES and _spans_scores(index)
            return not (is_copy and formula.op == "load" and self._reads_as_much(formula, node))
        if _involves_float64(node):
            return False
        if _spans_scores(index):
            return sum(1 for _ in walk(formula)) <= MAX_FORMULA
        # A row, a column or less is computed once outside the kernel, unless it shows the structure of a mask.
        return formula.op in ("load", "to_float") or bool(al.choices(formula)) or formula.kind != "float"

    def _is_better_gathered(self, node: fx.Node, formula: Expr) -> bool:
        """Whether a bias reads tensors of its own size in a skewed order, or several. The compiler does that faster."""
        loads = matrix_loads(formula) if formula.kind == "float" else []
        whole = [x for x in loads if x.variables == formula.variables and self._reads_as_much(x, node)]
        return len(whole) > 1 or any(is_pairwise(position) for x in whole for position in x.args)

    def _reads_as_much(self, element: Expr, node: fx.Node) -> bool:
        """Whether a load is from a tensor that is at least as large as the node's."""
        return hint(example(self.captured[element.value]).numel()) >= hint(example(node).numel())

    def _load(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr:
        check_readable(self.program, node, reader, self.site)
        dtype = example(node).dtype
        if dtype not in LOADABLE:
            raise Mismatch(node, f"has dtype {dtype}, which kernels cannot load")
        element = load(self._slot(node), kind_of(dtype), tuple(map(join, index)))
        return frozen.simplified(self.program, node, element)

    def slot_of(self, node: fx.Node, reader: fx.Node) -> int:
        """Captures a tensor or a number as `reader` saw it."""
        if isinstance(example(node := self.program.current(node)), torch.Tensor):
            check_readable(self.program, node, reader, self.site)
        return self._slot(node)

    def _slot(self, node: fx.Node) -> int:
        if node not in self.captured:
            self.captured.append(node)
        return self.captured.index(node)

    def number(self, argument: Any) -> Expr:
        """A Python number, or a node that computes one."""
        value = example(argument)
        if isinstance(value, torch.SymInt):
            return self.size(value) or load(self._slot(argument), "int", ())
        fixed = None if keeps_changing(value) else fixed_number(value)
        if fixed is not None:
            return const(fixed)
        if isinstance(value, torch.SymFloat):
            return load(self._slot(argument), "float", ())
        raise Mismatch(self.site, f"depends on a {type(value).__name__}, which cannot be passed to a kernel")

    def size(self, value: Any) -> Expr | None:
        """An integer as a formula of sizes; None if it is made of numbers that are larger than formulas assume."""
        if is_static(value):
            return const(int(value))

        def is_small(part: Any) -> bool:
            if isinstance(part, int):
                return abs(part) < linear.MODEST
            with suppress(Unproven):
                return part in self.program.lengths or stays_within(value, part, linear.MAX_EXTENT)
            return False

        if not fold_size(symbolic(value), is_small, lambda _, a, b: a and b):
            return None
        formula = self.sizes(value)
        return None if linear.may_overflow(formula) else formula


def fixed_number(value: Any) -> bool | int | float | None:
    """The number, unless it changes with a dynamic length. A float that Dynamo left open is guarded."""
    if isinstance(value, torch.SymFloat):
        follows_length = any(x.is_integer for x in symbolic(value).free_symbols)
        return None if follows_length or hint(value) is None else guard_float(value)
    if isinstance(value, torch.SymInt):
        return int(value) if is_static(value) else None
    return value if isinstance(value, bool | int | float) else None


def _involves_float64(node: fx.Node) -> bool:
    return any(getattr(example(x), "dtype", None) == torch.float64 for x in (node, *calls.data_inputs(node)))


def _spans_scores(index: Index[Coord]) -> bool:
    return is_pairwise(*(digit.position for digit in flat(index)))


def can_look_through(program: Program, node: fx.Node, site: fx.Node) -> bool:
    tensors = [value for value in map(example, (node, *calls.data_inputs(node))) if isinstance(value, torch.Tensor)]
    return keeps_gradients(program, node, site) and all(map(has_known_shape, tensors))


def keeps_gradients(program: Program, node: fx.Node, site: fx.Node) -> bool:
    """False where recomputing the node at the site would let a gradient through that eager stops."""
    inputs = calls.data_inputs(node)
    stops = calls.detaches(node) or not program.modes[node].grad
    if stops and program.modes[site].grad and any(map(program.needs_grad, inputs)):
        return False
    if calls.detaches(node) and any(_may_have_a_tangent(program, x, site) for x in inputs):
        return False
    tensors = [value for value in map(example, inputs) if isinstance(value, torch.Tensor)]
    return all(is_plain(x) and not x.is_complex() for x in (example(node), *tensors)) and not any(
        program.storage(x).reshapers for x in (node, *inputs)
    )


def _may_have_a_tangent(program: Program, node: fx.Node, site: fx.Node) -> bool:
    """Forward mode goes on under `no_grad`, where nothing in a stored program counts as needing a gradient."""
    if program.is_stored and not program.modes[site].grad:
        return calls.is_differentiable(example(node))
    return program.modes[site].forward_ad and program.needs_grad(node)


def has_known_shape(tensor: torch.Tensor) -> bool:
    """False for an empty tensor, and for one that data may make empty."""
    return all(hint(size) and (not depends_on_data(size) or always(size > 0)) for size in tensor.shape)


def check_readable(program: Program, node: fx.Node, reader: fx.Node, site: fx.Node) -> None:
    """Raises unless the tensor still holds at `site`, where the fused call reads it, what `reader` saw."""
    if not is_plain(example(node)):
        raise Mismatch(node, "is not an ordinary dense tensor")
    if late := [x for x in program.storage(node).reshapers if reader < x]:
        raise Mismatch(late[0], "changes an input in place after the attention read it")
    if writers := program.writers(node, reader.prev, site):  # an in-place reader counts too
        raise Mismatch(writers[0], "overwrites an input before the attention ends", Advice.WRITE_LATER)
