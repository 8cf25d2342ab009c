"""Lifts all that lies between the two products into one formula for a weight, proving each step as it goes."""

from __future__ import annotations

from functools import partial

import torch
from torch import fx

from ...capture import calls
from ...capture.calls import example
from ...spec import algebra as al
from ...spec import masks
from ...spec.expr import KEY, MAX_DEPTH, SCORE, Expr, const
from ..advice import Advice
from ..lifting import pointwise, rounding
from ..lifting.coords import Coord, Sizes, join
from ..lifting.digits import Index, extent, flat, put, same
from ..lifting.lift import MAX_ELEMENTS, Lifter, can_look_through, fixed_number
from ..mismatch import Mismatch
from .path import ScorePath, not_elementwise
from .products import Product
from .roles import Roles
from .rows import NOT_OVER_THE_KEYS, RowOperation, read_row_operation

MAX_NESTING = 16  # steps on the stack; a longer chain is lifted in pieces, from the first product on


class _LiftFirst(Exception):
    """Holds the tensor, reader and index at which the stack grew too deep."""


class ScoreLifter(Lifter):
    """Besides the operators of a spec, its formulas hold those that `weights.py` then resolves:
    `softmax`, `log_softmax`, `row_max`, `row_sum`, `row_logsumexp`, `dropout`, `nan_to_zero` and `no_grad`.
    """

    def __init__(self, path: ScorePath, first: Product, site: fx.Node, roles: Roles, sizes: Sizes) -> None:
        super().__init__(path.program, site, sizes, roles.extents(sizes))
        self.path, self.first, self.roles = path, first, roles
        self.coords = roles.coords(sizes)
        self.keys = tuple(self.coords[axis] for axis in roles.key)
        self.sum_dtype: str | None = None  # the half precision in which something is added to the scores
        self.adds_in_float32 = False
        self._dtypes = {torch.float32, example(first.node).dtype, example(site).dtype}
        self._weights: dict[tuple[fx.Node, Index[Coord]], Expr] = {}
        self._dropouts: list[fx.Node] = []
        self._nesting = 0

    def weight(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr:
        """Like `lift`, for a chain of any length."""
        pending = [(node, reader, index)]
        while pending:
            self._nesting = 0
            try:
                formula = self.lift(*pending[-1])
                pending.pop()
            except _LiftFirst as earlier:
                pending.append(earlier.args)
        return formula

    def lift(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr:
        source = self.path.source(node, reader)
        if source is None:
            return super().lift(node, reader, index)
        if (source, index) not in self._weights:
            if self._nesting >= MAX_NESTING:
                raise _LiftFirst(node, reader, index)
            self._nesting += 1
            formula = self._lift_scores(source, index)
            self._nesting -= 1
            if formula.depth > MAX_DEPTH or len(self._weights) > MAX_ELEMENTS:
                raise Mismatch(source, "ends more steps on the scores than a kernel takes")
            operator = source.all_input_nodes[0] if calls.is_item_of_tuple(source) else source
            blocked = not can_look_through(self.program, operator, self.site)
            self._weights[source, index] = Expr("no_grad", "float", (formula,)) if blocked else formula
        return self._weights[source, index]

    def steps(self) -> list[tuple[fx.Node, Expr]]:
        """The nodes between the products in their order, each with its formula."""
        return sorted(((node, formula) for (node, _), formula in self._weights.items()), key=lambda step: step[0])

    def _lift_scores(self, node: fx.Node, index: Index[Coord]) -> Expr:
        self._check_dtype(node)
        if pointwise.functional_name(node) in ("add", "sub", "baddbmm"):
            if example(node).dtype == torch.float32:
                self.adds_in_float32 = True
            else:
                self.sum_dtype = str(example(node).dtype).removeprefix("torch.")
        if node is self.first.node:
            return self._lift_product(index)
        if row := read_row_operation(self.program, node):
            return self._lift_row(node, row, index)
        if not calls.is_aten(node):
            raise not_elementwise(node)
        name, named = pointwise.functional_name(node), calls.arguments(node)
        if name == "dropout":
            return self._lift_dropout(node, index)
        if name == "nan_to_num" and not named["nan"]:
            x = self.lift(named["input"], node, index)
            if masks.factor(x)[1] is SCORE and named["posinf"] is None and named["neginf"] is None:
                return _made_finite(x, torch.finfo(example(node).dtype).max)
            return Expr("nan_to_zero", "float", (x,))
        formula = self.step(node, index, exact=False)
        if formula is None:
            raise not_elementwise(node)
        self._check_rounding(node, formula, partial(self.operand, reader=node, index=index))
        return formula

    def _check_rounding(self, node: fx.Node, formula: Expr, read: rounding.Read) -> None:
        if rounding.needs_subnormals(formula):
            raise Mismatch(node, "relies on a subnormal number, which kernels take for zero", Advice.LARGER_EPSILON)
        if self.program.needs_grad(node) and rounding.whole_scores_may_miss_a_kink(node, read):
            raise Mismatch(node, "has a kink that whole scores can hit, where rounding would change the gradient")

    def _check_dtype(self, node: fx.Node) -> None:
        value = example(node)
        if not value.is_floating_point():
            raise Mismatch(node, "makes a decision on the scores, which rounding could flip")
        if value.dtype not in self._dtypes or value.device != example(self.site).device:
            raise Mismatch(node, f"takes the scores to {value.dtype} on {value.device}, unlike either product")

    def _lift_product(self, index: Index[Coord]) -> Expr:
        first, node = self.first, self.first.node
        if list(map(join, index)) != list(map(join, self.roles.locate(self.roles.scores, self.coords))):
            raise Mismatch(node, "is read at two different positions for one weight")
        score = al.mul(SCORE, al.mul(const(self.roles.scale), al.to_kind(self.number(first.alpha), "float")))
        beta = al.to_kind(self.number(first.beta), "float")
        if first.bias is not None and beta is al.ZERO and self.program.needs_grad(first.bias):
            raise Mismatch(node, "ignores a tensor that must get a gradient of zeros", Advice.PLAIN_PRODUCT)
        if first.bias is None or beta is al.ZERO:
            return score
        return al.add(score, al.mul(self.operand(first.bias, node, index), beta))

    def _lift_row(self, node: fx.Node, row: RowOperation, index: Index[Coord]) -> Expr:
        if not row.keeps_dim:
            index = (*index[: row.dim], (), *index[row.dim :])
        whole_row = set(index[row.dim]) == set(self.keys)
        if row.op.startswith("row_"):
            whole_row = same(example(row.source).shape[row.dim], extent(self.keys))
            index = put(index, row.dim, self.keys)
        if not whole_row or any(digit.position.uses(KEY) for digit in flat(put(index, row.dim, ()))):
            raise Mismatch(node, NOT_OVER_THE_KEYS)
        operands = [self.lift(row.source, row.reader, index)]
        if row.sink:
            for inner in row.inner:
                self._check_dtype(inner)
            of_scores = isinstance(row.sink, fx.Node) and self.path.source(row.sink, row.reader)
            if of_scores or not all(can_look_through(self.program, x, self.site) for x in row.inner):
                raise Mismatch(row.reader, "adds a column that is no plain sink")
            sink = row.sink if isinstance(row.sink, Expr) else self.lift(row.sink, row.reader, put(index, row.dim, ()))
            operands.append(al.to_kind(sink, "float"))
        return Expr(row.op, "float", tuple(operands))

    def _lift_dropout(self, node: fx.Node, index: Index[Coord]) -> Expr:
        named = calls.arguments(node)
        weights, rate = self.lift(named["input"], node, index), fixed_number(example(named["p"]))
        if not named["train"] or rate == 0:
            return weights
        if rate is None or rate == 1:
            raise Mismatch(node, "drops everything, or has a rate that changes")
        if set(flat(index)) != set(self.coords.values()):
            raise Mismatch(node, "draws once for several weights")
        if any(other is not node for other in self._dropouts):
            raise Mismatch(node, "is a second dropout on the weights")
        self._dropouts.append(node)
        return Expr("dropout", "float", (weights,), float(rate))


def _made_finite(x: Expr, largest: float) -> Expr:
    at_the_limit = al.where(al.lt(al.ZERO, x), const(largest), al.where(al.lt(x, al.ZERO), const(-largest), al.ZERO))
    return al.where(al.le(al.apply("abs", x), const(largest)), x, at_the_limit)
