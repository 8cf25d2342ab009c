"""Expressions as people read them, and as data."""

from __future__ import annotations

import math
from typing import Any

from . import linear
from .algebra import BUILDERS, FOLDS
from .expr import POSITION, SCORE, Expr, const, walk

INFIX = {"add": "+", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "lt": "<", "le": "<=", "eq": "=="}
INFIX |= {"and": "&", "or": "|"}
UNARY = {"abs", "exp", "log", "sqrt", "tanh", "sigmoid", "to_float", "to_int", "not", "round"}
MAX_TEXT = 240


def show(root: Expr) -> str:
    """A formula for reports: `t0[b, j]` is a captured tensor, `n0` a dynamic size."""
    texts: dict[Expr, str] = {}
    for x in walk(root):
        text = _show(x, texts)
        texts[x] = text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "..."
    return texts[root]


def _show(x: Expr, texts: dict[Expr, str]) -> str:
    args = [texts[arg] for arg in x.args]
    if x.op == "le" and x.args[1] is const(0):
        parts = linear.terms(x.args[0])
        sides = ({t: sign * w for t, w in parts.items() if sign * w > 0} for sign in (1, -1))
        return " <= ".join(show(linear.total(side)) for side in sides)
    if x.op == "add" and x.kind == "int" and [w < 0 for w in linear.terms(x.args[1]).values()] == [True]:
        opposite = linear.total(linear.scale(linear.terms(x.args[1]), -1))
        return f"{_operand(x.args[0], args[0], x)} - {_operand(opposite, show(opposite), x)}"
    if x.op in INFIX:
        return f" {INFIX[x.op]} ".join(_operand(arg, texts[arg], x) for arg in x.args)
    match x.op:
        case "const":
            return f"{x.value:.4g}" if x.kind == "float" else str(x.value)
        case "var":
            return x.value
        case "size":
            return f"n{x.value}"
        case "load":
            return f"t{x.value}[{', '.join(args)}]"
        case "round" | "to_float":
            return args[0] if x.args[0].op not in INFIX else f"({args[0]})"
    return f"{x.op}({', '.join(args)})"


def _operand(x: Expr, text: str, of: Expr) -> str:
    return text if x.op not in INFIX or (of.op == "add" and x.op in ("add", "mul")) else f"({text})"


def encode(*roots: Expr) -> dict[str, Any]:
    """JSON data for `decode`: rows of operator, kind, value and earlier rows, and the rows of the roots."""
    rows = {x: n for n, x in enumerate(walk(*roots))}

    def value(x: Expr) -> Any:
        return repr(x.value) if isinstance(x.value, float) and not math.isfinite(x.value) else x.value

    nodes = [[x.op, x.kind, value(x), [rows[arg] for arg in x.args]] for x in rows]
    return {"nodes": nodes, "roots": [rows[x] for x in roots]}


def decode(data: dict[str, Any]) -> list[Expr]:
    """Admits known operators and plain values only: the data may come from a file, and ends in generated code."""
    nodes: list[Expr] = []
    for op, kind, value, rows in data["nodes"]:
        if op == "const" and kind == "float":
            value = float(value)
        if kind not in ("bool", "int", "float") or not _is_valid(op, kind, value, len(rows)):
            raise ValueError(f"unknown expression {op!r} of kind {kind!r} with value {value!r}")
        nodes.append(Expr(op, kind, tuple(nodes[n] for n in rows), value))
    return [nodes[n] for n in data["roots"]]


def _is_valid(op: str, kind: str, value: Any, arity: int) -> bool:
    match op:
        case "const":
            return type(value).__name__ == kind and not arity
        case "var":
            return any((x.value, x.kind) == (value, kind) for x in (SCORE, *POSITION)) and not arity
        case "size" | "load":
            return type(value) is int and value >= 0
        case "round":
            return value in ("float16", "bfloat16") and arity == 1
    return op in FOLDS | BUILDERS and value is None and arity == (1 if op in UNARY else 3 if op == "where" else 2)
