"""Symbolic sizes: their values in the example, what is known of them, and guards on them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, statically_known_true

from .fakes import is_faking
from .unbacked import depends_on_data, plausible_value


def symbolic(value: Any) -> Any:
    """The sympy expression of a symbolic number."""
    return value.node.expr


def denotes(value: Any, expression: Any) -> bool:
    """Whether a symbolic integer is that expression, or was until a guard fixed it or equated it with another."""
    return isinstance(value, torch.SymInt) and expression in (value.node.expr, value.node._expr)


def hint(value: Any) -> Any:
    """What a symbolic number is in the call being compiled, or a guess for a length from data. Adds no guard."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if value.node.hint is None and isinstance(value, torch.SymInt):
        return plausible_value(value)
    return value.node.hint


def guard(condition: Any) -> bool:
    """Whether it holds for every call of this graph. Dynamo gets a guard for that, but an export can take none."""
    return always(condition) if torch.compiler.is_exporting() else guard_or_false(condition)


def always(condition: Any) -> bool:
    """Whether it holds for all sizes in their ranges. It adds no guard."""
    return statically_known_true(condition)


def sometimes(condition: Any) -> bool:
    """Whether it may hold for some sizes in their ranges. It adds no guard."""
    return not statically_known_true(torch.sym_not(condition))


def settle(size: Any, known: Any) -> None:
    """Makes a size that depended on data equal another from now on."""
    if depends_on_data(size):
        env, symbol, value = size.node.shape_env, symbolic(size), sympy.sympify(known)
        env.var_to_range[symbol] = env.bound_sympy(value)  # or it declines a value that it cannot bound
        env.size_like.discard(symbol)
        env._set_replacement(symbol, value, "attnrewrite")


def is_static(value: Any) -> bool:
    return not isinstance(value, torch.SymInt | torch.SymFloat) or not symbolic(value).free_symbols


def must_stay_dynamic(size: Any) -> bool:
    """Whether the user has asked for that with `mark_dynamic`, so that Dynamo would raise if it were fixed."""
    for tracked in size.node.shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for length, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            binding = constraint is not None and not constraint.warn_only and not is_static(length)
            if binding and symbolic(length).free_symbols & symbolic(size).free_symbols:
                return True
    return False


def is_natural(owner: torch.SymInt, part: Any) -> bool:
    """Whether a sympy part of a symbolic integer is known never to be negative, as a length is."""
    return bool(owner.node.shape_env.bound_sympy(part).lower >= 0)


def stays_within(owner: torch.SymInt, part: Any, limit: int) -> bool:
    """Whether a sympy part of a symbolic integer is known to lie within the limit. It may add a guard."""
    env = owner.node.shape_env
    if -limit <= (known := env.bound_sympy(part)).lower and known.upper <= limit:
        return True
    return not free_unbacked_symbols(part) and all(env.evaluate_expr(x) for x in (part <= limit, part >= -limit))


def ignoring_guards(example: Any) -> contextlib.AbstractContextManager[Any]:
    """Lets code branch on the dynamic sizes of this fake tensor without adding a guard."""
    env = example.fake_mode.shape_env
    return env.suppress_guards() if env else contextlib.nullcontext()


@contextlib.contextmanager
def refusing_guards(example: Any, error: Callable[[Any], Exception], unless_faking: bool = False) -> Iterator[None]:
    """Raises where code would come to depend on the example's dynamic sizes.

    `example` is a fake tensor or a symbolic size. With `unless_faking`, guards under `faking` are dropped instead.
    Those are torch's own, for example values alone.
    """
    env = example.node.shape_env if isinstance(example, torch.SymInt) else example.fake_mode.shape_env
    if env is None:
        yield
        return

    def evaluate(expression: Any, *args: Any, **kwargs: Any) -> Any:
        dropped = unless_faking and is_faking()
        if not dropped and expression.free_symbols and env._maybe_evaluate_static(expression) is None:
            raise error(expression)
        with env.suppress_guards():
            return type(env).evaluate_expr(env, expression, *args, **kwargs)

    outer = vars(env).get("evaluate_expr")
    env.evaluate_expr = evaluate
    try:
        yield
    finally:
        del env.evaluate_expr
        if outer:
            env.evaluate_expr = outer
