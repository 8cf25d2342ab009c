"""Registers our operators, each with its derivatives or an error for those that it lacks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import call_below_autograd, has_tangents, in_forward_ad, in_func_transform, needs_gradient
from ..compat.dispatch import is_watched
from ..compat.operators import places_of_lists

LIBRARY: torch.library.Library = torch.library.Library("attnrewrite", "DEF")
INSTEAD = "use the plain attention code there, or a direct call that is not exported"
NO_FORWARD_MODE = f"attnrewrite fused this attention for reverse mode, and not for jvp or dual tensors; {INSTEAD}"
NO_TRANSFORMS = f"attnrewrite fused this attention for ordinary autograd, and not for use under torch.func; {INSTEAD}"
NO_DOUBLE_BACKWARD = "this fused attention has no double backward; see the limits in attnrewrite's docs/derivatives.md"
Function = Callable[..., Any]
FOR_INDUCTOR = SimpleNamespace()  # for each operator, what Inductor's code calls in its place


def define(schema: str, kernel: Function, fake: Function, recorded: Function | None, *tags: torch.Tag) -> Any:
    """For an operator with no more than a backward pass. Any other derivative raises.

    Where a gradient is needed, `recorded(run, *arguments)` must call `run` inside an `autograd.Function`.
    `torch.library.register_autograd` would drop the tangents of dual tensors in silence, and is slow.
    """

    def with_autograd(run: Function, *arguments: Any) -> Any:
        refuse_tangents(arguments)
        if not (torch.is_grad_enabled() and needs_gradient(*arguments)):
            return run(*arguments)
        if in_func_transform():
            raise NotImplementedError(NO_TRANSFORMS)
        assert recorded
        return recorded(run, *arguments)

    return register(schema, kernel, fake, with_autograd if recorded else None, *tags)


def register(schema: str, kernel: Function, fake: Function, with_autograd: Function | None, *tags: torch.Tag) -> Any:
    """`with_autograd(run, *arguments)` takes all calls that reach autograd. `run` passes one on."""
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
    operator = getattr(torch.ops.attnrewrite, name).default
    dispatched = partial(_with_empty_lists, kernel, lists) if (lists := places_of_lists(operator)) else kernel

    def autograd_kernel(keys: Any, *arguments: Any) -> Any:
        assert with_autograd
        return with_autograd(partial(call_below_autograd, operator, dispatched, keys), *arguments)

    def without_dispatcher(*arguments: Any) -> Any:
        return operator(*arguments) if in_forward_ad() or is_watched() else kernel(*arguments)

    setattr(FOR_INDUCTOR, name, without_dispatcher)
    LIBRARY.impl(name, dispatched, "CompositeExplicitAutograd")
    if with_autograd:
        LIBRARY.impl(name, autograd_kernel, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    return operator


def _with_empty_lists(kernel: Function, places: list[int], *arguments: Any) -> Any:
    """An AOTInductor package passes None for an empty list."""
    filled = list(arguments)
    for n in places:
        filled[n] = filled[n] or []
    return kernel(*filled)


def refuse_tangents(values: Any) -> None:
    if in_forward_ad() and has_tangents(_tensors(values)):
        raise NotImplementedError(NO_FORWARD_MODE)


def refuse_double_backward(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError(NO_DOUBLE_BACKWARD)


def without_derivative(run: Function, *arguments: Any) -> list[Tensor]:
    """`recorded` for a backward operator."""
    return list(_WithoutDerivative.apply(partial(run, *arguments), *_tensors(arguments)))


class _WithoutDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(run())

    backward = staticmethod(refuse_double_backward)


def _tensors(arguments: Any) -> list[Tensor]:
    items = (x for argument in arguments for x in (argument if isinstance(argument, list | tuple) else [argument]))
    return [x for x in items if isinstance(x, Tensor)]
