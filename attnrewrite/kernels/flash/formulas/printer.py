"""Prints formulas as statements of the CuTe DSL, on scalars."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ....spec import algebra as al
from ....spec import linear
from ....spec.expr import Expr
from ...common.printer import ARITHMETIC, Statements, needs_int64

# FlashAttention unrolls a formula for each score of a thread. The correctly rounded quotient and root have a branch
# each, which can make that take minutes to compile. Those used here are good to two units in the last place.
PRELUDE = """\
Boolean, Int32, Int64, Float32 = cutlass.Boolean, cutlass.Int32, cutlass.Int64, cutlass.Float32
cute = cutlass.cute

def select(condition, a, b):
    return type(a)(cutlass.select_(condition.ir_value(), a.ir_value(), b.ir_value()))

def least(a, b):
    return select(a < b, a, b)

def greatest(a, b):
    return select(a < b, b, a)

def floor_mod(a, b):
    rest = a % b
    return select(rest < type(a)(0), rest + b, rest)

def fmin(a, b):
    return cute.math.min(a, b, propagate_nan=True)

def fmax(a, b):
    return cute.math.max(a, b, propagate_nan=True)

def divide(a, b):
    return cute.math.div(a, b, full=True)

def tanh(x):
    square, series = x * x, Float32(62 / 2835)
    for coefficient in (-17 / 315, 2 / 15, -1 / 3, 1.0):
        series = series * square + Float32(coefficient)
    far = Float32(1.0) - divide(Float32(2.0), cute.math.exp(x + x) + Float32(1.0))
    return select(square < Float32(0.09), x * series, far)
"""
TEMPLATES = {
    **ARITHMETIC,
    "floordiv": "{0} // {1}",  # the DSL rounds down here, but its `%` has the sign of the dividend
    "not": "select({0}, Boolean(False), Boolean(True))",
    "where": "select({0}, {1}, {2})",
    "maximum": "fmax({0}, {1})",
    "clamp_min": "fmax({0}, {1})",
    "minimum": "fmin({0}, {1})",
    "clamp": "fmin(fmax({0}, {1}), {2})",
    "to_float": "{0}",
    "to_int": "{0}",
    "sigmoid": "divide(Float32(1.0), Float32(1.0) + cute.math.exp(-{0}))",
    "div": "divide({0}, {1})",
    "sqrt": "cute.math.sqrt({0}, approx=True)",
    "tanh": "tanh({0})",
    **{op: f"cute.math.{op}({{0}})" for op in ("abs", "exp", "log")},
}
INT_TEMPLATES = {"maximum": "greatest({0}, {1})", "minimum": "least({0}, {1})", "abs": "greatest({0}, -{0})"}
HALVES = {"float16": "cutlass.Float16", "bfloat16": "cutlass.BFloat16"}


class Auxiliary(NamedTuple):
    """Where a captured tensor is among the `aux_tensors`, and which of its axes are left there."""

    place: int
    axes: tuple[int, ...]


class Printer(Statements):
    def __init__(self, tensors: Mapping[int, Auxiliary], sizes: Mapping[int, int], fast_tanh: bool) -> None:
        """Both map slots. A size is a tensor of one element."""
        super().__init__({})
        self.tensors, self.sizes, self.fast_tanh = tensors, sizes, fast_tanh

    def _literal(self, x: Expr) -> str:
        if x.kind != "float":
            return f"{_type_of(x)}({x.value})"
        value = al.round_to(x, "float32").value
        return f"Float32({value!r})" if math.isfinite(value) else f'Float32(float("{value}"))'

    def _assign(self, x: Expr, name: str, text: str) -> None:
        self.lines.append(f"{name} = {_type_of(x)}({text})")

    def _compute(self, x: Expr) -> str:
        if x.op == "size":
            return f"aux_tensors[{self.sizes[x.value]}][0]"
        if x.op == "load":
            place, axes = self.tensors[x.value]
            element = f"aux_tensors[{place}][{', '.join(self(x.args[n]) for n in axes) or 0}]"
            return f"Int32({element}) != Int32(0)" if x.kind == "bool" else element
        if x.op == "round":
            return f"{HALVES[x.value]}({self(x.args[0])})" if x.value in HALVES else self(x.args[0])
        if x.op == "tanh" and self.fast_tanh:
            return f"cute.math.tanh({self(x.args[0])}, approx=True)"
        template = INT_TEMPLATES.get(x.op, TEMPLATES[x.op]) if x.kind == "int" else TEMPLATES[x.op]
        if x.op == "mod" and linear.nonnegative(x.args[0]):
            template = "{0} % {1}"
        return template.format(*(self._operand(arg, x) for arg in x.args))

    def _operand(self, x: Expr, user: Expr) -> str:
        """The integers of one operation get one width, and only logic gets Booleans."""
        if x.kind == "bool" and user.op not in ("and", "or", "not", "where"):
            return f"select({self(x)}, Int32(1), Int32(0))"
        width = "Int64" if needs_int64(user) else "Int32"
        return f"{width}({self(x)})" if x.kind == "int" and _type_of(x) != width else self(x)


def _type_of(x: Expr) -> str:
    if x.kind != "int":
        return "Boolean" if x.kind == "bool" else "Float32"
    return "Int64" if x.op == "size" or needs_int64(x) else "Int32"
