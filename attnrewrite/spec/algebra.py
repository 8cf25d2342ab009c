"""Builds compound expressions, folding constants and keeping masks in a few normal forms.

Operands of one operator must be of one kind: convert with `to_kind` first. No rule changes a finite float
result by more than rounding, or an integer at all, even one that wraps around.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

import torch

from ..compat.dispatch import without_dispatch_modes
from . import linear
from .expr import FALSE, MAX_NODES, TRUE, Expr, Kind, const, find, var, walk

ZERO, ONE = const(0.0), const(1.0)
MAX_CHOICES = 4
MAX_SPLITS = 4  # absolute values in one comparison, each of which doubles its cases
LONGEST_AXIS = 2**40  # no memory holds more


def _by_torch(fn: Callable[..., torch.Tensor]) -> Callable[..., float]:
    """Folds with IEEE results where Python would raise."""

    def fold(*values: float) -> float:
        with without_dispatch_modes():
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
    "clamp_min": max,  # by a number; differs from "maximum" in its gradient at a tie
    "clamp": lambda x, low, high: min(max(x, low), high),  # between tensors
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
    value = fn(*(x.value for x in args))
    return const(linear.wrapped(value) if type(value) is int else value)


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
    return a if b is linear.INT_ONE else apply("floordiv", a, b)


def mod(a: Expr, b: Expr) -> Expr:
    return const(0) if b is linear.INT_ONE else apply("mod", a, b)


def clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    """For integers, with the keywords of `torch.clamp`."""
    x = apply("maximum", x, min) if min else x
    return apply("minimum", x, max) if max else x


def _by_difference(a: Expr, b: Expr) -> bool:
    """Integers are compared as `sum <= 0`, unless that sum could overflow, as with hashes and sentinels in data."""
    if a.kind != "int" or (choices(a) and choices(b)):
        return False
    return linear.is_modest(a) and linear.is_modest(b)


def le(a: Expr, b: Expr) -> Expr:
    if not _by_difference(a, b):
        return _compare("le", a, b)
    excess = sub(a, b)
    low, high = linear.bounds(excess)
    if high <= 0 or low > 0:
        return const(high <= 0)
    for x, weight in linear.terms(excess).items():
        if x.op == "abs" and _cases_to_split(excess) <= MAX_SPLITS and linear.is_modest(mul(x, const(weight))):
            rest = sub(excess, mul(x, const(weight)))
            sides = [le(add(rest, mul(x.args[0], const(sign * weight))), const(0)) for sign in (1, -1)]
            return and_(*sides) if weight > 0 else or_(*sides)
    return Expr("le", "bool", (excess, const(0)))


@lru_cache(maxsize=MAX_NODES)
def _cases_to_split(x: Expr) -> int:
    """How many absolute values a sum holds, also within one another."""
    return sum(1 + _cases_to_split(term.args[0]) for term in linear.terms(x) if term.op == "abs")


def lt(a: Expr, b: Expr) -> Expr:
    return le(add(a, const(1)), b) if _by_difference(a, b) else _compare("lt", a, b)


def eq(a: Expr, b: Expr) -> Expr:
    return where(a, b, not_(b)) if a.kind == "bool" else _compare("eq", a, b)


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    if a.kind == "bool":
        return _compare(op, to_kind(a, "int"), to_kind(b, "int"))
    if op != "eq" and a.kind == "int" and "load" not in a.operators | b.operators:  # as with a window of sys.maxsize
        extents = dict.fromkeys(find("var", a, b) + find("size", a, b), LONGEST_AXIS)
        (low, high), (least, most) = linear.bounds(a, extents), linear.bounds(b, extents)
        if FOLDS[op](high, least) == FOLDS[op](low, most):
            return const(FOLDS[op](high, least))
    return apply(op, a, b)


def ne(a: Expr, b: Expr) -> Expr:
    return not_(eq(a, b))


COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {"lt": lt, "le": le, "eq": eq, "ne": ne}
COMPARISONS |= {"gt": lambda a, b: lt(b, a), "ge": lambda a, b: le(b, a)}


def excess_of(comparison: Expr) -> Expr | None:
    """`a - b` for `a <= b`, and `a - b + 1` for `a < b`. None if that may overflow even when all loads are lengths."""
    if comparison.op not in ("le", "lt") or comparison.args[0].kind != "int":
        return None
    as_lengths = {x: var(f"length{n}") for n, x in enumerate(find("load", comparison))}
    if not all(linear.is_modest(substitute(side, as_lengths)) for side in comparison.args):
        return None
    return add(sub(*comparison.args), const(int(comparison.op == "lt")))


@lru_cache(maxsize=MAX_NODES)
def not_(x: Expr) -> Expr:
    match x.op:
        case "const":
            return const(not x.value)
        case "not":
            return x.args[0]
        case "and":
            return or_(*map(not_, operands("and", x)))
        case "or":
            return and_(*map(not_, operands("or", x)))
        case "le" if x.args[0].kind == "int":
            return lt(x.args[1], x.args[0])
        case "lt" if x.args[0].kind == "int":
            return le(x.args[1], x.args[0])
    return Expr("not", "bool", (x,))


def operands(op: str, x: Expr) -> list[Expr]:
    """The leaves of a chain of one associative operator. A part that occurs again counts as one leaf there."""
    leaves, opened, pending = [], set(), [x]
    while pending:
        if (part := pending.pop()).op == op and part not in opened:
            opened.add(part)
            pending += reversed(part.args)
        else:
            leaves.append(part)
    return leaves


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
    slots: dict[str, dict[int, int]] = {"load": {}, "size": {}}
    done: dict[Expr, Expr] = {}
    for x in walk(*roots):  # without simplifying: half-renumbered terms could be taken for equal
        value = slots[x.op].setdefault(x.value, len(slots[x.op])) if x.op in slots else x.value
        done[x] = Expr(x.op, x.kind, tuple(done[arg] for arg in x.args), value)
    return [done[x] for x in roots], list(slots["load"]), list(slots["size"])
