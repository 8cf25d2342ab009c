"""Differentiation of scalar expressions, with autograd's choices at kinks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache

from . import clamps
from .algebra import ONE, ZERO, add, div, eq, lt, mul, neg, sub, where
from .expr import FEATURE, KEY, SCORE, Expr, const, find, var, walk

LOGIT_GRAD, GATE_GRAD = var("dlogit", "float"), var("dgate", "float")


def _larger(grad: Expr, a: Expr, b: Expr) -> Expr:
    return where(lt(a, b), ZERO, where(eq(a, b), mul(grad, const(0.5)), grad))


# (gradient of the result, result, *operands) -> gradients of the operands
RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "mul": lambda g, y, a, b: (mul(g, b), mul(g, a)),
    "div": lambda g, y, a, b: (div(g, b), neg(mul(g, div(y, b)))),
    "maximum": lambda g, y, a, b: (_larger(g, a, b), _larger(g, b, a)),
    "minimum": lambda g, y, a, b: (_larger(g, b, a), _larger(g, a, b)),
    "clamp_min": lambda g, y, a, b: clamps.by_a_number(g, a, b),
    "clamp": lambda g, y, x, low, high: clamps.between_tensors(g, x, low, high),
    "abs": lambda g, y, a: (where(lt(ZERO, a), g, where(lt(a, ZERO), neg(g), ZERO)),),
    "exp": lambda g, y, a: (mul(g, y),),
    "log": lambda g, y, a: (div(g, a),),
    "sqrt": lambda g, y, a: (div(mul(g, const(0.5)), y),),
    "tanh": lambda g, y, a: (mul(g, sub(ONE, mul(y, y))),),
    "sigmoid": lambda g, y, a: (mul(g, mul(y, sub(ONE, y))),),
    "round": lambda g, y, a: (g,),
    "where": lambda g, y, cond, a, b: (None, where(cond, g, ZERO), where(cond, ZERO, g)),
}


def pull_back(seeds: list[tuple[Expr, Expr]], leaves: Collection[Expr]) -> dict[Expr, Expr]:
    """The gradient of each leaf, given pairs of a result and its gradient."""
    order = list(walk(*(result for result, _ in seeds)))
    varying = set(leaves)
    for x in order:
        if x.kind == "float" and x.op in RULES and varying.intersection(x.args):
            varying.add(x)
    grads: dict[Expr, Expr] = {}
    for result, grad in seeds:
        grads[result] = add(grads.get(result, ZERO), grad)
    for x in reversed(order):
        if x in grads and x in varying and x.op in RULES:
            for arg, share in zip(x.args, RULES[x.op](grads[x], x, *x.args), strict=True):
                if share and arg in varying:
                    grads[arg] = add(grads.get(arg, ZERO), share)
    return {leaf: grads.get(leaf, ZERO) for leaf in leaves}


def push_forward(result: Expr, tangents: Mapping[Expr, Expr]) -> Expr:
    """The tangent of a result, given those of the leaves that have one. Each rule is its own transpose."""
    found = dict(tangents)
    for x in walk(result):
        if x.kind == "float" and x.op in RULES and x not in found:
            for n, arg in enumerate(x.args):
                if found.get(arg, ZERO) is not ZERO and (share := RULES[x.op](found[arg], x, *x.args)[n]):
                    found[x] = add(found.get(x, ZERO), share)
    return found.get(result, ZERO)


@lru_cache(maxsize=1024)
def gradients(score: Expr, gate: Expr, learned: tuple[int, ...]) -> dict[Expr, Expr]:
    """For SCORE and each load or further product that reads a learned slot, a formula of LOGIT_GRAD and GATE_GRAD."""
    loads = [x for x in find("load", score, gate) if x.value in learned and not x.uses(FEATURE)]
    products = [x for x in find("dot", score) if any(factor.value in learned for factor in x.args)]
    return pull_back([(score, LOGIT_GRAD), (gate, GATE_GRAD)], [SCORE, *loads, *products])


def feels_delta(score: Expr, learned: tuple[int, ...]) -> bool:
    """Whether a learned tensor's gradient is sensitive to rounding in FlashAttention's `delta = sum(out * grad_out)`.

    With an exact delta, a row's logit gradients sum to zero. A learned scale, or a bias that is the same for all keys
    of a row, accumulates whatever is left.
    """
    loads = ((leaf, x) for leaf, x in gradients(score, ONE, learned).items() if leaf.op == "load" and x is not ZERO)
    return any(x.uses(SCORE) or not leaf.uses(KEY) for leaf, x in loads)
