"""Proves that a backward pass is the derivative of a forward pass, where both work along the rows of a matrix.

Each tensor becomes a formula for one of its elements, with a symbol for each input, exponential and sum over a row.
The forward pass also carries a tangent. The backward pass is right if `sum(grad_out * tangent_out)` and
`sum(grad_in * tangent_in)` are the same formula.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...capture import calls
from ...capture.calls import example
from ...capture.templates import Template, signature
from ..core.rows import SOFTMAXES
from ..lifting.pointwise import functional_name

Formula = Any  # of sympy
MAX_TERMS = 400
MINUS_INF = sympy.Dummy("minus_inf")
# A custom function runs without autograd, so `detach` is idle
COPIES = {"clone", "contiguous", "alias", "to", "detach"}


class _NoRule(Exception):
    pass


def is_the_derivative(trace: Template, learned: Sequence[bool]) -> bool:
    """The trace takes the inputs and the output's gradient, and gives the output and the inputs' gradients."""
    (*inputs, grad_out), (out, *grads) = trace.inputs, trace.result
    pairs = [(x, grad) for x, grad, wanted in zip(inputs, grads, learned, strict=True) if wanted]
    if not all(grad and _shape(x) == _shape(grad) == _shape(out) for x, grad in pairs):
        return False
    rows = _Rows(example(out), {example(x).dtype for x, _ in pairs})
    rows.tangents |= {rows.value(x): sympy.Dummy() for x, _ in pairs}
    rows.followed |= {grad_out, *(x for x, _ in pairs)}
    try:
        for step in trace.steps:
            rows.evaluate(step)
        backward = sum(rows.value(grad) * rows.tangent(rows.value(x)) for x, grad in pairs)
        difference = rows.sum(rows.value(grad_out) * rows.tangent(rows.value(out)) - backward)
    except _NoRule:
        return False
    return sympy.cancel(difference) == 0


def _shape(node: fx.Node) -> Any:
    return signature(example(node).shape)


class _Rows:
    def __init__(self, out: Tensor, dtypes: set[torch.dtype]) -> None:
        self.out, self.dtypes = out, {torch.float32, torch.float64, out.dtype, *dtypes}
        self.followed: set[fx.Node] = set()  # what derives from a learned input or the gradient, and needs a rule
        self.tangents: dict[Formula, Formula] = {}  # of symbols
        self._values: dict[fx.Node, Formula] = {}
        self._sums: dict[Formula, Formula] = {}  # a symbol for each product that was summed over the row
        self._powers: dict[Formula, Formula] = {}  # and for each exponent
        self._uniform: set[Formula] = set()  # the symbols that are constant along a row
        self._masks: set[Formula] = set()  # and those that are 0 or 1
        self._dim: int | None = None  # along which the rows run, from the end

    def value(self, x: Any) -> Formula:
        if not isinstance(x, fx.Node):
            if not isinstance(x, int | float) or not (math.isfinite(x) or x == -math.inf):
                raise _NoRule
            return MINUS_INF if x == -math.inf else sympy.Rational(x)
        if x not in self._values:
            self._values[x] = symbol = sympy.Dummy()
            self._uniform |= {symbol} if getattr(example(x), "ndim", 0) == 0 else set()
            self._masks |= {symbol} if getattr(example(x), "dtype", None) == torch.bool else set()
        return self._values[x]

    def tangent(self, formula: Formula) -> Formula:
        for term, symbol in list(self._sums.items()):
            if symbol in formula.free_symbols and symbol not in self.tangents:
                self.tangents[symbol] = self.sum(self.tangent(term))
        return sum((formula.diff(x) * self.tangents.get(x, 0) for x in formula.free_symbols), sympy.S.Zero)

    def sum(self, formula: Formula) -> Formula:
        total = sympy.S.Zero
        for term in sympy.Add.make_args(self._expanded(formula)):
            factor, varying = term.as_independent(*(term.free_symbols - self._uniform), as_Add=False)
            total += factor * self._sums.setdefault(varying, sympy.Dummy())
        self._uniform.update(self._sums.values())
        return total

    def _expanded(self, formula: Formula) -> Formula:
        if sympy.count_ops(formula) > MAX_TERMS:
            raise _NoRule
        divisors = {x: sympy.Dummy() for x in formula.atoms(sympy.Pow) if x.exp.is_negative}  # which stay whole
        expanded = sympy.expand(formula.xreplace(divisors))
        expanded = expanded.replace(lambda x: x.is_Pow and x.base in self._masks, lambda x: x.base)
        return expanded.xreplace({symbol: x for x, symbol in divisors.items()})

    def evaluate(self, step: fx.Node) -> None:
        """A step on other tensors gets a symbol of its own, unless it is a number or the opposite of a mask."""
        if calls.is_random(step):
            raise _NoRule
        name, dtype = functional_name(step), getattr(example(step), "dtype", None)
        if self.followed.intersection(calls.data_inputs(step)):
            self.followed.add(step)
            self._values[step] = self._rule(step)
        elif name in ("logical_not", "bitwise_not") and example(step.args[0]).dtype == torch.bool:
            self._values[step] = 1 - self.value(step.args[0])
        elif name == "to" and example(step.args[0]).dtype in (dtype, torch.bool):
            self._values[step] = self.value(step.args[0])
        elif name == "full" and step.args[1] == -math.inf:
            self._values[step] = MINUS_INF

    def _rule(self, step: fx.Node) -> Formula:
        if calls.is_item_of_tuple(step) and step.args[1] == 0:  # the values of `max(dim)`
            return self.value(step.args[0])
        if not calls.is_aten(step):
            if step.users:
                raise _NoRule
            return sympy.S.Zero
        name, named = functional_name(step), calls.arguments(step)
        if isinstance(example(step), Tensor) and example(step).dtype not in self.dtypes:
            raise _NoRule
        x = self.value(named.get("input", 0))
        if name in ("sum", "amax", "maximum", "_softmax_backward_data") or SOFTMAXES.get(name) == "softmax":
            return self._along_a_row(step, name, named)
        if name == "unsqueeze" and calls.name_of(named["input"]) == "sum" and example(step).ndim == self.out.ndim:
            self._check_dim(named["dim"])
            return x
        if name in COPIES:
            return x
        if name in ("masked_fill", "where") and len(step.args) == 3:
            mask = self.value(named["mask" if name == "masked_fill" else "condition"])
            chosen, other = (
                (self.value(named["value"]), x) if name == "masked_fill" else (x, self.value(named["other"]))
            )
            return mask * chosen + (1 - mask) * other
        if name in ("add", "sub"):
            return x + self.value(named["other"]) * self.value(named.get("alpha", 1)) * (1 if name == "add" else -1)
        if name == "mul":
            return x * self.value(named["other"])
        if (
            name == "div"
            and not named.get("rounding_mode")
            and self.value(named["other"]).free_symbols <= self._uniform
        ):
            return x / self.value(named["other"])
        if name in ("neg", "exp"):
            return self._exp(x) if name == "exp" else -x
        raise _NoRule

    def _along_a_row(self, step: fx.Node, name: str, named: dict[str, Any]) -> Formula:
        dims = named.get("dim")
        dims = [dims] if isinstance(dims, int) else dims or []
        if len(dims) != 1 or _shape(step.all_input_nodes[0]) != signature(self.out.shape):
            raise _NoRule
        if not named.get("keepdim", True) and any(calls.name_of(x) != "unsqueeze" for x in step.users):
            raise _NoRule
        self._check_dim(dims[0])
        if name == "_softmax_backward_data":
            grad, weights = self.value(named["grad_output"]), self.value(named["output"])
            return weights * (grad - self.sum(grad * weights))
        x = self.value(named["input"])
        if name == "sum":
            return self.sum(x)
        if name in SOFTMAXES:
            return (power := self._exp(x)) / self.sum(power)
        peak, change = sympy.Dummy(), sympy.Dummy()
        self._uniform |= {peak, change}
        self.tangents[peak] = change
        return peak

    def _check_dim(self, dim: int) -> None:
        dim = dim % self.out.ndim - self.out.ndim
        if self._dim not in (None, dim):
            raise _NoRule
        self._dim = dim

    def _exp(self, x: Formula) -> Formula:
        """It is zero where a mask has put -inf."""
        power, masked = self._powers.setdefault(x, sympy.Dummy()), self._expanded(x.diff(MINUS_INF))
        self.tangents[power] = power * self.tangent(x.subs(MINUS_INF, 0))
        is_a_mask = masked.free_symbols <= self._masks and self._expanded(masked**2 - masked) == 0
        return (1 - masked) * power if is_a_mask else power
