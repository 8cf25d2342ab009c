"""Finds or builds the graph node for a dynamic size."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import fx

from ..compat.fakes import is_plain
from ..compat.symbols import denotes, symbolic
from .calls import example
from .program import Program

OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def fold_size(
    expression: Any, leaf: Callable[[Any], Any], combine: Callable[[Callable[..., Any], Any, Any], Any]
) -> Any:
    """Rebuilds a sympy integer expression from `leaf(int or other expression)` and `combine(operator, a, b)`."""
    name, args = type(expression).__name__, expression.args
    if expression.is_Integer:
        return leaf(int(expression))
    if name in ("Pow", "PowByNatural") and args[1].is_Integer and args[1] > 0:
        name, args = "Mul", [args[0]] * int(args[1])
    if name not in OPERATORS or not all(x.is_integer for x in args):
        return leaf(expression)
    return reduce(lambda a, b: combine(OPERATORS[name], a, b), [fold_size(x, leaf, combine) for x in args])


def size_node(program: Program, expression: Any, before: fx.Node) -> fx.Node | int:
    """A node ahead of `before` with the value of a sympy expression, or its number if it has one."""

    def leaf(wanted: Any) -> fx.Node | int:
        if isinstance(wanted, int):
            return wanted
        last = program.size_holders.get(wanted)  # so that not every layer searches the whole graph
        likely = [last] if last and not program.is_erased(last) and last < before else []
        for node in chain(likely, program.graph.nodes):
            if node is before:
                break
            value = example(node)
            program.size_holders[wanted] = node
            if denotes(value, wanted):
                return node
            for dim, size in enumerate(value.shape if is_plain(value) else ()):
                if denotes(size, wanted):
                    return program.insert(torch.ops.aten.sym_size.int, (node, dim), {}, size, before)
        raise LookupError(f"no node of the graph has the size {wanted}")

    def combine(fn: Callable[..., Any], a: fx.Node | int, b: fx.Node | int) -> fx.Node:
        return program.insert(fn, (a, b), {}, fn(example(a), example(b)), before)

    return fold_size(expression, leaf, combine)


def size_nodes(program: Program, sizes: Iterable[Any], before: fx.Node) -> list[fx.Node | int]:
    return [n if isinstance(n, int) else size_node(program, symbolic(n), before) for n in sizes]
