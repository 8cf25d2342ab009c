"""Scalar expressions: the node type, its leaves, and ways to walk it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Container, Iterator
from typing import Any, ClassVar, Literal

Kind = Literal["bool", "int", "float"]
MAX_NODES, MAX_DEPTH = 10_000, 200  # of the formulas of a spec; a recursion over one may take three frames for a level
SHALLOW = 24  # a formula of this depth suits any recursion


class Expr:
    """An immutable expression. Equal expressions are one object, so `is` compares them.

    Build compound expressions with `attnrewrite.spec.algebra`, which simplifies as it goes. `value` holds what
    is no operand: a constant, a variable's name, the slot of a tensor or size, or the dtype to round to.

    Integers are int64, and wrap around as in PyTorch. Subexpressions are shared, so a recursion that follows more than
    one operand must remember its results.
    """

    __slots__ = ("__weakref__", "args", "depth", "kind", "op", "operators", "rank", "value", "variables")
    _interned: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Expr]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    op: str
    kind: Kind
    args: tuple[Expr, ...]
    value: Any
    variables: frozenset[str]
    operators: frozenset[str]  # of all subexpressions
    depth: int
    rank: tuple[Any, ...]  # orders the terms of a sum alike in every process

    def __new__(cls, op: str, kind: Kind, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
        key = (op, kind, args, repr(value))
        with cls._lock:
            self = cls._interned.get(key)
            if self is None:
                self = cls._interned[key] = super().__new__(cls)
                self.op, self.kind, self.args, self.value = op, kind, args, value
                self.variables = frozenset([value] if op == "var" else []).union(*(x.variables for x in args))
                self.operators = frozenset([op]).union(*(x.operators for x in args))
                self.depth = 1 + max((x.depth for x in args), default=0)
                self.rank = (op != "var", op, repr(value), tuple(x.rank for x in args))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.kind, self.args, self.value)

    def __repr__(self) -> str:
        texts: dict[Expr, str] = {}
        for x in walk(self):
            parts = ([] if x.value is None else [repr(x.value)]) + [texts[arg] for arg in x.args]
            texts[x] = f"{x.op}({', '.join(parts):.2000})"
        return texts[self]

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def uses(self, *variables: Expr) -> bool:
        """Whether any of the variables occurs here."""
        return any(x.value in self.variables for x in variables)


def const(value: bool | int | float) -> Expr:
    if isinstance(value, float):
        return Expr("const", "float", value=value + 0.0)  # -0.0 becomes 0.0
    return Expr("const", "bool" if isinstance(value, bool) else "int", value=value)


def var(name: str, kind: Kind = "int") -> Expr:
    return Expr("var", kind, value=name)


def size(slot: int, signed: bool = False) -> Expr:
    """An integer that is known only when the kernel is called: a dynamic length or, if `signed`, any integer."""
    leaf = Expr("size", "int", value=slot)
    return Expr("to_int", "int", (leaf,)) if signed else leaf  # nothing is assumed of the range of a `to_int`


def digit(variable: Expr, number: int, size: float) -> Expr:
    """One coordinate of a position, such as a pixel's row, as a leaf below `size`. It occurs only in proofs."""
    return Expr("digit", "int", (variable,), (number, size))


def load(slot: int, kind: Kind, index: tuple[Expr, ...]) -> Expr:
    """One element of a captured tensor."""
    return Expr("load", kind, index, slot)


TRUE, FALSE = const(True), const(False)
MINUS_INF = const(float("-inf"))
SCORE = var("score", "float")  # the plain product of one query and one key
BATCH, HEAD, QUERY, KEY = POSITION = var("b"), var("h"), var("i"), var("j")
FEATURE = var("feature")  # what a further product sums over; see `products.py`


def is_pairwise(*formulas: Expr) -> bool:
    """Whether they depend on both the query and the key, so that their values fill a matrix."""
    return {QUERY.value, KEY.value} <= frozenset().union(*[x.variables for x in formulas])


def walk(*roots: Expr, known: Container[Expr] = (), deeper_than: int = 0) -> Iterator[Expr]:
    """Every distinct subexpression, operands before their users. It does not enter those that are known or shallow."""
    seen: set[Expr] = set()
    pending = [(x, False) for x in reversed(roots)]
    while pending:
        x, entered = pending.pop()
        if entered:
            yield x
        elif x.depth > deeper_than and x not in seen and x not in known:
            seen.add(x)
            pending.append((x, True))
            pending += [(arg, False) for arg in reversed(x.args)]


def find(op: str, *roots: Expr) -> list[Expr]:
    return [x for x in walk(*(root for root in roots if op in root.operators)) if x.op == op]
