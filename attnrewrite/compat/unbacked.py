"""Sizes that depend on data, such as a length from `.item()`. They have no example, and can take no guard."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import CallMethodItemSource
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols, guard_or_false

NeedsData = GuardOnDataDependentSymNode  # raised by a branch on such a size
STAND_IN, STAND_IN_STEP = 17 * 64, 2 * 64  # divisible by the usual blocks, and unlike the usual fixed sizes


def symbols_from_data(value: Any) -> set[Any]:
    symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return set(free_unbacked_symbols(value.node.expr)) if symbolic else set()


def depends_on_data(value: Any) -> bool:
    return bool(symbols_from_data(value))


def will_depend_on_data(value: Any) -> bool:
    """Also true of the `.item()` of an input, for which only Dynamo has an example, and the compilers after it none."""
    if not isinstance(value, torch.SymInt):
        return False
    sources = (
        x for symbol in value.node.expr.free_symbols for x in value.node.shape_env.var_to_sources.get(symbol, ())
    )
    return depends_on_data(value) or any(isinstance(x, CallMethodItemSource) for x in sources)


def plausible_value(size: torch.SymInt) -> int | None:
    """A guess for estimates, which no proof may use. None for a number that may be negative, and so is no length."""
    env, guesses = size.node.shape_env, {}
    for symbol in free_unbacked_symbols(size.node.expr):
        if not symbol.is_integer or (bounds := env.bound_sympy(symbol)).lower < 0:
            return None
        guess = STAND_IN + STAND_IN_STEP * (int(symbol.name.removeprefix("u")) % 16)
        guesses[symbol] = sympy.Integer(min(max(guess, bounds.lower), bounds.upper))
    return int(size.node.expr.xreplace(guesses).xreplace(env.backed_var_to_val))


def exceeds(size: Any, limit: int) -> bool:
    """Where only the data can tell, it is False, and the graph gets an assertion."""
    if guard_or_false(size > limit):
        return True
    torch._check(size <= limit)
    return False


def defines_one_size(node: fx.Node) -> bool:
    return len(node.meta.get("unbacked_bindings") or ()) == 1


def move_binding(old: fx.Node, item: fx.Node, at_most: Any) -> None:
    """Makes a call of `item` the source of the size that another node defined, and records a bound on it."""
    count = item.meta["example_value"]
    (symbol,) = old.meta.pop("unbacked_bindings")
    item.meta["unbacked_bindings"] = {symbol: ()}
    torch._check(count <= at_most)
