"""Expressions as people read them, and as data."""

from __future__ import annotations

import math
from typing import Any

from . import linear
from .expr import FEATURE, MAX_DEPTH, MAX_NODES, POSITION, SCORE, Expr, const, walk

INFIX = {"add": "+", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "lt": "<", "le": "<=", "eq": "=="}
INFIX |= {"and": "&", "or": "|"}
KINDS, NUMBERS = ("bool", "int", "float"), ("int", "float")
# For each operator, the kinds that its result and its operands may have.
SIGNATURES: dict[str, list[tuple[str, ...]]] = {
    **{op: [(x, x, x) for x in NUMBERS] for op in ("add", "mul", "maximum", "minimum", "clamp_min")},
    **{op: [("bool", x, x) for x in NUMBERS] for op in ("lt", "le", "eq")},
    **{op: [("float", "float")] for op in ("exp", "log", "sqrt", "tanh", "sigmoid")},
    **{
        op: [(x, x, x)]
        for op, x in {"div": "float", "floordiv": "int", "mod": "int", "and": "bool", "or": "bool"}.items()
    },
    "dot": [("float",) * 3],
    "clamp": [("float",) * 4],
    "abs": [(x, x) for x in NUMBERS],
    "not": [("bool", "bool")],
    "where": [(x, "bool", x, x) for x in KINDS],
    "to_float": [("float", "int")],
    "to_int": [("int", x) for x in NUMBERS],
}
MAX_TERMS, MAX_INTEGER = 1_000_000, 2**128
MAX_TEXT = 240


def show(root: Expr) -> str:
    """A formula for reports: `t0[b, j]` is a captured tensor, `n0` a dynamic size."""
    return _text(root, {})


def _text(root: Expr, texts: dict[Expr, str]) -> str:
    for x in walk(root, known=texts):
        text = _show(x, texts)
        texts[x] = text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "..."
    return texts[root]


def _show(x: Expr, texts: dict[Expr, str]) -> str:
    args = [texts[arg] for arg in x.args]
    if x.op == "le" and x.args[1] is const(0):
        parts = linear.terms(x.args[0])
        sides = ({t: sign * w for t, w in parts.items() if sign * w > 0} for sign in (1, -1))
        return " <= ".join(_text(linear.total(side), texts) for side in sides)
    if x.op == "add" and x.kind == "int" and [w < 0 for w in linear.terms(x.args[1]).values()] == [True]:
        opposite = linear.total(linear.scale(linear.terms(x.args[1]), -1))
        return f"{_operand(x.args[0], args[0], x)} - {_operand(opposite, _text(opposite, texts), x)}"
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
            return f"t{x.value}[{', '.join(texts[arg] for arg in x.args if arg is not FEATURE)}]"
        case "dot":
            return f"({' . '.join(args)})"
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
    if len(data["nodes"]) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} expressions")
    nodes: list[Expr] = []
    terms: list[int] = []  # of each expression, if it is a sum
    for op, kind, value, rows in data["nodes"]:
        if op == "const" and kind == "float" and value in ("inf", "-inf", "nan"):
            value = float(value)
        args = _pick(nodes, rows)
        if not _is_valid(op, kind, value, [x.kind for x in args]):
            raise ValueError(f"unknown expression {op!r:.40} of kind {kind!r:.40} with value {value!r:.40}")
        terms.append(sum(terms[n] if nodes[n].op == op == "add" else 1 for n in rows))
        nodes.append(Expr(op, kind, args, value))
        if nodes[-1].depth > MAX_DEPTH or terms[-1] > MAX_TERMS:
            raise ValueError(f"a formula nests deeper than {MAX_DEPTH}, or holds a sum of over {MAX_TERMS:,} terms")
    return list(_pick(nodes, data["roots"]))


def _pick(nodes: list[Expr], rows: list[int]) -> tuple[Expr, ...]:
    if not all(type(n) is int and 0 <= n < len(nodes) for n in rows):
        raise ValueError("an expression refers to one that does not precede it")
    return tuple(nodes[n] for n in rows)


def _is_valid(op: str, kind: str, value: Any, kinds: list[str]) -> bool:
    match op:
        case "const":
            fits = kind != "int" or (type(value) is int and abs(value) < MAX_INTEGER)
            return kind in KINDS and type(value).__name__ == kind and fits and not kinds
        case "var":
            return any((x.value, x.kind) == (value, kind) for x in (SCORE, FEATURE, *POSITION)) and not kinds
        case "size":
            return type(value) is int and value >= 0 and kind == "int" and not kinds
        case "load":
            return type(value) is int and value >= 0 and kind in KINDS and set(kinds) <= {"int"}
        case "round":
            return value in ("float16", "bfloat16") and kinds == [kind] == ["float"]
    return value is None and (kind, *kinds) in SIGNATURES.get(op, ())
