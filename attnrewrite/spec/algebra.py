"""Builds compound expressions, folding constants and keeping masks in a few normal forms.

Operands of one operator must be of one kind: convert with `to_kind` first. No rule changes a finite float
result by more than rounding.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

from . import linear
from .expr import FALSE, TRUE, Expr, Kind, const, find, walk

ZERO, ONE = const(0.0), const(1.0)
MAX_CHOICES = 4


def _by_torch(fn: Callable[..., torch.Tensor]) -> Callable[..., float]:
    """Folds with IEEE results where Python would raise."""

    def fold(*values: float) -> float:
        with torch.utils._python_dispatch._disable_current_modes():
            return fn(*(torch.tensor(x, dtype=torch.float64, device="cpu") for x in values)).item()

    return fold


FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": _by_torch(torch.div),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "maximum": max,
    "minimum": min,
    "clamp_min": max,  # differs from "maximum" in its gradient at a tie
    "abs": abs,
    "exp": _by_torch(torch.exp),
    "log": _by_torch(torch.log),
    "sqrt": _by_torch(torch.sqrt),
    "tanh": math.tanh,
    "sigmoid": _by_torch(torch.sigmoid),
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "to_float": float,
    "to_int": int,
}
RESULT_KINDS: dict[str, Kind] = {"lt": "bool", "le": "bool", "eq": "bool", "to_float": "float", "to_int": "int"}


def choices(x: Expr) -> list[Any] | None:
    """The values of an expression that only selects among a few constants; else None."""
    if x.is_const:
        return [x.value]
    if x.op == "where" and (left := choices(x.args[1])) and (right := choices(x.args[2])):
        return left + right if len(left + right) <= MAX_CHOICES else None
    return None


def _fold(fn: Callable[..., Any], args: tuple[Expr, ...]) -> Expr | None:
    """Applies `fn` to constants, and to each branch of a choice among constants."""
    if not all(choices(x) for x in args):
        return None
    for n, x in enumerate(args):
        if x.op == "where":
            left, right = (_fold(fn, (*args[:n], branch, *args[n + 1 :])) for branch in x.args[1:])
            assert left and right
            return where(x.args[0], left, right)
    return const(fn(*(x.value for x in args)))


def apply(op: str, *args: Expr) -> Expr:
    """An operator of `FOLDS` with no rule beyond constant folding."""
    return _fold(FOLDS[op], args) or Expr(op, RESULT_KINDS.get(op, args[0].kind), args)


def add(a: Expr, b: Expr) -> Expr:
    if a.kind == "int":
        return _fold(operator.add, (a, b)) or linear.total(linear.merge(linear.terms(a), linear.terms(b)))
    return a if b is ZERO else b if a is ZERO else apply("add", a, b)


def mul(a: Expr, b: Expr) -> Expr:
    if folded := _fold(operator.mul, (a, b)):
        return folded
    if a.kind == "int":
        return linear.product(a, b)
    if a.is_const:
        a, b = b, a
    if b.is_const and a.op == "mul" and a.args[1].is_const and 1e-30 < abs(a.args[1].value * b.value) < 1e30:
        return mul(a.args[0], mul(a.args[1], b))
    return a if b is ONE else apply("mul", a, b)


def neg(x: Expr) -> Expr:
    return mul(x, const(-1 if x.kind == "int" else -1.0))


def sub(a: Expr, b: Expr) -> Expr:
    return add(a, neg(b))


def div(a: Expr, b: Expr) -> Expr:
    return mul(a, const(1 / b.value)) if b.is_const and b.value and not choices(a) else apply("div", a, b)


def floordiv(a: Expr, b: Expr) -> Expr:
    return a if b is linear.ONE else apply("floordiv", a, b)


def mod(a: Expr, b: Expr) -> Expr:
    return const(0) if b is linear.ONE else apply("mod", a, b)


def clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    """For integers, with the keywords of `torch.clamp`."""
    x = apply("maximum", x, min) if min else x
    return apply("minimum", x, max) if max else x


def _by_difference(a: Expr, b: Expr) -> bool:
    """Integers are compared as `sum <= 0`, unless that sum could overflow, as with hashes and sentinels in data."""
    if a.kind != "int" or (choices(a) and choices(b)):
        return False
    return not any(find("load", x) and max(map(abs, linear.magnitudes(x))) >= 2**60 for x in (a, b))


def le(a: Expr, b: Expr) -> Expr:
    if not _by_difference(a, b):
        return _compare("le", a, b)
    excess = sub(a, b)
    low, high = linear.bounds(excess)
    if high <= 0 or low > 0:
        return const(high <= 0)
    for x, weight in linear.terms(excess).items():
        if x.op == "abs":
            rest = sub(excess, mul(x, const(weight)))
            sides = [le(add(rest, mul(x.args[0], const(sign * weight))), const(0)) for sign in (1, -1)]
            return and_(*sides) if weight > 0 else or_(*sides)
    return Expr("le", "bool", (excess, const(0)))


def lt(a: Expr, b: Expr) -> Expr:
    return le(add(a, const(1)), b) if _by_difference(a, b) else _compare("lt", a, b)


def eq(a: Expr, b: Expr) -> Expr:
    return where(a, b, not_(b)) if a.kind == "bool" else _compare("eq", a, b)


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    if a.kind == "bool":
        return _compare(op, to_kind(a, "int"), to_kind(b, "int"))
    return apply(op, a, b)


def ne(a: Expr, b: Expr) -> Expr:
    return not_(eq(a, b))


COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {"lt": lt, "le": le, "eq": eq, "ne": ne}
COMPARISONS |= {"gt": lambda a, b: lt(b, a), "ge": lambda a, b: le(b, a)}


def excess_of(comparison: Expr) -> Expr | None:
    """An integer that is at most zero exactly where the comparison holds."""
    if comparison.op not in ("le", "lt") or comparison.args[0].kind != "int":
        return None
    return add(sub(*comparison.args), const(int(comparison.op == "lt")))


def not_(x: Expr) -> Expr:
    match x.op:
        case "const":
            return const(not x.value)
        case "not":
            return x.args[0]
        case "and":
            return or_(*map(not_, x.args))
        case "or":
            return and_(*map(not_, x.args))
        case "le" if x.args[0].kind == "int":
            return lt(x.args[1], x.args[0])
        case "lt" if x.args[0].kind == "int":
            return le(x.args[1], x.args[0])
    return Expr("not", "bool", (x,))


def operands(op: str, x: Expr) -> list[Expr]:
    """The leaves of a chain of one associative operator."""
    return [leaf for arg in x.args for leaf in operands(op, arg)] if x.op == op else [x]


def _connect(op: str, neutral: Expr, args: tuple[Expr, ...]) -> Expr:
    leaves = dict.fromkeys(leaf for x in args for leaf in operands(op, x) if leaf is not neutral)
    if any(x.is_const or (x.op == "not" and x.args[0] in leaves) for x in leaves):
        return not_(neutral)
    return reduce(lambda a, b: Expr(op, "bool", (a, b)), leaves) if leaves else neutral


def and_(*args: Expr) -> Expr:
    return _connect("and", TRUE, args)


def or_(*args: Expr) -> Expr:
    return _connect("or", FALSE, args)


def where(cond: Expr, a: Expr, b: Expr) -> Expr:
    if a.op == "where" and a.args[0] is cond:
        a = a.args[1]
    if b.op == "where" and b.args[0] is cond:
        b = b.args[2]
    if cond.is_const or a is b:
        return b if cond is FALSE else a
    if a.kind == "bool":
        if a is TRUE or b is TRUE:
            return or_(cond, b) if a is TRUE else or_(not_(cond), a)
        return or_(and_(cond, a), and_(not_(cond), b))
    if a.is_const and (not b.is_const or a.value < b.value):  # fills go last, the lower one of two
        return where(not_(cond), b, a)
    if a.op == "where" and a.args[2] is b:
        return where(and_(cond, a.args[0]), a.args[1], b)
    return Expr("where", a.kind, (cond, a, b))


def to_kind(x: Expr, kind: Kind) -> Expr:
    if x.kind == kind:
        return x
    if kind == "bool":
        return not_(eq(x, to_kind(FALSE, x.kind)))
    if x.kind == "bool":
        return where(x, ONE, ZERO) if kind == "float" else where(x, const(1), const(0))
    return apply(f"to_{kind}", x)


def round_to(x: Expr, dtype: str) -> Expr:
    """Rounds a float as storing it in `dtype` would. Kernels compute in float32, so only constants show that one."""
    if folded := _fold(_by_torch(lambda value: value.to(getattr(torch, dtype))), (x,)):
        return folded
    if dtype == "float32" or (x.op == "round" and x.value == dtype):
        return x
    return Expr("round", "float", (x,), dtype)


BUILDERS: dict[str, Callable[..., Expr]] = {
    "add": add,
    "mul": mul,
    "div": div,
    "floordiv": floordiv,
    "mod": mod,
    "le": le,
    "lt": lt,
    "eq": eq,
    "not": not_,
    "and": and_,
    "or": or_,
    "where": where,
}


def rebuild(x: Expr, args: tuple[Expr, ...]) -> Expr:
    """`x` with other operands."""
    if args == x.args:
        return x
    if x.op in BUILDERS:
        return BUILDERS[x.op](*args)
    if x.op == "round":
        return round_to(args[0], x.value)
    return apply(x.op, *args) if x.op in FOLDS else Expr(x.op, x.kind, args, x.value)


def transform(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to every subexpression, innermost first."""
    done: dict[Expr, Expr] = {}
    for x in walk(root):
        done[x] = rule(rebuild(x, tuple(done[arg] for arg in x.args)))
    return done[root]


def substitute(root: Expr, changes: Mapping[Expr, Expr]) -> Expr:
    done: dict[Expr, Expr] = {}
    for x in walk(root):
        done[x] = changes.get(x) or rebuild(x, tuple(done[arg] for arg in x.args))
    return done[root]


def compact(*roots: Expr) -> tuple[list[Expr], list[int], list[int]]:
    """Renumbers tensors and sizes in order of use. Returns the formulas, and the old slot of each tensor and size."""
    slots = {op: list(dict.fromkeys(x.value for x in find(op, *roots))) for op in ("load", "size")}
    done: dict[Expr, Expr] = {}
    for x in walk(*roots):  # without simplifying: half-renumbered terms could be taken for equal
        value = slots[x.op].index(x.value) if x.op in slots else x.value
        done[x] = Expr(x.op, x.kind, tuple(done[arg] for arg in x.args), value)
    return [done[x] for x in roots], slots["load"], slots["size"]
